from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    yield workaround("Raise the limit before the launch.", command='ulimit -n "$(ulimit -Hn)"', cost="none")
    where = {
        "docker": "docker run --ulimit nofile=1048576",
        "kubernetes": "LimitNOFILE for containerd",
        "slurm": "LimitNOFILE for slurmd",
    }.get(facts.platform, "nofile in /etc/security/limits.conf")
    yield fix(
        f"Raise it for good ({where}). If the count grows while training, something leaks: often tensors "
        "that are kept from DataLoader workers."
    )
    yield confirm("Compare the limit with a rank's use.", command="ulimit -n; ls /proc/<pid>/fd | wc -l")


CAUSE = Cause(
    id="fd-limit",
    title="A process ran out of file descriptors",
    about="Every socket and shared tensor takes a descriptor, and the usual limit is 1,024. The store holds "
    "one for each rank, and Gloo one for each peer in each group.",
    advise=_advise,
)
