"""The soak's judge sees each kind of harm, and blames none on rankup that the fault did."""

from dataclasses import replace

import pytest

from tests.soak.plan import draw
from tests.soak.verdict import judge

PLAN = replace(draw(0), hosts=2, ranks_per_host=1, method="plain", atomic=False, fault="kill", victim=1)


def harm(*steps, fault_in=1):
    """Each step is an event, its training step, and the attempt. Rank 0 has the process id 0."""
    who = {"rank": 0, "pid": 0, "host": "node0", "target": "checkpoint0", "time": 0}
    journal = [{"event": "start", "attempt": 1}, {**who, "event": "fault", "pid": fault_in}]
    journal += [{**who, "event": event, "step": step, "attempt": attempt} for event, step, attempt in steps]
    return judge(PLAN, journal).harm


def saved(step, attempt=1):
    return ("begin", step, attempt), ("end", step, attempt)


def test_saves_that_end_and_are_found():
    assert harm(*saved(10), ("found", 10, 2), *saved(20, 2), ("found", 20, 2)) == []


def test_a_save_may_be_cut_short_only_by_a_fault_of_its_own_rank():
    steps = ("begin", 10, 1), ("found", "torn", 2)
    assert harm(*steps) == ["rank 0's save of step 10 on node0 is cut short"]
    assert harm(*steps, fault_in=0) == []


def test_an_old_attempt_that_writes():
    assert "comes after a later attempt's" in harm(*saved(20, 2), *saved(10, 1))[0]


@pytest.mark.parametrize("found", [10, "torn", None])
def test_a_file_that_lacks_the_last_save(found):
    assert harm(*saved(10), *saved(20), ("found", found, 1)) == [
        f"checkpoint0 holds {found}, and not step 20"
    ]
