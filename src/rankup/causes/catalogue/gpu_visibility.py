from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Cure, Milestone, Rule, Weight
from rankup.causes.nccl_patterns import NOT_FATAL
from rankup.report import Remedy

# NCCL discards the result of these calls.
_OPTIONAL_QUERY = "GetGpuFabricInfo|GetNvLinkState"

_RULES = (
    Rule(
        "nvml-lookup",
        "NCCL looked up a GPU of this host that NVML hides from it. Containers that share a host name "
        "but not their GPUs do this.",
        phrases=("nvmlDeviceGetHandleByPciBusId",),
        pattern="fail|error",
        unless=f"{NOT_FATAL}|GPU is lost",
        variant="hidden-peer",
        survived_by=Milestone.READY,
    ),
    Rule(
        "nvml-call",
        "NVML, through which NCCL finds the GPUs, is missing or cannot see them.",
        phrases=(
            "nvmlInit",
            "nvmlDeviceGet",
            "Failed to open libnvidia-ml",
            "Failed to initialize NVML",
            "NVML failure",
            "NVMLError_",
            "NVML Shared Library Not Found",
            "nvmlDeviceSet",
        ),
        pattern="fail|NVMLError|not found",
        unless=f"{NOT_FATAL}|{_OPTIONAL_QUERY}|version mismatch|GPU is lost|ByPciBusId|undefined symbol|"
        "Driver Not Loaded|DriverNotLoaded|INTERNAL ASSERT|LibRmVersion",
        confidence="likely",
        variant="nvml",
        survived_by=Milestone.READY,
    ),
    Rule(
        "nvml-in-torch",
        "PyTorch asked NVML about a GPU's fabric, and NVML is missing or cannot see that GPU.",
        phrases=("NVML_SUCCESS ==",),
        pattern="PeerToPeerAccess",
        confidence="likely",
        variant="nvml",
    ),
    Rule(
        "sysfs-path",
        "NCCL cannot find a GPU under /sys, as happens in WSL, some containers and virtual machines.",
        phrases=("Could not find real path of",),
        unless=f"{NOT_FATAL}|/sys/class/(?:net|infiniband)",
        variant="sysfs",
        survived_by=Milestone.READY,
    ),
    Rule(
        "topology",
        "NCCL cannot make sense of the machine's topology, which a container or virtual machine shows "
        "only in part.",
        phrases=(
            "could not find CPU close to GPU",
            "Could not find local GPU with rank",
            "Could not find any local path from gpu",
            "could not find DEV for GPU",
            "Add NVLink error",
            "XML Import Channel",
            "Could not find node of type",
            "Failed to find reverse path",
            "Attribute busid of node",
            "not found in the list of system hostHashes",
            "unable to find GPU/CPU for rank",
            "too many XML nodes",
            "Could not find intermediate GPU",
            "XML Parse",
        ),
        unless=NOT_FATAL,
        confidence="likely",
        variant="sysfs",
        survived_by=Milestone.READY,
    ),
    Rule(
        "topology-trace",
        "NCCL failed while it was reading the machine's topology; the line with the reason is missing.",
        phrases=("INFO graph/xml.cc",),
        pattern=r":\d+ (?:\(\w+\) )?-> [23]",
        weight=Weight.HINT,
        confidence="possible",
        variant="sysfs",
        survived_by=Milestone.READY,
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant in ("", "hidden-peer"):
        if facts.platform == "slurm":
            yield fix("Let every task see the node's GPUs: use --gpus-per-node in place of --gpus-per-task.")
        yield workaround(
            "Give each container its own NCCL_HOSTID, such as its pod's name, so that NCCL does not look for "
            "another's GPUs. Never use one id on two machines. NCCL_P2P_DISABLE does not help.",
            NCCL_HOSTID="<unique to this container>",
            command='echo "$(hostname)-$(stat -Lc %i /proc/self/ns/mnt)"  # prints such an id',
            cost="traffic between the containers uses the network",
        )
        if facts.platform != "slurm":
            upgrade = "" if facts.nccl_since(2, 22, 3) else " From 2.22.3, NCCL looks up only its own GPU."
            slurm = (
                "" if facts.platform else " Under Slurm, ask for --gpus-per-node, and bind none to a task."
            )
            yield fix(f"Put all of a node's GPUs in one pod or container.{slurm}{upgrade}")
    if facts.variant in ("", "sysfs"):
        yield workaround(
            "Describe the topology to NCCL in a file.", NCCL_TOPO_FILE="<topology.xml>", cost="none"
        )
        yield fix("Mount the real /sys in the container. Under WSL or a VM, use a current NCCL and driver.")
    if facts.variant == "nvml":
        if facts.says("NVMLError_(?:NotSupported|NoPermission)"):
            yield fix(
                "NVML does not answer that for MIG instances, under WSL or where the GPU shares the host's "
                "memory. Upgrade the package that asks, or give it a whole GPU."
            )
        yield workaround("Restart the container, which may have lost its GPUs.", cost="none")
        yield fix(
            "Give the container NVML and the device nodes (--gpus all, with the 'utility' driver "
            "capability). Under WSL, use a current NCCL and driver."
        )
    yield confirm(
        "In each container, compare the name and the GPUs.", command=f"hostname; {facts.gpu_tools.visible}"
    )


CAUSE = Cause(
    id=CauseId.GPU_VISIBILITY,
    title="NCCL cannot see a GPU that it needs",
    about="NCCL looks up the GPUs of its host in NVML and /sys. Containers that share a host name but not "
    "their GPUs, device cgroups, WSL and virtual machines hide some of them.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "gpu1:20:44 [0] misc/nvmlwrap.cc:100 NCCL WARN nvmlDeviceGetHandleByPciBusId() failed: Not Found",
        "gpu1:20:44 [0] misc/nvmlwrap.cc:100 NCCL WARN nvmlInit_v2() failed: Unknown Error",
        "RuntimeError: NVML_SUCCESS == DriverAPI::get()->nvmlInit_v2_() INTERNAL ASSERT FAILED at "
        '"c10/cuda/PeerToPeerAccess.cpp":83',
    ),
    explains=(CauseId.INVALID_DEVICE,),
    cure=Cure.NODE,
)
