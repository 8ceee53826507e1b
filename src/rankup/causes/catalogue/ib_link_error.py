from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, without_rdma, workaround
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
            "Transport retry count exceeded",
        ),
        unless=f"{NOT_FATAL}|{_FLUSHED}|NET/OFI|stale CQE",
        weight=Weight.SYMPTOM,
        relayed=True,
        two_ends=True,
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
    ),
    Rule(
        "completion-without-status",
        "An RDMA transfer failed; the next line, with its status and its peer, is missing.",
        phrases=("Got CQE with error",),
        weight=Weight.HINT,
        confidence="likely",
        relayed=True,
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
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    hardware = fix(
        f"If RDMA had been working, check the cable and switch port of {facts.device or 'the adapter'}, "
        "and that the peer was alive. Under load, check RoCE's flow control (PFC, NCCL_IB_TC) and the MTU."
    )
    patience = workaround(
        "Let RDMA retry for longer, to survive short outages.",
        NCCL_IB_TIMEOUT="22",
        cost="a dead link is noticed later",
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
            "If RDMA has never worked between these nodes, list only adapters that reach each other. For "
            "RoCE, choose the GID of RoCE v2 that show_gids gives; NCCL does so itself from 2.21.5.",
            NCCL_IB_HCA="<adapters>",
            NCCL_IB_GID_INDEX=f"<index, {gid}>",
        )
    yield without_rdma()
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
    examples=(
        "gpu1:20:44 [0] transport/net_ib.cc:100 NCCL WARN NET/IB : Got completion from peer 10.4.0.2<39104> "
        "with error 12, opcode 0, len 0, vendor err 129",
        "gpu1:20:44 [0] transport/net_ib.cc:100 NCCL WARN NET/IB: Got completion from peer 10.4.0.2<39104> "
        "with status=5 opcode=0 len=0 vendor err 249 (Recv) hca mlx5_0",
        "gpu1:20:44 [0] transport/net_ib/p2p.cc:100 NCCL WARN NET/IB: Got CQE with error (devIndex=0, "
        "req=0x7f10, comm=0x7f20 (recv), wr_id=1, qp_num=18)",
    ),
    cure=Cure.NODE,
)
