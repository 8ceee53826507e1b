"""The part of the watch that runs inside the job's own Python processes.

It uses only the standard library and relative imports, never imports torch, and does nothing until the
supervisor asks. Whatever goes wrong here must cost the diagnosis and not the job.
"""

from __future__ import annotations

import os

from . import distributed, launchers
from .hooks import after_import
from .line import SOCKET_VARIABLE
from .rank import LAUNCHER_VARIABLE, this_process


def start() -> None:
    if not os.environ.get(SOCKET_VARIABLE):
        return
    after_import("torch.version", distributed.turn_recorder_on)
    after_import("torch.distributed.distributed_c10d", distributed.watch_process_groups)
    after_import("torch.distributed.rendezvous", distributed.follow_moved_store)
    after_import("multiprocessing.process", launchers.watch_spawned_functions)
    after_import("torch.distributed.elastic.multiprocessing.errors", launchers.report_exit_statuses)
    after_import("torch.distributed.elastic.agent.server.api", launchers.quieten_torchrun)
    launchers.install_excepthook()
    if not os.environ.pop(LAUNCHER_VARIABLE, ""):
        this_process.enlist_if_launched_as_rank()
