from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    where = f" at {facts.address}" if facts.address else ""
    yield confirm(
        f"The cause is in the log of the peer{where}. Read all nodes' logs together.",
        command="rankup explain <every node's log>",
    )
    yield confirm(
        "If the peer left no error, it was killed.", command="sudo dmesg -T | grep -iE 'oom|xid|segfault'"
    )
    yield fix("Mend the first failure. If the peer simply finished early, end with a barrier on all ranks.")
    yield workaround(
        "Restart from a checkpoint when a rank dies.",
        command="torchrun --max-restarts 3 ...",
        cost="the work since the checkpoint",
    )


CAUSE = Cause(
    id="peer-exited",
    title="Another rank went away first",
    about="A connection was closed or reset from the other end. This is the echo of a failure elsewhere: the "
    "rank that reports it is innocent, and the first failure is not in this log.",
    advise=_advise,
)
