from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant in ("", "unused"):
        yield workaround(
            "Pass find_unused_parameters=True to DistributedDataParallel.",
            cost="a walk of the graph each step",
        )
        yield fix("Freeze or remove the parameters that do not contribute to the loss.")
    if facts.variant in ("", "twice"):
        yield workaround(
            "Pass static_graph=True to DistributedDataParallel.", cost="the graph must not change"
        )
        yield fix("Checkpoint with use_reentrant=False, and call backward once for each forward.")
    if facts.variant in ("", "differs"):
        yield fix(
            "Build the same model on every rank before wrapping it. If one rank seems to have 0 parameters, "
            "the comparison itself failed: that rank is late, or the GPUs cannot communicate."
        )
        yield workaround("Load one checkpoint and one configuration on all ranks.", cost="none")
    yield confirm(
        "Print the parameters on each rank, and after a backward pass those whose grad is None.",
        command="print(rank, [(n, p.shape, p.grad is None) for n, p in model.named_parameters()])",
    )


CAUSE = Cause(
    id="model-mismatch",
    title="The model breaks DDP's assumptions",
    about="DistributedDataParallel needs the same parameters on every rank, and exactly one gradient for "
    "each of them in each step.",
    advise=_advise,
)
