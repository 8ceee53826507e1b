"""One path stops a job's processes, whatever the reason."""

import asyncio
import signal
import time

import psutil
import pytest

from rankup.agent.stopping import StopReason
from rankup.job.failures import STOP_LINE
from tests.run.local_group import running
from tests.support.processes import is_alive

SAVES = """
def save(*_):
    mark(f"signalled{rank}")
    hold("saved")
    mark(f"checkpoint{rank}")
    sys.exit()
signal.signal(signal.SIGTERM, save)
mark(f"ready{rank}")
hold()
"""


@pytest.mark.parametrize(
    ("reason", "saves", "launcher_stays"),
    [
        (StopReason.JOB_ENDS, True, False),
        (StopReason.RESTART, True, False),
        (StopReason.LAUNCHER_RESTARTS, False, True),
        (StopReason.UNUSED, False, False),
        (StopReason.REPLACED, False, False),
    ],
)
async def test_what_each_reason_allows(tmp_path, reason, saves, launcher_stays):
    async with running(tmp_path, SAVES, ranks=2) as job:
        await job.until(lambda: job.has("ready0", "ready1"))
        job.touch("saved")
        processes = list(map(psutil.Process, job.group.pids()))
        assert await job.group.stop(reason) == 0
        await job.until(lambda: not any(map(is_alive, processes)))
        assert (job.has("checkpoint0"), job.has("checkpoint1")) == (saves, saves)
        assert (job.group.status is None) == launcher_stays
        if launcher_stays:
            await job.until(job.failures)
    assert bool(job.failures()) == launcher_stays
    assert (STOP_LINE in job.logs.log("rankup").excerpt().text) == (saves or reason is StopReason.REPLACED)


@pytest.mark.parametrize("reason", [StopReason.JOB_ENDS, StopReason.RESTART])
async def test_a_handler_that_outlasts_the_grace_is_killed(tmp_path, monkeypatch, reason):
    monkeypatch.setattr("rankup.agent.stopping._STRAGGLERS", 0.1)
    async with running(tmp_path, SAVES, grace=0.2) as job:
        await job.until(lambda: job.has("ready0"))
        (process,) = map(psutil.Process, job.group.pids())
        assert await job.group.stop(reason) == 0
        assert not is_alive(process)


async def test_a_second_ctrl_c_ends_the_wait(tmp_path):
    async with running(tmp_path, SAVES, grace=3600) as job:
        await job.until(lambda: job.has("ready0"))
        stopping = asyncio.create_task(job.group.stop(StopReason.JOB_ENDS))
        await job.until(lambda: job.has("signalled0"))
        assert not stopping.done()
        job.signals += [(signal.SIGINT, time.monotonic())] * 2
        await job.until(stopping.done)
        assert not job.has("checkpoint0")


async def test_the_exit_handlers_of_the_rank_that_raised_finish_before_any_signal(tmp_path):
    script = "atexit.register(lambda: (time.sleep(0.3), mark('cleaned'))); 1 / 0"
    async with running(tmp_path, script) as job:
        await job.until(job.failures)
        await job.group.stop(StopReason.RESTART, culprits=[0])
        assert job.has("cleaned")


WITH_A_CHILD = """
for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGCONT):
    signal.signal(number, lambda *_: mark("handled"))
if os.fork():
    hold("child")
    mark("ready")
else:
    os.setpgid(0, 0)
    mark("child")
hold()
mark(f"wrote{os.getpid()}")
hold("never")
"""


async def held(job):
    await job.until(lambda: job.has("ready"))
    rank = psutil.Process(*job.group.pids())
    processes = [rank, *rank.children()]
    await job.group.hold()
    await job.until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in processes))
    job.touch("go")
    return processes


async def test_ranks_that_were_held_go_on_with_their_children(tmp_path):
    async with running(tmp_path, WITH_A_CHILD) as job:
        processes = await held(job)
        await job.beat(5)
        assert not list(tmp_path.glob("wrote*"))
        await job.group.release()
        await job.until(lambda: job.has(*(f"wrote{each.pid}" for each in processes)))
        assert not job.failures()


@pytest.mark.parametrize("reason", [StopReason.REPLACED, StopReason.JOB_ENDS, StopReason.RESTART])
async def test_ranks_that_are_held_never_run_again_when_stopped(tmp_path, reason):
    async with running(tmp_path, WITH_A_CHILD) as job:
        await held(job)
        if reason is not StopReason.REPLACED:
            job.group.abandon()
        assert await job.group.stop(reason) == 0
        assert not job.has("handled")
        assert not list(tmp_path.glob("wrote*"))


@pytest.mark.parametrize("place_is_kept", [True, False])
async def test_a_hold_pauses_a_stop_and_its_clock(tmp_path, place_is_kept):
    async with running(tmp_path, SAVES, grace=3600) as job:
        await job.until(lambda: job.has("ready0"))
        stopping = asyncio.create_task(job.group.stop(StopReason.RESTART))
        await job.until(lambda: job.has("signalled0"))
        await job.group.hold()
        job.touch("saved")
        await job.beat(5)
        assert (stopping.done(), job.has("checkpoint0")) == (False, False)
        if place_is_kept:
            await job.group.release()
        else:
            job.group.abandon()
        await job.until(stopping.done)
        assert job.has("checkpoint0") == place_is_kept
