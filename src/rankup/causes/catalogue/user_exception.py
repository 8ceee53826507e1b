from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Rule, Weight
from rankup.report import Remedy

_RULES = (
    Rule(
        "worker-exception",
        "A DataLoader worker or a replica raised an exception.",
        phrases=("in DataLoader worker process", "in replica", "in pin memory thread"),
        pattern=r"Caught \w+ in",
        weight=Weight.VAGUE,
        confidence="likely",
    ),
    Rule(
        "wrapper",
        "A framework passed on an exception, and the exception itself is not in this log.",
        phrases=(
            "CheckpointException",
            "RayTaskError",
            "TrainingFailedError",
            "WorkerGroupError",
            "TuneError",
            "DeadlockDetectedException",
            "InstantiationException",
            "DatasetGenerationError",
            "RetryError",
            "Worker failed with error",
            "RemoteTraceback",
        ),
        pattern=r"^[\w.]+(?:\([\w.]+\))?(?::|$)",
        weight=Weight.ABORT,
        confidence="possible",
        relayed=True,
    ),
    Rule(
        "control-flow",
        "A wait in the job's own code timed out or was cancelled. What it waited for is not in this log.",
        phrases=("queue.Empty", "CancelledError", "TimeoutError", "zmq.error.Again"),
        pattern=r"^(?:\w+\.)*(?:Empty|CancelledError|TimeoutError|Again(?::.*)?)$",
        weight=Weight.ABORT,
        confidence="possible",
        relayed=True,
    ),
    Rule(
        "bad-arguments",
        "The script rejected its arguments, or could not be found.",
        phrases=(
            "error: unrecognized arguments",
            "error: the following arguments are required",
            "error: argument",
            "can't open file",
            ": No module named",
        ),
        pattern=r"error: (?:unrec|the following|argument)|python[\d.]*(?:\.exe)?: (?:can't|No module)",
        unless="local.rank",
        weight=Weight.EXCEPTION,
    ),
)


# Exceptions that code which works in one process meets in many, and what fixes each.
_KNOWN = (
    (
        "trust_remote_code",
        "If you trust the model's own code, allow it: trust_remote_code=True, or --trust-remote-code.",
    ),
    (
        "does not recognize this architecture|architectures .* are not supported",
        "The model is newer than the library. Upgrade transformers, and the engine if there is one.",
    ),
    (
        "divisible by (?:the )?(?:tensor.parallel|tp)",
        "Choose a tensor-parallel size that divides the model's attention heads.",
    ),
    (
        "FileNotFoundError|No such file or directory",
        "If the path is right, every rank must see it. Put the data, and caches that rank 0 builds, on a "
        "shared file system or copy them to each node, and wait at a barrier before reading.",
    ),
    (
        "FileExistsError|Directory not empty",
        "The ranks race to write one path. Let one write it while the others wait at a barrier, or pass "
        "exist_ok=True.",
    ),
    (
        "Error: .*expandable.segments",
        "Take expandable_segments:True out of PYTORCH_CUDA_ALLOC_CONF and PYTORCH_ALLOC_CONF: this feature "
        "cannot work with it.",
    ),
    (
        "on the same device|device_map",
        "Put each rank's model and batches on cuda:LOCAL_RANK alone. device_map='auto' spreads a model over"
        " all GPUs, and does not go with data parallelism.",
    ),
    (
        "Parallel' object has no attribute",
        "Reach the wrapped model's own attributes through model.module.",
    ),
    (
        r'key\(s\) in state_dict: "module\.',
        "The checkpoint's keys have DDP's prefix. Save and load model.module's state_dict.",
    ),
    (
        "modified by an inplace operation",
        "With several forward passes before one backward, give DDP broadcast_buffers=False, or use "
        "SyncBatchNorm.",
    ),
    (
        "re-initialize CUDA in forked",
        "Start processes with the 'spawn' method, or touch CUDA only after the fork.",
    ),
    (
        "Can't pickle|cannot pickle|bootstrapping phase",
        "Spawned processes import the script again and get their arguments by pickle. Define functions at "
        "its top level, and guard it with if __name__ == '__main__'.",
    ),
    (
        "unscale FP16 gradients",
        "Keep the trained parameters in fp32 under fp16 autocast, or train in bf16.",
    ),
    (
        "does not require grad and does not have",
        "With frozen inputs, checkpoint with use_reentrant=False.",
    ),
    (
        "can't start new thread|pthread_create|BlockingIOError.*Resource temporarily",
        "The job has reached a limit on threads: ulimit -u, or the container's on processes. Raise it, or "
        "set OMP_NUM_THREADS=1 and use fewer workers.",
    ),
    (
        "probability tensor contains",
        "The model's output is NaN. Use bf16 in place of fp16. If it happens only across GPUs, copies "
        "between them may be corrupt: rankup check tests that.",
    ),
    (
        "ModuleNotFoundError|No module named",
        "Install the module on every node, in the environment whose Python the launcher starts.",
    ),
    (
        "cannot import name|unexpected keyword argument|module '.*' has no attribute",
        "Two packages do not fit each other. Install the versions that the project asks for, on every node.",
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    known = next((advice for pattern, advice in _KNOWN if facts.shows(rf"\A.*(?:{pattern})")), "")
    if known:
        yield fix(known)
    yield fix("Fix the exception. The connection errors and timeouts on other ranks follow from it.")
    yield confirm("See whether it fails in one process too.", command=facts.torchrun("--nproc-per-node 1"))
    if facts.serves:
        return
    yield workaround(
        "If the fault is temporary, such as a failed download, restart on failure.",
        command=facts.torchrun("--max-restarts 3"),
        cost="the work since the last checkpoint",
    )


CAUSE = Cause(
    id=CauseId.USER_EXCEPTION,
    title="The job's own code raised an exception",
    about="An ordinary exception ended one rank, and the launcher then ended the rest. Communication is not "
    "at fault.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "KeyError: Caught KeyError in DataLoader worker process 2.",
        "torch.distributed.checkpoint.api.CheckpointException: CheckpointException ranks:dict_keys([2])",
        "asyncio.exceptions.CancelledError",
    ),
    in_script=True,
)
