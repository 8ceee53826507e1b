"""Close looks at real jobs, as the ranks sampled them. record_slow.py makes the recording."""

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
    ("job", "reason", "place"),
    [
        ("slow stage, nccl", Reason.CODE, "`work`"),
        ("slow in a grid", Reason.CODE, "`work`"),
        ("slow loader, nccl", Reason.LOADER, "`read_batch`"),
        ("garbage, own backend", Reason.GC, ""),
        ("slow kernels", Reason.KERNELS, "`step`"),
    ],
)
def test_the_slow_rank_is_named_alone_with_where_its_time_goes(job, reason, place):
    plan = JOBS[job]
    ((rank, slow),) = named_in(job).items()
    assert (rank, slow.reason, slow.on_gpu) == (plan.slow_rank, reason, plan.backend == "nccl")
    assert slow.detail.startswith(place)
    assert slow.cost == pytest.approx(plan.slowness / (1 + plan.slowness), abs=0.1)
