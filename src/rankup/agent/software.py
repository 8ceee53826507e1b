"""What this node would run, so that a spare which differs can be refused."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import subprocess
from pathlib import Path

from rankup.control.messages import Software
from rankup.launchers.launcher import Launcher

_ASK = "import importlib.metadata as m; print(m.version('torch'))"


def of(launcher: Launcher) -> Software:
    digest = ""
    with contextlib.suppress(OSError):
        digest = hashlib.sha256(Path(launcher.script).read_bytes()).hexdigest()
    return Software(digest, _torch_release(launcher.python) if launcher.uses_torch else "")


@functools.cache
def _torch_release(python: str) -> str:
    try:
        done = subprocess.run([python, "-c", _ASK], stdin=subprocess.DEVNULL, capture_output=True, timeout=8)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace").strip()[-60:]
