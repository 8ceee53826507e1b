"""The parts of a job that `check` times, which of them are alike, and which can be timed at once."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from rankup.host.gpus import Gpu
from rankup.preflight.inventory import Inventory, SurveyedNode

# Enough for every pair of eight. No larger job takes more.
ROUNDS = 7


@dataclass(frozen=True, eq=False)
class End:
    """A rank. `host` is the first node of its host, and `place` counts that host's ranks."""

    rank: int
    host: SurveyedNode
    place: int
    # Its GPU's model, and its number on the host. Empty and None on the CPU.
    model: str = ""
    number: int | None = None
    gpu: Gpu = field(default_factory=Gpu)

    @property
    def slot(self) -> tuple[float, int] | None:
        """The most that its GPU's PCIe link can do."""
        return next((each.most_pcie for each in self.host.health.gpus if each.uuid == self.gpu.uuid), None)


@dataclass(frozen=True, eq=False)
class Part:
    """It is compared only with those of an equal `like`."""

    kind: Literal["cpu", "gpu", "link"]
    ends: tuple[End, ...]
    like: Hashable
    # Whether its time counts the waits for a core. Only these show a CPU that is shared, but on a busy
    # machine they hide one that is slow. So a CPU is timed both ways.
    with_waits: bool = True

    @property
    def spans_hosts(self) -> bool:
        return self.ends[0].host is not self.ends[-1].host

    @property
    def occupies(self) -> set[object]:
        """A host's ranks may share one network card."""
        return {end.host if self.spans_hosts else end for end in self.ends}


def of_job(inventory: Inventory, models: Sequence[str]) -> list[list[Part]]:
    """Lists of parts that are timed apart, the CPUs first. `models` names each rank's GPU, if it has one."""
    hosts = [_ends(inventory, nodes, models) for nodes in inventory.hosts]
    # Another build of torch may multiply with another library.
    cpus = [Part("cpu", (end,), (end.host.survey.models.cpu, end.host.runtime.torch)) for end, *_ in hosts]
    lists = [
        [replace(part, with_waits=False) for part in cpus],
        cpus,
        [
            Part("gpu", (end,), (end.model, end.host.runtime.torch))
            for ends in hosts
            for end in ends
            if end.model
        ],
        [part for ends in hosts for part in _within(ends)],
        list(_between(hosts)),
    ]
    return [each for each in lists if each]


def pairings(count: int) -> list[list[tuple[int, int]]]:
    """Rounds in which nobody has two partners. Up to eight, each meets every other.

    Beyond that, each meets its two neighbours, as in NCCL's rings, and some others near and far.
    """
    circle = count - 1 + count % 2

    def round_robin(turn: int) -> list[tuple[int, int]]:
        facing = [((turn + step) % circle, (turn - step) % circle) for step in range(1, circle // 2 + 1)]
        return [(min(pair), max(pair)) for pair in [*facing, (turn, circle)] if max(pair) < count]

    if circle <= ROUNDS:
        return [pairs for turn in range(circle) if (pairs := round_robin(turn))]
    neighbours = [[(one, one + 1) for one in range(first, count - 1, 2)] for first in (0, 1)]
    turns = (math.floor(each * circle / (ROUNDS - 2)) for each in range(ROUNDS - 2))
    return neighbours + [[pair for pair in round_robin(turn) if pair[1] - pair[0] > 1] for turn in turns]


def rounds(parts: Sequence[Part], spread: int = 1) -> list[list[Part]]:
    """As few as will do, but `spread` or more, unless there are fewer parts."""
    packed: list[tuple[list[Part], set[object]]] = [([], set()) for _ in range(min(spread, len(parts)))]
    for index, part in enumerate(parts):
        first, occupies = index % spread, part.occupies
        free = next((each for each in packed[first:] + packed[:first] if each[1].isdisjoint(occupies)), None)
        if free is None:
            packed.append(free := ([], set()))
        free[0].append(part)
        free[1].update(occupies)
    return [each for each, _ in packed]


def _ends(inventory: Inventory, nodes: Sequence[int], models: Sequence[str]) -> list[End]:
    ends: list[End] = []
    host = inventory.members[nodes[0]]
    for member in (inventory.members[node] for node in nodes):
        visible = member.survey.visible_gpus
        known = {gpu.uuid: (number, gpu) for number, gpu in enumerate(member.survey.devices)}
        for index, rank in enumerate(member.ranks, member.first_gpu):
            if not models[rank]:
                ends.append(End(rank, host, len(ends)))
            elif index < len(visible):  # else it shares a GPU with an earlier rank
                number, gpu = known.get(visible[index], (index, Gpu()))
                ends.append(End(rank, host, len(ends), models[rank], number, gpu))
    # Ranks on the CPU are all alike, so the first stands for its host.
    return ends if ends and ends[0].model else [End(host.ranks[0], host, 0)]


def _within(ends: Sequence[End]) -> Iterator[Part]:
    for pairs in pairings(len(ends)):
        for one, other in ((ends[first], ends[second]) for first, second in pairs):
            distance = one.gpu.distances[other.number or 0 :][:1]
            like = one.host.hardware, distance, frozenset((end.model, end.slot) for end in (one, other))
            yield Part("link", (one, other), like)


def _between(hosts: Sequence[Sequence[End]]) -> Iterator[Part]:
    """Between the ranks at one place of their hosts, since each GPU may have a card and a rail of its own."""
    for place in range(max(map(len, hosts))):
        rail = [ends[place] for ends in hosts if place < len(ends)]
        for pairs in pairings(len(rail)):
            for one, other in ((rail[first], rail[second]) for first, second in pairs):
                one_machine = one.host.survey.boot_id == other.host.survey.boot_id
                one_nvlink = one.gpu.nvlink_domain == other.gpu.nvlink_domain
                both = frozenset((end.host.hardware, end.number) for end in (one, other))
                yield Part("link", (one, other), (place, both, one_machine, one_nvlink))
