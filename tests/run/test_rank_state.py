"""A rank's life cycle, under any order of events."""

import asyncio
import random

import pytest

from rankup.agent.rank_state import RANK, RankEvent, RankPhase, after
from rankup.agent.ranks import MonitoredRank


def test_random_events_make_every_transition_of_the_table_and_no_other():
    generator, made = random.Random(0), set()
    for _ in range(5000):
        rank = MonitoredRank(0, None, None)
        for event in generator.choices(list(RankEvent), k=8):
            before, was_dead = rank.phase, rank.state == "dead"
            rank.observe(event)
            made.add((before, rank.phase))
            assert rank.phase.has_exited or not before.has_exited
            assert rank.state == "dead" or not was_dead or rank.phase is RankPhase.DETACHED
            assert rank.phase is RankPhase.FAILED or event is not RankEvent.EXITED_BADLY
    listed = {(old, new) for old, row in RANK.transitions.items() for new in row}
    assert {(old, new) for old, new in made if old is not new} == listed


@pytest.mark.parametrize(
    ("events", "phase"),
    [
        ("GOODBYE GONE", "FINISHED"),
        ("RETURNED GONE", "FINISHED"),
        ("GONE", "VANISHED"),
        ("GOODBYE GONE EXITED_BADLY", "FAILED"),
        ("RAISED GOODBYE EXITED_WELL", "FAILED"),
        ("DETACHED GONE", "DETACHED"),
        ("ASKED HELLO", "WAITING"),
        ("ASKED RAISED ANSWERED", "RAISED"),
    ],
)
def test_where_a_running_rank_ends_up(events, phase):
    now = RankPhase.RUNNING
    for name in events.split():
        now = after(now, RankEvent[name])
    assert now is RankPhase[phase]


def test_a_snapshot_that_is_overtaken_does_not_replace_the_details_of_the_end():
    def at(line):
        return {"frames": [{"file": "train.py", "line": line, "function": "main"}]}

    async def take(rank):
        await rank.take_details(at(90), is_last=True)
        await rank.take_details(at(40))

    rank = MonitoredRank(0, None, None)
    asyncio.run(take(rank))
    assert [frame.line for frame in rank._details.frames] == [90]
