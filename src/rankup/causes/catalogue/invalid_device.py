from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Cure, Milestone, Rule, Weight
from rankup.report import Remedy

_RULES = (
    Rule(
        "no-such-gpu",
        "A rank asked for a GPU that it cannot see: there are more ranks than visible GPUs.",
        phrases=(
            "invalid device ordinal",
            "Invalid device id",
            "CUDA_ERROR_INVALID_DEVICE",
            "cudaErrorInvalidDevice:",
            "hipErrorInvalidDevice",
            "device >= 0 && device < num_gpus",
            "but your machine only has",
            "Invalid number of GPUs",
            "exceeds the total number of available GPUs",
            "than the number of available GPUs",
            "but torch.cuda.device_count() is",
            "Invalid device argument",
            "number of accelerators available",
            "invalid device index",
            "DP adjusted local rank",
            "'visible_device_list' listed an invalid",
            "is less than total desired GPUs",
            "is true but only found",
            "contains more devices than ROCR_VISIBLE_DEVICES",
        ),
        unless=r"p2p\.c[cu]|nvls\.cc|DeviceFunction|DevicePointer|is False|driver error",
    ),
    Rule(
        "no-such-generator",
        "A rank asked for a GPU that it cannot see: there are more ranks than visible GPUs.",
        phrases=("tuple index out of range",),
        during=r"cuda\.default_generators\[",
        confidence="likely",
    ),
    Rule(
        "ray-has-no-room",
        "Ray keeps waiting for the GPUs that the job asks for: the cluster does not have so many free.",
        phrases=("Waiting for creating a placement group", "No available node types can fulfill resource"),
        unless=r"resource requests? \{[^}]*'node:",
        weight=Weight.HINT,
        confidence="likely",
        survived_by=Milestone.NETWORK,
        variant="ray",
    ),
    Rule(
        "ray-gave-no-room",
        "Ray could not place the job's workers: the cluster does not have so many GPUs free.",
        phrases=(
            "Cannot provide a placement group",
            "Not enough resources to allocate",
            "is not schedulable:",
        ),
        confidence="likely",
        variant="ray",
    ),
    Rule(
        "no-gpu",
        "No GPU is visible to the job.",
        phrases=(
            "no GPUs found",
            "no CUDA-capable device is detected",
            "CUDA_ERROR_NO_DEVICE",
            "cudaErrorNoDevice",
            "no ROCm-capable device",
            "Found no NVIDIA driver",
            "no supported gpu backend found",
            "hipErrorNoDevice",
            "but torch.cuda.is_available() is False",
            "Failed to infer device type",
            "No accelerator (CUDA",
            "0 active drivers",
            "Tensile host: No devices found",
            "ROCk module is NOT loaded",
            "Unable to open /dev/kfd",
        ),
        unless=r"cuInit|cuda_driver\.cc|RaySystemError",  # that is a GPU's tensor, returned to the driver
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "torch-sees-no-gpu",
        "No GPU is visible to the job.",
        phrases=("GPUs are available",),
        pattern="No (?:CUDA|HIP) GPUs",
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "gpu-busy",
        "The GPU is unavailable: another process holds it in exclusive mode, or it needs a reset.",
        phrases=(
            "busy or unavailable",
            "DevicesUnavailable",
            "CUDA_ERROR_DEVICE_UNAVAILABLE",
            "exclusive-thread device already in use",
        ),
        variant="busy",
    ),
    Rule(
        "cuda-not-starting",
        "CUDA could not start, so the job has no GPU.",
        phrases=(
            "CUDA unknown error",
            "CUDA driver initialization failed",
            "Torch not compiled with CUDA",
            "has no attribute '_cuda_setDevice'",
        ),
        confidence="possible",
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "bound-elsewhere",
        "The process group is bound to one GPU, and was given a tensor on another.",
        phrases=("but an operation was issued on", "but found tensor on", "but this process group is bound"),
        pattern=r"bound to|Expected tensor on cuda:\d+ but found tensor on cuda",
        variant="bound",
    ),
)
_CANNOT_START = r"CUDA unknown error|driver initialization failed|GetDeviceCount.*Error (?:304|500|999)"


