"""Separates what may have ended a job from what it survived, and from what came of its end."""

from __future__ import annotations

from rankup.cause_id import CauseId
from rankup.causes.catalogue.insufficient_evidence import CUT_TRACEBACK, ENGINE_GONE, EXIT_STATUS
from rankup.causes.harmless import ORDERLY_EXIT, SERVER_STOPPED, STEP_STOPPED
from rankup.causes.model import Milestone, Weight
from rankup.diagnose.logs.root_cause import (
    BUFFERED_LINES,
    WAITS,
    is_echo,
    is_fatal,
    last_run_began,
    on_other_ranks,
)
from rankup.ingest.log import JobLog
from rankup.ingest.parsers.endings import killed_command
from rankup.ingest.parsers.exits import STOPPED
from rankup.ingest.parsers.rules import OWN_EXCEPTION, Observation
from rankup.job.snapshots import NcclStage

_IMPORT_ERRORS = ("ImportError", "ModuleNotFoundError")
_LINES_OF_GOING_ON = 50  # more than a job prints on its way to a hang


def failures(matches: list[Observation], log: JobLog) -> list[Observation]:
    """The matches that may have ended the job."""
    alarming = [each for each in matches if each.weight > Weight.HARMLESS and not each.survived]
    exits = [each for each in alarming if each.is_exit]
    alarming = [each for each in alarming if not (each.is_exit or _is_routine_kill(each, log))]
    alarming = [each for each in alarming if not _aborted_before_the_start(each, log)]
    # An exception that the job has caught and survived before is not what ended it this time.
    alarming = [
        it for it in alarming if not (it.caught and it.ever_survived and it.cause == CauseId.USER_EXCEPTION)
    ]
    if any(map(_may_be_told_late, alarming)):  # it cancels what waits, which may be printed first
        alarming = [
            it for it in alarming if not (it.traceback and it.traceback.kind.endswith("CancelledError"))
        ]
    errors = [each for each in alarming if not _is_stop(each)]
    if all(_is_behind(each, log) for each in errors):
        alarming = [each for each in alarming if _is_stop(each) and not _ended_an_idle_server(each, log)]
    for stop in (each for each in matches if _is_orderly_stop(each, log)):
        alarming = _before_the_server_stopped(alarming, stop)
    if _only_the_script_raised(alarming):
        alarming = [each for each in alarming if not each.is_nccl_warning]
    if any(each.rule is STOPPED for each in exits):
        nothing_had_failed = all(each.rule is STOPPED for each in exits)
        alarming = [each for each in alarming if not _follows_from_the_stop(each, nothing_had_failed)]
    if all(each.survived_by for each in alarming):
        orderly = [each for each in matches if each.rule is ORDERLY_EXIT and 0 in each.ranks]
        alarming = [each for each in alarming if not (_went_on(each, log) or _outlived(each, orderly, log))]
    if all(each.weight <= Weight.EXIT for each in alarming):
        alarming = [*_caught_before_the_exit(matches, alarming), *alarming]
    by_run: dict[tuple[str, bool], list[Observation]] = {}
    began_at = last_run_began(alarming, log) if not exits else 0
    for each in alarming:
        by_run.setdefault((each.first.line.source, each.first.position > began_at), []).append(each)
    kept = [each for in_run in by_run.values() for each in _without_aftermath(in_run)]
    return _without_crashes_in_clean_up([*kept, *exits], log)


def _caught_before_the_exit(matches: list[Observation], alarming: list[Observation]) -> list[Observation]:
    """A program may catch an error, print it and exit, and only then flush its steps."""
    exits = (each for each in alarming if each.rule.variant == "launcher" and not each.ever_survived)
    summary = next(exits, None)
    last = [each for each in matches if each.caught and each.ever_survived and each.traceback][-1:]
    return [each for each in last if summary and summary.first.position < each.last_position + BUFFERED_LINES]


def _is_behind(match: Observation, log: JobLog) -> bool:
    """Whether it need not be fatal, and the job has since worked, or printed more than a buffer holds."""
    here = log.endings.get(match.first.line.source)
    if not (here and (match.caught or match.weight == Weight.AFTERMATH)):
        return False
    # A fault of the machine ends the other ranks too, a step later.
    is_own = match.cause == CauseId.USER_EXCEPTION or match.rule is CUT_TRACEBACK
    if is_own and not log.is_excerpt and here.worked_at > match.last_position:
        return True
    return here.progress and here.spoke_at > match.last_position + BUFFERED_LINES


def _is_routine_kill(match: Observation, log: JobLog) -> bool:
    """A shell reports a kill when it next looks, which may be long after its script announced it."""
    commands = {killed_command(quote.line.body) for quote in match.quotes}
    on_purpose = log.endings[match.first.line.source].killed
    return match.cause == CauseId.HOST_OOM and match.count == len(match.quotes) and commands <= on_purpose


