"""Separates a job's first failure from its echoes, and from what it survived."""

from __future__ import annotations

from rankup import causes
from rankup.causes.model import Milestone, Weight
from rankup.diagnosis.job import Job
from rankup.diagnosis.sightings import Sighting

# Between logs, what merely waited for others comes last, and the less specific wait after the more.
_WAITS = ("master-unreachable", "peer-unreachable", "ib-link-error", "rank-missing", "collective-timeout")


def failures(sightings: list[Sighting], job: Job) -> list[Sighting]:
    """The sightings that may have ended the job."""
    alarming = [each for each in sightings if each.weight > Weight.HARMLESS and not each.survived]
    # An exception that the job has caught and survived before is not what ended it this time.
    alarming = [
        it for it in alarming if not (it.caught and it.ever_survived and it.cause == "user-exception")
    ]
    if all(each.survived_by for each in alarming):
        alarming = [each for each in alarming if not _went_on(each, job)]
    if alarming and all(each.weight <= Weight.EXIT for each in alarming):
        # A program may catch an error, print it and exit, and only then flush its steps.
        last = [each for each in sightings if each.caught and each.ever_survived and each.traceback][-1:]
        alarming = (
            [*last, *alarming] if any(each.rule.variant == "launcher" for each in alarming) else alarming
        )
    by_source: dict[str, list[Sighting]] = {}
    for each in alarming:
        by_source.setdefault(each.first.line.source, []).append(each)
    return [each for in_source in by_source.values() for each in _without_aftermath(in_source)]


def _went_on(sighting: Sighting, job: Job) -> bool:
    """With nothing fatal seen, a warning is harmless if it recurs, or the progress is in another file."""
    here = job.endings[sighting.first.line.source]
    if sighting.caught:
        return sighting.ever_survived
    if sighting.ever_survived or (here.finished and sighting.weight <= Weight.ECHO):
        return True
    if sighting.traceback:
        return sighting.traceback.ignored and sighting.weight <= Weight.ECHO and job.progressed
    at_start_up = sighting.survived_by != Milestone.PROGRESS and sighting.weight > Weight.ABORT
    return at_start_up and not here.progress and job.progressed


def _is_fatal(sighting: Sighting) -> bool:
    return sighting.weight > Weight.AFTERMATH and (
        not sighting.survived_by or sighting.caught or bool(sighting.traceback)
    )


def _is_stop(sighting: Sighting) -> bool:
    return sighting.cause == "job-killed" or sighting.rule.variant == "interrupted"


def _without_aftermath(in_source: list[Sighting]) -> list[Sighting]:
    kept: list[Sighting] = []
    fatal: list[Sighting] = []
    stopped = False
    for each in in_source:
        if _is_stop(each):
            # Launchers and schedulers also send signals to clear up after a failure.
            if not fatal or each.rule.variant == "scheduler" or each.weight <= Weight.ABORT:
                kept.append(each)
            stopped |= not fatal and each.weight != Weight.ABORT
            continue
        names_the_killer = each.cause == "host-oom" and each.weight == Weight.CAUSE
        if (stopped and not names_the_killer) or any(_provoked(earlier, each) for earlier in fatal):
            continue
        kept.append(each)
        if _is_fatal(each):
            fatal.append(each)
    return kept


def _provoked(earlier: Sighting, exception: Sighting) -> bool:
    """Whether an exception is only the job's code stumbling over an earlier failure."""
    if exception.cause != "user-exception" or earlier.cause == "user-exception":
        return False
    if earlier.weight == Weight.SYMPTOM:
        return earlier.rule.confidence != "possible"
    chained = bool(exception.traceback and exception.traceback.chained)
    if earlier.weight == Weight.ECHO:  # which may be printed before the error that caused it
        return chained or bool(earlier.ranks and exception.ranks == earlier.ranks)
    return (
        earlier.weight == Weight.VAGUE
        and earlier.cause != "peer-exited"
        and not _on_other_ranks(earlier, exception)
    )


def _on_other_ranks(one: Sighting, other: Sighting) -> bool:
    return bool(one.ranks and other.ranks and not one.ranks & other.ranks)


def roots(failed: list[Sighting]) -> list[Sighting]:
    """One sighting for each independent problem, the root cause first."""
    if not failed:
        return []
    chosen = [_explained_by(_first_of_heaviest(failed), failed)]
    for each in failed:
        if each.weight >= Weight.EXCEPTION and all(_independent(each, root) for root in chosen):
            chosen.append(each)
    first_exception = next((each for each in chosen if each.cause == "user-exception"), None)
    if first_exception and _came_first(first_exception, chosen[0]):
        chosen.sort(key=lambda each: each is not first_exception)
    return chosen


def _first_of_heaviest(failed: list[Sighting]) -> Sighting:
    def strength(each: Sighting) -> tuple[int, bool, bool]:
        only_warns = each.survived_by in (Milestone.NETWORK, Milestone.READY) and each.weight > Weight.VAGUE
        return each.weight, each.rule.confidence != "possible", not only_warns

    heaviest = max(map(strength, failed))
    firsts: dict[str, Sighting] = {}
    for each in failed:
        if strength(each) == heaviest:
            firsts.setdefault(each.first.line.source, each)
    timed = all(each.first.time for each in firsts.values())
    return min(
        firsts.values(),
        key=lambda each: (
            _WAITS.index(each.cause) if each.cause in _WAITS else -1,
            each.first.time if timed else "",
        ),
    )


def _explains(one: Sighting, other: Sighting) -> bool:
    if other.cause in one.rule.explains:
        # Unless the job's own code met that error first, and NCCL only ran into it again.
        return not other.precedes(one) or "Cuda failure" in other.first.line.body
    if other.cause not in causes.get(one.cause).explains:
        return False
    if one.weight == Weight.HINT:
        return other.weight <= Weight.SYMPTOM
    return one.weight >= other.weight or one.first is other.first


def _explained_by(root: Sighting, failed: list[Sighting]) -> Sighting:
    return next((each for each in failed if _explains(each, root)), root)


def _independent(sighting: Sighting, root: Sighting) -> bool:
    if sighting.cause == root.cause or sighting.first is root.first or sighting.is_source_code:
        return False
    if sighting.cause in causes.get(root.cause).explains or _explains(root, sighting):
        return False
    if sighting.traceback and sighting.traceback.chained and not _on_other_ranks(sighting, root):
        return False
    if sighting.weight == Weight.EXCEPTION:
        # After a specific failure, or wrapped in one, an exception is most often that failure again.
        elsewhere = sighting.first.line.source != root.first.line.source or _on_other_ranks(sighting, root)
        wrapped = bool(root.traceback and root.traceback.chained)
        return sighting.cause == "user-exception" and (elsewhere or (sighting.precedes(root) and not wrapped))
    return True


def _came_first(exception: Sighting, root: Sighting) -> bool:
    """Whether an exception goes before a specific cause: it did come first, and elsewhere or more surely."""
    return exception.precedes(root) and (
        _on_other_ranks(exception, root) or root.rule.confidence == "possible"
    )
