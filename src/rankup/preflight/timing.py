"""`check`'s measurements, as node 0 conducts them: one set of test ranks, on the job's own backend."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from rankup.host.health import MachineHealth
from rankup.preflight import comparison, parts, trial
from rankup.preflight.changes import Changes
from rankup.preflight.comparison import Tally
from rankup.preflight.deadline import Deadline, OutOfTimeError
from rankup.preflight.inventory import Inventory
from rankup.preflight.messages import Backend, Order, Trial
from rankup.preflight.parts import Part
from rankup.preflight.rpc import NotCheckedError, PreflightRpc

T = TypeVar("T")

# Seconds: for all of the comparison; and between two looks at one part, so that a hiccup spoils only one.
_TIME, _PAUSE = 300.0, 1.0
# Successive passes use cores that are far apart, and a host's ranks use different ones.
_CORE_STEP = 11


@dataclass
class Timings:
    """`under_load` has two readings of each node while its GPUs work. `problem` is why some are missing."""

    tallies: dict[Part, Tally] = field(default_factory=dict)
    under_load: list[list[MachineHealth]] = field(default_factory=list)
    problem: str = ""
    # The node whose rank has failed, if one has.
    failed_on: int | None = None


def measure(rpc: PreflightRpc, inventory: Inventory, backend: Backend) -> Timings:
    timings, ranks = Timings(), _TimedRanks(rpc, inventory)
    try:
        models = ranks.start(backend)
        timings.tallies = comparison.compare(parts.of_job(inventory, models), ranks.time, ranks.pause)
        if any(models):
            rpc.show("reading the GPUs under load")
            ranks.load()
            for _ in range(2):
                ranks.pause()
                timings.under_load.append(rpc.ask("read_devices", MachineHealth))
    except NotCheckedError as why:
        timings.problem, timings.failed_on = str(why), why.node
    except OutOfTimeError:
        timings.problem = f"the measurements' {_TIME:.0f} s are over"
    with contextlib.suppress(NotCheckedError):
        rpc.tell("stop", [False])
    return timings


class _TimedRanks:
    def __init__(self, rpc: PreflightRpc, inventory: Inventory) -> None:
        self._rpc, self._inventory, self._deadline = rpc, inventory, Deadline.after(_TIME)
        self._everyone = range(inventory.world_size)

    def start(self, backend: Backend) -> list[str]:
        """Returns the model of each rank's GPU."""
        self._rpc.show("timing each part beside its peers")
        number, on_gpus = trial.next_number(), trial.runs_on_gpus(self._inventory, backend)
        trials = [
            Trial(number, backend, Changes(), member.first_gpu if on_gpus else None, timed=True)
            for member in self._inventory.members
        ]
        self._rpc.tell("start", trials)
        models = self._ask(dict.fromkeys(self._everyone, Order("model")), dict[int, str])
        return [models.get(rank, "") for rank in self._everyone]

    def time(self, together: Sequence[Part], number: int) -> list[float]:
        self._deadline.check()
        orders = {
            end.rank: Order(part.kind, other.rank, number * _CORE_STEP + end.place, part.with_waits)
            for part in together
            for end, other in zip(part.ends, reversed(part.ends), strict=True)
        }
        speeds = self._ask(orders, dict[int, float])
        return [speeds[part.ends[0].rank] for part in together]

    def load(self) -> None:
        self._ask(dict.fromkeys(self._everyone, Order("load")), dict[int, float])

    def pause(self) -> None:
        time.sleep(_PAUSE)

    def _ask(self, orders: Mapping[int, Order], kind: type[dict[int, T]]) -> dict[int, T]:
        own: list[Any] = [
            {rank: orders[rank] for rank in member.ranks if rank in orders}
            for member in self._inventory.members
        ]
        return {rank: answer for each in self._rpc.ask("order", kind, own) for rank, answer in each.items()}
