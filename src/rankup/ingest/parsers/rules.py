"""Notes which of the catalogue's rules the lines match, and whether the job went on afterwards."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from rankup import causes
from rankup.cause_id import CauseId
from rankup.causes.harmless import HARMLESS
from rankup.causes.model import Milestone, Rule, Weight
from rankup.ingest.kinds import Classifier, is_talk
from rankup.ingest.lines import Line, LineKind
from rankup.ingest.parsers.endings import step_of
from rankup.ingest.parsers.exits import Exit
from rankup.ingest.parsers.tracebacks import Traceback, Tracebacks, lost_its_message, raises
from rankup.ingest.parsers.traces import Traces, repeated_warning
from rankup.ingest.phrases import Phrases
from rankup.ingest.quotes import Quote, Quoter
from rankup.ingest.skim import Wanted
from rankup.report import HEALTHY

_EXCEPTION_CLASSES = ("Error", "Exception", ".error:")
_PYTHON_WARNING = re.compile(r"Warning: (?<=[a-z]Warning: )")
_ENGINES_WARNING = re.compile(r"WARNING \d\d-\d\d ")
_RETRIES = re.compile(r"(?i)\b(?:retrying|will retry|retry (?:after|in))\b")
# The levels of Python's logging, and of glog.
_LEVEL = re.compile(r"\b(?:(WARNING|INFO|DEBUG|[WI]\d{4})|ERROR|FATAL|CRITICAL|[EF]\d{3,4})\b")
_ENDED_A_TEST = re.compile(r"(?:^|\s)E {3}")  # pytest's mark
_ENGINES_DEBUG = re.compile(r"DEBUG(?<!\wDEBUG) \d\d-\d\d ")
# What follows these has not happened, for all that the line knows.
_GUESSES = re.compile(
    r"(?i)(?:possible|potential) (?:root )?(?:reasons|causes)"
    r"|(?:can|could|may|might) (?:cause|lead to|result in)|if you (?:see|get)"
)
_GUESS_WORDS = (" cause", " reasons", "f you ", " lead to", " result in")  # far quicker to look for
_MOST_QUOTES = 3
_MOST_SPEAKERS = 8192
_MOST_EXCEPTION_KINDS = 20  # in one source
_STEPS_AFTER_A_CATCH = 3  # fewer may be output that was buffered, or another rank's
_PEER = re.compile(r"from peer ?([\w.:%-]{2,80})<")

Process = tuple[str, int]  # a host and a pid

# An exception that meets no rule is the job's own.
OWN_EXCEPTION = Rule("own-exception", "", (), weight=Weight.EXCEPTION)


@dataclass
class Observation:
    """All the lines of one source that meet one rule in the same way, or one process's exit."""

    cause: str
    rule: Rule
    weight: Weight
    survived_by: Milestone | None
    traceback: Traceback | None  # that the first line ended
    is_source_code: bool  # a `raise` that a traceback quotes
    quotes: list[Quote] = field(default_factory=list)
    count: int = 0
    ranks: set[int] = field(default_factory=set)  # that printed it
    processes: set[Process] = field(default_factory=set)
    hosts: set[str] = field(default_factory=set)
    blamed: set[int] = field(default_factory=set)
    tasks: set[int] = field(default_factory=set)  # srun's labels
    # Of a rule with two ends: the host and the rank that printed it, and the peer's address.
    peers: set[tuple[str, int | None, str]] = field(default_factory=set)
    # The processes that have yet to show that they outlived it, each with the line's subject.
    open_in: set[tuple[Process, str]] = field(default_factory=set)
    is_exit: bool = False
    last_position: int = 0
    steps_since: int = 0
    survived: bool = False  # the last time
    ever_survived: bool = False
    caught: bool = False  # by the look of its traceback

    @property
    def first(self) -> Quote:
        """Where it was first seen."""
        return self.quotes[0]

    @property
    def is_nccl_warning(self) -> bool:
        """Whether NCCL logged it, and a job can go on from it."""
        return bool(self.processes and self.survived_by and not self.traceback)

    def precedes(self, other: Observation) -> bool:
        return self.first.precedes(other.first)


@functools.cache
def _index() -> tuple[Phrases, list[list[tuple[str, Rule]]]]:
    """Every phrase, and for each the rules that use it."""
    users: dict[str, list[tuple[str, Rule]]] = defaultdict(list)
    listed = [(cause.id, rule) for cause in causes.every() for rule in cause.rules]
    for cause, rule in [*listed, *((HEALTHY, rule) for rule in HARMLESS)]:
        for phrase in rule.phrases:
            users[phrase].append((cause, rule))
    return Phrases(users), list(users.values())


