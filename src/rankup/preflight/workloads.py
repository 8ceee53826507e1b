"""The program of a rank that is timed: it carries out one `messages.Order` after another.

It runs under the job's interpreter, where rankup may not be installed, so it imports nothing of rankup.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from rankup.probe.probe import ProbeRank

# Several of the scheduler's time slices, so that a CPU that is shared shows as slow.
_PRODUCT_TIME = 0.03
# A GPU's matrices grow while one product is quicker than this.
_SMALLEST_SIDE, _LARGEST_SIDE, _QUICK_PRODUCT = 256, 4096, 0.004
# A transfer is sized to take this long, so that a very slow link costs no more time than a fast one.
_TRANSFER_TIME = 0.01
_TRANSFERS, _MOST_TRANSFERS = 2, 8
# In floats.
_SMALLEST, _LARGEST = 1 << 14, {"cpu": 1 << 22, "cuda": 1 << 25}


def run(rank: ProbeRank) -> None:
    device = rank.init_process_group()
    # A group's first operation needs all of its ranks.
    dist.all_reduce(torch.zeros(1, device=device))
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")  # tensor cores, as in training
    rank.report(stage="collective")
    on_cpu, on_device, links = _Product(torch.device("cpu")), _Product(device), _Links(device)
    for order in rank.orders():
        answer: Any = 0.0
        if order["kind"] == "model":
            answer = _model(device)
        elif order["kind"] == "link":
            answer = links.speed(order["peer"])
        elif order["kind"] != "load":
            answer = (on_cpu if order["kind"] == "cpu" else on_device).speed(
                order["core"], order["with_waits"]
            )
        rank.report(answer=answer)
        while order["kind"] == "load" and not rank.has_an_order():
            on_device.load()


def _model(device: torch.device) -> str:
    """A part of a GPU may have the name of the whole."""
    if device.type != "cuda":
        return ""
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name} with {gpu.multi_processor_count} multiprocessors"


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _run_delay() -> float:
    """For how many seconds this thread has waited while others had its core."""
    with contextlib.suppress(OSError), open("/proc/thread-self/schedstat") as file:
        return int(file.read().split()[1]) / 1e9
    return 0.0


class _Product:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def speed(self, core: int, with_waits: bool) -> float:
        """In GFLOP/s. The scheduler would keep it on one core, whose bad luck would pass for a fault."""
        allowed = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [allowed[core % len(allowed)]])
        matrices = self._matrices
        began, waited, products = time.perf_counter(), _run_delay(), 0
        while time.perf_counter() - began < _PRODUCT_TIME or not products:
            self._time(*matrices)
            products += 1
        waited = 0.0 if with_waits else _run_delay() - waited
        seconds = time.perf_counter() - began - waited
        os.sched_setaffinity(0, allowed)
        return products * 2 * len(matrices[0]) ** 3 / seconds / 1e9

    def load(self) -> None:
        """The copy keeps the PCIe link from saving power."""
        self._time(*self._matrices)
        self._matrices[1][:_SMALLEST_SIDE].cpu()

    @functools.cached_property
    def _matrices(self) -> tuple[torch.Tensor, torch.Tensor]:
        side = _SMALLEST_SIDE
        while True:
            # Zeros would draw less power than real data.
            factor = torch.rand(side, side, device=self._device)
            matrices = factor, torch.empty_like(factor)
            seconds = min(self._time(*matrices) for _ in range(3))
            if self._device.type == "cpu" or side == _LARGEST_SIDE or seconds > _QUICK_PRODUCT:
                return matrices
            side *= 2

    def _time(self, factor: torch.Tensor, product: torch.Tensor) -> float:
        started = time.perf_counter()
        torch.mm(factor, factor, out=product)
        _wait(self._device)
        return time.perf_counter() - started


class _Links:
    """Both ends take the same steps, since they agree on each time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._largest = device, _LARGEST[device.type]
        # By peer, in floats a second.
        self._best: dict[int, float] = {}

    def speed(self, peer: int) -> float:
        """In GB/s, both ways at once, so that the slower way counts."""
        if peer not in self._best:
            self._best[peer] = self._rate(peer, _SMALLEST)  # NCCL connects at first use
        rates = []
        for _ in range(_MOST_TRANSFERS):
            count = self._fitting(peer)
            rate = self._rate(peer, count)
            self._best[peer] = max(self._best[peer], rate)
            # One that turns out far too small has measured the latency.
            if 2 * count > self._fitting(peer):
                rates.append(rate)
            if len(rates) == _TRANSFERS:
                break
        return max(rates, default=rate) * 4 / 1e9

    def _fitting(self, peer: int) -> int:
        return min(max(int(self._best[peer] * _TRANSFER_TIME), _SMALLEST), self._largest)

    @functools.cached_property
    def _buffers(self) -> torch.Tensor:
        return torch.zeros(2, self._largest, device=self._device)

    def _rate(self, peer: int, count: int) -> float:
        sent, received = self._buffers[:, :count]
        _wait(self._device)
        started = time.perf_counter()
        self._exchange(peer, sent, received)
        # A send is over once its data is under way. This is over once it has arrived.
        self._exchange(peer, sent[:1], received[:1])
        seconds = torch.full((2,), time.perf_counter() - started, device=self._device)
        self._exchange(peer, seconds[:1], seconds[1:])
        # Each time spans the whole transfer. The longer one also has a wait for the other end.
        return count / min(seconds.tolist())  # type: ignore[no-any-return]

    def _exchange(self, peer: int, sent: torch.Tensor, received: torch.Tensor) -> None:
        both = [dist.P2POp(dist.irecv, received, peer), dist.P2POp(dist.isend, sent, peer)]
        for work in dist.batch_isend_irecv(both):
            work.wait()
        _wait(self._device)
