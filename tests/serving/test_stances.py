"""Which stacks wait for a request, and what the policy makes of idle worlds."""

import os
import subprocess
import sys

import pytest

from rankup.attach import environ
from rankup.diagnose import serving
from rankup.inprocess import worlds
from rankup.job import fold_worlds
from rankup.job.attempts import AttemptRecord, Waits
from rankup.job.collectives import Collective
from rankup.job.snapshots import RankSnapshot
from rankup.job.stacks import Frame
from rankup.job.state import JobState

PYTHON, PACKAGES = "/usr/lib/python3.11", "/env/site-packages"
QUEUE = (f"{PYTHON}/queue.py get", f"{PYTHON}/threading.py wait")
VLLM = f"{PACKAGES}/vllm/v1/executor/multiproc_executor.py"
C10D = f"{PACKAGES}/torch/distributed/distributed_c10d.py"
RAY = f"{PACKAGES}/ray/_private/worker.py main_loop"
MAIN = "/app/serve.py main"


def stack(*frames, source=""):
    return [Frame(file, 1, function, source) for file, function in map(str.split, frames)]


@pytest.mark.parametrize("frames", [stack(MAIN, *QUEUE), stack(MAIN, source='prompt = input(">>> ")')])
def test_a_wait_for_input_is_one_for_a_request_unless_the_process_trains(frames):
    assert (serving.stance(frames), serving.stance(frames, trains=True)) == ("awaits", "works")


@pytest.mark.parametrize(
    ("frames", "stance"),
    [
        (stack(MAIN, source="x = self.input(batch)"), "works"),
        (stack(MAIN, "/app/data.py __next__", *QUEUE), "works"),
        (stack("/app/run.py train_one_epoch", *QUEUE), "works"),
        (stack(MAIN, f"{PYTHON}/http/client.py getresponse", f"{PYTHON}/socket.py readinto"), "works"),
        (stack(MAIN, f"{PYTHON}/subprocess.py communicate", f"{PYTHON}/selectors.py select"), "works"),
        (stack(f"{PYTHON}/asyncio/base_events.py _run_once", "/app/serve.py generate"), "works"),
        (stack("<string> train", *QUEUE), "works"),
        (stack(RAY), "awaits"),
        (stack(f"{PYTHON}/threading.py _bootstrap", f"{PYTHON}/threading.py run"), "awaits"),
        (stack(RAY, "/app/actor.py update"), "works"),
        (stack(f"{VLLM} worker_busy_loop", "/rankup/inprocess/serving.py step", "/shm.py dequeue"), "awaits"),
        (stack(f"{VLLM} worker_busy_loop", f"{VLLM} _execute_worker_rpc", *QUEUE), "works"),
        (stack(MAIN, f"{C10D} broadcast"), "follows"),
        (stack(MAIN, f"{C10D} barrier"), "works"),
    ],
)
def test_other_stacks_mean_the_same_whether_or_not_it_trains(frames, stance):
    assert serving.stance(frames) == serving.stance(frames, trains=True) == stance


def test_on_a_gpu_the_record_shows_what_a_rank_waits_in():
    frames = stack("/app/serve.py loop", source="size = header.item()")
    assert serving.stance(frames, [Collective("0", 7, "broadcast", "nccl", "scheduled")]) == "follows"
    assert serving.stance(frames, [Collective("0", 7, "all_reduce", "nccl", "scheduled")]) == "works"


def test_a_world_is_idle_across_nodes_and_that_wait_never_counts():
    attempt = AttemptRecord()
    fold_worlds.on_waits(attempt, 1, (Waits(1.0, stance="follows"),), 1.0)
    assert not attempt.is_idle
    fold_worlds.on_waits(attempt, 0, (Waits(stance="awaits", serves=True),), 2.0)
    fold_worlds.on_waits(attempt, 1, (Waits(3600.0, stance="follows"),), 3600.0)
    assert (attempt.is_idle, attempt.longest_wait) == (True, 0)
    fold_worlds.on_waits(attempt, 0, (Waits(serves=True),), 3601.0)
    fold_worlds.on_waits(attempt, 1, (Waits(3603.0, stance="follows"),), 3603.0)
    assert (attempt.is_idle, attempt.longest_wait) == (False, 2)


def test_each_host_may_have_a_world_of_its_own_at_one_port():
    state = JobState()
    ranks = [RankSnapshot(rank, host, world_size=2, world="world-5") for host in "ab" for rank in range(2)]
    fold_worlds.on_snapshots(
        state, [*ranks, RankSnapshot(0, "a"), RankSnapshot(0, state="finished", world="x")]
    )
    assert {name: list(each) for name, each in state.worlds.items()} == {
        "main": [0],
        "world-5@a": [0, 1],
        "world-5@b": [0, 1],
    }
    assert state.ranks == state.worlds["main"]


def test_a_world_has_one_name_however_its_ranks_reach_the_store(monkeypatch):
    monkeypatch.setenv("MASTER_PORT", "21000")
    monkeypatch.setenv("RANKUP_MOVED_PORT", "29500:21000")
    calls = [{}, {"init_method": "tcp://localhost:29500"}, {"init_method": "tcp://[::1]:29500?rank=1"}]
    assert {worlds.name(each, None) for each in calls} == {"world-29500"}
    assert worlds.name({"init_method": "file:///tmp/a b/$(x).store"}, None) == "world-abxstore"


def test_variables_that_a_process_has_set_itself_are_read_from_its_memory():
    script = "import os, sys; os.environ['RANK'] = '3'; print(flush=True); sys.stdin.read()"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        found = environ.read(child.pid)
    assert (found["RANK"], found["PATH"]) == ("3", os.environ["PATH"])
