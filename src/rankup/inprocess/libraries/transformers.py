"""Hugging Face's Trainer, and so TRL and LLaMA-Factory: it resumes rightly, and saves at a fault."""

from __future__ import annotations

import copy
import functools
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import ledger, preemption, resuming, training
from ..gate import Gate, StepEnd
from ..rescue import Refusal, demand_tested, rescuer

_TESTED = ("5.27",)
_STATE = "trainer_state.json"
# While a save is under way, the calls that would delete older checkpoints.
_rotations: list[list[Callable[[], None]]] = []


def lead_trainer(module: Any) -> None:
    if not training.is_on("recover"):
        return
    import inspect

    train = module.Trainer.train
    signature = inspect.signature(train)
    signature.bind_partial(resume_from_checkpoint=None, trial=None)
    for name in ("_save_checkpoint", "_maybe_log_save_evaluate"):
        getattr(module.Trainer, name)
    callback = type("RankupCallback", (_Callback, module.TrainerCallback), {})

    @functools.wraps(train)
    def train_from_the_newest(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(trainer, *args, **kwargs)
        is_the_job = training.is_watched() and trainer.args.world_size == resuming.world_size()
        if not is_the_job or call.arguments.get("trial") is not None or training.current.is_led:
            return train(trainer, *args, **kwargs)
        run = _Run(module, trainer)
        call.arguments["resume_from_checkpoint"] = run.choose(call.arguments.get("resume_from_checkpoint"))
        trainer.add_callback(ours := callback(run))
        before, training.current.is_led = dict(vars(trainer)), True
        vars(trainer).update(_save_checkpoint=run.write, _maybe_log_save_evaluate=run.after_step)
        try:
            result = train(*call.args, **call.kwargs)
        finally:
            training.current.is_led = False
            trainer.remove_callback(ours)
            for name in ("_save_checkpoint", "_maybe_log_save_evaluate", "_run_epoch"):
                vars(trainer).pop(name, None)
                if name in before:
                    setattr(trainer, name, before[name])
        if run.gate:
            rescuer.stand_down()
        return result

    module.Trainer.train = train_from_the_newest
    if hasattr(module, "rotate_checkpoints"):
        module.rotate_checkpoints = _once_whole(module.rotate_checkpoints)


def _once_whole(rotate: Any) -> Any:
    """Rank 0 would delete the last whole checkpoint while the others still write their parts of the next."""

    @functools.wraps(rotate)
    def rotate_later(*args: Any, **kwargs: Any) -> None:
        if _rotations:
            _rotations[-1].append(functools.partial(rotate, *args, **kwargs))
        else:
            rotate(*args, **kwargs)

    return rotate_later


class _Callback:
    def __init__(self, run: _Run) -> None:
        self._run = run

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._run.begin()

    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        self._run.before_update()

    def on_step_end(self, *_: object, **__: object) -> None:
        training.current.count_step()
        self._run.end_step(evaluated=False)

    def on_save(self, *_: object, **__: object) -> None:
        self._run.after_callbacks_saved()


class _Run:
    """One call of `train`."""

    def __init__(self, module: Any, trainer: Any) -> None:
        self._module, self._trainer, args = module, trainer, trainer.args
        self._checkpoints = resuming.Checkpoints(args.output_dir, "Trainer", args.world_size)
        self._write, self._after_step = trainer._save_checkpoint, trainer._maybe_log_save_evaluate
        self._adopted = self._asked = ""
        self._saved_step: int | None = None
        self.gate: Gate | None = None

    def choose(self, asked: Any) -> Any:
        self._adopted = self._checkpoints.newest(needs=_STATE)
        if self._adopted:
            return self._adopted
        if asked is True and os.path.isdir(self._trainer.args.output_dir):
            self._asked = self._module.get_last_checkpoint(self._trainer.args.output_dir) or ""
        elif isinstance(asked, (str, os.PathLike)):
            self._asked = os.fspath(asked)
        return asked

    def begin(self) -> None:
        trainer, state = self._trainer, self._trainer.state
        if self._asked:
            self._checkpoints.note_origin(self._asked, state.global_step)
        if self._adopted and _has_finished(state):
            # Trainer would take one more step from its last checkpoint.
            trainer._run_epoch = lambda *_, **__: None
            return
        if self._adopted and trainer.is_world_process_zero():
            for caveat in _caveats(self._module, trainer, self._adopted):
                resuming.say(caveat)
        self._saved_step = state.global_step if self._adopted else None
        training.current.begin(trainer.optimizer, "Trainer", state.global_step)
        if training.is_on("jit"):
            self.gate = Gate(trainer.optimizer, _doubt(trainer), _generators)
            rescuer.stand_by(self.gate)

    def before_update(self) -> None:
        if self.gate:
            self.gate.before_update()

    def end_step(self, evaluated: bool) -> None:
        if self.gate:
            self.gate.end_step(functools.partial(self._describe, evaluated))

    def after_step(self, *args: Any, **kwargs: Any) -> Any:
        """Trainer logs, evaluates and saves here, after each step and after each epoch."""
        trainer, evaluates = self._trainer, self._trainer.control.should_evaluate
        result = self._after_step(*args, **kwargs)
        if evaluates:
            self.end_step(evaluated=True)  # It has drawn random numbers, and may have found a best model.
        if self.gate and self.gate.must_stop and (evaluates or not _evaluates_at_epoch_end(trainer)):
            rescuer.gate = None
            preemption.save_and_exit(self._save_on_signal)
        return result

    def write(self, *args: Any, **kwargs: Any) -> Any:
        trainer, step = self._trainer, self._trainer.state.global_step
        if trainer.args.save_only_model:  # Nothing can rightly be resumed from it.
            with training.current.saving(self._path(step)):
                return self._write(*args, **kwargs)
        _rotations.append([])
        try:
            with self._checkpoints.saving(self._path(step), step):
                result = self._write(*args, **kwargs)
        finally:
            rotations = _rotations.pop()
        self._saved_step = step
        for rotate in rotations:
            rotate()
        return result

    def after_callbacks_saved(self) -> None:
        """They may have added files to the checkpoint, or changed some."""
        if (step := self._trainer.state.global_step) == self._saved_step and os.path.isdir(self._path(step)):
            self._checkpoints.commit(self._path(step), step)

    def _path(self, step: int) -> str:
        return os.path.abspath(os.path.join(self._trainer.args.output_dir, f"checkpoint-{step}"))

    def _save_on_signal(self) -> str:
        trainer = self._trainer
        if self._saved_step != trainer.state.global_step:
            trainer.args.save_only_model = False
            self.write(trainer.model_wrapped, None)
            trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
        return self._path(trainer.state.global_step)

    def _describe(self, evaluated: bool) -> StepEnd:
        trainer, state = self._trainer, self._trainer.state
        generators = self.gate.shared if self.gate else []
        if _generators() != generators[trainer.args.process_index]:
            return StepEnd("random numbers are drawn during the update, and the other ranks' are not known")
        skips_evaluation = not evaluated and (
            trainer.control.should_evaluate or _evaluates_at_epoch_end(trainer)
        )
        if skips_evaluation and trainer.args.metric_for_best_model:
            return StepEnd("an evaluation was under way, on which the best model or the schedule depends")
        if trainer.control.should_epoch_stop:
            return StepEnd("a callback has ended the epoch early")
        counts = (
            state.num_input_tokens_seen,
            trainer.current_flos * trainer.args.world_size + state.total_flos,
        )
        return StepEnd("", functools.partial(self._write_alone, generators, counts, skips_evaluation))

    def _write_alone(
        self, generators: list[dict[str, bytes]], counts: tuple[int, float], skips_evaluation: bool
    ) -> str:
        trainer, step = self._trainer, self._trainer.state.global_step
        if why := self._checkpoints.why_not_to_add(step):
            raise Refusal(why)
        with self._checkpoints.stage() as stage:
            alone = copy.copy(trainer)
            alone.state, alone.args = copy.deepcopy(trainer.state), copy.copy(trainer.args)
            alone.state.num_input_tokens_seen, alone.state.total_flos = counts
            alone.args.save_only_model = False
            alone.args.distributed_state.process_index = alone.args.distributed_state.local_process_index = 0
            alone._get_output_dir = lambda *_, **__: stage
            alone.store_flos = alone._push_from_checkpoint = alone._save_rng_state = lambda *_, **__: None
            type(trainer)._save_checkpoint(alone, trainer.model_wrapped, None)
            written = Path(stage, f"checkpoint-{step}")
            for rank, states in enumerate(generators):
                sys.modules["torch"].save(_as_trainer_saves(states), written / f"rng_state_{rank}.pth")
            if alone.state.best_model_checkpoint == str(written):
                alone.state.best_model_checkpoint = self._path(step)
                alone.state.save_to_json(str(written / _STATE))
            self._check(written)
            self._checkpoints.add(str(written), self._path(step), step)
        return self._path(step) + (", without the evaluation that was due" if skips_evaluation else "")

    def _check(self, written: Path) -> None:
        """A writer that is not taken for rank 0 skips files in silence, and no callback has added its own."""
        found = set(ledger.sizes(str(written)))
        needed = {_STATE, "optimizer.pt", "scheduler.pt"}
        for earlier in self._checkpoints.ledger.whole()[:1]:
            needed |= {name for name in earlier["sizes"] if not name.startswith("rng_state")}
        if not any(name.endswith(".safetensors") for name in found):
            needed.add("model.safetensors")
        if missing := sorted(needed - found):
            raise Refusal(f"its checkpoint would lack {', '.join(missing)}")


def _doubt(trainer: Any) -> str:
    if trainer.args.ignore_data_skip:
        return "with ignore_data_skip, a resume would read other data"
    if trainer.args.save_on_each_node:
        return "with save_on_each_node, one rank cannot write every node's checkpoint"
    if hasattr(trainer, "_buffered_inputs"):
        return "the trainer keeps generations in memory, which no checkpoint holds"
    return demand_tested("transformers", sys.modules["transformers"].__version__, _TESTED)


def _has_finished(state: Any) -> bool:
    control = state.stateful_callbacks.get("TrainerControl", {})
    return bool(state.global_step >= state.max_steps or control.get("args", {}).get("should_training_stop"))


def _evaluates_at_epoch_end(trainer: Any) -> bool:
    """Whether the step that has just ended is the last before such an evaluation."""
    args, epoch = trainer.args, trainer.state.epoch
    return bool(args.eval_strategy == "epoch" and float(epoch).is_integer() and args.eval_delay <= epoch)


def _caveats(module: Any, trainer: Any, checkpoint: str) -> list[str]:
    caveats, args = [], trainer.args
    wrote = len(list(Path(checkpoint).glob("rng_state*.pth")))
    if wrote and wrote != args.world_size and not args.save_on_each_node:
        caveats.append(
            f"It was saved by {wrote} ranks, not {args.world_size}: data order and batch size change."
        )
    stateful = [
        type(each).__name__
        for each in trainer.callback_handler.callbacks
        if isinstance(each, module.ExportableState)
    ]
    if stateful and not args.restore_callback_states_from_checkpoint:
        caveats.append(
            f"{', '.join(stateful)} starts anew, unless restore_callback_states_from_checkpoint is set."
        )
    return caveats


def _generators() -> dict[str, bytes]:
    torch = sys.modules["torch"]
    states = {
        "python": pickle.dumps(sys.modules["random"].getstate()),
        "numpy": pickle.dumps(sys.modules["numpy"].random.get_state()),
        "cpu": torch.get_rng_state().numpy().tobytes(),
    }
    if torch.cuda.is_available():
        states["cuda"] = pickle.dumps([each.tolist() for each in torch.cuda.get_rng_state_all()])
    return states


def _as_trainer_saves(states: dict[str, bytes]) -> dict[str, Any]:
    tensor = functools.partial(sys.modules["torch"].tensor, dtype=sys.modules["torch"].uint8)
    saved = {name: pickle.loads(state) for name, state in states.items() if name != "cpu"}
    saved["cpu"] = tensor(list(states["cpu"]))
    if "cuda" in saved:
        saved["cuda"] = list(map(tensor, saved["cuda"]))
    return saved
