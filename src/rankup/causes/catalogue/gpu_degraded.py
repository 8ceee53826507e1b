from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Cure
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    yield workaround("Run without this GPU or node.", cost="another node, or fewer GPUs")
    if facts.variant in ("", "speed"):
        yield fix("If the GPU is hot or held down, have its cooling, power supply and power limit checked.")
    if facts.variant in ("", "link"):
        yield fix("If a link is narrow, down or has errors, have the GPU and its bridge or riser reseated.")
    if facts.variant in ("", "memory"):
        yield fix("After memory errors, drain the node and reset the GPU. If they return, have it replaced.")
    command = "amd-smi metric" if facts.on_amd else "nvidia-smi -q; nvidia-smi nvlink -s; dcgmi diag -r 2"
    yield confirm("On that host, read the GPU's own record.", command=command)


CAUSE = Cause(
    id=CauseId.GPU_DEGRADED,
    title="A GPU works, but is slow or failing",
    about="The GPU is much slower than those of its model in the same job, is held down by heat or its "
    "power supply, has a weak PCIe link or NVLink, or has had memory errors. This is a warning, not a "
    "failure: every rank waits for the slowest, and such a GPU is the likeliest to end a long run.",
    advise=_advise,
    cure=Cure.NODE,
)
