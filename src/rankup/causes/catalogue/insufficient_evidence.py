from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes import exceptions, refusals
from rankup.causes.advice import (
    Facts,
    confirm,
    fix,
    start_up_tests,
    without_expandable_segments,
    workaround,
)
from rankup.causes.engines import after_its_death, without_custom_kernels, without_options
from rankup.causes.libraries import another_release_of_it, another_stack, without_the_part
from rankup.causes.model import Cause, Milestone, Rule, Weight
from rankup.causes.nccl_errors import for_nccl_error
from rankup.causes.nccl_patterns import NOT_FATAL
from rankup.causes.shell import UNIT_OF_A_JOB
from rankup.report import Remedy

UNKNOWN_WARNINGS = (
    Rule(
        "unknown-warning",
        "NCCL reported an error that points to no known cause.",
        phrases=("NCCL WARN",),
        weight=Weight.ABORT,
        survived_by=Milestone.NETWORK,
    ),
    Rule(
        "nvshmem-warning",
        "NVSHMEM reported an error that points to no known cause.",
        phrases=(": non-zero status: ", ": NULL value ", "nvshmem initialization failed"),
        pattern=r"\.(?:cpp|cu|c|h):(?:\w+:)?\d+: ",
        weight=Weight.ABORT,
        variant="nvshmem",
        survived_by=Milestone.PROGRESS,
    ),
)
ENGINE_GONE = Rule(
    "engine-gone",
    "The engine's process has ended, and its own error is not in this log.",
    phrases=("died unexpectedly",),
    pattern="Engine core proc",
    # vLLM also says this as a script that is done with it exits.
    during=r"^(?![\s\S]*destroy_process_group)",
    weight=Weight.EXIT,
    variant="launcher",
    survived_by=Milestone.PROGRESS,
)
CLEAN_UP = Rule(
    "launcher-clean-up",
    "A launcher is ending the job's processes, but the failure that made it do so is not in this log.",
    phrases=(
        "closing signal SIGTERM",
        "Killing subprocess",
        "via signal SIGTERM",
        "forcefully exiting via",
        "Job step aborted",
    ),
    unless="force killing",
    weight=Weight.AFTERMATH,
    variant="launcher",
)
EXIT_STATUS = Rule(
    "exit-status",
    "What ran the job reports that it failed, but the job's own error is not in this log.",
    phrases=(
        "with exit code",
        "with return code",
        "exited with code",
        "Job finished (status: FAILED",
        "Job 'raysubmit_",
        "errored after",
        "job triggered an exception",
        "Error executing job with overrides",
        "Main process exited, code=",
        "` failed. (See above",
        "process to finish... (failed",
        "*** [",
    ),
    pattern=r"(?:exited|failed|crashed|completed|finished) with (?:exit|return)? code (?:list: \[[\d,\s]*?)?"
    r"-?[1-9]|FAILED\b|' failed$|errored after \d|triggered|overrides"
    rf"|{UNIT_OF_A_JOB}.*status=[1-9]|`conda run |W&B|make(?:\[\d+\])?: \*",
    # An exception has its own weight, and a job ends its helpers with SIGINT and SIGTERM.
    unless=r"(?:Error|Exception)(?<!^Error): |^raise |warn"
    r"|(?:code |status=|\] Error |\(failed )(?:-2|-15|130|143)\b|/(?:TERM|INT)$|\] (?:Terminated|Interrupt)",
    weight=Weight.AFTERMATH,
    variant="launcher",
    survived_by=Milestone.PROGRESS,  # then it was of another command
)
CUT_TRACEBACK = Rule(
    "cut-traceback",
    "A traceback begins, but the exception at its end is not in this log.",
    phrases=("Traceback (most recent",),
    weight=Weight.AFTERMATH,
    variant="launcher",
    survived_by=Milestone.READY,
)

