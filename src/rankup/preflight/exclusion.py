"""The nodes that a Slurm user had better do without."""

from __future__ import annotations

from collections.abc import Iterable

from rankup.cause_id import CauseId
from rankup.preflight.inventory import Inventory
from rankup.report import Finding

_OF_A_NODE = (CauseId.GPU_FAULT, CauseId.GPU_DEGRADED, CauseId.SLOW_NODE, CauseId.SLOW_LINK)
# A file system may be shared, and is then as bad on any other node.
_OF_STORAGE = (CauseId.STORAGE_STALLED, CauseId.DISK_FULL)


def for_slurm(inventory: Inventory, findings: Iterable[Finding]) -> tuple[str, ...]:
    """A slow link between two hosts is neither's fault."""
    if inventory.members[0].survey.platform != "slurm":
        return ()
    findings = [each for each in findings if not each.pairs]
    names = {host for each in findings if each.cause in _OF_A_NODE for host in each.hosts}
    for cause in _OF_STORAGE:
        named = {host for each in findings if each.cause == cause for host in each.hosts}
        if 2 * len(named) <= len(inventory.members):
            names |= named
    surveys = [inventory.members[nodes[0]].survey for nodes in inventory.hosts]
    # mpirun and ssh can carry one node's variables to all.
    is_reliable = len({each.slurm_name for each in surveys} - {""}) == len(
        {each.hostname for each in surveys}
    )
    chosen = (member.survey for member in inventory.named(names))
    return tuple(
        dict.fromkeys(each.slurm_name if is_reliable else each.hostname.partition(".")[0] for each in chosen)
    )
