"""Satellites without Ray: a process gets a worker's variables, and calls what the patch of torch would."""

import asyncio
import json
import signal
import sys

import psutil
import pytest

from rankup.agent import blindness, patching, satellite
from rankup.agent.satellites import AskHeartbeats, Satellites
from rankup.job.snapshots import RankSnapshot
from rankup.job.spec import JobSpec
from rankup.job.stacks import Frame
from rankup.launchers.launcher import Launcher
from tests.support.processes import PATIENCE

WORKER = """
import os, time
from _rankup_inprocess.libraries import ray
from _rankup_inprocess.rank import this_process
ray.meet_satellite()
this_process.join(0, 1, "ray-1")
print("joined", flush=True)
while not os.path.exists("end"):
    time.sleep(0.01)
"""


@pytest.fixture
def worker(start):
    def start_worker(satellites, **changes):
        env = {**satellites.variables(), "PYTHONPATH": patching.python_path(None), **changes}
        agent = {**json.loads(env["RANKUP_RAY"]), "addresses": []}
        return start(sys.executable, "-c", WORKER, env={**env, "RANKUP_RAY": json.dumps(agent)})

    return start_worker


async def until(satellites, condition):
    async def beat():
        while not condition():
            satellites.send(AskHeartbeats(30))
            await asyncio.sleep(0.02)

    await asyncio.wait_for(beat(), PATIENCE)


async def test_a_worker_outlives_its_satellite(worker, tmp_path):
    errors = []
    satellites = Satellites(lambda *_: None, errors.append)
    process = worker(satellites)
    await until(satellites, satellites.last_seen)
    assert [(each.world, each.owner) for each in await satellites.snapshots()] == [("ray-1", "ray")]
    key = satellites.variables()["RANKUP_RAY_TOKEN"]
    (started,) = (
        each
        for each in psutil.process_iter(["cmdline", "environ"])
        if "rankup.agent.satellite" in (each.info["cmdline"] or ()) and key in each.info["environ"].values()
    )
    started.send_signal(signal.SIGKILL)
    await until(satellites, lambda: not satellites.last_seen())
    # Any other rank would end itself a second after its agent.
    await asyncio.sleep(1.5)
    (tmp_path / "end").touch()
    assert (process.wait(), errors) == (0, [])
    satellites.close()


async def test_without_the_key_a_worker_runs_unwatched_and_says_so(worker, tmp_path):
    told = []
    satellites = Satellites(lambda _, event: told.append(event), told.append)
    process = worker(satellites, RANKUP_RAY_TOKEN="another")
    await until(satellites, lambda: "joined" in process.stdout and "run unwatched" in process.stderr)
    (tmp_path / "end").touch()
    assert (process.wait(), told) == (0, [])
    satellites.close()


def test_a_satellite_never_dials_its_own_host_for_another(monkeypatch):
    monkeypatch.setattr(satellite, "own_addresses", lambda: ("172.17.0.1", "198.18.0.2"))
    assert satellite._routes("another-host", ["198.18.0.1", "172.17.0.1"]) == ["198.18.0.1"]


def test_what_is_out_of_sight_on_ray_is_said_once_and_taken_back(monkeypatch):
    clock, told = [1.0], []
    monkeypatch.setattr(blindness.time, "monotonic", lambda: clock[0])
    sight = blindness.Blindness(
        Launcher(["python", "driver.py"], JobSpec()), ["NCCL_P2P_DISABLE"], told.append
    )
    one_of_two = [RankSnapshot(0, world_size=2, frames=(Frame("driver.py", 1, "train"),), owner="ray")]
    for clock[0], ranks in (
        (59, []),
        (61, []),
        (62, []),
        (63, one_of_two),
        (80, one_of_two),
        (99, one_of_two),
    ):
        sight.look(ranks, uses_ray=True, patience=30)
    repair, none, over, some = told
    assert "set NCCL_P2P_DISABLE in runtime_env" in repair.text
    assert none.text.startswith("No rank has been seen in 60 s: no worker of Ray")
    assert (over.text, over.is_over) == (none.text, True)
    assert some.text.startswith("rankup sees only some of Ray's ranks.")
