"""The shape of a catalogue entry."""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts
from rankup.report import Confidence, Remedy


class Weight(enum.IntEnum):
    """How much a line says about why a job failed. The heaviest line in a log names the root cause."""

    HARMLESS = enum.auto()
    AFTERMATH = enum.auto()  # printed around any failure, and before some
    EXIT = enum.auto()  # a launcher says that something failed
    ABORT = enum.auto()  # a process gave up, as it does after most errors
    VAGUE = enum.auto()  # an error without its reason
    HINT = enum.auto()  # a warning, which counts only if nothing says more
    ECHO = enum.auto()  # what the other ranks see when one goes away
    SYMPTOM = enum.auto()  # names a cause, but also follows other failures
    EXCEPTION = enum.auto()  # in the job's own code
    CAUSE = enum.auto()


class Milestone(enum.IntEnum):
    """How far a job has got."""

    NETWORK = enum.auto()  # NCCL has chosen one
    READY = enum.auto()  # a communicator is complete
    PROGRESS = enum.auto()  # the job prints steps or results
    FINISHED = enum.auto()  # and says that it has finished something, or refuses a request
    TRAINED = enum.auto()  # a trainer says that it has made its last step


class Cure(enum.Enum):
    """What a cause means for recovery. In doubt, RESTART: a false stop costs more than a false restart."""

    RESTART = "restart"  # a restart may cure it
    NODE = "node"  # the blamed node's hardware, driver or set-up is at fault, so another node cures it
    NONE = "none"  # the job or its settings must change


@dataclass(frozen=True)
class Rule:
    """Recognises one kind of line.

    A line matches if it holds one of `phrases`, whatever its case and spacing, and meets the regular
    expressions: `pattern` must be found in it and `unless` must not, and `during` must be found in it or in
    what leads up to it: its traceback, NCCL's trace in its thread, or else a few lines. They ignore case,
    and a space in them is optional.
    """

    name: str
    says: str  # the finding's summary; may use {peer}, {store}, {port}, {name} and {variable}
    phrases: tuple[str, ...]
    pattern: str = ""
    unless: str = ""
    during: str = ""
    blames: str = ""  # its groups are the ranks that the line names as at fault, such as "0, 2-5"
    weight: Weight = Weight.CAUSE
    confidence: Confidence = "certain"
    variant: str = ""
    survived_by: Milestone | None = None  # if the job gets this far afterwards, the line did no harm
    explains: tuple[CauseId, ...] = ()  # causes that only seem present after this line, whatever their weight
    relayed: bool = False  # the rank that prints it need not be at fault
    two_ends: bool = False  # it names a peer's address, and either end or the path between may be at fault
    foretells: bool = False  # NCCL completes its set-up after this warning, and fails later because of it
    subject: str = ""  # finds what the line is about, such as a port
    # The phrase of a later line of the process about the same subject, which undoes this.
    cleared_by: str = ""

    def accepts(self, line: str, lead_up: Callable[[], str]) -> bool:
        """Whether a line that holds one of the phrases meets the other conditions."""
        return bool(
            (not self.pattern or _compiled(self.pattern).search(line))
            and not (self.unless and _compiled(self.unless).search(line))
            and (not self.during or _compiled(self.during).search(lead_up()))
        )

    def subject_of(self, line: str) -> str:
        """What the line is about, if it says."""
        found = _compiled(self.subject).search(line) if self.subject else None
        return found[0] if found else ""

    def is_cleared_by(self, line: str) -> bool:
        return bool(self.cleared_by and _compiled(self.cleared_by).search(line))

    def blamed(self, line: str) -> set[int]:
        """The ranks that the line names as at fault."""
        matches = _compiled(self.blames).finditer(line) if self.blames else ()
        listed = " ".join(group for match in matches for group in match.groups())
        spans = re.findall(r"\b(\d{1,5})(?:-(\d{1,5}))?\b", listed)[:16]
        return {rank for first, last in spans for rank in range(int(first), int(last or first) + 1)}


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    # On first use: compiling them all would take longer than reading a small log.
    return re.compile(pattern.replace(" ", " ?"), re.IGNORECASE)


@dataclass(frozen=True)
class Cause:
    """One reason why jobs fail. `explains` lists the causes whose lines this one also brings about."""

    id: CauseId
    title: str
    about: str
    advise: Callable[[Facts], Iterable[Remedy]]
    rules: tuple[Rule, ...] = ()
    examples: tuple[str, ...] = ()  # lines that show it, for the reference
    explains: tuple[CauseId, ...] = ()
    cure: Cure = Cure.RESTART
    is_symptom: bool = False  # the rank that reports it suffered from another rank's fault
    blames_reporter: bool = True  # False where the reporter need not be at fault, though it is no symptom
    in_script: bool = False  # the script's doing, on whichever node it shows
    ends_one_process: bool = False  # which says nothing against the machine, the first time
    at_launch: bool = False  # it ends a run before NCCL starts
    beyond_repair: bool = False  # no setting avoids it, and another backend would meet it too

    @property
    def is_vague(self) -> bool:
        """Whether it says that something went wrong, and not what."""
        return self.id == CauseId.INSUFFICIENT_EVIDENCE or self.is_symptom

    @property
    def reporter_at_fault(self) -> bool:
        """Whether the rank that reports this cause is the one at fault."""
        return self.blames_reporter and not self.is_symptom
