"""Accelerate: which of its checkpoints every rank has finished."""

from __future__ import annotations

import functools
import os
from typing import Any

from .. import training


def watch_save_state(module: Any) -> None:
    if not training.is_on("recover"):
        return
    save = module.Accelerator.save_state

    @functools.wraps(save)
    def watched(self: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        path = output_dir
        if self.project_configuration.automatic_checkpoint_naming:
            path = os.path.join(self.project_dir, "checkpoints", f"checkpoint_{self.save_iteration}")
            if os.path.isdir(path) and os.listdir(path):
                path = None  # Accelerate refuses to write there, and leaves it whole.
        if path is None:
            return save(self, output_dir, *args, **kwargs)
        with training.current.saving(os.fspath(path), announce=True):
            return save(self, output_dir, *args, **kwargs)

    module.Accelerator.save_state = watched
