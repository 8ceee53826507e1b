from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, for_platform, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    gib = max(8, -(-2 * (facts.size or 0) // 2**30))
    if facts.variant == "cumem-host":
        yield workaround(
            "Use /dev/shm in place of cuMem host memory.", NCCL_CUMEM_HOST_ENABLE="0", cost="none"
        )
        yield fix("Allow NUMA calls in the container (--cap-add SYS_NICE), or use NCCL 2.26.3 or later.")
    elif facts.variant == "not-shared":
        yield fix(
            "Give all ranks on a host one /dev/shm (--ipc=host, or one pod), and keep other programs from "
            "emptying it: set RemoveIPC=no in logind.conf."
        )
    else:
        yield from for_platform(
            facts,
            docker=fix("Enlarge /dev/shm: Docker gives 64 MB.", command=f"docker run --shm-size={gib}g ..."),
            kubernetes=fix(
                f"In Kubernetes, mount emptyDir: {{medium: Memory, sizeLimit: {gib}Gi}} at /dev/shm."
            ),
            slurm=fix(
                "On a host, remove what dead jobs left in /dev/shm, or enlarge it.",
                command=f"sudo mount -o remount,size={gib}G /dev/shm",
            ),
        )
    if facts.variant == "loader":
        yield workaround("Give the DataLoader num_workers=0.", cost="loading no longer overlaps training")
    elif facts.backend in ("", "nccl"):
        yield workaround(
            "Keep NCCL out of shared memory.",
            NCCL_SHM_DISABLE="1",
            cost="GPUs without P2P talk through the network stack, which is slower",
        )
    yield confirm("Look at it from inside the job's container.", command="df -h /dev/shm")


CAUSE = Cause(
    id="shm-exhausted",
    title="Shared memory is too small, or not shared",
    about="NCCL needs about 10 MB of /dev/shm for each connection and channel, and DataLoader workers pass "
    "every batch through it. Containers get 64 MB by default. A full /dev/shm may show only as a bus error.",
    advise=_advise,
)