def _aborted_before_the_start(match: Observation, log: JobLog) -> bool:
    """Libraries probe for hardware in a child, which may abort. The job has since started, and got on."""
    here = log.endings.get(match.first.line.source)
    gives_no_reason = match.cause in (CauseId.PROCESS_CRASHED, CauseId.INSUFFICIENT_EVIDENCE)
    is_bare = gives_no_reason and match.weight <= Weight.ABORT and not (match.ranks or match.traceback)
    return bool(is_bare and here and match.last_position < here.began_at and here.progress)


def _ended_an_idle_server(match: Observation, log: JobLog) -> bool:
    """A server ends in no other way. One that has served, and has nothing left to do, has not failed."""
    here = log.endings[match.first.line.source]
    is_idle = here.trained and here.worked_at < here.idle_at < match.first.position
    return is_idle and match.rule.variant != "scheduler"


def _is_orderly_stop(match: Observation, log: JobLog) -> bool:
    if match.rule is STEP_STOPPED:  # which is also how people end a job that hangs
        return log.endings[match.first.line.source].finished
    return match.rule is SERVER_STOPPED and not match.survived


def _before_the_server_stopped(alarming: list[Observation], stop: Observation) -> list[Observation]:
    """If it was well until it was asked to stop, its log shows no failure. A scheduler's limit still does."""
    here = [each for each in alarming if each.first.line.source == stop.first.line.source]
    standing = [each for each in here if is_fatal(each) or each.weight == Weight.EXIT]
    standing = [each for each in standing if not (each.ever_survived or _is_stop(each))]
    # A script may go on to other work, and fail in that.
    if any(each.precedes(stop) or each.weight > Weight.SYMPTOM or each.cause in WAITS for each in standing):
        return alarming
    gone = {id(each) for each in here}
    return [each for each in alarming if id(each) not in gone or each.rule.variant == "scheduler"]


def _without_crashes_in_clean_up(failed: list[Observation], log: JobLog) -> list[Observation]:
    """torch can crash as it tears down a communicator that has failed. That rank is not at fault for it."""
    crashes = [
        each for each in failed if each.cause == CauseId.PROCESS_CRASHED and each.weight > Weight.ABORT
    ]
    crashed = {rank for each in crashes for rank in log.ranks_of(each)}
    if crashes and not crashed:
        crashed = {rank for rank, _ in log.launch.first_failed.values()}
    gave_up = {
        rank for each in failed if is_echo(each) and not each.survived_by for rank in log.ranks_of(each)
    }
    # Without NCCL_DEBUG=INFO, NCCL's lines give only the host.
    cut_off = {
        host for each in failed if each.rule.two_ends and not log.ranks_of(each) for host in each.hosts
    }
    hosts = {
        **dict(log.launch.first_failed.values()),
        **{rank: host for rank, host in log.rank_hosts.items() if host},
    }
    gave_up |= {rank for rank in crashed if hosts.get(rank, "").partition(".")[0] in cut_off}
    if not crashed & gave_up:
        return failed
    # A launcher's line about the signal names no rank, and stands if any rank's crash does.
    dropped = {id(each) for each in crashes if (log.ranks_of(each) or crashed) <= gave_up}
    return [each for each in failed if id(each) not in dropped]


def _only_the_script_raised(alarming: list[Observation]) -> bool:
    """A call of NCCL that fails is raised as a RuntimeError. So no warning of NCCL is behind a KeyError."""
    raised = [
        (each.rule, each.traceback) for each in alarming if each.traceback and each.weight > Weight.EXIT
    ]
    return bool(raised) and all(
        rule is OWN_EXCEPTION and not traceback.may_be_a_librarys for rule, traceback in raised
    )


def _follows_from_the_stop(match: Observation, nothing_had_failed: bool) -> bool:
    """The launcher tells of rankup's signals, the last ranks miss the first, and any may crash as it ends."""
    if match.cause == CauseId.JOB_KILLED:
        return not match.rule.variant
    if match.cause == CauseId.HOST_OOM:
        return match.weight <= Weight.SYMPTOM
    return match.cause in (CauseId.PEER_EXITED, CauseId.PROCESS_CRASHED) and nothing_had_failed


def _went_on(match: Observation, log: JobLog) -> bool:
    """With nothing fatal seen, a warning is harmless if it recurs, or the progress is in another file."""
    here = log.endings[match.first.line.source]
    if match.caught:
        return match.ever_survived
    if match.ever_survived or (here.finished and match.weight <= Weight.ECHO):
        return True
    if match.rule is ENGINE_GONE:  # a script with a request still open would have raised
        return here.bar_full and here.progress
    if here.finished and here.trained and match.cause == CauseId.LAUNCHER_SSH:
        return True  # the script's copying of its results
    if match.traceback:
        finished = any(each.finished for each in log.endings.values())
        is_minor = match.weight <= Weight.ECHO or (finished and match.weight <= Weight.SYMPTOM)
        return match.traceback.ignored and is_minor and log.progressed
    if match.is_nccl_warning and match.weight <= Weight.ABORT:
        return _was_not_the_end(match, log)
    is_slight = match.weight == Weight.HINT or match.rule is EXIT_STATUS
    if is_slight and here.spoke_at > match.last_position + _LINES_OF_GOING_ON:
        return True
    at_start_up = match.survived_by != Milestone.PROGRESS and match.weight > Weight.ABORT
    return at_start_up and not here.progress and log.progressed


