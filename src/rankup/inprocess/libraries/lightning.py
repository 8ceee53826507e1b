"""Lightning's Trainer: it resumes from the newest whole checkpoint, and saves at a fault."""

from __future__ import annotations

import copy
import functools
import os
import signal
import sys
from typing import Any

from .. import preemption, resuming, training
from ..gate import Gate, StepEnd
from ..rescue import Refusal, demand_tested, rescuer

_TESTED = ("2.6",)


def lead_fit(module: Any) -> None:
    if not training.is_on("recover"):
        return
    package = module.__name__.rsplit(".", 2)[0]
    # `fit` may spawn the ranks. This runs in each of them.
    run_stage = module.Trainer._run
    for name in ("_restore_modules_and_callbacks", "dump_checkpoint", "_get_loops_state_dict"):
        getattr(module._CheckpointConnector, name)
    callback = type("RankupCallback", (_Callback, module.Callback), {})

    @functools.wraps(run_stage)
    def run_from_the_newest(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        # The Tuner's searches are calls of `fit` too.
        tunes = any(getattr(each, "_early_exit", False) for each in trainer.callbacks)
        if trainer.state.fn != "fit" or tunes or training.current.is_led or not training.is_watched():
            return run_stage(trainer, *args, **kwargs)
        run, connector = _Run(trainer, callback, package), trainer._checkpoint_connector
        connector._restore_modules_and_callbacks = run.restore
        try:
            result = run_stage(trainer, *args, **kwargs)
        finally:
            training.current.is_led = False
            del connector._restore_modules_and_callbacks
            vars(trainer).pop("save_checkpoint", None)
            trainer.callbacks = [each for each in trainer.callbacks if not isinstance(each, _Callback)]
        if run.gate:
            rescuer.stand_down()
        return result

    module.Trainer._run = run_from_the_newest


class _Callback:
    def __init__(self, run: _Run) -> None:
        self._run = run

    def on_train_start(self, *_: object) -> None:
        self._run.begin()

    def on_before_optimizer_step(self, *_: object) -> None:
        if self._run.gate:
            self._run.gate.before_update()

    def on_train_batch_end(self, *_: object) -> None:
        self._run.end_batch()

    def on_validation_end(self, *_: object) -> None:
        self._run.forget_step()

    def on_train_epoch_end(self, *_: object) -> None:
        self._run.forget_step()


class _Run:
    """One call of `fit`."""

    def __init__(self, trainer: Any, callback: type, package: str) -> None:
        self._trainer, self._callback, self._package = trainer, callback, package
        self._restore = trainer._checkpoint_connector._restore_modules_and_callbacks
        self._write = trainer.save_checkpoint
        # As the script gave them. Lightning later fills in a logger's version, which each attempt changes.
        given = [getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks]
        self._root = str(next(filter(None, given), trainer.default_root_dir))
        self._place = repr(
            [given, [each.name for each in trainer.loggers], type(trainer.lightning_module).__name__]
        )
        self._asked, self._step = "", 0
        self.gate: Gate | None = None

    def restore(self, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        """By now the ranks have their process group."""
        trainer = self._trainer
        # A plugin may write later, or elsewhere.
        is_local = (
            "://" not in self._root and type(trainer.strategy.checkpoint_io).__name__ == "TorchCheckpointIO"
        )
        if is_local and trainer.world_size == resuming.world_size():
            self._checkpoints = resuming.Checkpoints(self._root, self._place, trainer.world_size)
            adopted = self._checkpoints.newest()
            self._asked = "" if adopted else str(checkpoint_path or "")
            checkpoint_path = adopted or checkpoint_path
            trainer.callbacks.append(self._callback(self))
            trainer.save_checkpoint, training.current.is_led = self.write, True
        self._restore(checkpoint_path, *args, **kwargs)

    def begin(self) -> None:
        trainer = self._trainer
        self._step = trainer.global_step
        if self._asked:
            self._checkpoints.note_origin(self._asked, self._step)
        if not trainer.optimizers:
            return
        training.current.begin(trainer.optimizers[0], "Lightning", self._step)
        if training.is_on("jit"):
            self.gate = Gate(trainer.optimizers[0], self._doubt())
            # Lightning's own handler makes a collective wherever the signal finds the rank, and can hang.
            scripts = trainer._signal_connector._original_handlers.get(signal.SIGTERM)
            rescuer.stand_by(self.gate, in_place_of_the_framework=scripts == signal.SIG_DFL)

    def end_batch(self) -> None:
        trainer, gate = self._trainer, self.gate
        steps, self._step = trainer.global_step - self._step, trainer.global_step
        for _ in range(steps):
            training.current.count_step()
        if gate and not trainer.fit_loop._should_accumulate():
            gate.end_step(self._describe)
            if gate.must_stop:
                rescuer.gate = None
                preemption.save_and_exit(self._save_on_signal)

    def forget_step(self) -> None:
        if self.gate and not self._trainer.sanity_checking:
            self.gate.forget_step("a validation or the end of an epoch has come since the last step")

    def write(self, filepath: Any, weights_only: Any = None, *args: Any, **kwargs: Any) -> None:
        path = str(filepath)
        # Nothing can rightly be resumed from weights alone, and a hidden file is a search's own.
        is_resumable = not (weights_only or "://" in path or os.path.basename(path).startswith("."))
        step = self._trainer.global_step
        with self._checkpoints.saving(path, step) if is_resumable else training.current.saving(path):
            self._write(filepath, weights_only, *args, **kwargs)

    def _path(self, step: int) -> str:
        directory = getattr(self._trainer.checkpoint_callback, "dirpath", None) or self._root
        return os.path.join(directory, f"rankup-step={step}.ckpt")

    def _save_on_signal(self) -> str:
        self.write(path := self._path(self._step), False)
        return path

    def _doubt(self) -> str:
        trainer = self._trainer
        if len(trainer.optimizers) > 1 or not trainer.lightning_module.automatic_optimization:
            return "the module steps its optimizers itself"
        return demand_tested("Lightning", sys.modules[self._package].__version__, _TESTED)

    def _describe(self) -> StepEnd:
        """The loops and the data have moved on by the time of a fault."""
        trainer, data = self._trainer, self._trainer.datamodule
        then = {"epoch": trainer.current_epoch, "global_step": trainer.global_step}
        then["loops"] = trainer._checkpoint_connector._get_loops_state_dict()
        if position := data and data.state_dict():
            then[type(data).__qualname__] = copy.deepcopy(position)
        return StepEnd("", functools.partial(self._write_alone, then))

    def _write_alone(self, then: dict[str, Any]) -> str:
        trainer, step = self._trainer, then["global_step"]
        if why := self._checkpoints.why_not_to_add(step):
            raise Refusal(why)
        connector = trainer._checkpoint_connector
        connector._get_loops_state_dict = lambda: then["loops"]
        with self._checkpoints.stage() as stage:
            written = os.path.join(stage, "rescued.ckpt")
            trainer.strategy.checkpoint_io.save_checkpoint(
                {**connector.dump_checkpoint(False), **then}, written
            )
            self._checkpoints.add(written, self._path(step), step)
        return self._path(step)
