from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, start_up_tests, workaround
from rankup.causes.model import Cause, Cure, Rule, Weight
from rankup.report import Remedy

_RULES = (
    Rule(
        "parameters-differ",
        "The ranks built different models.",
        phrases=(
            "DDP expects same model across all ranks",
            "appears not to match",
            "value cannot be converted to type int without overflow",
        ),
        during="DDP expects|of the same param|_verify_param|verify_model",
        weight=Weight.SYMPTOM,
        variant="differs",
        relayed=True,
    ),
    Rule(
        "unused-parameters",
        "Some parameters got no gradient, and DDP waits for all of them.",
        phrases=(
            "Expected to have finished reduction",
            "which did not receive grad",
            "Your training graph has changed in this iteration",
            "Encountered gradient which is undefined",
            "parameters that were not used in producing",
        ),
        variant="unused",
    ),
    Rule(
        "ready-twice",
        "A parameter got a gradient twice in one step, which DDP does not allow.",
        phrases=("mark a variable ready only once", "marked as ready twice", "has already been reduced"),
        variant="twice",
    ),
)


def _unused_flag(facts: Facts) -> str:
    if "trainer" in facts.frameworks:
        return ": the Trainer's ddp_find_unused_parameters."
    return ": strategy='ddp_find_unused_parameters_true'." if "lightning" in facts.frameworks else "."


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.says(r"(?:has|inconsistent) 0 params|without overflow"):  # the comparison got garbage
        yield from start_up_tests(facts)[:1]
    if facts.variant in ("", "unused"):
        yield workaround(
            "Pass find_unused_parameters=True to DistributedDataParallel" + _unused_flag(facts),
            cost="a walk of the graph each step",
        )
        yield fix("Freeze or remove the parameters that do not contribute to the loss.")
    if facts.variant in ("", "twice"):
        yield fix(
            "Checkpoint with use_reentrant=False and find_unused_parameters=False, and call backward once "
            "for each forward."
        )
        yield workaround(
            "Pass static_graph=True to DistributedDataParallel.", cost="the graph must not change"
        )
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
    id=CauseId.MODEL_MISMATCH,
    title="The model breaks DDP's assumptions",
    about="DistributedDataParallel needs the same parameters on every rank, and exactly one gradient for "
    "each of them in each step.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "RuntimeError: DDP expects same model across all ranks, but Rank 1 has 62 params, while rank 0 has "
        "inconsistent 64 params.",
        "RuntimeError: Expected to have finished reduction in the prior iteration before starting a new one.",
        "RuntimeError: Expected to mark a variable ready only once.",
    ),
    cure=Cure.NONE,
)