_RULES = (
    Rule(
        "nccl-error-class",
        "NCCL failed, and gave only the class of its error. The reason is printed when NCCL_DEBUG is set.",
        phrases=(
            "unhandled system error",
            "unhandled cuda error",
            "ncclSystemError",
            "ncclInternalError",
            "ncclInvalidUsage",
            "ncclInvalidArgument",
            "NCCL_ERROR_",
            "NCCL failure",
            "NCCL communicator was aborted",
            "ncclCommInitRank failed",
            "ncclAllReduce failed",
            "HCCL error",
            "HCCL function error",
            "NCCL operation nccl",
            "(run with NCCL_DEBUG=",
            "internal error - please report this issue to the NCCL",
            "Failed to initialize NCCL communicator",
            "Failed to get NCCL unique ID",
            "nccl hit async error",
            "NCCL Async Error",
            "NCCL operation failed",
            "timeout watchdog detected operation error",
            "ncclUnhandledCudaError",
            "NCCL error",
            "NcclError",
        ),
        unless=rf"{NOT_FATAL}|ERROR_HANDLING|^return |Errors\w",
        weight=Weight.VAGUE,
    ),
    Rule(
        "nccl2-giving-up",
        "PyTorch gave up on a collective after a timeout or an error; the line with the reason is missing.",
        phrases=("dumping trace on collective failure", "flight recorder dump before aborting"),
        weight=Weight.ABORT,
    ),
    *UNKNOWN_WARNINGS,
    Rule(
        "nccl-trace",
        "NCCL passed an error up, but the line that gave its reason is missing.",
        phrases=("[Async thread]", "INFO init.c", "INFO group.cc", "INFO enqueue.cc"),
        pattern=r"INFO \S+:\d+ (?:\(\w+\) )?-> (?:[124568]\b|3 \[Async)",
        weight=Weight.ABORT,
    ),
    Rule(
        "other-library-error",
        "CUDA or torch.distributed failed with an error that does not show its cause.",
        phrases=(
            "CUDA error",
            "cuda runtime error",
            "CUDA driver error",
            "Cuda failure",
            "HIP error",
            "ROCm error",
            "ACL stream synchronize failed",
            "NPU function error",
            "DistBackendError",
            "DistStoreError",
            "DistNetworkError",
            "RendezvousError",
            "RendezvousStateError",
            "gloo/transport",
            "gloo::",
        ),
        pattern=r"Error:|failure|exception|EnforceNotMet|\.cu:\d+: ",
        unless=f"{NOT_FATAL}|might be asynchronously|^File |frame #|willRetry=1|captur|cuInit",
        weight=Weight.VAGUE,
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "interrupted",
        "The job was interrupted by hand, perhaps because it hung. The log does not show why.",
        phrases=(
            "KeyboardInterrupt",
            "got signal: 2",
            "SIGINT death signal",
            "Received 2 death signal",
            "closing signal SIGINT",
            "Main process received SIGINT",
        ),
        unless=r"\bexcept\b|signal: 2\d|Interrupt\W{1,2}terminated",  # vLLM raises that on SIGTERM
        weight=Weight.EXIT,
        variant="interrupted",
    ),
    Rule(
        "launcher-summary",
        "A launcher reports that a process failed, but that process's own error is not in this log.",
        phrases=(
            "ChildFailedError",
            "exits with return code",
            "returned non-zero exit status",
            "exited with non-zero status",
            "a non-zero exit code",
            "Exited with exit code",
            "terminated with exit code",
            "Forcefully terminating all other processes",
            "ProcessExitedException",
            "ProcessRaisedException",
            "terminated with the following error",
            "exited unexpectedly",
            "died unexpectedly",
            "RuntimeError('Engine process (pid",
            "ActorDiedError",
            "RayActorError",
            "WorkerCrashedError",
            "ActorUnavailableError",
            "NodeDiedError",
            "OwnerDiedError",
            "LocalRayletDiedError",
            "one Ray agent failed",
            "MPI_ABORT was invoked",
            "application called MPI_Abort",
            "JobException: Job ",
            "BAD TERMINATION",
            "srun: error:",
            "Test failure",
            "Engine core initialization failed",
            "EngineDeadError",
            "EngineCore encountered an issue",
            "Engine process failed to start",
            "WorkerProc initialization failed",
            "noticed that process rank",
            "died with <Signals",
            "Background loop has errored",
            "Engine loop has died",
            "Dumping input data for V1 LLM engine",
            "Received sigquit from a child",
            "SIGQUIT received",
            "scheduler is dead",
            "EngineCore failed to start",
            "EngineCore encountered a fatal error",
            "Scheduler hit an exception",
            "Manager hit an exception",
            "Controller hit an exception",
            "ABORT!!! Out of all",
            "is killed by signal",
            "Root Cause (first observed",
            "failed (exitcode:",
            "exitcode  :",
        ),
        unless=r"(?:code|status)\W{0,4}(?:0|None)\b|Test failure(?! \S+:\d)|"
        r"(?:^|\s)(?:ninja|git|which|nvcc|gcc)\b|'(?:ninja|git|which|"
        r"nvcc|gcc)'|relaunching|Engine core proc|^exit\scode:|VllmWorkerProcess.*: -15",
        weight=Weight.EXIT,
        variant="launcher",
    ),
    Rule(
        "ray-worker-died",
        "Ray reports that a worker died, but that worker's own error is not in this log.",
        phrases=("worker died or was killed", "Worker unexpectedly exits with", "Termination is unexpected"),
        weight=Weight.EXIT,
        variant="launcher",
        survived_by=Milestone.PROGRESS,  # Ray runs its task again
    ),
    ENGINE_GONE,
    Rule(
        "inside-torch-distributed",
        "torch.distributed failed with an error that does not show its cause.",
        phrases=("RuntimeError:",),
        unless="tensor|argument|dtype|group|not supported|does not support",
        during="torch.distributed.(?:distributed_c10d|rendezvous|"
        r"elastic.rendezvous)[^\n]*(?:\n(?!File)[^\n]*){1,3}$",
        weight=Weight.VAGUE,
    ),
    EXIT_STATUS,
    CLEAN_UP,
    CUT_TRACEBACK,
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant == "no-log":
        yield confirm(
            "Give rankup the job's own output, standard error included.",
            command="<the job's command> 2>&1 | tee job.log; rankup explain job.log",
        )
    elif facts.variant == "unknown-error":
        yield from without_the_part(facts) + refusals.other_settings(facts)
        yield fix("Try another release of the program that printed it, or the last image that worked.")
        yield from without_options(facts) + without_custom_kernels(facts)
        yield confirm("Search that program's source and issues for the error's words.")
    elif facts.variant == "launcher":
        if facts.says("Ray agent failed"):
            yield fix(
                "A node's raylet ends with its agents, whose logs are in Ray's session directory. Most often "
                "grpcio is not the release that Ray asks for, an agent's port is taken, or memory ran out."
            )
        elif facts.shows("ActorDied|RayActorError|WorkerCrashed|worker died|Worker unexpectedly|Raylet is"):
            yield fix(
                "A worker of Ray that dies without an error was most often killed for host memory. Give the "
                "node more, or run fewer workers and offload less to the CPU. Its worker-*.err, in the logs "
                "of Ray's session on that node, shows a crash."
            )
        yield confirm(
            "The rank's own error is printed before the launcher's summary. Keep all output, and read that.",
            command="PYTHONFAULTHANDLER=1 <the job's command> 2>&1 | tee job.log; rankup explain job.log",
        )
        yield from after_its_death(facts)
        yield confirm(
            "If it left no error, it was killed, most often for lack of host memory.",
            command="sudo dmesg -T | grep -iE 'oom|segfault'",
        )
    elif facts.variant == "loading":
        yield fix(
            "If it has ended, it was most likely killed for host memory. Give the node or its container "
            "more, or end what else runs there.",
            command="sudo dmesg -T | grep -i oom",
        )
        yield fix("If it still runs, the storage is slow. Put the weights on each node's own disk.")
    elif facts.variant == "requests":
        yield confirm(
            "Send one small request, and read the answer's body and what the server logs for it. If it "
            "passes requests on, as to a prefill server, read that one's log too."
        )
    elif facts.variant == "nvshmem":
        yield fix("Try a newer NVSHMEM, and rebuild what uses it, such as DeepEP, against that.")
        yield confirm("See what NVSHMEM tried before it failed.", NVSHMEM_DEBUG="INFO")
    elif facts.variant in ("hang", "interrupted"):
        may_be_linking = facts.at_start and not facts.shows(r"/http/client\.py")
        links, kernels = start_up_tests(facts) if may_be_linking else [], without_custom_kernels(facts)
        yield from kernels + links if facts.says("captur") else links + kernels
        has_nccl_log = facts.in_force({"NCCL_DEBUG": "INFO"})
        yield confirm(
            "If the job hangs, see where each rank is waiting, and what NCCL did last.",
            command=("" if has_nccl_log else "NCCL_DEBUG=INFO ") + "rankup run -- <the job's command>",
        )
    elif facts.says("(?:CUDA|CUDA driver|HIP|ROCm|NPU function) error") and not facts.shows("[nr]ccl"):
        if facts.says("CUDA driver error"):  # PyTorch's words for the few calls that bypass CUDA's runtime
            yield without_expandable_segments(
                "it needs calls of the driver that WSL and virtual GPUs refuse, and that fail on a full GPU"
            )
        elif facts.says("initialization error"):
            yield fix(
                "A forked child cannot use CUDA. Start it with 'spawn', as with a DataLoader's "
                "multiprocessing_context, or keep the GPU's tensors out of it."
            )
        yield from without_the_part(facts)
        yield from another_release_of_it(facts)
        yield from without_custom_kernels(facts)
        yield another_stack(facts)
        yield confirm("It is not NCCL's error. See whether the job fails on one GPU, and on another.")
    elif facts.shows(r"torch.distributed|gloo") and not facts.shows("ccl|Cuda failure"):
        yield from exceptions.cures(facts) + without_the_part(facts)
        yield fix("It is not NCCL's error. Try another release of PyTorch, the same on every node.")
        yield confirm("Have the store and the process group say what they try.", TORCH_CPP_LOG_LEVEL="INFO")
    else:
        yield from for_nccl_error(facts)
    yield workaround(
        "Run under rankup, which tests the machines first and collects the evidence itself.",
        command="rankup run -- <the job's command>",
        cost="a few seconds at the start",
    )


CAUSE = Cause(
    id=CauseId.INSUFFICIENT_EVIDENCE,
    title="The log does not show the cause",
    about="Something failed, but the line that says why is missing. NCCL's errors, such as 'unhandled system "
    "error', name only a class; the reason is printed when NCCL_DEBUG is set.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "RuntimeError: NCCL error in: ProcessGroupNCCL.cpp:825, unhandled system error, NCCL version 2.7.8",
        "[rank0]:[E301 10:00:00.245319660 FlightRecorderHook.cpp:606] FlightRecorderHook: dumping trace on "
        "collective failure",
        "gpu1:20:44 [0] enqueue.cc:100 NCCL WARN Error : mixing different streams within a group call is not"
        " supported.",
    ),
    blames_reporter=False,
)
