"""The lines in which `rankup run` notes how its processes failed, in order."""

from __future__ import annotations

import re
from dataclasses import dataclass

from rankup.cause_id import CauseId
from rankup.causes.model import Rule, Weight
from rankup.job.failures import EXIT_PREFIX, STOP_LINE
from rankup.report import Confidence


@dataclass(frozen=True)
class Exit:
    """`rank` is None for the launcher, and for rankup's own stop."""

    cause: CauseId
    rule: Rule
    rank: int | None
    host: str


def _rule(name: str, weight: Weight, confidence: Confidence = "certain", variant: str = "") -> Rule:
    return Rule(
        name,
        says="",
        phrases=(),
        weight=weight,
        confidence=confidence,
        variant=variant,
    )


# Any line of the process that gives a reason weighs more than its status. For a kill, none can.
_OUT_OF_MEMORY = _rule("exit-out-of-memory", Weight.EXCEPTION, "likely")
_MAYBE_OUT_OF_MEMORY = _rule("exit-maybe-out-of-memory", Weight.EXCEPTION, "possible")
_KILLED = _rule("exit-killed", Weight.EXCEPTION)
_HUNG_UP = _rule("exit-hung-up", Weight.EXCEPTION, variant="hangup")
_CRASHED = _rule("exit-crashed", Weight.SYMPTOM)
_GAVE_UP = _rule("exit-gave-up", Weight.ABORT)
_SAYS_NOTHING = _rule("exit-unexplained", Weight.AFTERMATH)
# These may follow from another's failure: a launcher ends the survivors, and does not tell every status.
TERMINATED = _rule("exit-terminated", Weight.EXCEPTION)
VANISHED = _rule("exit-vanished", Weight.ABORT, "likely")
STOPPED = _rule("exit-stopped", Weight.ABORT, variant="hang")

# By how `ProcessFailure.summary` goes on after the process's name. The first that fits counts.
_KINDS = {
    "was killed by the kernel": (CauseId.HOST_OOM, _OUT_OF_MEMORY),
    "was killed, perhaps by the kernel": (CauseId.HOST_OOM, _MAYBE_OUT_OF_MEMORY),
    "was killed by SIGTERM": (CauseId.JOB_KILLED, TERMINATED),
    "was killed by SIGHUP": (CauseId.JOB_KILLED, _HUNG_UP),
    "was killed by": (CauseId.JOB_KILLED, _KILLED),
    "raised KeyboardInterrupt": (CauseId.INSUFFICIENT_EVIDENCE, _SAYS_NOTHING),
    "raised": (CauseId.USER_EXCEPTION, _GAVE_UP),
    "ended without a word": (CauseId.PROCESS_CRASHED, VANISHED),
    "died of SIGABRT": (CauseId.PROCESS_CRASHED, _GAVE_UP),
    "died of": (CauseId.PROCESS_CRASHED, _CRASHED),
    "exited with status": (CauseId.USER_EXCEPTION, _GAVE_UP),
}

_LINE = re.compile(rf"{EXIT_PREFIX}(?:Rank (\d{{1,7}})|The launcher) on (.*?) ?({'|'.join(_KINDS)})")


def parse_exit(body: str) -> Exit | None:
    if body == STOP_LINE.strip():
        return Exit(CauseId.INSUFFICIENT_EVIDENCE, STOPPED, None, "")
    if not (found := _LINE.match(body)):
        return None
    cause, rule = _KINDS[found[3]]
    if not found[1] and cause == CauseId.USER_EXCEPTION:  # a launcher's status only passes on a rank's
        cause, rule = CauseId.INSUFFICIENT_EVIDENCE, _SAYS_NOTHING
    return Exit(cause, rule, int(found[1]) if found[1] else None, found[2])
