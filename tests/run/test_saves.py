"""A save in progress finishes before a rank is ended, and nothing else holds a stop up."""

import asyncio
import signal
import sys
import textwrap
import time
import zipfile

import pytest

from rankup.agent import notes, save_wait, saves, stopping
from rankup.agent.stopping import StopReason
from rankup.agent.tree import ProcessTree
from rankup.job.stacks import Frame
from tests.run.local_group import running

# Each marks "begun" in the middle of its save, and goes on until there is a file "go".
WRITE = """
import subprocess, threading
def write(path="checkpoint", mode="wb", data=bytes(70_000)):
    with open(path, mode) as file:
        while not os.path.exists("go"):
            file.write(data), file.flush(), mark("begun"), time.sleep(0.02)
    mark("whole")
def finished_file():
    with open("checkpoint", "wb") as file:
        file.write(bytes(100_000))
def run(code, *words):
    waits = "import os, time; open('begun', 'w').close()\\n"
    waits += "while not os.path.exists('go'): time.sleep(0.01)\\n"
    subprocess.Popen([sys.executable, "-c", f"{code}\\n{waits}open('whole', 'w').close()", *words])
"""
KINDS = {
    "plain": "write()",
    "lines of text": "write('weights.json', 'w', '0.125,\\n' * 10_000)",
    "a trickle of lines by its name": "write('checkpoint', 'a', 'part\\n')",
    "in a thread": "threading.Thread(target=write).start()",
    "in a fork": "os.fork() or write()",
    "mapped": """
        import mmap
        with open("checkpoint", "w+b") as file:
            file.truncate(1 << 20)
            mmap.mmap(file.fileno(), 0)[:3] = b"abc"
            mark("begun"), hold(), mark("whole")
        """,
    "a child that uploads from memory": "finished_file(); run('', '--from=checkpoint')",
    "a child that reads": 'finished_file(); run(\'file = open("check" + "point", "rb"); file.read(1)\')',
    "before any file is open": """
        def save_checkpoint():
            mark("begun"), hold(), mark("whole")
        save_checkpoint()
        """,
}
LOGS = {
    "by name": "write('train.log', 'w', 'x' * 100_000)",
    "appended lines": "write('metrics', 'a', 'loss 0.1\\n' * 10_000)",
    "a trickle of lines": "write('metrics', 'w', 'loss 0.1\\n')",
    "appended records": "write('records', 'ab', bytes(8))",
    "shared memory": """
        from multiprocessing.shared_memory import SharedMemory
        (queue := SharedMemory(create=True, size=1 << 20)).buf[0] = 1
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(queue.unlink())), mark("begun")
        """,
    "a data set": "file = open(sys.executable, 'rb'); file.read(1); mark('begun')",
    "a helper": "run('', 'job.py', '.')",
}


def job_that(code):
    return f"{WRITE}\n{textwrap.dedent(code)}\nhold('never')"


@pytest.fixture(autouse=True)
def said(monkeypatch):
    monkeypatch.setattr(notes, "say", (lines := []).append)
    monkeypatch.setattr(save_wait, "_SAY_AFTER", 0.1)
    monkeypatch.setattr(save_wait, "_NEXT_FILE", 0.1)
    monkeypatch.setattr(stopping, "_IDLE_LAUNCHER", 0.0)
    return lines


async def begin_to_stop(job, reason=StopReason.RESTART):
    await job.until(lambda: job.has("begun") and job.group.ranks())
    await job.group.snapshots()
    return asyncio.create_task(job.group.stop(reason))


@pytest.mark.parametrize("kind", KINDS)
async def test_a_save_finishes(tmp_path, said, kind):
    async with running(tmp_path, job_that(KINDS[kind])) as job:
        stop = await begin_to_stop(job)
        await job.until(lambda: said or stop.done())
        assert said[0].startswith("waiting up to 600 s for a save to finish: ")
        job.touch("go")
        await stop
        assert job.has("whole")


