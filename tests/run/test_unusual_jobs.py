"""Healthy jobs that look like trouble: rankup may speak, and they finish untouched."""

import os
import sys
import time
from pathlib import Path

import pytest

from tests.run.local_group import running
from tests.support.needs import need, needs_gloo_recorder
from tests.support.processes import PATIENCE

JOB = Path(__file__).with_name("jobs") / "unusual.py"


@needs_gloo_recorder
@pytest.mark.parametrize(
    ("case", "said"),
    [
        ("unpickles_slowly", "Rank 0 holds up the job"),
        ("saves_in_a_thread", "wait for each other"),
        ("outlives_its_function", "is in `hold`"),
        ("trains_in_a_thread", "is in `hold`"),
        ("loads_in_workers", "which is in `hold`, unusual.py"),
        ("one_group_stays_busy", "Rank 1 holds up the job. Rank 0 waits in all_reduce #2 at"),
    ],
)
def test_a_job_that_stands_still_is_described_and_goes_on(runs, tmp_path, case, said):
    node = runs.node("--no-check", "--stall-after=1", "--", sys.executable, JOB, case)
    node.wait_for(said)
    # Long enough for one more round of snapshots.
    with pytest.raises(AssertionError, match="still running"):
        node.wait(1.5)
    (tmp_path / "go").touch()
    assert (node.wait(), runs.report(node)["status"]) == (0, "ok"), node.output


CLOSES_DESCRIPTORS = """
import contextlib, socket
from _rankup_inprocess import channel
unread = os.environ["UNREAD"].encode()
def close_descriptors():
    global ours, theirs
    numbers = [int(name) for name in os.listdir("/proc/self/fd")]
    os.closerange(3, max(numbers) + 1)
    # It takes every number that was open, as a job with many files may.
    ours, theirs = socket.socketpair()
    for number in set(numbers) - {0, 1, 2, ours.fileno(), theirs.fileno()}:
        os.dup2(ours.fileno(), number)
    theirs.send(unread)
    mark("closed")

# It happens at the worst moment: right beside a use of the socket by rankup's thread.
when, name = os.environ["MOMENT"].split()
def interrupted(*args, use=getattr(channel, name)):
    setattr(channel, name, use)
    if when == "before":
        close_descriptors()
    result = use(*args)
    if when == "after":
        close_descriptors()
    return result
setattr(channel, name, interrupted)

while not os.path.exists("closed"):
    time.sleep(0.01)
hold()
def waiting(end):
    with contextlib.suppress(BlockingIOError):
        return end.recv(999, socket.MSG_DONTWAIT)
    return b""
assert (waiting(ours), waiting(theirs)) == (unread, b"")
mark("done")
"""


@pytest.mark.parametrize("unread", ["", "the job's own bytes"])
@pytest.mark.parametrize("moment", ["before send", "after send", "before receive_question"])
async def test_a_descriptor_that_the_job_has_closed_is_left_alone(tmp_path, moment, unread):
    async with running(tmp_path, CLOSES_DESCRIPTORS, env={"MOMENT": moment, "UNREAD": unread}) as job:
        await job.until(lambda: job.has("closed"))
        await job.until(
            lambda: [each for each in job.group.ranks() if each.frames and each.frames[-1].function == "hold"]
        )
        job.touch()
        await job.until(lambda: job.states() in (["finished"], ["dead"]))
    assert job.has("done")


HOLDS_THE_INTERPRETER = """
def hold_the_interpreter():
    os.mkfifo("pipe")
    ctypes.PyDLL(None).open(b"pipe", os.O_RDONLY)
hold()
for number in range(signal.SIGRTMIN, signal.SIGRTMAX) if rank else ():
    signal.signal(number, signal.SIG_DFL if rank == 1 else lambda number, _: sys.exit(f"got {number}"))
os.chdir(f"rank{rank}")
hold_the_interpreter()
"""


@pytest.mark.parametrize("py_spy", [False, True])
async def test_the_signal_that_asks_for_a_stack_is_sent_only_while_it_is_ours(tmp_path, monkeypatch, py_spy):
    """Rank 0 leaves the signals alone, rank 1 resets them, and rank 2 handles them."""
    if py_spy:
        need(os.geteuid() == 0, "py-spy may not read another process")
    else:
        monkeypatch.setattr("rankup.agent.stacks.with_py_spy", lambda _: ())
    pipes = [tmp_path / f"rank{rank}/pipe" for rank in range(3)]
    for pipe in pipes:
        pipe.parent.mkdir()
    async with running(tmp_path, HOLDS_THE_INTERPRETER, ranks=3) as job:
        await job.until(lambda: sum(bool(each.frames) for each in job.group.ranks()) == 3)
        job.touch()
        await job.until(
            lambda: all(map(Path.exists, pipes)) and not any(each.answered for each in job.group.ranks())
        )
        expected, deadline = (
            [["hold_the_interpreter"]] + [["hold_the_interpreter"] * py_spy] * 2,
            time.monotonic() + PATIENCE,
        )
        while (
            seen := [[frame.function for frame in each.frames[-1:]] for each in await job.group.snapshots()]
        ) != expected:
            assert time.monotonic() < deadline, seen
        for pipe in pipes:
            pipe.write_text("")
        await job.until(lambda: not job.group.pids())
        assert job.states() == ["finished"] * 3


TRIAL = """
import torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
raise RuntimeError("CUDA out of memory")
"""


@pytest.mark.parametrize(
    "env", [{}, {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}], ids=["script", "rank"]
)
def test_a_trial_that_the_job_starts_keeps_its_traceback(runs, env):
    trial = f"subprocess.run([sys.executable, '-c', {TRIAL!r}], capture_output=True, text=True)"
    job = f"import subprocess, sys; assert 'out of memory' in {trial}.stderr"
    node = runs.node("--no-check", "--", "env", *map("=".join, env.items()), sys.executable, "-c", job)
    assert (node.wait(), runs.report(node)["status"]) == (0, "ok"), node.output
