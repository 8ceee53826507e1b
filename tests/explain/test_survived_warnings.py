"""No warning that jobs survive changes what a log is about. The warnings are all those of the fixtures."""

import random

import pytest

from rankup import causes
from rankup.causes.harmless import HARMLESS
from rankup.causes.model import Milestone
from tests.causes.fixture import FIXTURES
from tests.explain.samples import (
    CLOSED,
    OOM,
    SYSTEM_ERROR,
    explained,
    raised,
    start_up,
    timed_out,
    torchrun_summary,
)

RULES = [*HARMLESS, *(rule for cause in causes.every() for rule in cause.rules if rule.survived_by)]
# What a rule matches may also be raised, and then it is no warning.
WARNINGS = [
    (rule, f"{text}\n")
    for rule in RULES
    for text in FIXTURES[rule.name].matches
    if explained(text).status == "ok"
    or not any(word in text for word in ("Error", "Exception", "Traceback", "error:"))
]
STEPS = [f"step {step} loss {3 - step / 100:.2f}\n" for step in range(1, 12)]
ENDINGS = {
    "healthy": "",
    "user-exception": raised("KeyError: 'label'", 1) + torchrun_summary(1),
    "gpu-oom": raised(OOM, 1) + raised(CLOSED, 0) + torchrun_summary(1),
    "collective-timeout": timed_out(0, 900),
    "peer-exited": raised(CLOSED, 0),
    "process-crashed": torchrun_summary(-11),
    "host-oom": torchrun_summary(-9),
    "insufficient-evidence": raised(SYSTEM_ERROR, 0),
}


def log_with(warnings, ending, dice):
    """Each comes at some place before the point that shows that it was survived."""
    pieces = [*start_up().splitlines(keepends=True), *STEPS]
    for rule, text in warnings:
        in_set_up = rule.survived_by in (Milestone.NETWORK, Milestone.READY)
        pieces.insert(0 if in_set_up else dice.randrange(len(pieces) - 4), text)
    return "".join([*pieces, ending])


def test_any_one_leaves_a_healthy_log_healthy():
    dice = random.Random(0)
    assert len(WARNINGS) > 200
    assert [each[1] for each in WARNINGS if explained(log_with([each], "", dice)).status != "ok"] == []


@pytest.mark.parametrize("cause", ENDINGS)
def test_they_leave_the_cause(cause):
    dice = random.Random(cause)
    order = dice.sample(WARNINGS, len(WARNINGS))
    for start in range(0, len(order), 5):
        log = log_with(order[start : start + 5], ENDINGS[cause], dice)
        assert [each.cause for each in explained(log).findings] == [cause] * (cause != "healthy"), log
