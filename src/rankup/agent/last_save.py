"""Under --jit-checkpoint, the save that comes before the ranks are ended."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Awaitable, Callable, Sequence

from rankup.agent import notes, open_files
from rankup.agent.training import TrainingMonitor
from rankup.host.processes import read_stat, send_signal

# Waits until the condition holds, for so many seconds at most. Returns whether it does.
Wait = Callable[[Callable[[], bool], float], Awaitable[bool]]
# A rescue that has written nothing for this long is stuck.
_STUCK = 60.0
_MOST_TRIES = 2


async def on_signal(
    training: TrainingMonitor, pids: Callable[[], list[int]], grace: float, wait: Wait
) -> None:
    """The signal goes past the launcher, which would kill ranks that take longer than its grace."""
    ranks = pids()
    if ranks and training.saving_on_sigterm(ranks) == ranks:
        training.saves_on_signal = True
        send_signal(ranks, signal.SIGTERM)
        # One that has just passed the gate has this step to finish, and the next.
        await wait(lambda: not pids(), grace + 2 * training.step_seconds)
        training.saves_on_signal = False
    elif ranks:
        why = "the script has a handler of its own, or is in no step of Trainer, Lightning or step_done"
        notes.say(f"the signal is passed on, and rankup saves nothing: {why}.")


async def by_a_survivor(
    training: TrainingMonitor, ranks: Sequence[int], time_left: Callable[[], float], wait: Wait
) -> None:
    first_reason = ""
    for rank in ranks[:_MOST_TRIES]:
        if (pid := training.order_rescue(rank)) is None:
            continue
        saved, text = await _outcome(training, rank, pid, time_left, wait)
        if saved:
            training.tell_of_rescue(True, text)
            return
        first_reason = first_reason or text
    if ranks:
        why = "No rank saves its state, since none is in a loop of Trainer, Lightning or step_done."
        training.tell_of_rescue(False, first_reason or why)


async def _outcome(
    training: TrainingMonitor, rank: int, pid: int, time_left: Callable[[], float], wait: Wait
) -> tuple[bool, str]:
    def is_over() -> bool:
        return training.rescued(rank) is not None or read_stat(pid)[:1] in ([], [b"Z"], [b"T"])

    written = -1
    while not await wait(is_over, min(_STUCK, time_left())):
        before = written
        with contextlib.suppress(OSError):
            written = open_files.bytes_moved(pid)[1] // open_files.BULK
        if written == before or time_left() <= 0:
            return False, f"Rank {rank} has not saved its state: the save does not get on."
    if not (outcome := training.rescued(rank)):
        return False, f"Rank {rank} has not saved its state: it died or was stopped first."
    if outcome["why_not"]:
        return False, f"Rank {rank} has not saved its state: {outcome['why_not']}."
    return True, f"Rank {rank} has saved {outcome['checkpoint']}."
