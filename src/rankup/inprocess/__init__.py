"""The part of rankup that runs inside the job's own Python processes.

    protocol   all that they and the agent say to each other, over a `channel`
    patches    all that changes in other libraries, each of which has a file in `libraries`
    rank       a rank's connection, and the thread that answers with its `progress`
    worlds     which of the job's worlds a rank is in
    serving    what a stack cannot show of a server's or Ray's worker

Where a job can restart, `training` says where it begins and what it saves. Under --recover, `resuming`
keeps a `ledger` of whole checkpoints. Under --jit-checkpoint the ranks meet at a `gate` in each step, for a
`preemption` or a `rescue`.

It uses only the standard library and relative imports, never imports torch, and does nothing until the
agent asks. Whatever goes wrong here must cost the diagnosis and not the job.
"""

from __future__ import annotations

import os

from .protocol import LAUNCHER_VARIABLE, RAY_VARIABLE, SOCKET_VARIABLE


def start() -> None:
    if not os.environ.get(SOCKET_VARIABLE):
        return
    from . import patches
    from .rank import this_process

    patches.install()
    # Ray's workers may be given a rank's variables, in any of several worlds.
    if not (os.environ.pop(LAUNCHER_VARIABLE, "") or RAY_VARIABLE in os.environ):
        this_process.register_if_launched_as_rank()
