"""The part of rankup that runs inside the job's own Python processes.

It uses only the standard library and relative imports, never imports torch, and does nothing until the
agent asks. `patches` lists all that it changes. Whatever goes wrong here must cost the diagnosis and
not the job.
"""

from __future__ import annotations

import os

from . import patches
from .line import SOCKET_VARIABLE
from .rank import LAUNCHER_VARIABLE, this_process


def start() -> None:
    if not os.environ.get(SOCKET_VARIABLE):
        return
    patches.install()
    if not os.environ.pop(LAUNCHER_VARIABLE, ""):
        this_process.register_if_launched_as_rank()
