from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    yield confirm("Have Python print where each thread stands when it crashes.", PYTHONFAULTHANDLER="1")
    if facts.variant == "illegal-instruction":
        yield fix(
            "Install builds that suit this CPU: one library uses instructions, such as AVX, that it lacks."
        )
    else:
        yield fix(
            "Rebuild compiled extensions for this PyTorch and CUDA, and update the library that crashes."
        )
    yield workaround("Turn compiled extensions and DataLoader workers off, one by one.", cost="speed")


CAUSE = Cause(
    id="process-crashed",
    title="A process crashed",
    about="A rank died of a segmentation fault, an abort or an illegal instruction, and nothing in the log is "
    "more specific. The fault is in native code, often a library built for another version.",
    advise=_advise,
)
