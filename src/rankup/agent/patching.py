"""The patches of `inprocess`, as the agent sees them: how they get in, and which repairs rest on them."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path

from rankup.cause_id import CauseId
from rankup.inprocess import patches, swap
from rankup.inprocess.protocol import LAUNCHER_VARIABLE, SOCKET_VARIABLE
from rankup.launchers import words
from rankup.launchers.launcher import Launcher
from rankup.preflight import remedies
from rankup.preflight.prober import IMPORT_TIMEOUT
from rankup.report import Finding

_IS_SWAPPED = f"""
import os, sys
sys.path[:] = filter(None, sys.path)
from torch.distributed import init_process_group
os._exit(not hasattr(init_process_group, {swap.MARK!r}))
"""


def python_path(users: str | None) -> str:
    return os.pathsep.join(filter(None, [str(Path(patches.__file__).with_name("site")), users]))


def backend_to_probe(asked: str) -> str:
    """A mixed group, such as "cpu:gloo,cuda:nccl", stands or falls with NCCL."""
    families = {swap.family(part.rpartition(":")[2]) for part in asked.lower().split(",")}
    return "nccl" if "nccl" in families else families.pop() if len(families) == 1 else asked


def can_swap(launcher: Launcher) -> bool:
    """Whether the backend swap takes hold in the job's interpreter, started as the job starts it."""
    if launcher.serves:
        return False
    env = {
        **os.environ,
        "PYTHONPATH": python_path(os.environ.get("PYTHONPATH")),
        SOCKET_VARIABLE: "nobody",
        LAUNCHER_VARIABLE: "1",
        swap.BACKEND_VARIABLE: "rankup",
    }
    command = [launcher.python, *words.isolating_flags(launcher.argv), "-c", _IS_SWAPPED]
    done = subprocess.run(
        command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=IMPORT_TIMEOUT
    )
    return done.returncode == 0


def without_failed_repairs(
    findings: Sequence[Finding], blind_spots: Collection[str], launcher: Launcher
) -> tuple[Finding, ...]:
    """`findings`, with no repair marked as applied that the job's processes could not make."""
    not_swapped = patches.BACKEND_SWAP.key in blind_spots or swap.MIXED_GROUP in blind_spots
    # A launcher, or a scheduler's task, is told the new port and needs no patch.
    not_moved = (
        patches.MOVED_STORE.key in blind_spots and launcher.ranks_are == "somewhere" and not launcher.is_agent
    )

    def has_failed(finding: Finding) -> bool:
        if finding.cause == CauseId.PORT_IN_USE:
            return not_moved
        return not_swapped and any(map(remedies.is_applied_swap, finding.remedies))

    return tuple(remedies.unapplied(each) if has_failed(each) else each for each in findings)
