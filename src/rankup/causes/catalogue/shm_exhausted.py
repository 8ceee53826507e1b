from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, for_platform, workaround
from rankup.causes.model import Cause, Milestone, Rule, Weight
from rankup.causes.nccl_patterns import NOT_FATAL
from rankup.report import Remedy

_NOT_REGISTERED = (
    r"(?:shmutils\.cc|shm\.h):.{0,60}WARN Cuda failure.{0,8}'(?:invalid argument|OS call failed)"
)

_RULES = (
    Rule(
        "nccl-segment",
        "NCCL could not create a shared memory segment: /dev/shm is full or too small.",
        phrases=(
            "failed to extend",
            "Error while creating shared memory segment",
            "Unable to allocate shared memory (",
            "failed to create shared memory file",
            "posix_fallocate failed",
        ),
        pattern="shm|shared memory|posix_fallocate",
        unless="Too many open|torch_",
    ),
    Rule(
        "nccl-attach",
        "A rank could not open another's shared memory segment: they do not share /dev/shm, or it was "
        "emptied.",
        phrases=(
            "Error while attaching to shared memory",
            "shm_open failed",
            "Call to shm_open",
            "/dev/shm/nccl-",
            "could not unlink the shared memory file",
        ),
        pattern="attaching|shm_open|No such file|could not unlink|Could not (?:open|map)",
        unless=f"{NOT_FATAL}|Too many open|unlink shared memory",
        confidence="likely",
        variant="not-shared",
    ),
    Rule(
        "nccl-register",
        "CUDA refused to register NCCL's shared memory, as it does when /dev/shm has no room for it.",
        phrases=("shmutils.cc", "shm.h:"),
        pattern=_NOT_REGISTERED,
        confidence="likely",
    ),
    Rule(
        "nccl-host-memory",
        "CUDA failed while NCCL was setting up host memory to share between ranks. The GPU's own memory and "
        "the job's kernels are not involved.",
        phrases=("shmutils.cc", "shm.h:", "transport/shm.cc", "(ncclCuMemHostAlloc"),
        pattern=r"WARN (?:Cuda|HIP) failure|INFO \S+ (?:\(\w+\) )?-> 1",
        unless=_NOT_REGISTERED,
        during=r"WARN (?:Cuda|HIP) failure(?!.{0,40}(?:ECC|assert|launch fail|peer access))",
        confidence="likely",
        variant="cumem-host",
        explains=(CauseId.GPU_OOM, CauseId.CUDA_ERROR),
    ),
    Rule(
        "loader-shm",
        "PyTorch could not put a tensor in shared memory: /dev/shm is full or too small.",
        phrases=(
            "insufficient shared memory",
            "out of shared memory",
            "unable to write to file </torch",
            "unable to allocate shared memory(shm)",
            "unable to resize file </torch",
            "unable to mmap",
            "unable to open shared memory object",
        ),
        unless=r"Too many open|\(24\)|read-write mode$|from file <(?!/torch|filename not)|GEMM",
        variant="loader",
    ),
    Rule(
        "shm-no-space",
        "/dev/shm is full.",
        phrases=("No space left on device", "not enough space"),
        during="/dev/shm|shared.memory|SemLock|_share_f|shm_open|vader_segment",
    ),
    Rule(
        "bus-error",
        "A process died of a bus error, which is what touching a full /dev/shm looks like.",
        phrases=(
            "Bus error",
            "SIGBUS",
            "exitcode: -7",
            "return code = -7",
            "exit code 135",
            "exit code -7",
            "with signal 7",
        ),
        unless="PCIe|handlers? for",
        weight=Weight.SYMPTOM,
        confidence="likely",
    ),
    Rule(
        "shm-trace",
        "NCCL failed while it was setting up shared memory; the line with the reason is missing.",
        phrases=("INFO transport/shm.c", "INFO include/shm.h", "INFO misc/shmutils.cc"),
        pattern=r":\d+ (?:\(\w+\) )?-> [12]",
        weight=Weight.HINT,
        confidence="possible",
        survived_by=Milestone.READY,
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    gib = max(8, -(-2 * (facts.size or 0) // 2**30))
    if facts.variant == "cumem-host" and facts.nccl_since(2, 24):
        yield workaround(
            "Use /dev/shm in place of cuMem host memory.", NCCL_CUMEM_HOST_ENABLE="0", cost="none"
        )
        yield fix("Allow NUMA calls in the container (--cap-add SYS_NICE), and use a current NCCL.")
    if facts.says("unable to mmap.*Cannot allocate memory"):  # mapping a file takes none of its space
        yield fix(
            "Each shared tensor is one mapping, and a process may have only so many. Clone those that it "
            "keeps from the workers, or raise the limit, and any ulimit -v.",
            command="sudo sysctl vm.max_map_count=1048576",
        )
    if facts.variant == "not-shared" or facts.says("unlink"):
        yield fix(
            "Give all ranks on a host one /dev/shm (--ipc=host, or one pod), and keep other programs from "
            "emptying it: set RemoveIPC=no in logind.conf."
        )
    else:
        yield for_platform(
            facts,
            docker=fix(
                "Enlarge /dev/shm: Docker gives 64 MB, unless it gets --shm-size or --ipc=host.",
                command=f"docker run --shm-size={gib}g ...",
            ),
            kubernetes=fix(
                f"In Kubernetes, mount emptyDir: {{medium: Memory, sizeLimit: {gib}Gi}} at /dev/shm."
            ),
            slurm=fix(
                "On a host, remove what dead jobs left in /dev/shm, or enlarge it.",
                command=f"sudo mount -o remount,size={gib}G /dev/shm",
            ),
        )
    of_a_loader = facts.variant == "loader" or facts.says("DataLoader")
    if of_a_loader and not facts.serves:
        yield workaround("Give the DataLoader num_workers=0.", cost="loading no longer overlaps training")
    elif not of_a_loader and facts.backend in ("", "nccl"):
        yield workaround(
            "Keep NCCL out of shared memory.",
            NCCL_SHM_DISABLE="1",
            cost="GPUs without P2P talk through the network stack, which is slower",
        )
    yield confirm("Look at it from inside the job's container.", command="df -h /dev/shm")


CAUSE = Cause(
    id=CauseId.SHM_EXHAUSTED,
    title="Shared memory is too small, or not shared",
    about="NCCL needs about 10 MB of /dev/shm for each connection and channel, and DataLoader workers pass "
    "every batch through it. Containers get 64 MB by default. A full /dev/shm may show only as a bus error.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "gpu1:20:44 [0] os/linux.cc:100 NCCL WARN Error: failed to extend /dev/shm/nccl-k3Zq1b to 9637892 "
        "bytes, error: No space left on device (28)",
        "gpu1:20:44 [0] os/linux.cc:100 NCCL WARN Error while attaching to shared memory segment "
        "/dev/shm/nccl-k3Zq1b (size 9637888)",
        "gpu1:20:44 [0] misc/shmutils.cc:100 NCCL WARN Cuda failure 'invalid argument'",
    ),
    explains=(CauseId.PROCESS_CRASHED, CauseId.P2P_UNSUPPORTED, CauseId.DISK_FULL, CauseId.HOST_OOM),
)
