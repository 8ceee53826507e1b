from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    yield fix("Free space or raise the quota, and keep fewer checkpoints.")
    yield workaround(
        "Send checkpoints, caches and temporary files to a larger disk.", TMPDIR="<folder>", cost="none"
    )
    path = f" {facts.word('path', '')}" if facts.path else ""
    yield confirm("Look at both space and inodes.", command=f"df -h{path}; df -i{path}")


CAUSE = Cause(
    id="disk-full",
    title="A disk is full",
    about="A write failed for lack of space or quota, most often while saving a checkpoint.",
    advise=_advise,
)
