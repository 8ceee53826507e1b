from collections.abc import Iterator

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
        example="KeyError: Caught KeyError in DataLoader worker process 2.",
        near_miss="Seeding numpy in DataLoader worker process 2",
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
            "_RemoteTraceback",
            "RemoteTraceback",
        ),
        pattern=r"^[\w.]+(?:\([\w.]+\))?(?::|$)",
        weight=Weight.ABORT,
        confidence="possible",
        relayed=True,
        example="torch.distributed.checkpoint.api.CheckpointException: CheckpointException "
        "ranks:dict_keys([2])",
        near_miss="Retrying on RayTaskError up to 3 times",
    ),
    Rule(
        "control-flow",
        "A wait in the job's own code came to nothing. What it waited for is not in this log.",
        phrases=("queue.Empty", "CancelledError", "TimeoutError", "zmq.error.Again"),
        pattern=r"^(?:\w+\.)*(?:Empty|CancelledError|TimeoutError|Again(?::.*)?)$",
        weight=Weight.ABORT,
        confidence="possible",
        relayed=True,
        example="asyncio.exceptions.CancelledError",
        near_miss="TimeoutError: the download took too long",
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
        example="train.py: error: the following arguments are required: --data",
        near_miss="train.py: error: unrecognized arguments: --local-rank=0",
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    yield fix("Mend the exception. The connection errors and timeouts on other ranks follow from it.")
    yield confirm("See whether it fails in one process too.", command="torchrun --nproc-per-node 1 <script>")
    yield workaround(
        "If it is a passing fault, such as a failed download, restart on failure.",
        command="torchrun --max-restarts 3 ...",
        cost="the work since the last checkpoint",
    )


CAUSE = Cause(
    id="user-exception",
    title="The job's own code raised an exception",
    about="An ordinary exception ended one rank, and the launcher then ended the rest. Communication is not "
    "at fault.",
    advise=_advise,
    rules=_RULES,
)
