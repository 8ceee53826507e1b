"""safetensors: a script that writes its weights with it has saved."""

from __future__ import annotations

import functools
import os
from typing import Any

from .. import training


def watch_save_file(module: Any) -> None:
    if not training.is_on():
        return
    save = module.save_file

    @functools.wraps(save)
    def watched(tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        if training.current.is_saving or not training.current.is_checkpoint(tensors):
            return save(tensors, filename, *args, **kwargs)
        with training.current.saving(os.fspath(filename)):
            return save(tensors, filename, *args, **kwargs)

    module.save_file = watched
