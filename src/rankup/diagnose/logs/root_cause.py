"""Separates a job's first failure from its echoes.

This is the one ranking, for `explain` and for a live job: a line of a log and a process's exit are both
observations.
"""

from __future__ import annotations

from collections import defaultdict

from rankup import causes
from rankup.cause_id import CauseId
from rankup.causes.model import Milestone, Weight
from rankup.ingest.log import JobLog
from rankup.ingest.parsers.exits import TERMINATED, VANISHED
from rankup.ingest.parsers.rules import OWN_EXCEPTION, Observation

# Between logs, what merely waited for others comes last, and the less specific wait after the more.
WAITS = (
    CauseId.MASTER_UNREACHABLE,
    CauseId.PEER_UNREACHABLE,
    CauseId.IB_LINK_ERROR,
    CauseId.RANK_MISSING,
    CauseId.COLLECTIVE_TIMEOUT,
)
BUFFERED_LINES = 500  # Python holds back 8 KiB of output


def is_fatal(match: Observation) -> bool:
    return match.weight > Weight.AFTERMATH and (
        not match.survived_by or match.caught or bool(match.traceback)
    )


def is_echo(match: Observation) -> bool:
    """Whether it may be only what a process sees when another has failed."""
    return causes.of(match.cause).is_symptom or match.rule.two_ends


def on_other_ranks(one: Observation, other: Observation) -> bool:
    return bool(one.ranks and other.ranks and not one.ranks & other.ranks)


def roots(failed: list[Observation], log: JobLog) -> list[Observation]:
    """One observation for each independent problem, the root cause first."""
    if not failed:
        return []
    lines, exits = [each for each in failed if not each.is_exit], [each for each in failed if each.is_exit]
    began_at = last_run_began(lines, log) if not exits else 0
    of_last_run = [each for each in lines if each.last_position >= began_at]
    first = _of_the_first_to_fail(exits, lines, log) or _first_of_heaviest(
        [*of_last_run, *(each for each in exits if not each.ranks)] or exits
    )
    chosen = [_explained_by(first, lines)]
    for each in lines:
        if each.weight >= Weight.EXCEPTION and all(_independent(each, root) for root in chosen):
            chosen.append(each)
    first_exception = next((each for each in chosen if each.cause == CauseId.USER_EXCEPTION), None)
    if first_exception and _came_first(first_exception, chosen[0]):
        chosen.sort(key=lambda each: each is not first_exception)
    return chosen


def last_run_began(failed: list[Observation], log: JobLog) -> int:
    """Where runs were appended to one file, the last is the one to mend, if it has a cause of its own.

    Nodes' logs that were joined look the same, but there the later ones hold only what may be echoes.
    """
    if len(log.endings) != 1:
        return 0
    (here,) = log.endings.values()
    began_at = max(here.began_at, here.worked_at - BUFFERED_LINES)
    has_its_own = any(
        each.last_position > began_at
        and each.weight >= Weight.EXCEPTION
        and is_fatal(each)
        and not (each.rule is OWN_EXCEPTION and each.traceback and each.traceback.may_be_a_librarys)
        for each in failed
    )
    had_failed = any(each.first.position < began_at and each.traceback and is_fatal(each) for each in failed)
    return began_at if had_failed and has_its_own else 0


def _of_the_first_to_fail(
    exits: list[Observation], lines: list[Observation], log: JobLog
) -> Observation | None:
    """Where the order of the ranks' failures is known, the first rank that has a cause of its own."""
    of_ranks = [each for each in exits if each.ranks]
    if not of_ranks:
        return None
    by_rank: defaultdict[int | None, list[Observation]] = defaultdict(list)
    for each in lines:
        for rank in log.ranks_of(each):
            by_rank[rank].append(each)
        if not log.ranks_of(each) and each.weight >= Weight.EXCEPTION:
            by_rank[None].append(each)
    in_doubt = [each for each in of_ranks if each.rule is VANISHED]
    in_doubt += [each for each in of_ranks[:1] if each.rule is TERMINATED]
    for ended in (*(each for each in of_ranks if each.rule not in (VANISHED, TERMINATED)), *in_doubt):
        was_killed = ended.weight >= Weight.EXCEPTION
        own = [] if was_killed else by_rank[min(ended.ranks)] or by_rank[None]
        root = _first_of_heaviest([*own, ended])
        if not (is_echo(root) or causes.of(root.cause).is_vague):
            return root
    return None


def _first_of_heaviest(failed: list[Observation]) -> Observation:
    def strength(each: Observation) -> tuple[int, bool, bool, bool]:
        only_warns = each.survived_by in (Milestone.NETWORK, Milestone.READY) and each.weight > Weight.VAGUE
        return (
            each.weight,
            each.rule.confidence != "possible",
            not only_warns,
            each.is_exit and each.weight == Weight.ABORT,
        )

    heaviest = max(map(strength, failed))
    firsts: dict[str, Observation] = {}
    for each in failed:
        if strength(each) == heaviest:
            firsts.setdefault(each.first.line.source, each)
    timed = all(each.first.time for each in firsts.values())
    return min(
        firsts.values(),
        key=lambda each: (
            WAITS.index(each.cause) if each.cause in WAITS else -1,
            each.first.time if timed else "",
        ),
    )


def _explains(one: Observation, other: Observation) -> bool:
    if other.cause in one.rule.explains:
        # Unless the job's own code met that error first, and NCCL only ran into it again.
        return not other.precedes(one) or "Cuda failure" in other.first.line.body
    if other.cause not in causes.get(one.cause).explains:
        return False
    if one.weight == Weight.HINT:
        return other.weight <= Weight.SYMPTOM
    return one.weight >= other.weight or one.first is other.first


def _explained_by(root: Observation, failed: list[Observation]) -> Observation:
    return next((each for each in failed if _explains(each, root)), root)


def _independent(match: Observation, root: Observation) -> bool:
    if match.cause == root.cause or match.first is root.first or match.is_source_code:
        return False
    if match.cause in causes.get(root.cause).explains or _explains(root, match):
        return False
    if match.traceback and match.traceback.chained and not on_other_ranks(match, root):
        return False
    if match.weight == Weight.EXCEPTION:
        # After a specific failure, or wrapped in one, an exception is most often that failure again.
        elsewhere = match.first.line.source != root.first.line.source or on_other_ranks(match, root)
        wrapped = bool(root.traceback and root.traceback.chained)
        return match.cause == CauseId.USER_EXCEPTION and (elsewhere or (match.precedes(root) and not wrapped))
    return True


def _came_first(exception: Observation, root: Observation) -> bool:
    """Whether an exception goes before a specific cause: it did come first, and elsewhere or more surely."""
    return exception.precedes(root) and (
        on_other_ranks(exception, root) or root.rule.confidence == "possible"
    )
