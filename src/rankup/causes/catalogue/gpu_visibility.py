from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant in ("", "hidden-peer"):
        yield workaround(
            "Give each container its own NCCL_HOSTID, never the same on two machines, so that NCCL does not "
            "look for another container's GPUs. NCCL_P2P_DISABLE and NCCL_SHM_DISABLE do not help.",
            NCCL_HOSTID="<unique to this container>",
            command='export NCCL_HOSTID="$(hostname)-$(stat -Lc %i /proc/self/ns/mnt)"',
            cost="traffic between the containers uses the network",
        )
        if facts.platform == "slurm":
            yield fix("Let every task see the node's GPUs: use --gpus-per-node in place of --gpus-per-task.")
        else:
            upgrade = "" if facts.nccl_since(2, 22, 3) else " From 2.22.3, NCCL looks up only its own GPU."
            yield fix(f"Put all of a node's GPUs in one pod or container.{upgrade}")
    if facts.variant in ("", "sysfs"):
        yield workaround(
            "Describe the topology to NCCL in a file.", NCCL_TOPO_FILE="<topology.xml>", cost="none"
        )
        yield fix("Mount the real /sys in the container. Under WSL or a VM, use a current NCCL and driver.")
    if facts.variant == "nvml":
        yield workaround("Restart the container, which may have lost its GPUs.", cost="none")
        yield fix(
            "Give the container NVML and the device nodes (--gpus all, with the 'utility' driver "
            "capability). Under WSL, use a current NCCL and driver."
        )
    yield confirm("In each container, compare the name and the GPUs.", command="hostname; nvidia-smi -L")


CAUSE = Cause(
    id="gpu-visibility",
    title="NCCL cannot see a GPU that it needs",
    about="NCCL looks up the GPUs of its host in NVML and /sys. Containers that share a host name but not "
    "their GPUs, device cgroups, WSL and virtual machines hide some of them.",
    advise=_advise,
)
