"""Real jobs, as their ranks sampled them at the high rate. record_slow.py makes the recording."""

import functools
import gzip
import json

import pytest

from rankup import records
from rankup.diagnose.slow import diagnose_round
from rankup.diagnose.slow_samples import Samples, summarize
from rankup.job.profiles import Reason
from tests.diagnose.record_slow import JOBS, RECORDING


@functools.cache
def recording():
    return json.loads(gzip.decompress(RECORDING.read_bytes()))


def named_in(job):
    suspects, named = {}, {}
    for of_each_rank in zip(*recording()[job], strict=True):
        profiles = [summarize(rank, records.decode(Samples, each)) for rank, each in enumerate(of_each_rank)]
        starts = {each.rank: each.start for each in profiles}
        outcome = diagnose_round(profiles, starts, suspects, closely=True)
        suspects, named = outcome.suspects, {**outcome.slow, **named}
    return named


@pytest.mark.parametrize("job", [name for name, plan in JOBS.items() if plan.slow_rank < 0])
def test_a_healthy_job_has_no_slow_rank(job):
    assert named_in(job) == {}


@pytest.mark.parametrize(
    ("job", "reason", "place", "cost"),
    [
        # A cost is the delay over the whole step. A pipeline's bubble adds 0.25 to that, and evaluation 0.4.
        ("slow stage, nccl", Reason.CODE, "`work`", 0.48 / 2.33),
        ("slow stage, rank 0 evaluates", Reason.CODE, "`work`", 0.5 / 2.15),
        ("slow in a grid", Reason.CODE, "`work`", 0.3 / 1.3),
        ("slow loader, nccl", Reason.LOADER, "`read_batch`", 0.3 / 1.3),
        ("garbage, own backend", Reason.GC, "", 0.3 / 1.3),
        ("slow kernels", Reason.KERNELS, "`step`", 0.3 / 1.3),
    ],
)
def test_the_slow_rank_is_named_alone_with_its_cost_and_where_its_time_goes(job, reason, place, cost):
    plan = JOBS[job]
    ((rank, slow),) = named_in(job).items()
    assert (rank, slow.reason, slow.on_gpu) == (plan.slow_rank, reason, plan.backend == "nccl")
    assert slow.detail.startswith(place)
    assert slow.cost == pytest.approx(cost, abs=0.07)
