"""How far a job's training has got, and what it has saved, over all its attempts."""

from __future__ import annotations

import re
from dataclasses import dataclass, field


def pattern(path: str) -> str:
    """The same for the checkpoints of one series."""
    return re.sub(r"\d+", "0", path)


@dataclass(frozen=True)
class Fingerprint:
    """A sample of rank 0's weights. Two can be compared if their `shapes` are the same."""

    shapes: int
    values: tuple[float, ...]


@dataclass(frozen=True)
class TrainingState:
    weights: Fingerprint | None = None
    # By the optimizer's state: 0 if it has none, and None if that holds no count.
    optimizer_steps: int | None = 0


@dataclass(frozen=True)
class Beginning:
    """How rank 0 stands before its first step, or before it saves to `overwrites` without one."""

    state: TrainingState
    # The framework that leads the training, if one does, and its count of steps.
    framework: str = ""
    step: int | None = None
    overwrites: str = ""


@dataclass(frozen=True)
class TornCheckpoint:
    """It is to be set aside. `pointer` is a file that must then name `earlier`, the newest whole one."""

    path: str
    earlier: str = ""
    pointer: str = ""


@dataclass
class Checkpoint:
    path: str
    attempt: int
    step: int | None = None
    state: TrainingState | None = None
    pointer: str = ""
    # The ranks that should write a part of it, as far as that is known, and those that have.
    expected: set[int] = field(default_factory=set)
    finished: set[int] = field(default_factory=set)

    @property
    def is_whole(self) -> bool:
        return self.expected <= self.finished


@dataclass(frozen=True)
class Reached:
    """The last step of an attempt whose loss is not known yet."""

    attempt: int
    step: int
    step_seconds: float


@dataclass(frozen=True)
class StepsLost:
    """What an attempt had done, and a later one must do again."""

    attempt: int
    steps: int
    seconds: float


@dataclass(frozen=True)
class LastSave:
    """Before an attempt's ranks are ended, all save at the end of a step, or one of `rescuers` does."""

    by_all: bool = False
    rescuers: tuple[int, ...] = ()


@dataclass
class TrainingRecord:
    """Of the latest training, where a script has several one after another."""

    # Rank 0 waits for the policy's word on this.
    asked: Beginning | None = None
    # How it first began, and at which step.
    origin: TrainingState | None = None
    origin_step: int | None = None
    # How the script's earlier trainings began.
    earlier_origins: list[TrainingState] = field(default_factory=list)
    # The latest attempt in which it began, and the step at which it did.
    attempt: int = 0
    first_step: int | None = None
    # The oldest first.
    saves: list[Checkpoint] = field(default_factory=list)
    reached: Reached | None = None
    # Why the last rescue came to nothing, if it did.
    no_rescue: str = ""

    @property
    def whole(self) -> list[Checkpoint]:
        return [each for each in self.saves if each.is_whole]

    @property
    def began_resumed(self) -> bool:
        """Whether the job's first attempt went on from a checkpoint that was there before."""
        return self.origin is not None and self.origin.optimizer_steps != 0
