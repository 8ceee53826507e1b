"""When rankup searches for slow ranks and what it says, in simulated time."""

import itertools
import random
import re

import pytest

from rankup.job import events
from rankup.job.profiles import GpuClock
from rankup.report import Finding, Waiting
from tests.support.sampled_job import SampledJob


def paced(step=0.1, slow=None, by=0.3, since=0, until=1e9, jitter=0.02):
    dice = random.Random(1)
    return lambda rank, now: (
        step * dice.gauss(1, jitter) * (1 + by * (rank in (slow or ()) and since <= now < until))
    )


def named(job):
    return [each.ranks for each in job.state.warnings]


@pytest.mark.parametrize("step", [0.03, 0.1, 0.5, 1.0])
@pytest.mark.parametrize("since", [0, 100])
@pytest.mark.parametrize("rank", [0, 2])
def test_a_rank_that_is_30_percent_slow_is_named_alone_within_30_s(step, since, rank):
    job = SampledJob(paced(step, [rank], since=since)).run(since + 30)
    assert named(job) == [(rank,)]
    assert job.said[0][0] > since + 12, "it must be sustained"
    assert job.state.warnings[0].hosts == (f"node{rank}",)
    assert job.state.attempt.slow.named[rank].cost == pytest.approx(0.22, abs=0.05 if step >= 0.1 else 0.1)
    assert "`forward`, train.py:20" in job.said[0][1]


def test_long_steps_are_judged_from_the_samples_of_the_heartbeats():
    assert named(SampledJob(paced(20, [1], by=0.5)).run(900)) == [(1,)]


def test_a_slow_host_is_named_whole():
    job = SampledJob(paced(slow=range(4, 8)), nodes=2, per_node=4).run(40)
    assert named(job) == [(4, 5, 6, 7)]
    assert job.said[-1][1].startswith("Ranks 4-7 on node1 are slow")


@pytest.mark.parametrize(
    "work",
    [
        paced(jitter=0.15),
        paced(slow=[1], by=0.06),
        paced(slow=[1], by=1, until=12),
        lambda rank, now: 20 if rank == 0 and now % 60 < 0.1 else 0.1,
        lambda rank, now: 1.1 if rank == 0 and now % 3.1 < 0.105 else 0.1,
        lambda rank, now: 0.1 if now < 100 else 0.2,
    ],
    ids=["jitter", "below the floor", "warm-up", "checkpoints", "evaluation", "all slow down"],
)
def test_no_alarm(work):
    assert SampledJob(work, nodes=4).run(900).said == []


@pytest.mark.parametrize(("step", "jitter", "nodes"), [(0.5, 0.3, 2), (2, 0.2, 8)])
def test_ranks_whose_steps_vary_widely_are_not_accused_by_chance(step, jitter, nodes):
    assert SampledJob(paced(step, jitter=jitter), nodes=nodes).run(900).said == []


@pytest.mark.parametrize("slow", [(), (0,), (1,)])
def test_evaluation_on_rank_0_is_no_alarm_and_hides_no_slow_rank(slow):
    steps = itertools.count(1)
    job = SampledJob(paced(slow=slow), nodes=2, extra_work=lambda now: 0.8 * (next(steps) % 20 == 0)).run(900)
    assert named(job) == ([slow] if slow else [])


def test_a_job_that_stands_still_is_not_sampled_fast():
    job = SampledJob(paced(slow=[1]), extra_work=lambda now: 1000 * (now > 10)).run(600)
    assert job.fast_rounds <= 3


def test_a_diagnosis_that_raises_costs_only_its_round():
    job = SampledJob(paced(slow=[1]))
    job.diagnose = lambda task: task.on_error
    assert not job.run(60).said
    del job.diagnose
    assert job.run(300).said


def test_it_is_said_once_and_again_when_it_changes():
    def work(rank, now):
        return 0.1 if rank != 1 or now > 3000 else 0.13 if now < 2000 else 0.25

    job = SampledJob(work).run(3100)
    times, (first, worse, over) = zip(*job.said, strict=True)
    assert [at // 100 for at in times] == [0, 20, 30]
    assert re.match(r"Rank 1 on node1 is slow, which costs the job about 2\d% of its time", first)
    assert re.match(r"Rank 1 on node1 is slow, which costs the job about [56]\d% of its time", worse)
    assert over == "Rank 1 is no longer slow."
    assert len(job.state.warnings) == 1


def test_a_steady_job_is_seldom_sampled_fast_and_a_restless_one_within_its_budget():
    assert SampledJob(paced()).run(3600).fast_rounds <= 16
    restless = SampledJob(lambda rank, now: 0.2 if (now // 12) % 4 == rank else 0.1).run(3600)
    assert 20 < restless.fast_rounds <= 3600 / 120 + 24 + 20


@pytest.mark.parametrize(
    ("clock", "expected"), [(GpuClock(0.7, "hardware thermal slowdown"), [(2,)]), (GpuClock(0.7), [])]
)
def test_a_throttled_gpu_is_named_though_its_host_is_on_time(clock, expected):
    job = SampledJob(paced(), gpu=lambda rank, now: clock if rank == 2 else GpuClock(0.95)).run(30)
    assert named(job) == expected
    assert all("26% slower than the others (hardware thermal" in note for _, note in job.said)


def test_each_rank_s_waiting_time_is_kept():
    waiting = SampledJob(paced(slow=[1], by=1, since=300)).run(900).state.waiting
    before, after = (next(each for each in waiting if each.start > at) for at in (150, 600))
    assert max(before.shares) < 0.2
    assert after.shares == pytest.approx((0.5, 0.02, 0.5), abs=0.2)


def test_a_month_of_waiting_times_and_warnings_is_bounded():
    job = SampledJob(paced())
    job.state.warnings.append(other := Finding("rank-stalled", "likely", ""))
    minutes = 30 * 24 * 60
    for minute in range(0, minutes, 10):
        shares = (0.1, 0.9 if minute >= minutes / 2 else 0.3, None)
        job.record(0, events.ProfilesDiagnosed(1, {}, {}, None, Waiting(minute * 60, 600, shares)))
        job.record(0, events.WarnSlow({}, Finding("slow-rank", "likely", "", (minute,)), ""))
    waiting = job.state.waiting
    assert len(waiting) == 120
    assert sum(each.seconds for each in waiting) == minutes * 60
    assert (waiting[0].shares, waiting[-2].shares) == ((0.1, 0.3, None), (0.1, 0.9, None))
    assert len(job.state.warnings) == 5
    assert other in job.state.warnings
