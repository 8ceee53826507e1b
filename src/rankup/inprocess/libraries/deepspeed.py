"""DeepSpeed: which of its checkpoints every rank has finished."""

from __future__ import annotations

import functools
import os
from typing import Any

from .. import training


def watch_save_checkpoint(engine: Any) -> None:
    if not training.is_on("recover"):
        return
    save = engine.DeepSpeedEngine.save_checkpoint

    @functools.wraps(save)
    def watched(self: Any, save_dir: Any, tag: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not save_dir:
            return save(self, save_dir, tag, *args, **kwargs)
        path = os.path.join(save_dir, f"global_step{self.global_steps}" if tag is None else str(tag))
        with training.current.saving(path, announce=True, pointer=os.path.abspath(f"{save_dir}/latest")):
            return save(self, save_dir, tag, *args, **kwargs)

    engine.DeepSpeedEngine.save_checkpoint = watched
