from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Rule
from rankup.report import Remedy

_RULES = (
    Rule(
        "too-many-files",
        "A process reached its limit of open files.",
        phrases=("Too many open files", "EMFILE"),
        pattern=r"open files|\bEMFILE\b",
    ),
    Rule(
        "descriptor-not-passed",
        "A DataLoader worker could not pass a tensor's descriptor, which happens at the limit of open files.",
        phrases=("items of ancdata", "unable to open shared memory object"),
        pattern="ancdata|read-write mode$",
        confidence="likely",
        variant="loader",
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    yield workaround("Raise the limit before the launch.", command='ulimit -n "$(ulimit -Hn)"', cost="none")
    if facts.variant == "loader":
        yield workaround(
            "Or share tensors by name: torch.multiprocessing.set_sharing_strategy('file_system').",
            cost="a crash leaves files in /dev/shm",
        )
    where = {
        "docker": "docker run --ulimit nofile=1048576",
        "kubernetes": "LimitNOFILE for containerd",
        "slurm": "LimitNOFILE for slurmd",
    }.get(facts.platform, "nofile in /etc/security/limits.conf")
    yield fix(
        f"Raise it permanently ({where}). If the count grows as the job runs, something leaks"
        + ("." if facts.serves else ": often tensors that are kept from DataLoader workers.")
    )
    yield confirm(
        "Compare the limit with a rank's use.", command="ulimit -n; ls /proc/$(pgrep -n python)/fd | wc -l"
    )


CAUSE = Cause(
    id=CauseId.FD_LIMIT,
    title="A process ran out of file descriptors",
    about="Every socket and shared tensor takes a descriptor, and the usual limit is 1,024. The store holds "
    "one for each rank, and Gloo one for each peer in each group.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "gpu1:20:44 [0] misc/socket.cc:100 NCCL WARN Net : Socket creation failed : Too many open files",
        "RuntimeError: received 0 items of ancdata",
    ),
    explains=(
        CauseId.SHM_EXHAUSTED,
        CauseId.IB_CONFIG,
        CauseId.NET_PLUGIN,
        CauseId.MEMLOCK_LIMIT,
        CauseId.MASTER_UNREACHABLE,
        CauseId.PEER_UNREACHABLE,
        CauseId.PORT_IN_USE,
        CauseId.HOSTNAME_UNRESOLVED,
    ),
)
