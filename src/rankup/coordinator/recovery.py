"""After a failure: restart, exclude a node, or stop. A false stop costs more than a false restart."""

from __future__ import annotations

import os
from dataclasses import replace

from rankup import causes
from rankup.cause_id import CauseId
from rankup.causes import Cure
from rankup.coordinator import checkpoints, contact, reports
from rankup.diagnose.pairs import common_end
from rankup.inprocess.protocol import MAIN_WORLD
from rankup.job.attempts import FailureMark
from rankup.job.events import Exclude, Finish, Restart
from rankup.job.failures import USER_SIGNALS
from rankup.job.nodes import NODE_0, Contact, NodeState, Role
from rankup.job.state import JobState
from rankup.job.training import LastSave
from rankup.report import Finding

# Tells the scheduler that another allocation may cure the fault.
REQUEUE = os.EX_TEMPFAIL
# So many failures in a row stop the job if they are alike, and exclude the node that they all blame.
_REPEATS = 3
_REPEATS_OF_HARDWARE = 2
# A script that exits this soon after SIGUSR1 or SIGUSR2 is answering it.
_ANSWER_TO_A_SIGNAL = 600.0
_ON_A_SIGNAL = "the job has ended on the scheduler's signal"


def after_failure(state: JobState, now: float, finding: Finding, status: int) -> Restart | Finish:
    settings, mark = state.settings, _mark(state, finding)
    if state.signal or not settings.max_restarts:
        return Finish(reports.of_job(state, now, finding), status)
    if why := _why_no_restart(state, now, finding, mark):
        requeue = settings.jit_checkpoint and why == _ON_A_SIGNAL
        return stop(state, now, finding, status, why, requeue)
    at_fault = _keep_failing(state, mark, finding.cause)
    if state.restarts >= settings.max_restarts:
        another_node_may_do = (
            at_fault or contact.troubled(state) or causes.of(finding.cause).cure is Cure.NODE
        )
        why = f"no restart is left of {settings.max_restarts}"
        return stop(state, now, finding, status, why, requeue=bool(another_node_may_do))
    if NODE_0 in at_fault:
        why = f"{state.hostname(NODE_0)} is at fault again and again, and no node can replace node 0"
        return stop(state, now, finding, status, why, requeue=True)

    recheck = settings.recover and settings.check and _calls_for_a_check(state, mark, finding.cause)
    decision = f"Restart {state.restarts + 1} of {settings.max_restarts}"
    decision += ", after a fresh check of the machines." if recheck else "."
    rescuers, why_none = checkpoints.rescuers(state, finding)
    decision = f"{decision} {why_none}".rstrip()
    note = "\n".join(filter(None, [finding.summary, finding.traceback.rstrip(), decision]))
    report = reports.of_attempt(state, now, finding, decision)
    cut_off = tuple(node for node in contact.troubled(state) if contact.is_out_of_reach(state, node, now))
    note = f"restarting after a failure. {note}"
    return Restart(report, status, mark, recheck, note, cut_off, LastSave(rescuers=rescuers))


def repeat_offenders(state: JobState) -> Exclude | None:
    """Between two attempts."""
    last = state.past[-1] if state.past else None
    if not (last and last.mark and state.last_failure):
        return None
    blamed = _blamed_in_a_row(state, [each.mark for each in state.past if each.mark], last.entry.cause)
    nodes = [node for node in blamed if state.nodes[node].role is Role.ACTIVE]
    if not nodes:
        return None
    note = f"Excluding {contact.names(state, nodes)}: it is at fault again and again."
    return Exclude(tuple(nodes), state.last_failure, note=note)


def without_node_0(state: JobState, now: float, finding: Finding, status: int) -> Finish:
    return stop(state, now, finding, status, "node 0 is out of reach", requeue=True)


def stop(
    state: JobState, now: float, finding: Finding, status: int, why: str, requeue: bool = False
) -> Finish:
    """With `requeue`, another allocation may cure the fault."""
    decision = f"Stopping: {why}."
    if requeue and state.settings.recover:
        status, decision = REQUEUE, f"{decision} Exit status {REQUEUE} asks the scheduler to requeue the job."
    last_save = LastSave(rescuers=checkpoints.rescuers(state, finding)[0] if requeue else ())
    return Finish(reports.of_job(state, now, finding, decision), status, note=decision, last_save=last_save)


def spares(state: JobState) -> list[int]:
    """The nodes that could become members now, in order of arrival."""
    return [
        number
        for number, node in state.nodes.items()
        if node.state is NodeState.SPARE and node.contact is Contact.CONNECTED
    ]


