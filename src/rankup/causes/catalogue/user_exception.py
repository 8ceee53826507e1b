from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes import exceptions, refusals
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.engines import without_custom_kernels, without_options
from rankup.causes.libraries import another_release_of_it, without_the_part
from rankup.causes.model import Cause, Milestone, Rule, Weight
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
            "unhandled errors in a TaskGroup",
        ),
        pattern=r"^[\w.]+(?:\([\w.]+\))?(?::|$)",
        weight=Weight.ABORT,
        confidence="possible",
        survived_by=Milestone.PROGRESS,
        relayed=True,
    ),
    Rule(
        "control-flow",
        "A wait in the job's own code timed out or was cancelled. What it waited for is not in this log.",
        phrases=("queue.Empty", "CancelledError", "TimeoutError", "zmq.error.Again"),
        pattern=r"^(?:\w+\.)*(?:(?:Empty|TimeoutError):?|(?:(?:Task)?CancelledError|Again)(?::.*)?)$",
        weight=Weight.ABORT,
        confidence="possible",
        relayed=True,
    ),
    Rule(
        "test-failed",
        "A test failed.",
        phrases=(".py::",),
        pattern=r"^(?:FAILED|ERROR) \S+\.py::",
        weight=Weight.ABORT,
        confidence="likely",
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
        pattern=r"error: (?:unrec|the following|argument \S+: )|python[\d.]*(?:\.exe)?: (?:can't|No module)",
        unless="local.rank",
        weight=Weight.EXCEPTION,
        survived_by=Milestone.PROGRESS,  # then it was another command of the job's script
    ),
)
_MAY_PASS = r"OSError|Connection\b|Connection\w*Error|HTTP|Time(?:d )?out|temporar|Stale file|Input/output"


def _advise(facts: Facts) -> Iterator[Remedy]:
    known, part, option = exceptions.cures(facts), without_the_part(facts), refusals.other_settings(facts)
    cures = known + (option + part if refusals.named_options(facts) else part + option)
    yield from cures
    where = f" in {facts.place}" if facts.place else ""
    own = fix(f"Fix the exception{where}. Any connection errors and timeouts on other ranks follow from it.")
    # A library raises ValueError at its caller's mistakes, and these at its own.
    slipped = facts.serves or facts.says(r"\b(?:Attribute|Type|Key|Name|UnboundLocal|Import)Error")
    release = another_release_of_it(facts)
    if facts.said and not (release or facts.shows('File "')):
        release = [fix("If a library or an engine raised it, try a newer release, or the last that worked.")]
    # What an engine asserts may look like a setting, and follow from a feature.
    may_be_a_feature = not (known or part) and facts.says("(?:Runtime|Assertion)Error")
    if may_be_a_feature:
        release += without_options(facts) + without_custom_kernels(facts)
    yield from (*release, own) if slipped else (own, *release)
    is_a_librarys = facts.library or (facts.said and facts.may_serve)
    if may_be_a_feature and is_a_librarys and not (option or facts.serves):
        yield workaround(
            "Frameworks fail most often where two features meet. Leave out those that you turned on, one by "
            "one: torch.compile, CUDA graphs, fused kernels, FP8, overlapped transfers, offloading, a kind "
            "of parallelism.",
            cost="that feature",
        )
    if not cures:
        yield confirm(
            "See whether it fails in one process too.", command=facts.torchrun("--nproc-per-node 1")
        )
    if facts.serves or (facts.said and not facts.says(_MAY_PASS)):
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
