from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant == "architecture":
        yield fix("Install PyTorch, NCCL and any extensions in builds that include this GPU's architecture.")
        yield workaround("Build them here.", TORCH_CUDA_ARCH_LIST="<capability>", cost="a long build")
    elif facts.variant == "reload":
        yield fix("Reboot: the driver's libraries were updated under the running kernel module.")
        yield workaround("Take stub and compat folders out of LD_LIBRARY_PATH.", cost="none")
    else:
        yield fix("Update the NVIDIA driver. In a container, the same message can mean that it has no GPU.")
        yield workaround(
            "Install PyTorch and NCCL built for a CUDA no newer than the one that nvidia-smi shows.",
            cost="an older CUDA",
        )
    yield confirm(
        "Compare the driver's CUDA version and the GPU with the build's.",
        command="nvidia-smi; python -c 'import torch; print(torch.version.cuda, torch.cuda.get_arch_list())'",
    )


CAUSE = Cause(
    id="driver-mismatch",
    title="The driver, the CUDA build and the GPU do not fit",
    about="The driver is older than the CUDA runtime needs, its libraries differ from its kernel module, or "
    "the build has no code for this GPU.",
    advise=_advise,
)
