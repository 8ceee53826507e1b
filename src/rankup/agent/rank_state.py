"""The life cycle of a rank, as its agent knows it."""

from __future__ import annotations

from enum import Enum, auto

from rankup.job.lifecycle import Lifecycle


class RankPhase(Enum):
    CONNECTED = auto()
    RUNNING = auto()
    WAITING = auto()
    RETURNED = auto()
    EXITING = auto()
    RAISED = auto()
    FAILING = auto()
    DETACHED = auto()
    FINISHED = auto()
    VANISHED = auto()
    FAILED = auto()

    @property
    def answers(self) -> bool:
        """Whether its watching thread takes questions."""
        return self in (RankPhase.RUNNING, RankPhase.WAITING, RankPhase.RETURNED)

    @property
    def has_raised(self) -> bool:
        return self in (RankPhase.RAISED, RankPhase.FAILING)

    @property
    def has_exited(self) -> bool:
        return self in (RankPhase.FINISHED, RankPhase.VANISHED, RankPhase.FAILED)


class RankEvent(Enum):
    """What the agent learns of a rank. Each comes on a connection of its own, so any may come late."""

    HELLO = auto()
    ASKED = auto()
    ANSWERED = auto()
    RETURNED = auto()
    RAISED = auto()
    GOODBYE = auto()
    DETACHED = auto()
    EXITED_WELL = auto()
    EXITED_BADLY = auto()
    # It was reaped before its status could be read.
    GONE = auto()


_RAISES = "It reports an uncaught exception"
_GOODBYE = "Its exit handlers have run"
_RETURNS = "Its spawned or Ray Train function returns, and the process runs on"
_DETACHES = {RankPhase.DETACHED: "Its connection closes and it lives on, as after `exec`"}
_FAILS = {RankPhase.FAILED: "It exits with an error, or dies of a signal"}
_ENDS = {
    RankPhase.FINISHED: "It exits with 0, or Ray or its own server ends it",
    RankPhase.VANISHED: "It is gone, and its status is not known",
    **_FAILS,
    **_DETACHES,
}
_ENDS_AFTER_ITS_WORK = {RankPhase.FINISHED: "It exits, with no error that is known", **_FAILS, **_DETACHES}
_ENDS_AFTER_RAISING = {RankPhase.FAILED: "It exits", **_DETACHES}

RANK = Lifecycle(
    "rank",
    {
        RankPhase.CONNECTED: {RankPhase.RUNNING: "It says which rank it is", **_ENDS},
        RankPhase.RUNNING: {
            RankPhase.WAITING: "It asks whether a provisional repair stays",
            RankPhase.RETURNED: _RETURNS,
            RankPhase.EXITING: _GOODBYE,
            RankPhase.RAISED: _RAISES,
            **_ENDS,
        },
        RankPhase.WAITING: {
            RankPhase.RUNNING: "It gets the reply, or stops waiting for it",
            RankPhase.RETURNED: _RETURNS,
            RankPhase.EXITING: _GOODBYE,
            RankPhase.RAISED: _RAISES,
            **_ENDS,
        },
        RankPhase.RETURNED: {RankPhase.EXITING: _GOODBYE, RankPhase.RAISED: _RAISES, **_ENDS_AFTER_ITS_WORK},
        RankPhase.EXITING: {RankPhase.FAILING: _RAISES, **_ENDS_AFTER_ITS_WORK},
        RankPhase.RAISED: {RankPhase.FAILING: _GOODBYE, **_ENDS_AFTER_RAISING},
        RankPhase.FAILING: _ENDS_AFTER_RAISING,
        RankPhase.DETACHED: {RankPhase.FAILED: "Its launcher reports an error"},
        RankPhase.FINISHED: {RankPhase.FAILED: "Its launcher reports an error, or its exception comes late"},
        RankPhase.VANISHED: {RankPhase.FAILED: "Its launcher reports an error, or its exception comes late"},
        RankPhase.FAILED: {},
    },
)


def after(phase: RankPhase, event: RankEvent) -> RankPhase:
    """The phase that follows, which is the same one if the event changes nothing."""
    following = _following(phase, event)
    return phase if following is phase else RANK.move(phase, following)


def _following(phase: RankPhase, event: RankEvent) -> RankPhase:
    if event is RankEvent.EXITED_BADLY or (event is RankEvent.RAISED and phase.has_exited):
        return RankPhase.FAILED
    if phase.has_exited or phase is RankPhase.DETACHED:
        return phase
    match event:
        case RankEvent.EXITED_WELL | RankEvent.GONE if phase.has_raised:
            return RankPhase.FAILED
        case RankEvent.GONE if phase not in (RankPhase.RETURNED, RankPhase.EXITING):
            return RankPhase.VANISHED
        case RankEvent.EXITED_WELL | RankEvent.GONE:
            return RankPhase.FINISHED
        case RankEvent.DETACHED:
            return RankPhase.DETACHED
        case RankEvent.HELLO if phase is RankPhase.CONNECTED:
            return RankPhase.RUNNING
        case RankEvent.ASKED if phase is RankPhase.RUNNING:
            return RankPhase.WAITING
        case RankEvent.ANSWERED if phase is RankPhase.WAITING:
            return RankPhase.RUNNING
        case RankEvent.RETURNED if phase.answers:
            return RankPhase.RETURNED
        case RankEvent.RAISED if phase.answers:
            return RankPhase.RAISED
        case RankEvent.GOODBYE if phase.answers:
            return RankPhase.EXITING
        case RankEvent.RAISED if phase is RankPhase.EXITING:
            return RankPhase.FAILING
        case RankEvent.GOODBYE if phase is RankPhase.RAISED:
            return RankPhase.FAILING
    return phase
