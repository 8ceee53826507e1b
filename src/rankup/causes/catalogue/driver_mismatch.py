from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Cure, Milestone, Rule, Weight
from rankup.causes.nccl_patterns import NOT_FATAL
from rankup.causes.releases import another_release
from rankup.report import Remedy

_BUILT_FOR = "python -c 'import torch; print(torch.__version__, torch.cuda.get_arch_list())'"

_RULES = (
    Rule(
        "driver-too-old",
        "The driver is too old for this build's CUDA runtime, or there is no driver.",
        phrases=(
            "driver version is insufficient",
            "driver on your system is too old",
            "InsufficientDriver",
            "compiled with an unsupported toolchain",
            "UNSUPPORTED_PTX_VERSION",
            "unsatisfied condition: cuda",
            "unsatisfied condition: brand",
            "not supported in the installed CUDA driver",
            "undefined symbol: nvml",
            "Can't find nvmlDevice",
            "driver is older than the minimum",
            "NCCL cannot be captured in a graph",
        ),
        unless=NOT_FATAL,
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "driver-parts-differ",
        "The driver's libraries and its kernel module are of different versions, or it is not loaded.",
        phrases=(
            "Driver/library version mismatch",
            "unsupported display driver / cuda driver",
            "forward compatibility was attempted",
            "SYSTEM_DRIVER_MISMATCH",
            "NVRM: API mismatch",
            "RM has detected an NVML/RM version mismatch",
            "CUDA driver is a stub library",
            "Driver Not Loaded",
            "COMPAT_NOT_SUPPORTED",
            "does not match DSO version",
        ),
        variant="reload",
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "driver-silent",
        "nvidia-smi cannot reach the driver, so its kernel module is not loaded.",
        phrases=("couldn't communicate with the NVIDIA driver",),
        weight=Weight.HINT,  # scripts also run it on machines that need no such driver
        confidence="likely",
        variant="not-loaded",
        survived_by=Milestone.NETWORK,
        explains=(CauseId.INVALID_DEVICE,),
    ),
    Rule(
        "no-kernel-image",
        "This build has no code for this GPU's architecture.",
        phrases=(
            "no kernel image is available",
            "is not compatible with the current PyTorch",
            "invalid device function",
            "NO_BINARY_FOR_GPU",
            "NoBinaryForGpu",
            "NoKernelImageForDevice",
            "device kernel image is invalid",
            "PTX JIT compilation failed",
            "'named symbol not found'",
            "HSA_STATUS_ERROR_INVALID_ISA",
            "for GPU arch :",
        ),
        unless="NVSHMEM INFO",  # it lists the numbers of such errors as it starts
        variant="architecture",
        survived_by=Milestone.PROGRESS,
        foretells=True,
    ),
    Rule(
        "kernel-too-large",
        "NCCL's kernels need more shared memory than this GPU has: this release does not fit it.",
        phrases=("exceeds device/fn maxSharedMem",),
        confidence="likely",
        variant="nccl-build",
        survived_by=Milestone.PROGRESS,
        foretells=True,
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.on_amd and facts.variant == "reload":
        yield fix("Load the amdgpu driver, and give a container /dev/kfd and /dev/dri.")
        yield workaround("Run on another node.", cost="this node's GPUs")
        yield confirm("See whether the driver lists the GPUs.", command=facts.gpu_tools.visible)
        return
    if facts.on_amd:
        yield fix(
            "Install a ROCm, and builds of PyTorch and its extensions, that support this GPU's gfx target."
        )
        if "Instinct" not in facts.gpu:
            yield workaround(
                "Have a Radeon pass for a supported GPU of its generation.",
                HSA_OVERRIDE_GFX_VERSION="<10.3.0 for RDNA 2, 11.0.0 for RDNA 3>",
                cost="AMD does not support it",
            )
        yield workaround(
            "Compile them on this machine.", PYTORCH_ROCM_ARCH="<gfx target>", cost="a long build"
        )
        yield confirm(
            "Compare the GPU's target with the build's.", command=f"rocminfo | grep gfx; {_BUILT_FOR}"
        )
        return
    if facts.says(r"Triton Error.*kernel image is invalid"):
        yield workaround(
            "Triton's own ptxas is for a newer CUDA than the driver. Give it that of an older toolkit, or "
            "update the driver.",
            TRITON_PTXAS_PATH="<toolkit>/bin/ptxas",
            cost="none",
        )
    if facts.variant == "architecture" or (facts.variant == "words" and facts.says(r"\bsm_?\d")):
        yield fix("Install PyTorch, NCCL and any extensions in builds that include this GPU's architecture.")
        yield workaround(
            "Compile them on this machine, for this GPU's compute capability.",
            TORCH_CUDA_ARCH_LIST="<capability>",
            cost="a long build",
        )
    elif facts.variant == "nccl-build":
        yield another_release(facts)
        yield workaround("Run the job on one GPU, or on GPUs of another model.", cost="these GPUs")
    elif facts.variant == "not-loaded":
        yield fix("Install the driver again for the running kernel, as with DKMS, and reboot.")
        yield workaround("Run on another node.", cost="this node's GPUs")
    elif facts.variant == "reload":
        reboot = fix("Reboot: the driver's libraries were updated under the running kernel module.")
        own = workaround("Take CUDA's stubs/ and compat/ directories out of LD_LIBRARY_PATH.", cost="none")
        yield from (own, reboot) if facts.says("compat|stub|display driver") else (reboot, own)
        if facts.says("compat|display driver"):
            yield fix("Update the NVIDIA driver, so that the image needs no compat/ libraries.")
    else:
        yield workaround(
            "Install PyTorch, NCCL and any engine built for a CUDA no newer than nvidia-smi shows.",
            cost="an older CUDA",
        )
        yield fix("Update the NVIDIA driver. In a container, the same message can mean that it has no GPU.")
        yield workaround(
            "Keep the driver, and put the newer CUDA's cuda-compat package first in LD_LIBRARY_PATH.",
            cost="only for data-centre GPUs",
        )
    yield confirm(
        "Compare the driver's CUDA version and the GPU with the build's.",
        command=f"nvidia-smi; {_BUILT_FOR}",
    )


CAUSE = Cause(
    id=CauseId.DRIVER_MISMATCH,
    title="The driver, the CUDA build and the GPU do not fit",
    about="The driver is older than the CUDA runtime needs, its libraries differ from its kernel module, or "
    "the build has no code for this GPU.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "gpu1:20:44 [0] misc/strongstream.cc:100 NCCL WARN Cuda failure 'CUDA driver version is insufficient"
        " for CUDA runtime version'",
        "gpu1:20:44 [0] misc/nvmlwrap.cc:100 NCCL WARN nvmlInit_v2() failed: Driver/library version mismatch",
        "RuntimeError: CUDA error: no kernel image is available for execution on the device",
    ),
    explains=(CauseId.INVALID_DEVICE, CauseId.GPU_VISIBILITY, CauseId.CUDA_ERROR),
    cure=Cure.NODE,
)
