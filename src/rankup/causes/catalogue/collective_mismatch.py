from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    yield fix(
        "Make every rank call the same collectives in the same order, with the same shapes. Look for one "
        "under 'if rank == 0', a skipped batch, or loaders of different lengths."
    )
    yield workaround(
        "For uneven data, use drop_last=True or DDP's join() context.", cost="a few samples of each epoch"
    )
    yield confirm("See which call each rank stands in.", command="rankup run -- <the job's command>")


CAUSE = Cause(
    id="collective-mismatch",
    title="Ranks called different collectives",
    about="Collectives are matched by order alone. When one rank skips or adds a call, or passes another "
    "shape, the job hangs, fails, or silently adds up unrelated tensors.",
    advise=_advise,
)