@pytest.mark.parametrize("reason", [StopReason.JOB_ENDS, StopReason.LAUNCHER_RESTARTS])
async def test_whatever_the_reason(tmp_path, said, reason):
    async with running(tmp_path, job_that("write()")) as job:
        stop = await begin_to_stop(job, reason)
        await job.until(lambda: said)
        assert str(tmp_path / "checkpoint") in said[0]
        job.touch("go")
        await stop
        assert job.has("whole")


@pytest.mark.parametrize("kind", LOGS)
async def test_what_is_no_save_is_not_waited_for(tmp_path, said, monkeypatch, kind):
    monkeypatch.setattr(saves, "_RATE_TIME", 1e-9)
    monkeypatch.setattr(saves, "_TRICKLE", 1e12 if kind in ("a trickle of lines", "appended records") else 0)
    monkeypatch.setattr(save_wait, "_NEXT_FILE", 3600)
    async with running(tmp_path, job_that(LOGS[kind])) as job:
        stop = await begin_to_stop(job)
        await job.until(stop.done)
        assert not said


async def test_the_next_file_of_a_checkpoint_is_waited_for(tmp_path, said, monkeypatch):
    monkeypatch.setattr(save_wait, "_NEXT_FILE", 3600)
    script = "write('model'); time.sleep(0.3); finished_file(); mark('both'); sys.exit()"
    async with running(tmp_path, job_that(script)) as job:
        stop = await begin_to_stop(job)
        await job.until(lambda: said)
        job.touch("go")
        await job.until(stop.done)
        assert job.has("both")


async def test_a_save_that_a_handler_begins_outlasts_the_grace(tmp_path, said):
    script = """
        signal.signal(signal.SIGTERM, lambda *_: (write(), sys.exit()))
        mark("begun")
        """
    async with running(tmp_path, job_that(script), grace=1.0) as job:
        stop = await begin_to_stop(job, StopReason.JOB_ENDS)
        await job.until(lambda: said)
        job.touch("go")
        await stop
        assert job.has("whole")


async def test_a_save_that_begins_just_before_the_signal(tmp_path, said, monkeypatch):
    async def all_got(*_):
        job.touch("start")
        await job.until(lambda: job.has("begun"))
        return False

    monkeypatch.setattr(ProcessTree, "all_got", all_got)
    async with running(tmp_path, job_that("mark('up'), hold('start'), write()")) as job:
        await job.until(lambda: job.has("up") and job.group.ranks())
        job.signals.append((signal.SIGTERM, time.monotonic()))
        stop = asyncio.create_task(job.group.stop(StopReason.JOB_ENDS, signal.SIGTERM))
        await job.until(lambda: said or stop.done())
        job.touch("go")
        await stop
        assert job.has("whole")


async def test_the_last_look_sees_a_save_of_a_rank_that_it_has_stopped(tmp_path, said, monkeypatch):
    async def late(stopper, pids, number):
        if number == signal.SIGSTOP:
            job.touch("now")
            await job.until(lambda: job.has("begun"))
        await send(stopper, pids, number)

    send = stopping.Stopper._signal
    monkeypatch.setattr(stopping.Stopper, "_signal", late)
    async with running(tmp_path, job_that("mark('ready'), hold('now'), write()")) as job:
        await job.until(lambda: job.has("ready") and job.group.ranks())
        stop = asyncio.create_task(job.group.stop(StopReason.JOB_ENDS))
        await job.until(lambda: said or stop.done())
        job.touch("go")
        await stop
        assert job.has("whole")


async def test_no_save_begins_between_the_last_look_and_the_signal(tmp_path, monkeypatch):
    async def late(stopper, number):
        job.touch("now")
        await asyncio.sleep(0.3)
        return await recipients(stopper, number)

    recipients = stopping.Stopper._recipients
    monkeypatch.setattr(stopping.Stopper, "_recipients", late)
    async with running(tmp_path, job_that("mark('ready'), hold('now'), write()")) as job:
        await job.until(lambda: job.has("ready") and job.group.ranks())
        await job.group.stop(StopReason.JOB_ENDS)
        assert not job.has("checkpoint")


