"""The agent and its parts, each alone. Their processes are real, and need no torch."""

import asyncio
import sys
import threading

import pytest

from rankup.agent import subreaper
from rankup.agent.agent import Agent
from rankup.agent.attempts import AttemptRunner
from rankup.agent.checks import Checks
from rankup.agent.config import RunConfig
from rankup.agent.diagnostician import Diagnostician
from rankup.agent.directory import INTERNAL_ERRORS, RunDirectory
from rankup.agent.tasks import InternalErrors, Tasks
from rankup.agent.worker_group import WorkerGroup
from rankup.control.plane import ControlPlane
from rankup.coordinator import failures, stalls
from rankup.coordinator.diagnosis import DiagnosisTask
from rankup.job import events
from rankup.job.settings import PolicySettings
from rankup.job.spec import JobSpec, Node
from rankup.job.state import Preparation
from rankup.launchers.launcher import Command, Launcher
from rankup.report import Attempt, Report
from tests.coordinator.model import raise_again
from tests.support.processes import PATIENCE, eventually

NODE = Node("node0")


class OneRank(Launcher):
    def command(self, placement):
        return Command(self.argv, {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"})


@pytest.fixture
def parts(tmp_path, monkeypatch):
    """What the agent and its runner are made from, for a rank that runs `code`."""
    # The tests' own process must not inherit orphans.
    monkeypatch.setattr(subreaper, "become_subreaper", lambda: None)

    def make(code, **settings):
        config = RunConfig(
            OneRank([sys.executable, "-c", code], JobSpec()), PolicySettings(check=False, **settings)
        )
        plane, checks = ControlPlane(0, [NODE], ("127.0.0.1", 0)), Checks(config, None, None)
        checks.join(plane)
        return config, plane, RunDirectory(tmp_path), checks

    return make


def run(work):
    return asyncio.run(asyncio.wait_for(work, PATIENCE))


def test_the_runner_takes_its_orders_in_turn_and_tells_what_became_of_the_ranks(parts):
    code = "import os, time\nif os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': time.sleep(999)"
    ended = Report("run", "ok", attempts=(Attempt(1, 0.0, 0.0, "healthy"),))
    told = []

    async def play():
        runner = AttemptRunner(*parts(code, max_restarts=1), told.append, Tasks(raise_again).spawn)

        async def until(event):
            while event not in told:
                runner.beat()
                await asyncio.sleep(0.02)

        runner.start(events.Start(1, 0, 1, True, False, Preparation()), NODE, 0, 1)
        await until(events.RanksChanged("running"))
        runner.restart(
            events.Restart(ended, 0, None, False, ""), lambda stuck: told.append(events.Ready(unfit=stuck))
        )
        runner.start(events.Start(2, 1, 1, True, False, Preparation()), NODE, 0, 1)
        await until(events.RanksChanged("finished"))
        await until(events.CommandEnded())
        return await runner.finish(events.Finish(ended, 0))

    assert run(play()) == 0
    assert told.index(events.Ready()) < told.index(events.CommandEnded())
    assert not [each for each in told if isinstance(each, events.Failed)]


def divide_by_zero(*_):
    return 1 / 0


@pytest.mark.parametrize("fault", ["snapshot raises", "diagnosis raises", "diagnosis hangs"])
def test_kill_after_fires_whatever_becomes_of_the_diagnosis(parts, monkeypatch, fault):
    over = threading.Event()
    monkeypatch.setattr(stalls, "DIAGNOSIS_TIME", 1.0)
    if fault == "snapshot raises":
        monkeypatch.setattr(WorkerGroup, "snapshots", divide_by_zero)
    else:
        monkeypatch.setattr(
            failures, "stall", divide_by_zero if "raises" in fault else lambda *_: over.wait() and None
        )
    config, plane, directory, checks = parts("import time; time.sleep(999)", stall_after=0.5, kill_after=1.0)

    async def play():
        agent = Agent(config, plane, directory, checks, InternalErrors(directory.keep_traceback))
        finish = await agent.run()
        await agent.runner.finish(finish)
        return agent, finish

    agent, finish = run(play())
    over.set()
    assert (finish.status, finish.report.cause, agent.broken) == (1, "insufficient-evidence", False)
    if "raises" in fault:
        kept = directory.path / INTERNAL_ERRORS
        eventually(lambda: kept.exists() and "in divide_by_zero" in kept.read_text(), "the traceback")


def test_only_the_newest_diagnosis_of_a_kind_waits_behind_a_slow_one():
    go, found = threading.Event(), []

    def task(event):
        return DiagnosisTask(lambda: go.wait() and event, event)

    async def play():
        diagnostician = Diagnostician(found.append, raise_again)
        for event in (*map(events.HangDiagnosed, range(5)), events.FailuresDiagnosed(1)):
            diagnostician.submit(task(event))
        go.set()
        while len(found) < 3:
            await asyncio.sleep(0.01)

    run(play())
    assert found == [events.HangDiagnosed(0), events.HangDiagnosed(4), events.FailuresDiagnosed(1)]
