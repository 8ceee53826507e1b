"""What an attempt has resumed, and whether it may train from there."""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

from rankup.cause_id import CauseId
from rankup.causes import Facts, advise
from rankup.coordinator import recovery
from rankup.job.events import Begin, Finish
from rankup.job.state import JobState
from rankup.job.training import Beginning, Fingerprint, StepsLost, TrainingRecord, TrainingState
from rankup.phrases import count
from rankup.report import Finding

# `explain` knows the cause by these words.
_STOP = "the script has not resumed from its checkpoint"
# bfloat16 rounds a weight by this share at most, and float16 a tiny one by this much.
_ROUNDING, _UNDERFLOW = 2**-8, 2**-24
# Weights that are this far from every checkpoint, as a share of the whole way, owe nothing to the training.
_FAR = 0.75


class Restored(enum.Enum):
    ALL = enum.auto()
    WEIGHTS = enum.auto()
    # It stands where the job first began, or has new weights.
    NOTHING = enum.auto()
    UNKNOWN = enum.auto()


class Verdict(NamedTuple):
    restored: Restored
    step: int | None


def decide(state: JobState, now: float) -> Begin | Finish | None:
    training = state.training
    if not (asked := training.asked):
        return None
    verdict = judge(training, asked)
    is_lost = verdict.restored is Restored.NOTHING and _has_more(training, asked)
    is_restart = 0 < training.attempt < state.attempt.number
    if asked.overwrites:
        is_lost &= any(each.path == asked.overwrites for each in training.saves)
    if is_lost and state.settings.recover and not _follows_a_training(state):
        finding = _not_resumed(training, asked, verdict)
        return recovery.stop(state, now, finding, 1, _STOP)
    if asked.overwrites:
        return Begin(trains=False)
    if not is_restart:
        return Begin(verdict.step)
    lost, reached = None, training.reached
    if reached and verdict.step is not None and verdict.step <= reached.step:
        steps = reached.step - verdict.step
        lost = StepsLost(reached.attempt, steps, round(steps * reached.step_seconds, 1))
    return Begin(verdict.step, lost, _note(state, verdict, lost, is_lost))


def judge(training: TrainingRecord, asked: Beginning) -> Verdict:
    now, origin = asked.state, training.origin
    counted = now.optimizer_steps if asked.step is None else asked.step
    if origin is None:
        return Verdict(Restored.ALL, counted)
    saves = [(each.state, each.step) for each in reversed(training.whole) if each.state]
    if asked.step:
        return Verdict(_all_or_weights(now, saves[0][0] if saves else origin), asked.step)
    if now.weights and now == origin:
        if saves and saves[0][0] == origin and saves[0][1] != training.origin_step:
            return Verdict(Restored.UNKNOWN, None)  # Training does not move the sampled weights.
        is_all = training.began_resumed and not saves
        return Verdict(Restored.ALL if is_all else Restored.NOTHING, training.origin_step)
    if training.began_resumed:
        saves.append((origin, training.origin_step))
    alike = [each for each in saves if _are_equal(now.weights, each[0].weights)]
    if now.optimizer_steps == 0:
        alike += [each for each in saves if _are_equal_but_for_rounding(now.weights, each[0].weights)]
    if alike:
        return Verdict(_all_or_weights(now, alike[0][0]), alike[0][1])
    if now.optimizer_steps != 0:
        return Verdict(Restored.ALL, now.optimizer_steps)
    if _is_new(training, now.weights, [saved.weights for saved, _ in saves]):
        return Verdict(Restored.NOTHING, 0)
    return Verdict(Restored.UNKNOWN, None if saves else asked.step)


def _has_more(training: TrainingRecord, asked: Beginning) -> bool:
    """Whether a checkpoint holds training that a start from here would throw away."""
    origin = training.origin
    if training.began_resumed and asked.state.optimizer_steps == 0:
        return True
    return any(each.state and each.state != origin for each in training.whole)


def _follows_a_training(state: JobState) -> bool:
    """A script may train one model after another."""
    number = state.attempt.number
    return state.training.attempt == number and (
        not state.past or any(each.attempt == number for each in state.training.saves)
    )


def _is_new(training: TrainingRecord, now: Fingerprint | None, saved: list[Fingerprint | None]) -> bool:
    """As in a script that sets no seed."""
    origin = training.origin.weights if training.origin else None
    if training.earlier_origins:
        # With several trainings, new weights may rightly be those of the next.
        return any(_are_equal(now, each.weights) for each in training.earlier_origins)
    if (
        now is None
        or origin is None
        or any(each is None or each.shapes != now.shapes for each in [origin, *saved])
    ):
        return False
    if not saved:
        return math.dist(now.values, origin.values) >= _FAR * math.hypot(*origin.values) > 0
    known = [each.values for each in saved if each]
    whole_way = max(math.dist(origin.values, each) for each in known)
    if training.began_resumed:
        whole_way = max(whole_way, math.hypot(*origin.values))
    return min(math.dist(now.values, each) for each in known) >= _FAR * whole_way > 0


def _all_or_weights(now: TrainingState, saved: TrainingState) -> Restored:
    """Plain SGD has no state to lose."""
    return Restored.WEIGHTS if now.optimizer_steps == 0 != saved.optimizer_steps else Restored.ALL


def _are_equal(one: Fingerprint | None, other: Fingerprint | None) -> bool:
    return one is not None and one == other


def _are_equal_but_for_rounding(now: Fingerprint | None, saved: Fingerprint | None) -> bool:
    if now is None or saved is None or now.shapes != saved.shapes:
        return False
    pairs = zip(now.values, saved.values, strict=False)
    return all(abs(one - other) <= _ROUNDING * abs(other) + _UNDERFLOW for one, other in pairs)


def _note(state: JobState, verdict: Verdict, lost: StepsLost | None, is_lost: bool) -> str:
    at = "" if verdict.step is None else f" at step {verdict.step}"
    what = {
        Restored.ALL: f"resumes{at}",
        Restored.WEIGHTS: f"resumes{at} with the weights alone: the optimizer's state is lost",
        Restored.NOTHING: f"starts again{at}" + (", although the job has saved" if is_lost else ""),
        Restored.UNKNOWN: "trains, and rankup cannot tell from which step",
    }[verdict.restored]
    cost = f"; {count(lost.steps, 'step')} lost" if lost else ""
    return f"attempt {state.attempt.number} {what}{cost}. {state.training.no_rescue}".rstrip()


def _not_resumed(training: TrainingRecord, asked: Beginning, verdict: Verdict) -> Finding:
    saves = [each for each in training.whole if each.state]
    saved = "the job began from a checkpoint"
    if saves:
        step = "" if saves[-1].step is None else f" step {saves[-1].step}"
        saved = f"the job has saved{step}" + (f" in {saves[-1].path}" if saves[-1].path else "")
    start = f"from step {verdict.step} again" if verdict.step else "from nothing"
    summary = f"After the restart the script would train {start}, although {saved}. Nothing was overwritten."
    facts = Facts(variant=asked.framework, path=saves[-1].path if saves else "", under_rankup=True)
    return Finding(CauseId.NOT_RESUMED, "certain", summary, remedies=advise(CauseId.NOT_RESUMED, facts))
