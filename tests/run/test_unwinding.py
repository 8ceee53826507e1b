"""An exception survives a clean-up that is slow, or never ends."""

import asyncio
import textwrap

import pytest

from rankup.agent import notes
from rankup.agent.stopping import StopReason
from tests.run.local_group import running

# The group is the one thing of torch's that is read here.
JOINS = """
import types, _rankup_inprocess.rank, _rankup_inprocess.recorders
_rankup_inprocess.rank.this_process.join(0, 2, "main")
joined = True
c10d = types.SimpleNamespace(is_initialized=lambda: joined)
_rankup_inprocess.tracebacks.recorders = types.SimpleNamespace(c10d=lambda: c10d)
def finish():
    try:
        raise TimeoutError("a retry of the upload")
    except TimeoutError:
        mark("cleaning"), hold(), mark("cleaned")
"""
FAILS = """
try:
    for step in range(8):
        assert step < 7, "the real bug"
finally:
    joined = {}
    if not joined:
        _rankup_inprocess.tracebacks.note_closing()
    finish()
"""


async def test_it_is_reported_while_the_clean_up_runs_and_that_may_finish(tmp_path):
    async with running(tmp_path, JOINS + FAILS.format(False)) as job:
        await job.until(lambda: job.has("cleaning"))
        while not job.failures():
            await job.group.snapshots()
        await job.group.snapshots()
        (failure,) = job.failures()
        assert (failure.exception, failure.fatal) == ("AssertionError: the real bug", False)
        assert ("<module>.step", 7) in failure.counters
        stop = asyncio.create_task(job.group.stop(StopReason.RESTART, culprits=[0]))
        await job.beat(5)
        job.touch("go")
        await stop
        assert job.has("cleaned")


async def test_a_rank_that_is_still_in_its_group_has_not_failed_but_its_exception_is_shown(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(notes, "say", (said := []).append)
    async with running(tmp_path, JOINS + FAILS.format(True)) as job:
        await job.until(lambda: job.has("cleaning"))
        while not (await job.group.snapshots())[0].answered:
            pass
        await job.group.stop(StopReason.RESTART, culprits=[0])
        assert not job.failures()
        assert "AssertionError: the real bug" in said[0]


def test_it_is_the_root_cause_and_not_its_echo(runs, tmp_path):
    script = """
        import os, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        try:
            dist.all_reduce(torch.ones(1))
            if rank:
                raise KeyError("the real bug")
            dist.all_reduce(torch.ones(1))
        finally:
            dist.destroy_process_group()
            while rank and not os.path.exists("report0.json"):
                time.sleep(0.05)
        """
    (tmp_path / "job.py").write_text(textwrap.dedent(script))
    node = runs.node("--no-check", "--nproc-per-node=2", "job.py")
    assert runs.root_cause(node) == ("user-exception", [1]), node.output
    assert "KeyError: 'the real bug'" in node.stderr


HANDLES = """
import torch.distributed as dist
def handle(*_, **__):
    try:
        {}["a cache's key"]
    except KeyError:
        mark("handling"), hold()
if os.environ["WHEN"] == "joining":
    dist.register_rendezvous_handler("slow", handle)
    dist.init_process_group("gloo", "slow://", rank=0, world_size=1)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.destroy_process_group()
handle()
"""


@pytest.mark.parametrize("when", ["joining", "closed"])
async def test_an_exception_that_a_rank_catches_while_it_has_no_group_is_no_failure(tmp_path, when):
    async with running(tmp_path, HANDLES, env={"WHEN": when}) as job:
        await job.until(lambda: job.has("handling"))
        while not (await job.group.snapshots())[0].answered:
            pass
        await job.group.snapshots()
        assert not job.failures()
