"""Separates a job's first failure from its echoes, and from what it survived."""

from __future__ import annotations

from rankup import causes
from rankup.cause_id import CauseId
from rankup.causes.harmless import ORDERLY_EXIT
from rankup.causes.model import Milestone, Weight
from rankup.ingest.log import JobLog
from rankup.ingest.parsers.rules import RuleMatch

# Between logs, what merely waited for others comes last, and the less specific wait after the more.
_WAITS = (
    CauseId.MASTER_UNREACHABLE,
    CauseId.PEER_UNREACHABLE,
    CauseId.IB_LINK_ERROR,
    CauseId.RANK_MISSING,
    CauseId.COLLECTIVE_TIMEOUT,
)


def failures(matches: list[RuleMatch], log: JobLog) -> list[RuleMatch]:
    """The matches that may have ended the job."""
    alarming = [each for each in matches if each.weight > Weight.HARMLESS and not each.survived]
    # An exception that the job has caught and survived before is not what ended it this time.
    alarming = [
        it for it in alarming if not (it.caught and it.ever_survived and it.cause == CauseId.USER_EXCEPTION)
    ]
    if all(each.survived_by for each in alarming):
        exits = [each for each in matches if each.rule is ORDERLY_EXIT and 0 in each.ranks]
        alarming = [each for each in alarming if not (_went_on(each, log) or _outlived(each, exits, log))]
    if alarming and all(each.weight <= Weight.EXIT for each in alarming):
        # A program may catch an error, print it and exit, and only then flush its steps.
        last = [each for each in matches if each.caught and each.ever_survived and each.traceback][-1:]
        alarming = (
            [*last, *alarming] if any(each.rule.variant == "launcher" for each in alarming) else alarming
        )
    by_source: dict[str, list[RuleMatch]] = {}
    for each in alarming:
        by_source.setdefault(each.first.line.source, []).append(each)
    return [each for in_source in by_source.values() for each in _without_aftermath(in_source)]


def _went_on(match: RuleMatch, log: JobLog) -> bool:
    """With nothing fatal seen, a warning is harmless if it recurs, or the progress is in another file."""
    here = log.endings[match.first.line.source]
    if match.caught:
        return match.ever_survived
    if match.ever_survived or (here.finished and match.weight <= Weight.ECHO):
        return True
    if match.traceback:
        return match.traceback.ignored and match.weight <= Weight.ECHO and log.progressed
    at_start_up = match.survived_by != Milestone.PROGRESS and match.weight > Weight.ABORT
    return at_start_up and not here.progress and log.progressed


def _outlived(match: RuleMatch, exits: list[RuleMatch], log: JobLog) -> bool:
    """Rank 0 takes the store with it, and the ranks that end a moment later warn of that."""
    only_warns = match.cause == CauseId.PEER_EXITED and not match.traceback
    return only_warns and log.progressed and any(each.precedes(match) for each in exits)


def _is_fatal(match: RuleMatch) -> bool:
    return match.weight > Weight.AFTERMATH and (
        not match.survived_by or match.caught or bool(match.traceback)
    )


def _is_stop(match: RuleMatch) -> bool:
    return match.cause == "job-killed" or match.rule.variant == "interrupted"


def _without_aftermath(in_source: list[RuleMatch]) -> list[RuleMatch]:
    kept: list[RuleMatch] = []
    fatal: list[RuleMatch] = []
    stopped = False
    for each in in_source:
        if _is_stop(each):
            # Launchers and schedulers also send signals to clear up after a failure.
            comes_first = all(earlier.first is each.first for earlier in fatal)
            if comes_first or each.rule.variant == "scheduler" or each.weight <= Weight.ABORT:
                kept.append(each)
            stopped |= comes_first and each.weight != Weight.ABORT
            continue
        names_the_killer = each.cause == CauseId.HOST_OOM and each.weight == Weight.CAUSE
        if (stopped and not names_the_killer) or any(_provoked(earlier, each) for earlier in fatal):
            continue
        kept.append(each)
        if _is_fatal(each):
            fatal.append(each)
    return kept


def _provoked(earlier: RuleMatch, exception: RuleMatch) -> bool:
    """Whether an exception is only the job's code stumbling over an earlier failure."""
    if exception.cause != CauseId.USER_EXCEPTION or earlier.cause == CauseId.USER_EXCEPTION:
        return False
    if earlier.weight == Weight.SYMPTOM:
        return earlier.rule.confidence != "possible"
    chained = bool(exception.traceback and exception.traceback.chained)
    if earlier.weight == Weight.ECHO:  # which may be printed before the error that caused it
        return chained or bool(earlier.ranks and exception.ranks == earlier.ranks)
    return (
        earlier.weight == Weight.VAGUE
        and earlier.cause != CauseId.PEER_EXITED
        and not _on_other_ranks(earlier, exception)
    )


def _on_other_ranks(one: RuleMatch, other: RuleMatch) -> bool:
    return bool(one.ranks and other.ranks and not one.ranks & other.ranks)


def roots(failed: list[RuleMatch]) -> list[RuleMatch]:
    """One match for each independent problem, the root cause first."""
    if not failed:
        return []
    chosen = [_explained_by(_first_of_heaviest(failed), failed)]
    for each in failed:
        if each.weight >= Weight.EXCEPTION and all(_independent(each, root) for root in chosen):
            chosen.append(each)
    first_exception = next((each for each in chosen if each.cause == CauseId.USER_EXCEPTION), None)
    if first_exception and _came_first(first_exception, chosen[0]):
        chosen.sort(key=lambda each: each is not first_exception)
    return chosen


def _first_of_heaviest(failed: list[RuleMatch]) -> RuleMatch:
    def strength(each: RuleMatch) -> tuple[int, bool, bool]:
        only_warns = each.survived_by in (Milestone.NETWORK, Milestone.READY) and each.weight > Weight.VAGUE
        return each.weight, each.rule.confidence != "possible", not only_warns

    heaviest = max(map(strength, failed))
    firsts: dict[str, RuleMatch] = {}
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


def _explains(one: RuleMatch, other: RuleMatch) -> bool:
    if other.cause in one.rule.explains:
        # Unless the job's own code met that error first, and NCCL only ran into it again.
        return not other.precedes(one) or "Cuda failure" in other.first.line.body
    if other.cause not in causes.get(one.cause).explains:
        return False
    if one.weight == Weight.HINT:
        return other.weight <= Weight.SYMPTOM
    return one.weight >= other.weight or one.first is other.first


def _explained_by(root: RuleMatch, failed: list[RuleMatch]) -> RuleMatch:
    return next((each for each in failed if _explains(each, root)), root)


def _independent(match: RuleMatch, root: RuleMatch) -> bool:
    if match.cause == root.cause or match.first is root.first or match.is_source_code:
        return False
    if match.cause in causes.get(root.cause).explains or _explains(root, match):
        return False
    if match.traceback and match.traceback.chained and not _on_other_ranks(match, root):
        return False
    if match.weight == Weight.EXCEPTION:
        # After a specific failure, or wrapped in one, an exception is most often that failure again.
        elsewhere = match.first.line.source != root.first.line.source or _on_other_ranks(match, root)
        wrapped = bool(root.traceback and root.traceback.chained)
        return match.cause == CauseId.USER_EXCEPTION and (elsewhere or (match.precedes(root) and not wrapped))
    return True


def _came_first(exception: RuleMatch, root: RuleMatch) -> bool:
    """Whether an exception goes before a specific cause: it did come first, and elsewhere or more surely."""
    return exception.precedes(root) and (
        _on_other_ranks(exception, root) or root.rule.confidence == "possible"
    )
