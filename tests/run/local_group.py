"""A worker group with real processes, and no agent, coordinator or torchrun around it."""

import asyncio
import contextlib
import shlex
import sys
import textwrap
import time

from rankup.agent.directory import Logs
from rankup.agent.stopping import StopReason
from rankup.agent.worker_group import WorkerGroup
from rankup.job.events import Failed
from rankup.job.spec import JobSpec, Node
from rankup.launchers.launcher import Command, Launcher
from tests.support.processes import PATIENCE

# What each script may use.
PRELUDE = """
import atexit, ctypes, os, signal, sys, time
rank = int(os.environ["RANK"])
def hold(name="go"):
    while not os.path.exists(name):
        time.sleep(0.01)
def mark(name):
    open(name, "w").close()
"""


class Shell(Launcher):
    """It starts the ranks as its children, and outlasts them."""

    ranks_are = "its children"
    is_agent = True


class LocalGroup:
    def __init__(self, directory, reconsider, grace):
        self.events, self.errors, self.signals = [], [], []
        self.directory, self.logs = directory, Logs(directory / "logs")
        launcher = Shell([], JobSpec())
        launcher.grace = grace
        self.group = WorkerGroup(
            launcher, self.logs, self.events.append, self.signals, reconsider, self.errors.append
        )

    def told(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def failures(self):
        return [event.failure for event in self.told(Failed)]

    def states(self):
        return [rank.state for rank in self.group.ranks()]

    def touch(self, name="go"):
        (self.directory / name).write_text("")

    def has(self, *names):
        return all((self.directory / name).exists() for name in names)

    async def until(self, condition):
        """It beats meanwhile, as the agent would."""
        deadline = time.monotonic() + PATIENCE
        while not (result := condition()):
            assert time.monotonic() < deadline, (self.events, self.errors)
            self.group.beat(0)
            await asyncio.sleep(0.02)
        return result

    async def beat(self, times):
        left = iter(range(times, -1, -1))
        await self.until(lambda: not next(left))


@contextlib.asynccontextmanager
async def running(directory, script, ranks=1, env=None, reconsider=None, grace=30.0, errors=0):
    """`errors` is how many internal errors the test expects."""
    (directory / "job.py").write_text(PRELUDE + textwrap.dedent(script))
    python = shlex.quote(sys.executable)
    starts = "".join(f"RANK={rank} LOCAL_RANK={rank} {python} job.py & " for rank in range(ranks))
    shell = f"cd {shlex.quote(str(directory))}; unset RANKUP_LAUNCHER; {starts} wait; exec sleep 600"
    job = LocalGroup(directory, reconsider, grace)
    command = Command(["sh", "-c", shell], {"WORLD_SIZE": str(ranks)})
    await job.group.start(Node("here", nproc=ranks), command, env or {}, {})
    try:
        yield job
    finally:
        if job.group.status is None:
            await job.group.stop(StopReason.UNUSED)
        await job.group.flush(complete=False)
    assert len(job.errors) == errors, job.errors