def _advise(facts: Facts) -> Iterator[Remedy]:
    of_ray = "in the (?:placement group|cluster)|total desired GPUs|on the driver node|Current node has no"
    if facts.variant == "ray" or facts.says(of_ray):
        yield fix(
            "Join more nodes to the Ray cluster, or free its GPUs, which an earlier job's placement group "
            "may hold. If the request names a node ('node:ADDRESS'), Ray must know it by that address: for "
            "vLLM, set VLLM_HOST_IP on each node."
        )
        yield workaround("Ask for no more GPUs than the cluster has free.", cost="fewer GPUs")
        yield confirm("See the cluster's nodes and free GPUs.", command="ray status; ray list nodes")
        return
    if facts.variant == "busy":
        yield fix(
            "End the process that holds the GPU, or leave exclusive mode.",
            command=facts.gpu_tools.users if facts.on_amd else "sudo nvidia-smi -c DEFAULT",
        )
    elif facts.says("ROCR_VISIBLE_DEVICES"):
        yield fix(
            "Unset ROCR_VISIBLE_DEVICES, or number HIP_VISIBLE_DEVICES from 0 among those that it leaves."
        )
    elif facts.variant == "bound":
        yield fix(
            "Call torch.cuda.set_device(int(os.environ['LOCAL_RANK'])) before init_process_group, or pass it "
            "device_id, and keep the tensors of its collectives on that GPU."
        )
    elif facts.says("not compiled with CUDA|no attribute '_cuda_setDevice"):
        yield fix(
            "This PyTorch is a build without CUDA. Install the build for your GPU. On another kind of "
            "accelerator, replace the 'cuda' that is hard-coded in the script."
        )
    elif facts.says("could not select device driver|runtime name"):
        yield fix(
            "Install the NVIDIA Container Toolkit, and have Docker use it.",
            command="sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl restart docker",
        )
    elif facts.says(_CANNOT_START) and not facts.on_amd:
        yield fix(
            "Reload the driver's UVM module, or reboot. A container needs /dev/nvidia-uvm too, and a "
            "Container Toolkit that knows this driver.",
            command="sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm",
        )
    else:
        if facts.launcher == "ray":
            yield fix(
                "Ray shows a task or an actor only the GPUs that it asked for, numbered from 0. Give it "
                "num_gpus, and do not pick a GPU by rank. Or let it see them all, with "
                f"RAY_EXPERIMENTAL_NOSET_{'HIP' if facts.on_amd else 'CUDA'}_VISIBLE_DEVICES=1."
            )
        elif facts.serves and facts.says("ordinal|number of|out of bounds"):
            yield fix(
                "Lower the engine's parallel sizes until their product is the number of GPUs that it sees."
            )
        request = {
            "docker": " Start the container with --gpus all.",
            "kubernetes": " Request them with the limit nvidia.com/gpu.",
            "slurm": " Request them with --gpus-per-node; --gpus-per-task shows each task only GPU 0.",
        }.get(facts.platform, "")
        pick = "" if facts.serves else ", and pick it by LOCAL_RANK, not by RANK"
        if facts.on_amd and facts.platform != "slurm":
            request = " A container needs /dev/kfd and /dev/dri, and its user the video and render groups."
        yield fix(f"Make a GPU visible for every rank{pick}.{request}")
    yield workaround(
        "Start only as many ranks as there are free GPUs.",
        command=facts.torchrun(f"--nproc-per-node {facts.gpus or 'gpu'}"),
        cost="fewer GPUs",
    )
    yield confirm("Count the GPUs that a rank sees.", command=facts.gpu_tools.visible)


CAUSE = Cause(
    id=CauseId.INVALID_DEVICE,
    title="A rank has no GPU to use",
    about="A rank asked for a GPU that it cannot have: there are more ranks than visible GPUs, none is "
    "visible, or another process holds it in exclusive mode.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "RuntimeError: CUDA error: invalid device ordinal",
        "INFO Waiting for creating a placement group of specs for 30 seconds. specs=[{'GPU': 1.0}]",
        "ValueError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!",
    ),
    cure=Cure.NONE,
    beyond_repair=True,
)
