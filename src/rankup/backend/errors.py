"""What a group raises when the fault is not the caller's alone."""

from torch.distributed import DistBackendError


class GroupError(DistBackendError):
    """A group has failed. The message names global ranks."""


class MismatchError(GroupError):
    """Ranks made different calls at the same point."""


class PeerLostError(GroupError):
    """A rank died, or left while it was still needed."""


class PeerTimeoutError(GroupError):
    """A rank did not do its part in time."""


class UnreachableError(GroupError):
    """Two ranks found no way to connect."""


class AbortedError(GroupError):
    """A rank gave up a collective half-way, or the group was closed."""


def rebuild(kind: str, message: str) -> GroupError:
    """The error that another rank reported by its class name."""
    kinds = {each.__name__: each for each in GroupError.__subclasses__()}
    return kinds.get(kind, GroupError)(message)
