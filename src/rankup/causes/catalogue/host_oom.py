from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Milestone, Rule, Weight
from rankup.causes.nccl_patterns import NOT_FATAL
from rankup.causes.shell import UNIT_OF_A_JOB, ended_by
from rankup.report import Remedy

# A script says that it ends its own helper, and its shell then reports that.
_ANNOUNCED = (
    r"(?:\b(?:pkill|kill -9)\b|(?:stopping|killing|terminating|cleaning up)\b.{0,30}"
    r"(?:\bprocess|server|vllm|sglang))[\s\S]*\n(?:.*\d\s)?Killed\b.*$"
)

_RULES = (
    Rule(
        "oom-killer",
        "The host ran out of memory, and a process was killed for it.",
        phrases=(
            "oom-kill",
            "oom_kill",
            "Out of memory: Kill",
            "OOMKilled",
            "out-of-memory handler",
            "Exceeded job memory limit",
            "exceeded memory limit",
            "node running low on memory",
            "killed due to memory pressure",
            "OUT_OF_MEMORY",
            ": Out Of Memory",
            "TERM_MEMLIMIT",
            "kb exceeded limit",
            "RayOutOfMemoryError",
        ),
        pattern=r"oom.?kill|memory: Kill|handler|memory limit|on memory|pressure|\bOUT_OF_MEMORY\b|"
        r"tasks? [\d,-]+: Out Of|TERM_MEM|RayOut|killed: v?mem",
        unless=r"OOMKilled\W+false|oom.kill(?:.disable)?(?:\s0|\W*$)|at some point",  # a full page cache
    ),
    Rule(
        "unit-out-of-memory",
        "The host or the unit ran out of memory, and one of the unit's processes was killed for it.",
        phrases=("unit has been killed by the OOM killer", "systemd-oomd killed"),
        pattern=UNIT_OF_A_JOB,
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "allocation-failed",
        "The host had no memory left for an allocation.",
        phrases=(
            "DefaultCPUAllocator",
            "MemoryError",
            "std::bad_alloc",
            "Cannot allocate memory",
            "Failed to malloc",
            "paging file is too small",
            "OUT_OF_HOST_MEMORY",
            "Not enough host memory",
            "exceeds resident system memory",
        ),
        pattern="allocate memory|not enough memory|(?<!OutOf)MemoryError(?::|$)|bad_alloc|"
        "Failed to malloc|paging file|HOST.MEMORY|resident",
        unless=f"{NOT_FATAL}|ibv_|NET/|OFI|rmm|CUDA|UCX|fi_|mlx|shm|register|create [QC][PQ]|"
        "static TLS|mmap|for request",
        confidence="likely",
    ),
    Rule(
        "sigkill",
        "A process was killed with SIGKILL and left no error. The kernel does that when the host runs "
        "out of memory.",
        phrases=(
            "SIGKILL",
            "return code = -9",
            "exit code -9",
            "exit code 137",
            "terminated with code -9",
            "exit code: 137",
            "exit status 137",
            "signal 9",
            "Killed",
            "exitcode: -9",
            "exitcode  : -9",
        ),
        pattern=r"(?:signal|with|by|received) ?\W?(?:Signals\.)?SIGKILL|\(SIGKILL\)|(?:code|"
        r"status)\W{0,4}(?:-9|137)\b|signal 9\b|signal: Killed|" + ended_by("Killed"),
        during=rf"^(?![\s\S]*(?:sigquit|{_ANNOUNCED}))",  # SGLang kills its own processes after a failure
        unless="closing signal|forcefully exiting|Sending|OOM killer due to|potential root",
        weight=Weight.SYMPTOM,
        confidence="likely",
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.shows(r"\b(?:ninja|nvcc|cicc|cc1plus)\b"):
        yield fix("The compiler took the memory. Compile fewer files at once.", MAX_JOBS="2")
    elif facts.shows(r"os\.fork\(\)|_fork_exec"):
        yield fix(
            "The kernel refused to fork so large a process. Start the child with 'spawn' or 'forkserver', "
            "or allow it with vm.overcommit_memory=1."
        )
    elif facts.says("Not enough host memory"):
        yield fix("Make the engine's cache in host memory smaller: --hicache-ratio or --hicache-size.")
    elif facts.shows("full_state_dict|FULL_STATE_DICT|save_pretrained|Saving model"):
        yield fix("One rank gathered the whole model to save it. Save a sharded checkpoint.")
    limit = {
        "docker": "docker run --memory",
        "kubernetes": "the pod's resources.limits.memory",
        "slurm": "#SBATCH --mem; 0 asks for the whole node",
    }.get(facts.platform, "the container's or the scheduler's limit")
    yield fix(
        f"Give the job more RAM ({limit}), or stop every rank from holding its own copy of the model and "
        "the data."
    )
    if facts.says("low on memory|memory pressure"):
        yield workaround(
            "Ray's memory monitor killed it, before the host was full. Let it wait for longer.",
            RAY_memory_usage_threshold="0.99",
            cost="the kernel may kill it instead",
        )
    fewer = "compile jobs (MAX_JOBS)" if facts.serves else "DataLoader workers, smaller batches"
    yield workaround(
        f"Use fewer {fewer}, fewer ranks on each node, or less offloading to the CPU; or add swap.",
        cost="speed",
    )
    commands = {
        "slurm": "sacct -j <job> -o JobID,State,MaxRSS,ReqMem",
        "kubernetes": "kubectl describe pod <pod> | grep -i oom",
    }
    command = commands.get(facts.platform, "sudo dmesg -T | grep -iE 'out of memory|oom-kill'")
    yield confirm("Check that it was killed for memory.", command=command)


CAUSE = Cause(
    id=CauseId.HOST_OOM,
    title="The host ran out of memory",
    about="The kernel or the scheduler killed a rank for using too much RAM. The rank cannot report it, so "
    "often the only trace is SIGKILL (exit code -9 or 137).",
    advise=_advise,
    rules=_RULES,
    examples=(
        "slurmstepd: error: Detected 1 oom_kill event in StepId=8812.0. Some of the step tasks have been OOM"
        " Killed.",
        "RuntimeError: [enforce fail at alloc_cpu.cpp:117] DefaultCPUAllocator: can't allocate memory: you "
        "tried to allocate 68719476736 bytes.",
        "E0301 10:00:02.000000 77 api.py:869] failed (exitcode: -9) local_rank: 1 (pid: 81) of binary: "
        "python",
    ),
    explains=(CauseId.JOB_KILLED, CauseId.PROCESS_CRASHED),
    ends_one_process=True,
)
