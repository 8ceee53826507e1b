"""Under --jit-checkpoint the scheduler's signal only sets a flag, and the ranks save at the end of a step."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from . import channel, protocol, resuming, training

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_BRIEFLY = 3.0
_caught: list[int] = []


def listen(in_place_of_the_framework: bool = False) -> None:
    """A signal that has a handler keeps it."""
    for number in _SIGNALS:
        if signal.getsignal(number) == signal.SIG_DFL or (
            in_place_of_the_framework and number == signal.SIGTERM
        ):
            with contextlib.suppress(ValueError):  # Only the main thread may set one.
                signal.signal(number, _on_signal)
    if is_ours():
        # The parent of spawned ranks dies of the same signal, and they would then get SIGINT.
        sys.modules["torch"].multiprocessing._prctl_pr_set_pdeathsig(0)


def stop_listening() -> None:
    for number in _SIGNALS:
        if signal.getsignal(number) is _on_signal:
            signal.signal(number, signal.SIG_DFL)


def is_ours() -> bool:
    """Whether SIGTERM has our handler. The agent is told, since it is then no way to end this rank."""
    ours = signal.getsignal(signal.SIGTERM) is _on_signal
    training.current.publish(protocol.PAGE_SAVES_ON_SIGTERM, ours)
    return ours


def has_come() -> bool:
    return bool(_caught)


def save_and_exit(save: Callable[[], str]) -> NoReturn:
    """On all ranks at the same step. `save` returns the name of the checkpoint."""
    try:
        name = save()
        resuming.gather(None)
    except Exception as error:
        resuming.say(f"Rank {training.rank()} could not save on the signal: {type(error).__name__}: {error}")
        raise
    if training.rank() == 0:
        resuming.say(f"Saved {name} on the signal.")
    raise SystemExit(os.EX_TEMPFAIL)


def outlive_in_worker() -> None:
    """A scheduler signals a DataLoader's workers too, and a rank whose worker dies cannot finish its step."""

    def wait(parent: int) -> None:
        while True:
            caught = signal.sigwaitinfo(_SIGNALS)
            if caught.si_pid == parent and caught.si_signo == signal.SIGTERM:
                os._exit(0)  # as torch's own handler does

    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    _thread.start_new_thread(wait, (sys.modules["multiprocessing"].parent_process().pid,))


def _on_signal(number: int, _: object) -> None:
    if not _caught:
        _caught.append(number)
        channel.call(protocol.Preempted(kind="preempted", rank=training.rank(), number=number), _BRIEFLY)


os.register_at_fork(after_in_child=stop_listening)