async def test_a_save_that_is_stuck_is_given_up(tmp_path, said, monkeypatch):
    async with running(tmp_path, job_that("file = open('checkpoint', 'wb'); mark('begun')")) as job:
        stop = await begin_to_stop(job)
        await job.until(lambda: said)
        monkeypatch.setattr(save_wait, "_STUCK", 0.1)
        await job.until(stop.done)
        assert said[1].startswith(f"giving up on {tmp_path}/checkpoint")


@pytest.mark.parametrize("by", ["the limit", "a second Ctrl-C", "a lost place"])
async def test_a_save_that_never_ends_is_cut_short(tmp_path, said, monkeypatch, by):
    if by == "the limit":
        monkeypatch.setattr(stopping, "SAVE_LIMIT", 0.5)
    async with running(tmp_path, job_that("write()")) as job:
        stop = await begin_to_stop(job)
        await job.until(lambda: said)
        if by == "a second Ctrl-C":
            job.signals += [(signal.SIGINT, time.monotonic())] * 2
        elif by == "a lost place":
            await job.group.hold()
            job.group.abandon()
        await job.until(stop.done)
        assert by == "a lost place" or said[-1].startswith("cutting a save short")


@pytest.mark.parametrize(
    ("is_log", "signs"),
    [
        (False, {"steps": 50, "written": 10**9, "age": 100.0}),  # an asynchronous checkpoint
        (False, {"written": 0, "age": 10.0}),  # a save that has paused
        (False, {"is_lines": True, "written": 10**9, "age": 100.0}),
        (False, {"is_lines": True, "steps": 1, "written": 10, "age": 0.1}),
        (True, {"is_lines": True, "steps": 2, "written": 10**9, "age": 3.0}),
        (True, {"steps": 2, "written": 500, "age": 3.0}),
        (True, {"written": 500, "age": 100.0}),
    ],
)
def test_it_takes_two_signs_to_make_a_log(is_log, signs):
    assert saves.is_log(**{"is_lines": False, "appends": False, "steps": 0, **signs}) == is_log


@pytest.mark.parametrize(
    ("function", "saving"),
    [
        ("_save_checkpoint", True),
        ("async_save", True),
        ("save", True),
        ("train_and_save", False),
        ("_maybe_log_save_evaluate", False),
        ("save_for_backward", False),
        ("checkpoint", False),
    ],
)
def test_functions_that_are_named_for_saving(function, saving):
    assert bool(saves.saving_function([Frame("train.py", 1, function)])) == saving


CRASH_BESIDE_A_SAVE = """
import os, signal, sys, time, torch

class SlowDisk:
    def __init__(self, file):
        self.file, self.flush = file, file.flush
    def write(self, data):
        open("begun", "w").close()
        time.sleep(len(data) / 400_000)
        return self.file.write(data)

def main(rank):
    if rank:
        while not os.path.exists("begun"):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    with open("checkpoint", "wb") as file:
        torch.save([torch.ones(50_000) for _ in range(6)], SlowDisk(file))
    time.sleep(600)

def spawned(rank):
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    main(rank)

if "RANK" in os.environ:
    main(int(os.environ["RANK"]))
elif __name__ == "__main__":
    torch.multiprocessing.start_processes(spawned, nprocs=2, start_method="fork")
"""


@pytest.mark.parametrize(
    "launch", [("--nproc-per-node=2",), pytest.param(("--", sys.executable), marks=pytest.mark.slow)]
)
def test_the_launcher_does_not_end_a_save_after_a_crash_on_its_host(runs, tmp_path, launch):
    (tmp_path / "job.py").write_text(CRASH_BESIDE_A_SAVE)
    node = runs.node("--no-check", *launch, "job.py")
    assert runs.root_cause(node)[1] == [1], node.output
    assert zipfile.is_zipfile(tmp_path / "checkpoint"), node.output
    assert "for a save to finish" in node.stderr
