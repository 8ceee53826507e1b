from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Milestone, Rule, Weight
from rankup.causes.nccl_patterns import NOT_FATAL
from rankup.report import Remedy

_RULES = (
    Rule(
        "closed-by-peer",
        "Another rank ended first, and its own error is not in this log.",
        phrases=(
            "Connection closed by peer",
            "Connection closed by remote peer",
            "Connection reset by peer",
            "Socket closed",
            "Socket unexpectedly closed",
            "Connection was likely closed",
            "failed to recv, got 0 bytes",
            "Broken pipe",
            "forcibly closed by the remote host",
            "Connection reset by remote peer",
        ),
        unless=f"{NOT_FATAL}|http|urllib|wandb|WebSocket|ZMQ socket|ConnectionResetError|BrokenPipeError|"
        r"ssh|client_loop|srun: error|^\[Errno 32\]|by signal \(Broken",
        weight=Weight.ECHO,
        confidence="likely",
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "remote-error",
        "Another rank ended first, or the network failed; this log shows only the error that followed.",
        phrases=(
            "remote process exited or there was a network error",
            "ncclRemoteError",
            "remote process exiting prematurely",
            "peer process has unexpectedly disconnected",
            "Horovod has been shut down",
            "TCPStore server has shut down too early",
            "RendezvousClosedError",
            "failed to send a keep-alive heartbeat",
            "has lost communication with a remote daemon",
            "Socket recv failed while polling",
            "has failed to shutdown the rendezvous",
            "has been marked dead because the detector",
        ),
        weight=Weight.ECHO,
        confidence="likely",
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "jax-task-lost",
        "Another of JAX's processes stopped answering, and its own error is not in this log.",
        phrases=(
            "heartbeat timeout. This indicates",
            "stopped sending heartbeats",
            "JAX distributed service detected fatal errors",
            "tried to connect with a different incarnation",
        ),
        blames=r"task:(\d+) (?:heartbeat timeout|unexpectedly)",
        weight=Weight.ECHO,
        confidence="likely",
    ),
    Rule(
        "pipe-closed",
        "A process lost its pipe to another, which had ended. Why that one ended is not in this log.",
        phrases=("ConnectionResetError", "BrokenPipeError", "EOFError", "ConnectionRefusedError"),
        pattern="Error(?::|$)",
        during="multiprocessing.(?:connection|reductions|resource_sharer|managers)",
        weight=Weight.VAGUE,
        confidence="possible",
    ),
    Rule(
        "backend-peer-lost",
        "Another rank ended first, and its own error is not in this log.",
        phrases=("rankup: rank",),
        pattern="rankup: .{0,200}(?:before the end of|abandoned)",
        blames=r"rankup: ranks? ([\d,\s-]+)",
        weight=Weight.ECHO,
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    where = f" at {facts.address}" if facts.address else ""
    yield confirm(
        f"The cause is in the log of the peer{where}. Read all nodes' logs together.",
        command="rankup explain <every node's log>",
    )
    yield confirm(
        "If the peer left no error, it was killed, most often for lack of host memory.",
        command="sudo dmesg -T | grep -iE 'oom|xid|segfault'",
    )
    yield fix("Fix the first failure. If the peer simply finished early, end with a barrier on all ranks.")
    if facts.at_start and not facts.one_host:
        yield workaround(
            "If it happens at every start, the connection may reach another service than the peer. Name the "
            "interface that joins the nodes, and use one NCCL and PyTorch on all.",
            cost="none",
            **facts.interface_settings(),
        )
    if not facts.serves:
        yield workaround(
            "Restart from a checkpoint when a rank dies.",
            command=facts.torchrun("--max-restarts 3"),
            cost="the work since the checkpoint",
        )


CAUSE = Cause(
    id=CauseId.PEER_EXITED,
    title="Another rank ended first",
    about="A connection was closed or reset from the other end. It follows from a failure elsewhere: the "
    "rank that reports it is not at fault, and the first failure is not in this log.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.4.0.2]:18200",
        "torch.distributed.DistBackendError: NCCL error: remote process exited or there was a network error,"
        " NCCL version 2.21.5",
        "UNAVAILABLE: Task /job:jax_worker/replica:0/task:3 heartbeat timeout. This indicates that the "
        "remote task has failed, got preempted, or crashed unexpectedly.",
    ),
    is_symptom=True,
)
