"""Where runs are found."""

from __future__ import annotations

import os
from pathlib import Path


def default_run_dir() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "rankup", "runs")
