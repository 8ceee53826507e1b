"""A slow rank in a real job, and that the search for one harms no job."""

import asyncio
import contextlib
import socket
import subprocess
import sys
import threading

import pytest

from rankup.agent import profiles
from rankup.agent.polling import Polling
from rankup.agent.ranks import MonitoredRank
from rankup.coordinator import event_log
from rankup.host import gpu_clocks
from rankup.inprocess import channel, recorders
from rankup.inprocess.progress import Progress
from rankup.inprocess.rank import answer_to
from rankup.job.events import CollectProfiles
from tests.support.paced_plan import Plan


def monitored(number, connection=None):
    rank = MonitoredRank(0, connection, None)
    rank.introduce({**rank.hello, "rank": number}, is_the_launchers=True)
    rank.heartbeats.start_clock(0)
    return rank


@pytest.mark.slow
def test_a_slow_rank_is_named_alone_on_every_host_and_the_job_goes_on(runs, make_hosts, tmp_path):
    plan = Plan(shape="blocking", ranks=3, step=0.2, slow_rank=2, slowness=1, where="loader")
    flags = ("--no-check", "--max-restarts=1", "--run-dir=runs")
    nodes = runs.on_hosts(make_hosts(3), *flags, *plan.words())
    for node in nodes:
        node.wait_for("rankup: Rank 2 on node2 is slow")
    (tmp_path / "stop").touch()
    for node in nodes:
        report = runs.report(node)
        assert (node.wait(), report["status"], len(report["attempts"])) == (0, "ok", 1)
        (warning,) = report["warnings"]
        assert (warning["cause"], warning["ranks"], warning["hosts"]) == ("slow-rank", [2], ["node2"])
        assert "the data loader, in `read_batch`" in warning["summary"]
        *others, slow = report["waiting"][-1]["shares"]
        assert len(others) == 2
        assert slow < min(others)
    logs = list((tmp_path / "runs").rglob(event_log.NAME))
    decisions = [each for log in logs for each in event_log.replay(*event_log.read(log))]
    assert any(isinstance(again, CollectProfiles) for _, again in decisions)
    assert all(entry.what == again for entry, again in decisions)


def test_a_collection_of_garbage_cannot_fall_into_a_sample():
    """With sys._current_frames() itself, this hangs on Python 3.11.0 to 3.11.8."""
    program = """
import gc, threading
from rankup.inprocess.threads import current_frames
class Local(threading.local): pass
def sample(): return current_frames()
for objects in range(600, 720):
    gc.collect(0)
    cycle = [Local()]; cycle.append(cycle); del cycle
    kept = [set() for _ in range(objects)]
    assert sample()
    del kept
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def test_a_fault_in_the_sampling_costs_no_heartbeat(monkeypatch):
    monkeypatch.setattr(recorders, "counters", lambda _: 1 / 0)
    monkeypatch.setattr(recorders, "gpu", lambda: 1 / 0)
    progress = Progress(threading.get_ident())
    assert answer_to({"kind": "profile", "fast": True, "read_recorders": False}, progress)["profile"] is None
    assert answer_to({"kind": "heartbeat", "sample": True}, progress)["heartbeat"]["statuses"] == {}


def test_a_rank_that_answers_badly_or_never_is_left_out_and_not_pestered(monkeypatch):
    monkeypatch.setattr(profiles, "_ANSWER_TIME", 0.01)
    good = {
        "times": [1, 2, 3],
        "groups": [],
        "stacks": [{"mark": "", "asleep": False, "frames": [], "count": 3}],
        "run_delay": 0.0,
        "gpu": "",
        "transfers": False,
        "partners": None,
    }

    async def two_rounds(ranks):
        profiler = profiles.Profiler()
        for number in (1, 2):
            collecting = asyncio.create_task(profiler.collect(ranks, CollectProfiles(number)))
            await asyncio.sleep(0)  # lets it ask
            for rank, answer in zip(ranks, (good, None, {**good, "times": []}), strict=False):
                profiler.on_answer(rank, answer)
            assert [each.rank for each in await collecting] == [0]

    with contextlib.ExitStack() as stack:
        pairs = [socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(4)]
        ends = [[stack.enter_context(end) for end in pair] for pair in pairs]
        asyncio.run(two_rounds([monitored(number, ours) for number, (ours, _) in enumerate(ends)]))
        (silent := ends[3][1]).setblocking(False)
        assert channel.receive_question(silent)["kind"] == "profile"
        with pytest.raises(BlockingIOError):
            channel.read(silent)


class Node:
    """Four ranks, whose heartbeats move unless they are `stuck`."""

    def __init__(self, patience=30):
        self.ranks = [monitored(number) for number in range(4)]
        self.polling, self.patience, self.now, self.stuck = Polling(), patience, 0, {}

    def beat(self):
        self.now += 1
        asked = self.polling.whom(self.ranks, self.patience)
        for rank in asked:
            count = self.stuck.get(rank.rank, self.now)
            heartbeat = {
                "numbers": "",
                "position": "",
                "outline": [],
                **dict.fromkeys(("in_distributed", "trains", "rests"), False),
                "begun": count,
            }
            rank.heartbeats.take({"statuses": {"0": [count + 1, count]}, **heartbeat}, self.now)
        return len(asked)


def test_one_rank_mostly_speaks_for_a_smooth_job_unless_the_user_is_impatient():
    smooth, impatient = Node(), Node(patience=5)
    assert sorted([smooth.beat() for _ in range(60)][-12:]) == [1] * 10 + [4] * 2
    assert {impatient.beat() for _ in range(60)} == {4}


@pytest.mark.parametrize(("rank", "delay"), [(0, 4), (3, 12)])
@pytest.mark.parametrize("since", range(30, 36))
def test_all_are_asked_again_soon_after_any_rank_stands_still(rank, delay, since):
    node = Node()
    for _ in range(since):
        node.beat()
    node.stuck[rank] = since
    assert [node.beat() for _ in range(30)][delay:] == [4] * (30 - delay)
    assert 24 <= node.ranks[rank].heartbeats.longest_wait <= 30


def test_nvml_s_clocks_tell_heat_from_the_power_cap(monkeypatch):
    import pynvml

    gpus = [
        (1980, pynvml.nvmlClocksThrottleReasonSwPowerCap),
        (990, pynvml.nvmlClocksThrottleReasonHwThermalSlowdown),
    ]
    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: len(gpus),
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": lambda gpu: f"GPU-{gpu}",
        "nvmlDeviceGetMaxClockInfo": lambda gpu, clock: 1980,
        "nvmlDeviceGetClockInfo": lambda gpu, clock: gpus[gpu][0],
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda gpu: gpus[gpu][1],
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.setattr(gpu_clocks, "_BETWEEN_READINGS", 0)
    assert gpu_clocks._ask_nvml() == {"0": (1.0, ""), "1": (0.5, "hardware thermal slowdown")}
