from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    yield fix(
        "Use one environment on every node, with the NCCL that PyTorch was built for. Reinstalling torch "
        "brings it back."
    )
    yield workaround(
        "Take other copies of NCCL and CUDA out of LD_LIBRARY_PATH and LD_PRELOAD, or preload the right one.",
        command="LD_PRELOAD=<path of libnccl.so.2> ...",
        cost="none",
    )
    yield confirm(
        "On every node, see which library loads.",
        command="LD_DEBUG=libs python -c 'import torch' 2>&1 | grep 'init.*nccl'; pip list | grep -i nccl",
    )


CAUSE = Cause(
    id="library-mismatch",
    title="NCCL is missing, or its versions differ",
    about="Ranks loaded different NCCL releases, which cannot talk to each other, or the library that loaded "
    "is not the one that the framework was built against.",
    advise=_advise,
)