def nodes_of(state: JobState, finding: Finding) -> list[int]:
    """The members that a finding singles out. One that names all of several singles out none."""
    ranks = set(finding.ranks)
    # Only one world is numbered as the nodes are.
    if ranks and finding.world in ("", MAIN_WORLD):
        nodes = [node for node in state.members if not ranks.isdisjoint(state.nodes[node].node.ranks)]
    else:
        nodes = [node for node in state.members if state.hostname(node) in finding.hosts]
    return [] if len(nodes) == len(state.members) > 1 else nodes


def _why_no_restart(state: JobState, now: float, finding: Finding, mark: FailureMark) -> str:
    first, signalled_at = state.attempt.first_failure, state.attempt.user_signal_at
    exited = first and first.how == "exited" and (first.status > 0 or -first.status in USER_SIGNALS)
    if exited and signalled_at is not None and now - signalled_at < _ANSWER_TO_A_SIGNAL:
        return _ON_A_SIGNAL
    if not state.settings.recover:
        return ""
    # rankup does not know Ray's checkpoints, which a driver that starts over might rotate away.
    if any(each.owner == "ray" and not each.is_an_engines for each in state.ranks.values()):
        return "Ray restarts its own workers, and has given up"
    cure = causes.of(finding.cause).cure
    # A damaged file that the training comes to later may be data, which the next attempt need not meet.
    has_not_begun = state.training.attempt != state.attempt.number
    if finding.cause == CauseId.CHECKPOINT_DAMAGED and has_not_begun and finding.confidence != "possible":
        return checkpoints.NONE_WHOLE
    # After an attempt that got further, the same words can mean that a GPU has dropped out since.
    if cure is Cure.NONE and finding.confidence != "possible" and not state.past:
        return f"no restart cures {finding.cause}"
    marks = [*(each.mark for each in state.past if each.mark), mark][-_REPEATS:]
    alike = len(marks) == _REPEATS and mark.exception and len({each.exception for each in marks}) == 1
    if alike and cure is not Cure.NODE and not _got_further(marks[-2], mark):
        return f"the same failure at the same place, {_REPEATS} times, with no progress since the last"
    return ""


def _got_further(before: FailureMark, now: FailureMark) -> bool:
    """A job that resumes from its checkpoint, and fails at one step, does the same work each time."""
    earlier = dict(before.counters)
    if any(value > earlier.get(name, value) for name, value in now.counters):
        return True
    # A count is 0 where the ranks did not answer in time.
    counted = before.collectives > 0 and now.collectives > 0
    return counted and abs(now.collectives - before.collectives) > max(2, before.collectives // 20)


def _keep_failing(state: JobState, mark: FailureMark, cause: str) -> list[int]:
    return _blamed_in_a_row(state, [*(each.mark for each in state.past if each.mark), mark], cause)


def _blamed_in_a_row(state: JobState, marks: list[FailureMark], cause: str) -> list[int]:
    repeats = _REPEATS_OF_HARDWARE if causes.of(cause).cure is Cure.NODE else _REPEATS
    if not state.settings.recover or len(marks) < repeats:
        return []
    if marks[-1].pairs and not marks[-1].nodes:
        host = common_end(pair for each in marks[-2:] for pair in each.pairs)
        return [node for node in state.members if state.hostname(node) == host]
    return [node for node in marks[-1].nodes if all(node in each.nodes for each in marks[-repeats:])]


def _calls_for_a_check(state: JobState, mark: FailureMark, cause: str) -> bool:
    # One process's end is no reason to test the machines, the first time.
    if causes.of(cause).ends_one_process:
        earlier = state.past[-1].mark if state.past else None
        return bool(earlier and set(earlier.nodes) & set(mark.nodes))
    return not causes.of(cause).in_script


def _mark(state: JobState, finding: Finding) -> FailureMark:
    # In a job of one node, that it is always the same node says nothing.
    cause = causes.of(finding.cause)
    telling = len(state.members) > 1 or cause.cure is Cure.NODE
    # Either end of a failed transfer may be at fault, or the path between them.
    in_doubt = finding.confidence == "possible" or (finding.pairs and len(finding.hosts) > 1)
    blames_a_node = telling and not cause.in_script and not in_doubt
    mark = FailureMark(tuple(nodes_of(state, finding)) if blames_a_node else (), finding.pairs)
    found = state.attempt.diagnosis.root_cause
    first = None if state.attempt.known_cause else state.attempt.first_failure
    # A crash shows no step counter, and a leak can end each attempt after just as much real progress.
    if found and first and first.status > 0 and (first.traceback or finding.cause == CauseId.USER_EXCEPTION):
        mark = replace(mark, exception=found.fingerprint, counters=first.counters)
    elif finding.cause == CauseId.COLLECTIVE_MISMATCH and state.attempt.check.hang:
        mark = replace(mark, exception=f"{finding.cause} {state.attempt.check.hang.place}")
    counts = (sum(call.number for call in rank.latest.values()) for rank in state.ranks.values())
    return replace(mark, collectives=max(counts, default=0))
