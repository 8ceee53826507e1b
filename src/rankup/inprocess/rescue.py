"""A rank that outlives a fault saves the last finished step, alone, when its agent says so.

It does that in a thread, since the training thread may stand in a collective. The process never trains again,
so nothing that is changed here is put back.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import functools
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from . import channel, preemption, protocol, training
from .gate import Gate, StepEnd
from .rank import this_process

# How long an update that is under way may take to finish.
_UPDATE_TIME = 5.0
_COLLECTIVES = (
    *("all_reduce", "all_gather", "all_gather_into_tensor", "all_gather_single", "all_gather_object"),
    *("all_to_all", "all_to_all_single", "broadcast", "broadcast_object_list", "gather", "gather_object"),
    *("reduce", "reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single", "scatter"),
    *("scatter_object_list", "send", "recv", "isend", "irecv"),
)


class Refusal(Exception):
    """Why nothing is rescued."""


class _Rescuer:
    def __init__(self) -> None:
        self.gate: Gate | None = None
        self._process = self._thread = 0

    @property
    def is_this_thread(self) -> bool:
        return _thread.get_ident() == self._thread

    def stand_by(self, gate: Gate, in_place_of_the_framework: bool = False) -> None:
        self.gate = gate
        preemption.listen(in_place_of_the_framework)
        if self._process != os.getpid():
            self._process = os.getpid()
            # Before the job's exit handlers, which may clear up what a save needs. A spawned rank runs none.
            atexit.register(self._linger)
            this_process.before_goodbye = self._linger
            self._thread = _thread.start_new_thread(self._wait_for_the_order, (training.rank(),))

    def stand_down(self) -> None:
        self.gate = None
        preemption.stop_listening()
        preemption.is_ours()

    def _linger(self) -> None:
        """On Gloo a rank raises as soon as its peer is gone. Its state must outlast node 0's decision."""
        while self.gate and channel.call(protocol.Leaving(kind="leaving")).get("wait"):
            pass

    def _wait_for_the_order(self, rank: int) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
        try:
            with channel.dial() as connection:
                channel.send(connection, protocol.StandingBy(kind="standing by", rank=rank))
                connection.settimeout(None)
                channel.receive_reply(connection)
        except (OSError, EOFError, ValueError):
            self._thread = 0  # Another thread may get its number.
            return
        name = why_not = ""
        try:
            name = _rescue(self.gate)
        except Refusal as refusal:
            why_not = str(refusal)
        except BaseException as error:
            why_not = f"its save failed with {type(error).__name__}: {error}"[:500]
        channel.call(protocol.Rescued(kind="rescued", checkpoint=name, why_not=why_not))


def demand_tested(name: str, version: str, tested: tuple[str, ...]) -> str:
    """A rescue rests on a framework's private code. Returns the doubt, if this release is not known."""
    if ".".join(version.split(".")[:2]) in tested:
        return ""
    return f"a rescue is tested with {name} {' and '.join(tested)}, and this is {version}"


def _rescue(gate: Gate | None) -> str:
    if gate is None:
        raise Refusal("it is not training")
    if gate.doubt:
        raise Refusal(gate.doubt)
    if not gate.lock.acquire(timeout=_UPDATE_TIME):
        raise Refusal("it is in the middle of an update")
    step = gate.last
    if step.doubt:
        raise Refusal(step.doubt)
    _park_other_threads()
    with _own_stream(step), training.current.unreported():
        if gate.stamp() != step.stamp or gate.sample().tolist() != step.sample.tolist():
            raise Refusal("its weights or its schedule have changed since the end of the last step")
        if not all(map(_is_finite, _tensors(gate, step))):
            raise Refusal("its state is not finite")
        for (owner, name), buffer in step.buffers.items():
            hook = functools.partial(_put_back, name, buffer)
            gate.model.get_submodule(owner)._register_state_dict_hook(hook)
        _act_as_rank_0_alone()
        return step.write()


def _park_other_threads() -> None:
    """The training thread may still be at work, and draw random numbers."""

    def park(*_: object) -> None:
        while not rescuer.is_this_thread:
            time.sleep(60)

    sys.modules["torch"].nn.modules.module.register_module_forward_pre_hook(park)


@contextlib.contextmanager
def _own_stream(step: StepEnd) -> Iterator[None]:
    """The training's stream waits for a collective. Behind the gate, nothing on it changes a weight."""
    if step.event is None:
        yield
        return
    cuda = sys.modules["torch"].cuda
    cuda.set_device(step.event.device)
    deadline = time.monotonic() + _UPDATE_TIME
    while not step.event.query():
        if time.monotonic() > deadline:
            raise Refusal("its GPU has not finished the last update")
        time.sleep(0.01)
    with cuda.stream(cuda.Stream()):
        yield


def _tensors(gate: Gate, step: StepEnd) -> Iterator[Any]:
    yield from (each for each in gate.model.parameters() if each.requires_grad)
    for state in gate.optimizer.state.values():
        yield from filter(sys.modules["torch"].is_tensor, state.values())
    # A mask may rightly hold an infinity.
    yield from (each.cpu().nan_to_num(float("nan"), 0, 0) for each in step.buffers.values())


def _is_finite(tensor: Any) -> bool:
    """On the CPU, since loading a kernel may wait for one of NCCL's that never ends."""
    return bool(tensor.detach().cpu().isfinite().all())


def _put_back(name: str, buffer: Any, _: object, state: dict[str, Any], prefix: str, __: object) -> None:
    if prefix + name in state:
        state[prefix + name] = buffer


def _act_as_rank_0_alone() -> None:
    """In this thread only: the training thread must not get past a barrier that its peers never came to."""
    dist = sys.modules["torch"].distributed

    def replace(name: str, alone: Callable[[], Any]) -> None:
        if usual := getattr(dist, name, None):
            setattr(dist, name, lambda *a, **k: alone() if rescuer.is_this_thread else usual(*a, **k))

    def refuse(name: str) -> None:
        raise Refusal(f"its save calls {name}, which needs the other ranks")

    replace("get_rank", lambda: 0)
    replace("barrier", lambda: None)
    for name in _COLLECTIVES:
        replace(name, functools.partial(refuse, name))


rescuer = _Rescuer()