def _was_not_the_end(warning: Observation, log: JobLog) -> bool:
    """For a warning that no rule knows. Had it been fatal, an error would follow, or nothing at all."""
    stages = [log.nccl.processes[key].stage for key in warning.processes if key in log.nccl.processes]
    if stages and min(stages) is NcclStage.CLOSED:
        return True
    if any(NcclStage.STARTED < stage < NcclStage.READY for stage in stages):
        return False
    here = log.endings[warning.first.line.source]
    if here.spoke_at or here.progress:
        return here.spoke_at > warning.last_position
    # NCCL_DEBUG_FILE keeps NCCL's lines apart from the job's, so that their order is lost.
    return any(each.spoke_at or each.progress for each in log.endings.values())


def _outlived(match: Observation, exits: list[Observation], log: JobLog) -> bool:
    """Rank 0 takes the store with it, and the ranks that end a moment later warn of that."""
    only_warns = match.cause == CauseId.PEER_EXITED and not match.traceback
    return only_warns and log.progressed and any(each.precedes(match) for each in exits)


def _is_stop(match: Observation) -> bool:
    return match.cause == CauseId.JOB_KILLED or match.rule.variant == "interrupted"


def _may_be_told_late(match: Observation) -> bool:
    """Slurm announces its signal before it sends it. Other stops show only after their effect."""
    return _is_stop(match) and "CANCELLED AT" not in match.first.line.body


def _without_aftermath(in_source: list[Observation]) -> list[Observation]:
    kept: list[Observation] = []
    fatal: list[Observation] = []
    stopped = at_a_limit = False
    for each in in_source:
        if _is_stop(each):
            # Launchers and schedulers also send signals to clear up after a failure.
            comes_first = all(earlier.first is each.first for earlier in fatal)
            if comes_first or each.rule.variant == "scheduler" or each.weight <= Weight.ABORT:
                kept.append(each)
            at_a_limit |= each.rule.variant == "scheduler"
            stopped |= comes_first and each.weight != Weight.ABORT
            continue
        # srun may pass on the other nodes' lines about its signal before the error that it sent it for.
        of_memory = each.cause == CauseId.HOST_OOM or (each.cause == CauseId.GPU_OOM and not at_a_limit)
        ran_out = of_memory and each.weight == Weight.CAUSE
        # A client warns as it retries, and then gives up without a word of why.
        earlier_ones = kept if each.first.line.body in ("ConnectionError", "TimeoutError") else fatal
        if (stopped and not ran_out) or any(_provoked(earlier, each) for earlier in earlier_ones):
            continue
        kept.append(each)
        if is_fatal(each):
            fatal.append(each)
    return kept


def _provoked(earlier: Observation, exception: Observation) -> bool:
    """Whether an exception is only the job's code stumbling over an earlier failure."""
    if exception.cause != CauseId.USER_EXCEPTION or earlier.cause == CauseId.USER_EXCEPTION:
        return False
    if earlier.weight == Weight.SYMPTOM:
        was_raised = earlier.traceback and not on_other_ranks(earlier, exception)
        return bool(was_raised) or earlier.rule.confidence != "possible"
    # In a client of an engine that has died, or a wait for it. Other summaries may come before their cause.
    if earlier.weight == Weight.EXIT and earlier.traceback and "Engine" in earlier.first.line.body:
        return exception.rule.relayed or bool(exception.traceback and "Connect" in exception.traceback.kind)
    chained = bool(exception.traceback and exception.traceback.chained)
    if earlier.weight == Weight.ECHO:  # which may be printed before the error that caused it
        return chained or bool(earlier.ranks and exception.ranks == earlier.ranks)
    return (
        earlier.weight == Weight.VAGUE
        and earlier.cause != CauseId.PEER_EXITED
        and not on_other_ranks(earlier, exception)
    )


def work_went_on(failed: list[Observation], log: JobLog) -> bool:
    """Whether every error has more work after it than a buffer holds, as when a job was started again."""
    return bool(failed) and all(
        not each.is_exit
        and (here := log.endings[each.first.line.source]).trained
        and here.worked_at > each.last_position + BUFFERED_LINES
        for each in failed
    )


def ended_well(failed: list[Observation], log: JobLog) -> bool:
    """Whether that work surely came later. A large buffer, or a paste, can put steps after their crash."""
    errors = [each for each in failed if each.rule is not CUT_TRACEBACK]
    # A job that dies of an import has made no steps.
    imports = all(each.traceback and each.traceback.kind in _IMPORT_ERRORS for each in errors)
    finished = all(log.endings[each.first.line.source].finished for each in failed)
    return (imports or finished) and work_went_on(failed, log)
