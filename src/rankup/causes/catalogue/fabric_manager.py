from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Cure, Milestone, Rule, Weight
from rankup.causes.nccl_patterns import NOT_FATAL, NOT_OF_THE_TRANSPORT
from rankup.report import Remedy

_RULES = (
    Rule(
        "fabric-not-ready",
        "CUDA cannot start because the NVSwitch fabric manager is not running, or not ready.",
        phrases=("system not yet initialized", "SYSTEM_NOT_READY", "cudaErrorSystemNotReady", "Error 802:"),
        variant="not-running",
    ),
    Rule(
        "service-failed",
        "The fabric manager's own log reports a failure.",
        phrases=(
            "aborting fabric manager",
            "detected NVSwitch fatal error",
            "failed to find the GPU handle",
            "fabric manager NVIDIA GPU driver interface version",
        ),
        confidence="likely",
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "nvls-bind",
        "NCCL could not bind NVLS multicast memory, which needs a healthy fabric manager.",
        phrases=("Failed to bind NVLink SHARP", "error in the Fabric Manager"),
        unless=f"{NOT_FATAL}|ECC",
        confidence="likely",
        # The memory that a bind can run out of is the switch's.
        explains=(CauseId.GPU_OOM, CauseId.CUDA_ERROR),
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "nvls-setup",
        "NCCL could not set up NVLS multicast memory, which needs a healthy fabric manager.",
        phrases=("nvls.cc", "transport/multicast.cc"),
        pattern="Cuda failure",
        unless=f"{NOT_FATAL}|{NOT_OF_THE_TRANSPORT}",
        confidence="likely",
        explains=(CauseId.CUDA_ERROR,),
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "imex",
        "Multi-node NVLink is present, but its IMEX service does not work.",
        phrases=(
            "is available but not working",
            "is available but not supported",
            "IMEX channel configuration",
            "IMEX configuration",
        ),
        pattern="MNNVL|IMEX",
        variant="imex",
    ),
    Rule(
        "nvls-trace",
        "NCCL failed while it was setting up NVLS; the line with the reason is missing.",
        phrases=("INFO transport/nvls.cc",),
        pattern=r":\d+ (?:\(\w+\) )?-> 1",
        weight=Weight.HINT,
        confidence="possible",
        survived_by=Milestone.READY,
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant == "imex":
        yield workaround("Turn multi-node NVLink off.", NCCL_MNNVL_ENABLE="0", cost="nodes use the network")
        yield fix("Run nvidia-imex on every node, and give the job an IMEX channel.")
        yield confirm(
            "Every node should be connected, and the job should see a channel.",
            command="nvidia-imex-ctl -N; ls /dev/nvidia-caps-imex-channels",
        )
        return
    service = fix(
        "Run the fabric manager of exactly the driver's version. After restarting it, reset the GPUs.",
        command="sudo systemctl enable --now nvidia-fabricmanager",
    )
    if facts.variant == "not-running":
        yield service
        yield workaround("Run on another node: CUDA cannot start on this one.", cost="this node's GPUs")
    else:
        yield workaround(
            "Turn NVLink SHARP (NVLS) off.",
            NCCL_NVLS_ENABLE="0",
            cost="somewhat slower all-reduce; NVLink stays",
        )
        yield service
    yield confirm(
        "The fabric's state should be 'Completed'.",
        command="systemctl status nvidia-fabricmanager; nvidia-smi -q | grep -A 2 Fabric",
    )


CAUSE = Cause(
    id=CauseId.FABRIC_MANAGER,
    title="The NVSwitch fabric is not ready",
    about="Machines with NVSwitch need the fabric manager service. Without it CUDA does not start (error "
    "802); when it was restarted without a reset of the GPUs, NCCL cannot set up NVLS multicast memory.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized",
        "gpu1:20:44 [0] transport/nvls.cc:100 NCCL WARN Failed to bind NVLink SHARP (NVLS) Multicast memory "
        "of size 2097152 : CUDA error 1 'invalid argument'.",
        "gpu1:20:44 [0] transport/nvls.cc:100 NCCL WARN Cuda failure 1 'invalid argument'",
    ),
    explains=(CauseId.INVALID_DEVICE, CauseId.P2P_UNSUPPORTED),
    cure=Cure.NODE,
)
