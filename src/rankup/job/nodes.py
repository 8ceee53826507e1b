"""The nodes of a job, by an id that stays the same when their node ranks change. Node 0 decides for all."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from rankup.job.lifecycle import Lifecycle
from rankup.job.spec import Node
from rankup.report import Finding

NODE_0 = 0


class NodeState(enum.Enum):
    JOINING = "joining"
    CHECKING = "checking"
    SPARE = "spare"
    UNFIT = "unfit"
    READY = "ready"
    LAUNCHING = "launching"
    RUNNING = "running"
    FINISHED = "finished"
    EXITED = "exited"
    STOPPING = "stopping"
    STUCK = "stuck"
    EXCLUDED = "excluded"
    LOST = "lost"


_IN_AN_ATTEMPT = {
    NodeState.EXITED: "Its command exits",
    NodeState.STOPPING: "Node 0 ends the attempt, for another",
}
_OUT_OF_REACH = {NodeState.LOST: "It is out of reach"}

NODE = Lifecycle(
    "node",
    {
        NodeState.JOINING: {
            NodeState.READY: "It has met the others, and can start",
            NodeState.EXCLUDED: "It does not say so in time",
            **_OUT_OF_REACH,
        },
        NodeState.CHECKING: {
            NodeState.SPARE: "It came as a spare, late or again, and passes the preflight alone",
            NodeState.UNFIT: "It fails that preflight",
        },
        NodeState.SPARE: {NodeState.READY: "Node 0 makes it a member"},
        NodeState.UNFIT: {NodeState.EXCLUDED: "Node 0 turns it away"},
        NodeState.READY: {
            NodeState.LAUNCHING: "The attempt starts",
            NodeState.EXCLUDED: "It fails the preflight, or is at fault again and again",
            **_OUT_OF_REACH,
        },
        NodeState.LAUNCHING: {
            NodeState.RUNNING: "A rank has started",
            NodeState.FINISHED: "All its ranks have exited with 0 already",
            **_IN_AN_ATTEMPT,
        },
        NodeState.RUNNING: {
            NodeState.LAUNCHING: "No rank is left, and not all have exited with 0",
            NodeState.FINISHED: "All its ranks have exited with 0, so the job no longer needs it",
            **_IN_AN_ATTEMPT,
        },
        NodeState.FINISHED: {NodeState.RUNNING: "Its command starts more ranks", **_IN_AN_ATTEMPT},
        NodeState.EXITED: {NodeState.STOPPING: _IN_AN_ATTEMPT[NodeState.STOPPING]},
        NodeState.STOPPING: {
            NodeState.READY: "No process of the attempt is left",
            NodeState.STUCK: "A process has outlived SIGKILL",
            NodeState.EXCLUDED: "It does not answer in time, or is at fault again and again",
            **_OUT_OF_REACH,
        },
        NodeState.STUCK: {NodeState.EXCLUDED: "Node 0 excludes it", **_OUT_OF_REACH},
        NodeState.EXCLUDED: {},
        NodeState.LOST: {
            NodeState.CHECKING: "It is back, and a place is free",
            NodeState.EXCLUDED: "It is back, and none is",
        },
    },
)


class Role(enum.Enum):
    """What `status` and the metrics show of a node's state."""

    ACTIVE = "active"
    SPARE = "spare"
    EXCLUDED = "excluded"
    LOST = "lost"


_ROLES = {
    **dict.fromkeys(NodeState, Role.ACTIVE),
    **dict.fromkeys((NodeState.CHECKING, NodeState.SPARE, NodeState.UNFIT), Role.SPARE),
    NodeState.EXCLUDED: Role.EXCLUDED,
    NodeState.LOST: Role.LOST,
}


class Contact(enum.Enum):
    """What the control plane knows of a node. None of it says whether its ranks are well."""

    CONNECTED = "connected"
    SILENT = "silent"
    # Its connection was closed, as a killed process's is. A firewall can do that too.
    HUNG_UP = "hung up"
    # It said so, which a node does only after its last rank has ended.
    LEFT = "left"


@dataclass
class NodeRecord:
    node: Node
    state: NodeState
    # Why it is unfit, stuck, excluded or lost.
    reason: Finding | None = None
    # Whether it reaches other ports of node 0 than the master port.
    direct: bool = True
    contact: Contact = Contact.CONNECTED
    contact_since: float = 0.0
    unheard_since: float | None = None
    # Whether the user has been told that it is out of reach.
    missed: bool = False

    @classmethod
    def of(cls, node: Node) -> NodeRecord:
        return cls(node, NodeState.CHECKING if node.late else NodeState.JOINING)

    @property
    def role(self) -> Role:
        return _ROLES[self.state]

    @property
    def is_done(self) -> bool:
        """Whether it has done its part of the running attempt, which then cannot miss it."""
        return self.state in (NodeState.FINISHED, NodeState.EXITED)

    def unheard_for(self, now: float) -> float:
        return 0.0 if self.unheard_since is None else now - self.unheard_since
