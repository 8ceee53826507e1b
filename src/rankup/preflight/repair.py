"""One way to repair a job: what it changes on each node, and what that costs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from rankup.cause_id import CauseId
from rankup.preflight.changes import Changes
from rankup.preflight.inventory import Inventory, SurveyedNode

FREE = "none"


@dataclass(frozen=True)
class Repair:
    """`causes` are those that it can cure, the likeliest first. `changes` has an entry for each node.

    `milder` are cheaper forms of it, cheapest first. They are tried once this one is known to work.
    `per_host` means that NCCL lets hosts differ in it, so that it can be made `only_on` some nodes.
    """

    summary: str
    causes: tuple[CauseId, ...] = field(compare=False)
    changes: tuple[Changes, ...] = field(compare=False)
    cost: str = FREE
    milder: tuple[Repair, ...] = field(default=(), compare=False)
    variant: str = ""
    per_host: bool = False
    only_on: tuple[int, ...] = ()

    @property
    def is_costly(self) -> bool:
        return self.cost != FREE

    @property
    def variables(self) -> set[str]:
        return {name for each in self.changes for name in each.env}

    def on(self, node: int) -> Changes:
        return Changes() if self.only_on and node not in self.only_on else self.changes[node]

    def limited_to(self, nodes: tuple[int, ...]) -> Repair:
        """Unchanged unless that is allowed, and gains something."""
        return replace(self, only_on=nodes) if self.per_host and self.is_costly else self


Repairs = tuple[Repair, ...]


def combine(inventory: Inventory, repairs: Iterable[Repair]) -> list[Changes]:
    combined = [Changes()] * len(inventory.members)
    for repair in repairs:
        combined = [so_far | repair.on(node) for node, so_far in enumerate(combined)]
    return combined


def setting(member: SurveyedNode, env: Mapping[str, str | None]) -> Changes:
    """Leaves out what the node has set already."""
    return Changes({name: value for name, value in env.items() if member.settings.get(name) != value})


def everywhere(inventory: Inventory, **env: str) -> tuple[Changes, ...]:
    return tuple(setting(member, env) for member in inventory.members)
