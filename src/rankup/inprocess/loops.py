"""`rankup.step_done`: the gate and the rescue for a hand-written loop."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from . import preemption, training
from .gate import Gate, StepEnd
from .rescue import rescuer


class _Loop:
    def __init__(self) -> None:
        self._gate: Gate | None = None
        self._has_updated = False

    def before_update(self, optimizer: Any, has_closure: bool) -> None:
        self._has_updated = True
        if gate := self._gate:
            if optimizer is not gate.optimizer:
                gate.add_doubt("the script has several optimizers")
            if has_closure:
                gate.add_doubt("the optimizer runs the backward pass itself")
            gate.before_update()

    def step_done(self, save: Callable[..., object], args: tuple[object, ...]) -> None:
        if not (training.is_on("jit") and training.is_watched()) or training.current.is_led:
            return
        optimizer = training.current.optimizer
        if self._gate is None or self._gate.optimizer is not optimizer:
            self._gate = Gate(optimizer)
            rescuer.stand_by(self._gate)
        self._gate.end_step(functools.partial(self._describe, save, args))
        self._has_updated = False
        if self._gate.must_stop:
            rescuer.gate = None
            preemption.save_and_exit(functools.partial(_call, save, args))

    def _describe(self, save: Callable[..., object], args: tuple[object, ...]) -> StepEnd:
        if training.rank() != 0:
            return StepEnd("only rank 0 can call the script's own function")
        if not self._has_updated:
            return StepEnd("the last step_done came after no step of the optimizer")
        return StepEnd("", functools.partial(_call_alone, save, args, _generators()))


def _call(save: Callable[..., object], args: tuple[object, ...]) -> str:
    save(*args)
    shown = [repr(each) if isinstance(each, (int, float)) else "..." for each in args]
    return f"with {getattr(save, '__name__', 'save')}({', '.join(shown)})"


def _call_alone(
    save: Callable[..., object], args: tuple[object, ...], restore: list[Callable[[], None]]
) -> str:
    for each in restore:
        each()
    name = _call(save, args)
    training.current.report_save("")
    return name


def _generators() -> list[Callable[[], None]]:
    """What puts each global generator back to where it is now."""
    torch = sys.modules["torch"]
    found = [(torch.set_rng_state, torch.get_rng_state())]
    if random := sys.modules.get("random"):
        found.append((random.setstate, random.getstate()))
    if numpy := sys.modules.get("numpy.random"):
        found.append((numpy.set_state, numpy.get_state()))
    if torch.cuda.is_initialized():
        found.append((torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))
    return [functools.partial(put_back, state) for put_back, state in found]


loop = _Loop()
