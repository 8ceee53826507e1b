"""While a costly repair is provisional, a rank shows its own settings before it joins its group."""

import asyncio
import json
import os
import signal
import sys
from types import SimpleNamespace

import pytest

from rankup.inprocess import provisional
from rankup.job.events import Heartbeat
from tests.run.local_group import running

REPAIR = {"RANKUP_PROVISIONAL_REPAIR": "600", "NCCL_IB_DISABLE": "1"}
TRAINS = """
import json, torch, torch.distributed as dist
os.environ["NCCL_IB_HCA"] = f"mlx5_{rank}"
seen = []
for store in ("first", "second"):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/{store}", rank=rank, world_size=2)
    dist.barrier()
    seen += [dist.get_backend(), dist.get_backend(dist.new_group(backend="gloo"))]
    dist.barrier()
    time.sleep(0.05)  # Gloo can hang or abort if its thread is still letting go of the last call.
    dist.destroy_process_group()
json.dump([seen, os.environ.get("NCCL_IB_DISABLE"), os.environ.get("FI_NEW")], open(f"seen{rank}", "w"))
"""
# What the patch of init_process_group does, without the seconds that torch's import takes.
ASKS = """
from _rankup_inprocess import provisional
try:
    provisional.reconsider(rank, 1, {"device_id": 0})
except KeyboardInterrupt:
    mark("interrupted")
mark(f"went on with {os.environ.get('NCCL_IB_DISABLE')}")
"""


class Checks:
    def __init__(self, changes=None):
        self.asked, self.cancelled, self.reply = [], 0, asyncio.Event()
        self._changes = changes

    async def reconsider(self, message):
        self.asked.append(message)
        try:
            await self.reply.wait()
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        return {**self._changes}


async def test_the_reply_can_withdraw_a_swap_and_a_waiting_rank_is_not_stalled(tmp_path):
    checks = Checks({"NCCL_IB_DISABLE": None, "RANKUP_BACKEND": None, "FI_NEW": "1"})
    env = {**REPAIR, "RANKUP_BACKEND": "rankup", "CUDA_VISIBLE_DEVICES": "", "OTHER": "kept out"}
    async with running(tmp_path, TRAINS, 2, env, checks.reconsider) as job:
        await job.until(lambda: len(checks.asked) == 2)
        job.events.clear()
        await job.beat(10)
        assert len(job.events) >= 10
        assert all(
            each.collectives and not any(one.longest for one in each.waits) for each in job.told(Heartbeat)
        )
        checks.reply.set()
        await job.until(lambda: job.failures() or job.states() == ["finished"] * 2)
    assert job.failures() == []
    assert json.loads((tmp_path / "seen1").read_text()) == [["gloo"] * 4, None, "1"]
    _, message = sorted(checks.asked, key=lambda each: each["rank"])
    variables = message.pop("env")
    assert message == {
        "kind": "reconsider",
        "world": "main",
        "rank": 1,
        "world_size": 2,
        "local_rank": 1,
        "backend": "gloo",
        "gpu": None,
    }
    expected = {"NCCL_IB_DISABLE": "1", "NCCL_IB_HCA": "mlx5_1", "CUDA_VISIBLE_DEVICES": ""}
    assert {
        name: variables[name] for name in variables.keys() - os.environ.keys() | expected.keys()
    } == expected


@pytest.mark.parametrize("seconds", [None, "soon", "nan", "-1"])
async def test_without_a_time_to_wait_a_rank_does_not_ask(tmp_path, seconds):
    checks = Checks()
    async with running(
        tmp_path, ASKS, 1, {**REPAIR, "RANKUP_PROVISIONAL_REPAIR": seconds}, checks.reconsider
    ) as job:
        await job.until(lambda: job.states() == ["finished"])
    assert (job.has("went on with 1"), checks.asked) == (True, [])


@pytest.mark.parametrize("end", ["deadline", "interrupt", "give up", "error"])
async def test_without_a_reply_a_rank_goes_on_unchanged(tmp_path, end):
    checks = Checks()
    env = {**REPAIR, "RANKUP_PROVISIONAL_REPAIR": "0.2" if end == "deadline" else "600"}
    script = f"signal.signal(signal.SIGINT, signal.default_int_handler)\n{ASKS}"
    async with running(tmp_path, script, 1, env, checks.reconsider, errors=end == "error") as job:
        await job.until(lambda: checks.asked)
        if end == "interrupt":
            os.kill(*job.group.pids(), signal.SIGINT)
        elif end == "give up":
            job.group.give_up()
        elif end == "error":
            checks.reply.set()
        await job.until(lambda: job.states() == ["finished"])
    assert job.has("went on with 1")
    assert (job.has("interrupted"), checks.cancelled) == (end == "interrupt", end != "error")


def test_the_chosen_gpu_is_told_without_initialising_cuda(monkeypatch):
    cuda = SimpleNamespace(is_initialized=lambda: False)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    devices = [
        None,
        2,
        *(
            SimpleNamespace(type=kind, index=index)
            for kind, index in [("cuda", 1), ("cuda", None), ("cpu", 0)]
        ),
    ]
    assert list(map(provisional._chosen_gpu, devices)) == [None, 2, 1, None, None]
    cuda.is_initialized, cuda.current_device = lambda: True, lambda: 3
    assert list(map(provisional._chosen_gpu, devices)) == [3, 2, 1, 3, 3]