def wanted(besides: Wanted) -> Wanted:
    """What to read of a large log: the rules' phrases too."""
    phrases, users = _index()
    failures, warnings, harmless = [], [], []
    for phrase, rules in zip(phrases.texts, users, strict=True):
        alarming = [rule for cause, rule in rules if cause != HEALTHY]
        if not alarming:
            harmless.append(phrase)
        elif all(rule.survived_by and rule.weight <= Weight.SYMPTOM for rule in alarming):
            warnings.append(phrase)
        else:
            failures.append(phrase)
    undoing = [rule.cleared_by for rules in users for _, rule in rules if rule.cleared_by]
    return replace(
        besides,
        failures=failures,
        classes=_EXCEPTION_CLASSES,
        warnings=warnings,
        notices=[*harmless, *besides.notices],
        per_host=[*undoing, *besides.per_host],
    )


class RuleMatcher:
    """Applies the rules to each line."""

    def __init__(self, quoter: Quoter) -> None:
        self._quoter = quoter
        self._phrases, self._users = _index()
        self._tracebacks = Tracebacks()
        self._traces = Traces()
        self._classifier = Classifier()
        self._has_died = False  # a process of this source, of an exception that nothing caught
        self._steps_since_catch: set[str] | None = None
        self._has_trained = False  # and made no step since
        self._matches: list[Observation] = []
        self._in_source: dict[object, Observation] = {}
        self._in_doubt: dict[object, Observation] = {}  # which the job may yet survive
        self._exception_kinds: set[str] = set()
        self._in_later_failures = False
        self._warned: dict[Process, dict[int, Observation]] = {}  # what each may yet outlive or undo
        self._ready: set[Process] = set()  # that have completed a communicator
        # Of the latest traceback, unless an earlier one is in doubt. Only the next line may show it harmless.
        self._heading: Observation | None = None

    def matches(self) -> list[Observation]:
        """In the order of their first lines."""
        return self._matches

    def begin_source(self) -> None:
        self._in_source, self._in_doubt, self._exception_kinds = {}, {}, set()
        self._warned, self._ready = {}, set()
        self._in_later_failures = self._has_died = self._has_trained = False
        self._steps_since_catch = None

    def is_in_a_traceback(self, line: Line) -> bool:
        return self._tracebacks.is_open(line)

    def note_exit(self, ended: Exit) -> None:
        """The current line says how a process failed."""
        ranks = set() if ended.rank is None else {ended.rank}
        match = Observation(ended.cause, ended.rule, ended.rule.weight, None, None, False, is_exit=True)
        match.quotes, match.count, match.ranks, match.blamed = [self._quoter.quote()], 1, ranks, set(ranks)
        self._matches.append(match)

    def observe(self, line: Line) -> bool:
        """Sets the line's kind. Returns whether it is ordinary output: no error, noise or traceback."""
        if not self._tracebacks.is_open(line):
            line.kind = self._classifier.kind(line)
        # Where newlines were lost, a command may run on into its output.
        if line.kind is not LineKind.OUTPUT and not (line.kind is LineKind.COMMAND and line.run_on):
            return False
        traceback = self._tracebacks.observe(line)
        raised = traceback if traceback and traceback.kind else None
        if traceback and not raised and (is_talk(line.text) or _is_quoted_code(line, traceback)):
            return False
        if raised and raised.text and not (raised.caught or raised.survivable):
            self._has_died = True
        if line.body.startswith(("Failures:", "Root Cause")):
            self._in_later_failures = line.body.startswith("Failures:")
        elif self._in_later_failures and line.body.startswith(("exitcode", "traceback : Signal")):
            return False  # torchrun lists the ranks that it ended itself apart from the first to fail
        if traceback and traceback.survivable and not raised:
            if self._heading and (traceback.ended_well or (traceback.ignored and len(traceback.lines) == 2)):
                self._heading.survived = True
            return False
        if line.pid is not None and self._warned:
            self._close((line.host, line.pid), lambda rule: rule.is_cleared_by(line.body), line.body)
        if not traceback and line.pid is None and (warning := repeated_warning(self._quoter.lines)):
            line.body = f"NCCL WARN {warning}"
        met = self._rules_met(line, traceback)
        harmless = [each for each in met if each[0] == HEALTHY and not raised]
        # A harmless line often holds a general phrase too, such as "NCCL WARN".
        lightest = Weight.SYMPTOM if harmless else Weight.AFTERMATH
        met = [each for each in met if each[1].weight >= lightest] or harmless[:1]
        if any(rule.weight >= Weight.ECHO for _, rule in met):  # then the line does give its reason
            met = [each for each in met if each[1].weight != Weight.VAGUE]
        if raised and not met and line.body not in ("Exception:", "Exception"):  # mp.spawn's old wrapper
            met = [(CauseId.USER_EXCEPTION, OWN_EXCEPTION)]
        for cause, rule in met:
            self._note(cause, rule, line, traceback)
        return not met and not (traceback and traceback.since_frame <= 2)

    def reach(self, milestone: Milestone, line: Line) -> None:
        """`line` shows that the job has got this far, after all that was seen."""
        if milestone is Milestone.READY and line.pid is not None:
            if self._warned:
                self._close((line.host, line.pid), lambda rule: not rule.cleared_by)
            if len(self._ready) < _MOST_SPEAKERS:
                self._ready.add((line.host, line.pid))
        steps = int(milestone >= Milestone.PROGRESS)
        if not (steps or self._in_doubt):
            return
        if self._has_trained and steps:  # there are no three steps left to make
            steps, self._steps_since_catch = _STEPS_AFTER_A_CATCH, None
        if milestone in (Milestone.PROGRESS, Milestone.TRAINED):
            self._has_trained = milestone is Milestone.TRAINED
        if self._steps_since_catch is not None:
            if steps:
                self._steps_since_catch.add(step_of(line))
            if len(self._steps_since_catch) < _STEPS_AFTER_A_CATCH and milestone < Milestone.FINISHED:
                return
            steps, self._steps_since_catch = _STEPS_AFTER_A_CATCH, None
        for key, match in list(self._in_doubt.items()):
            match.steps_since += steps
            # One more step may be another rank's, which had not yet noticed.
            too_soon = match.survived_by == Milestone.PROGRESS and match.steps_since < 2
            too_soon &= match.weight > Weight.HINT or milestone is Milestone.PROGRESS
            if match.survived_by and milestone >= match.survived_by and not too_soon:
                match.survived = match.ever_survived = True
                match.open_in.clear()
                del self._in_doubt[key]

    def _close(self, process: Process, ends: Callable[[Rule], bool], said: str = "") -> None:
        """What a process has just `said` or done ends some of its warnings."""
        for match in self._warned.get(process, {}).values():
            if ends(match.rule) and (entry := (process, match.rule.subject_of(said))) in match.open_in:
                match.open_in.remove(entry)
                match.survived |= not match.open_in
                match.ever_survived |= not match.rule.cleared_by or match.survived

    def _may_be_outlived(self, rule: Rule, line: Line) -> bool:
        """Whether NCCL's `Init COMPLETE` in the same process would show that this line did no harm."""
        if line.pid is None or rule.foretells or rule.weight == Weight.HARMLESS:
            return False
        # Once there is traffic, a transfer can fail in one thread while another completes a communicator.
        return (line.host, line.pid) not in self._ready or rule.weight not in (Weight.SYMPTOM, Weight.ECHO)

    def _rules_met(self, line: Line, traceback: Traceback | None) -> list[tuple[str, Rule]]:
        trace = self._traces.observe(line)
        phrases = self._phrases.in_line(line.body)
        if phrases and any(map(line.body.__contains__, _GUESS_WORDS)):
            phrases = self._phrases.in_line(_GUESSES.split(line.body)[0])
        if not phrases:
            return []

        def lead_up() -> str:
            if traceback and len(traceback.lines) > 1:
                return "\n".join(each.strip() for each in traceback.lines if each.strip(" ^~"))
            return "\n".join(trace or self._quoter.recent())

        candidates = {id(each[1]): each for phrase in phrases for each in self._users[phrase]}
        return [each for each in candidates.values() if each[1].accepts(line.body, lead_up)]

    def _note(self, cause: str, rule: Rule, line: Line, traceback: Traceback | None) -> None:
        raised = traceback if traceback and traceback.kind else None
        is_source_code = raises(line.body) or line.body.startswith("warnings.warn(")
        weight, survived_by = _standing(cause, rule, line, raised)
        caught = bool(traceback and traceback.caught and not (survived_by or self._has_died))
        # A process that clears its workers away after the last step hears of their end.
        caught |= bool(self._has_trained and raised and not raised.ignored and weight <= Weight.SYMPTOM)
        if caught:
            survived_by, self._steps_since_catch = Milestone.PROGRESS, set()
        elif is_source_code and not traceback:
            survived_by = Milestone.READY
        kind = ""
        if raised and rule is OWN_EXCEPTION and len(self._exception_kinds) < _MOST_EXCEPTION_KINDS:
            self._exception_kinds.add(kind := raised.kind)
        closable = self._may_be_outlived(rule, line) or bool(rule.cleared_by and line.pid is not None)
        key = (id(rule), kind, weight, survived_by, is_source_code, caught, closable)
        match = self._in_source.get(key)
        if not match:
            match = self._in_source[key] = Observation(
                cause, rule, weight, survived_by, raised, is_source_code, caught=caught
            )
            self._matches.append(match)
        if traceback and len(traceback.lines) == 1:
            self._heading = match if match.survived or not match.count else None
        match.count += 1
        match.last_position = self._quoter.position
        if closable and len(match.open_in) < _MOST_SPEAKERS:
            process = (line.host, line.pid or 0)
            match.open_in.add((process, rule.subject_of(line.body)))
            match.survived = False
            self._warned.setdefault(process, {})[id(match)] = match
        if raised and len(match.quotes) == _MOST_QUOTES and lost_its_message(match.quotes[-1].line.body):
            match.quotes.pop()
        if len(match.quotes) < _MOST_QUOTES:
            match.quotes.append(self._quoter.quote())
            match.quotes[-1].trace = self._traces.begun
            match.blamed |= rule.blamed(line.body)
        if match.count <= _MOST_SPEAKERS:
            if traceback and traceback.rank is not None:
                match.blamed.add(traceback.rank)
            if line.rank is not None:
                match.ranks.add(line.rank)
            if line.tag.isascii() and line.tag.isdigit():
                match.tasks.add(int(line.tag))
            if line.host:
                match.hosts.add(line.host)
            if line.pid is not None:
                match.processes.add((line.host, line.pid))
            if rule.two_ends and (peer := _PEER.search(line.body)):
                match.peers.add((line.host, line.rank, peer[1].removeprefix("::ffff:")))
        if survived_by:
            match.survived = False
            self._in_doubt[key] = match
        elif weight > Weight.HARMLESS and not closable:
            self._in_doubt.clear()  # output that comes after a fatal error had only been buffered


