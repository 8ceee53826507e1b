"""The part of the fold that follows the training and its checkpoints."""

from __future__ import annotations

from dataclasses import replace

from rankup.job import events
from rankup.job.state import JobState
from rankup.job.training import Checkpoint, Reached, TrainingRecord, pattern

_MOST_SAVES, _MOST_TRAININGS = 64, 16


def apply_event(state: JobState, event: events.TrainingEvent) -> None:
    """These also come while an attempt's ranks are being ended."""
    training = state.training
    if isinstance(event, events.Begins):
        training.asked = event.beginning
    elif isinstance(event, events.Saving):
        _on_saving(state, event)
    elif isinstance(event, events.Saved):
        _on_saved(training, event, state.attempt.number)
    elif isinstance(event, events.Trained):
        _on_trained(training, event, state.attempt.number)
    else:
        training.no_rescue = "" if event.saved else event.text
        if state.past:
            state.past[-1].add_to_decision(event.text)


def begin(state: JobState, action: events.Begin) -> None:
    training, number = state.training, state.attempt.number
    asked, training.asked = training.asked, None
    if not action.trains:
        return
    if training.attempt == number and any(each.attempt == number for each in training.saves):
        origins = [*training.earlier_origins, *filter(None, [training.origin])][-_MOST_TRAININGS:]
        training = state.training = TrainingRecord(earlier_origins=origins, attempt=number)
    if asked and (training.origin is None or not (training.saves or training.began_resumed)):
        training.origin, training.origin_step = asked.state, action.step
    if training.attempt != number:
        state.attempt.resumed_step = action.step
    training.attempt, training.first_step, training.reached, training.no_rescue = (
        number,
        action.step,
        None,
        "",
    )
    for past in state.past:
        if action.lost and past.entry.number == action.lost.attempt:
            past.entry = replace(past.entry, steps_lost=action.lost.steps)
            if past.idle_since is None:
                seconds = round(past.entry.lost_seconds + action.lost.seconds, 1)
                past.entry = replace(past.entry, lost_seconds=seconds)
            else:
                past.idle_since -= action.lost.seconds


def start_attempt(training: TrainingRecord) -> None:
    """The torn checkpoints are set aside now."""
    training.asked, training.saves = None, training.whole


def _on_saving(state: JobState, event: events.Saving) -> None:
    training, attempt = state.training, state.attempt.number
    save = _find(training, event.path, attempt)
    if save is None or event.rank in save.finished:
        # Whoever wrote a part of the last one should write one again, and may have died before it began.
        earlier = [
            each
            for each in training.whole
            if each.expected
            and pattern(each.path) == pattern(event.path)
            and (each.attempt == attempt or not state.settings.elastic)
        ]
        save = _add(training, Checkpoint(event.path, attempt, pointer=event.pointer))
        save.expected = set(earlier[-1].finished) if earlier else set()
    save.expected.add(event.rank)


def _on_saved(training: TrainingRecord, event: events.Saved, attempt: int) -> None:
    save = _find(training, event.path, attempt)
    if save is None or event.rank not in save.expected:
        if event.state is None:
            return
        save = _add(training, Checkpoint(event.path, attempt))
    save.finished.add(event.rank)
    if event.state and training.attempt == attempt:
        save.state = event.state
        save.step = None if training.first_step is None else training.first_step + event.steps


def _on_trained(training: TrainingRecord, event: events.Trained, attempt: int) -> None:
    if training.attempt == attempt and training.first_step is not None:
        step = training.first_step + event.steps
        if training.reached is None or step > training.reached.step:
            training.reached = Reached(attempt, step, event.seconds / max(event.steps, 1))


def _find(training: TrainingRecord, path: str, attempt: int) -> Checkpoint | None:
    found = (each for each in reversed(training.saves) if (each.path, each.attempt) == (path, attempt))
    return next(found, None)


def _add(training: TrainingRecord, save: Checkpoint) -> Checkpoint:
    """A directory that is written again is lost. A file's name says less: it may be a temporary one."""
    kept = [each for each in training.saves if not (each.expected and each.path == save.path)]
    training.saves = [*kept[1 - _MOST_SAVES :], save]
    return save
