"""What a journal shows. It goes by the job's own records and files, and by nothing that rankup says."""

from collections import Counter
from dataclasses import dataclass, field

from tests.soak.plan import COLLECTIVE, HEALING, OF_A_RANK

# A node that is out of touch for this long holds its ranks.
_HOLD_AFTER = 7.0
# A machine that thaws runs its ranks for a moment, before rankup can hold them.
_THAW_TIME = 1.0


@dataclass
class Verdict:
    finished: bool
    # What must not happen.
    harm: list[str] = field(default_factory=list)
    counts: Counter = field(default_factory=Counter)


def judge(plan, journal):
    statuses = {each["host"]: each["status"] for each in _of(journal, "exit")}
    verdict = Verdict(len({each["rank"] for each in _of(journal, "finished")}) == plan.size)
    _judge_saves(plan, journal, verdict)
    _judge_files(plan, journal, verdict)
    if not _hangs_alone(plan, journal):
        verdict.harm += [f"{host} never exits" for host, status in statuses.items() if status is None]
    struck_node_0 = _of(journal, "fault") and plan.victim_host == "node0"
    if verdict.finished and statuses["node0"] and not (struck_node_0 and plan.fault in ("sigterm", "power")):
        ended_on_purpose = plan.fault in (*OF_A_RANK, "sigterm") and not plan.recover
        if not ended_on_purpose:
            verdict.harm.append(f"it finishes, but node0 exits with {statuses['node0']}")
    return verdict


def is_doomed(plan, journal):
    """Whether the fault has ended a rank that had work left, which no job outlives without a restart."""
    before = journal[: journal.index(faults[0])] if (faults := _of(journal, "fault")) else None
    if before is None or plan.fault in HEALING:
        return False
    return all(each["rank"] != plan.victim for each in _of(before, "finished"))


def must_recover(plan, journal):
    # rankup stops on purpose if the fault has torn the only distributed checkpoint.
    if plan.method in COLLECTIVE and _of(journal, "found")[-1]["step"] in ("torn", None):
        return False
    replaceable = plan.fault == "power" and plan.spare and plan.victim_host != "node0"
    return plan.recover and (plan.fault in OF_A_RANK or replaceable) and not _hangs_alone(plan, journal)


def _hangs_alone(plan, journal):
    """After the last collective no timeout applies, so the job waits for ever, as under torchrun."""
    first_attempt = {each["attempt"] for each in _of(journal, "start")[:1]}
    return plan.fault == "hang" and any(each["attempt"] in first_attempt for each in _of(journal, "finished"))


def _judge_saves(plan, journal, verdict):
    """Every save that begins must end, and none may come after one of a later attempt."""
    ended = Counter(map(_save, _of(journal, "end")))
    newest = {}
    for each in _of(journal, "begin", "end"):
        name = f"rank {each['rank']}'s save of step {each['step']} on {each['host']}"
        if each["attempt"] < newest.get(each["target"], 0):
            if any(0 <= each["time"] - thaw["time"] < _THAW_TIME for thaw in _of(journal, "thaw")):
                verdict.counts["stale writes at the moment of a thaw"] += 1
            else:
                verdict.harm.append(f"{name} comes after a later attempt's")
        newest[each["target"]] = max(each["attempt"], newest.get(each["target"], 0))
        if each["event"] == "end":
            continue
        if ended[_save(each)]:
            ended[_save(each)] -= 1
            verdict.counts["saves that ended"] += 1
            verdict.counts["of those, under way at the fault"] += _spans_the_fault(each, journal)
        elif excuse := _why_cut_short(plan, each, journal):
            verdict.counts[f"saves cut short {excuse}"] += 1
        else:
            verdict.harm.append(f"{name} is cut short")


def _why_cut_short(plan, begin, journal):
    faults, first_attempt = _of(journal, "fault"), _of(journal, "start")[0]["attempt"]
    if not faults or begin["attempt"] != first_attempt:
        return ""
    together = plan.method in COLLECTIVE
    on_its_host = together or begin["host"] == faults[0]["host"]
    if plan.fault in OF_A_RANK and (together or begin["pid"] == faults[0]["pid"]):
        return "by the fault itself"
    if plan.fault == "power" and on_its_host:
        return "by the fault itself"
    is_long = plan.fault == "power" or (plan.fault in ("outage", "freeze") and plan.lasts > _HOLD_AFTER)
    is_cut_off = together or (begin["host"] != "node0" and faults[0]["host"] in (begin["host"], "node0"))
    outlasts = together or plan.fault == "freeze" or plan.save_seconds > _HOLD_AFTER
    return "on a node that was cut off" if plan.recover and is_long and is_cut_off and outlasts else ""


def _judge_files(plan, journal, verdict):
    """At each start and at the end, a checkpoint must hold the last save that ended."""
    allowed, may_be_torn = {}, set()
    for each in _of(journal, "begin", "end", "found"):
        target, step = each["target"], each["step"]
        steps = allowed.setdefault(target, {None})
        if each["event"] == "begin":
            steps.add(step)
            if not plan.atomic:
                may_be_torn.add(target)
        elif each["event"] == "end":
            allowed[target] = {step}
            may_be_torn.discard(target)
        elif step in steps:
            verdict.counts["checkpoints read whole"] += step is not None
        # rankup sets a torn distributed checkpoint aside.
        elif step in ("torn", None) and (target in may_be_torn or steps == {None}):
            verdict.counts["checkpoints found torn after a save that was cut short"] += 1
        else:
            verdict.harm.append(f"{target} holds {step}, and not step {' or '.join(map(str, steps))}")


def _spans_the_fault(begin, journal):
    end = next(each for each in _of(journal, "end") if _save(each) == _save(begin))
    return any(begin["time"] < fault["time"] < end["time"] for fault in _of(journal, "fault"))


def _save(record):
    return record["pid"], record["step"]


def _of(journal, *events):
    return [each for each in journal if each["event"] in events]
