from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Cure, Milestone, Rule, Weight
from rankup.causes.nccl_patterns import NOT_FATAL
from rankup.report import Remedy

_FLUSHED = r"(?:error|status)[=\s]?5\b|FLUSH_ERR"

_RULES = (
    Rule(
        "completion-error",
        "An RDMA transfer failed: the peer's adapter did not answer, or refused it.",
        phrases=(
            "Got completion",
            "RETRY EXCEEDED ERROR",
            "IBV_WC_RETRY_EXC_ERR",
            "transport retry counter exceeded",
        ),
        unless=f"{NOT_FATAL}|{_FLUSHED}|NET/OFI|stale CQE",
        weight=Weight.SYMPTOM,
        relayed=True,
        two_ends=True,
        example="gpu1:20:51 [0] transport/net_ib.cc:1295 NCCL WARN NET/IB : Got completion from peer "
        "10.4.0.2<39104> with error 12, opcode 0, len 0, vendor err 129",
        near_miss="gpu1:20:51 [0] transport/net_ib.cc:1295 NCCL WARN NET/IB : Got completion from peer "
        "10.4.0.2<39104> with error 5, opcode 0, len 0, vendor err 249",
    ),
    Rule(
        "flushed",
        "RDMA transfers were flushed after an earlier error on their queue.",
        phrases=("Got completion",),
        pattern=_FLUSHED,
        weight=Weight.SYMPTOM,
        confidence="likely",
        relayed=True,
        unless=NOT_FATAL,
        two_ends=True,
        example="gpu1:20:51 [0] transport/net_ib.cc:1295 NCCL WARN NET/IB : Got completion from peer "
        "10.4.0.2<39104> with error 5, opcode 0, len 0, vendor err 249",
        near_miss="gpu1:20:51 [0] NCCL INFO Got completion for request 3",
    ),
    Rule(
        "completion-without-status",
        "An RDMA transfer failed; the next line, with its status and its peer, is missing.",
        phrases=("Got CQE with error",),
        weight=Weight.HINT,
        confidence="likely",
        relayed=True,
        example="gpu1:20:51 [0] transport/net_ib/p2p.cc:801 NCCL WARN NET/IB: Got CQE with error",
        near_miss="gpu1:20:51 [0] NCCL INFO NET/IB: Drained 2 CQEs from recovery CQ",
    ),
    Rule(
        "adapter-event",
        "An RDMA adapter reported a fatal event.",
        phrases=(
            "async fatal event",
            "catastrophic error",
            "work queue error",
            "async event : CQ error",
            "communicator encountered a fatal error",
            "NET/IB: Fatal error",
            "NET/IB: The error is fatal",
            "marking device with fatal error",
        ),
        pattern=r"NET/IB|\(detected in",
        weight=Weight.SYMPTOM,
        unless=NOT_FATAL,
        example="gpu1:20:49 [0] transport/net_ib.cc:203 NCCL WARN NET/IB : mlx5_1:1 async fatal event on "
        "QP (0x7f10): local access violation work queue error",
        near_miss="gpu1:20:49 [0] transport/net_ib.cc:203 NCCL WARN NET/IB : mlx5_1:1 Got non-fatal async "
        "event: port active(9)",
    ),
    Rule(
        "port-down",
        "An RDMA port went down.",
        phrases=("port error",),
        weight=Weight.SYMPTOM,
        confidence="likely",
        survived_by=Milestone.PROGRESS,
        pattern="NET/IB.{0,60}async (?:error )?event",
        variant="port-down",
        subject=r"\w+:\d+(?= Got)",
        cleared_by="port active",
        example="gpu1:20:49 [0] transport/net_ib.cc:93 NCCL WARN NET/IB : Got async event : port error",
        near_miss="gpu1:20:49 [0] transport/net_ib.cc:93 NCCL WARN NET/IB : Got async event : GID table "
        "change",
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    hardware = fix(
        f"If the job had been running, check the cable and switch port of {facts.device or 'the adapter'}, "
        "and that the peer was alive. Under load, check RoCE's flow control (PFC, NCCL_IB_TC) and the MTU."
    )
    patience = workaround(
        "Ride out short outages.", NCCL_IB_TIMEOUT="22", cost="a dead link is noticed later"
    )
    if facts.shows(r"(?:error|status)[= ]?(?:4|10|11)\b|(?:PROT|ACCESS|REM_OP)_ERR"):
        yield workaround(
            "The adapter could not reach the GPU's memory, as when ACS or the IOMMU is on. Try without "
            "GPUDirect RDMA.",
            NCCL_NET_GDR_LEVEL="0",
            cost="a copy through host memory",
        )
    has_worked = facts.progressed or facts.variant == "port-down"
    if has_worked:
        yield from (hardware, patience)
    else:
        chosen = facts.settings.get("NCCL_IB_GID_INDEX")
        gid = f"not {chosen}" if chosen else "often 3"
        yield fix(
            "If traffic never passes, list only adapters that reach each other. For RoCE, choose the GID of "
            "RoCE v2 that show_gids gives; NCCL does so itself from 2.21.5.",
            NCCL_IB_HCA="<adapters>",
            NCCL_IB_GID_INDEX=f"<index, {gid}>",
        )
    yield workaround(
        "Use sockets in place of RDMA.", NCCL_IB_DISABLE="1", cost="far less bandwidth between nodes"
    )
    if not has_worked:
        yield from (patience, hardware)
    yield confirm(
        "Test the link without NCCL; run the same on the peer without an address.",
        command=f"ib_write_bw -d {facts.word('device', 'adapter')} {facts.word('address', 'peer')}",
    )


CAUSE = Cause(
    id=CauseId.IB_LINK_ERROR,
    title="An InfiniBand or RoCE transfer failed",
    about="The adapter gave up on a transfer (status 12 is 'retry exceeded'), or a port went down. Flush "
    "errors (status 5) on other queues follow from the first.",
    advise=_advise,
    rules=_RULES,
    cure=Cure.NODE,
)
