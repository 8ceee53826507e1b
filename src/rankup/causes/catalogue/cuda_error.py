from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    yield confirm(
        "CUDA reports errors late, often inside NCCL. Run kernels one by one to get the true line.",
        CUDA_LAUNCH_BLOCKING="1",
    )
    yield fix(
        "Mend the kernel's input: most often an index, label or token id beyond a table's size. If it "
        "always strikes the same GPU, test that GPU."
    )
    yield workaround(
        "Turn custom and fused kernels off, or skip the batch that fails.", cost="speed, or some data"
    )


CAUSE = Cause(
    id="cuda-error",
    title="One of the job's CUDA kernels failed",
    about="A kernel read or wrote out of bounds, or hit an assertion. Every later CUDA call in the process "
    "fails too, so the error often surfaces in NCCL or its watchdog, which are innocent.",
    advise=_advise,
)
