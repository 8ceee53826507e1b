"""What `rankup run` was asked to do."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from rankup.job.settings import PolicySettings
from rankup.launchers.launcher import Launcher


@dataclass(frozen=True)
class RunConfig:
    launcher: Launcher
    policy: PolicySettings
    fix: bool = True
    backend: str | None = None
    min_busbw: float | None = None
    run_dir: Path | None = None
    on_event: str | None = None
    metrics_file: Path | None = None