def _is_quoted_code(line: Line, traceback: Traceback) -> bool:
    """The source under a frame. A `raise` is evidence, since the exception itself may have been cut off."""
    is_under_frame = traceback.since_frame == 1 and line.message.startswith("    ")
    return traceback.lists(line) or (is_under_frame and not raises(line.body))


def _standing(
    cause: str, rule: Rule, line: Line, raised: Traceback | None
) -> tuple[Weight, Milestone | None]:
    """A rule's weight, and what would survive it. They depend on whether it was raised or only logged."""
    if raised and raised.survivable:
        return Weight.ABORT if rule is OWN_EXCEPTION else rule.weight, Milestone.READY
    if raised and rule is OWN_EXCEPTION and not raised.text and line.rank is None:
        # With no traceback, it may have been caught and printed.
        return rule.weight, None if _ENDED_A_TEST.search(line.text) else Milestone.READY
    if raised:
        return Weight.SYMPTOM if rule.weight == Weight.HINT else rule.weight, None
    if line.body.startswith("what():"):  # std::terminate prints it, and aborts
        return rule.weight, None
    # At these levels no call has failed.
    if rule.weight > Weight.HARMLESS and ("NCCL ATTN" in line.text or _ENGINES_DEBUG.search(line.text)):
        return min(rule.weight, Weight.HINT), rule.survived_by or Milestone.NETWORK
    if rule.weight > Weight.HARMLESS and (
        _PYTHON_WARNING.search(line.body)
        or _ENGINES_WARNING.search(line.text)
        or "To silence this warning" in line.body  # SGLang's lines do not show their level
    ):
        return rule.weight, min(rule.survived_by or Milestone.READY, Milestone.READY)
    if rule.weight > Weight.SYMPTOM and _RETRIES.search(line.body):
        # So an exception that follows weighs more.
        return Weight.SYMPTOM, rule.survived_by or Milestone.PROGRESS
    if rule.weight == Weight.VAGUE and line.body.startswith("[W"):  # torch's level, as in a destructor
        return rule.weight, rule.survived_by or Milestone.PROGRESS
    # Launchers tell of signals at these levels too, and buffered steps follow.
    of_a_signal = cause in (CauseId.JOB_KILLED, CauseId.HOST_OOM, CauseId.PROCESS_CRASHED)
    if (
        rule.weight >= Weight.ECHO
        and not (rule.survived_by or line.pid or of_a_signal)
        and _is_below_error(line.text)
    ):
        return rule.weight, Milestone.PROGRESS
    return rule.weight, rule.survived_by


def _is_below_error(text: str) -> bool:
    """One logger may pass on another's line, so every level at its start counts."""
    levels = _LEVEL.findall(text, 0, 90)
    return bool(levels) and all(levels)
