"""The nodes of a job, by an id that stays the same when their node ranks change. Node 0 is the master."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from rankup.job.spec import Node
from rankup.report import Finding

NODE_0 = 0


class Role(enum.Enum):
    ACTIVE = "active"
    # It waits for a place: it was started with --spare, or has joined a job that was running.
    SPARE = "spare"
    EXCLUDED = "excluded"
    LOST = "lost"


class Contact(enum.Enum):
    """What the control plane knows of a node. None of it says whether its ranks are well."""

    CONNECTED = "connected"
    SILENT = "silent"
    # Its connection was closed, as a killed process's is. A firewall can do that too.
    HUNG_UP = "hung up"
    # It said so, which a node does only after its last rank has ended.
    LEFT = "left"


@dataclass
class NodeState:
    node: Node
    role: Role = Role.ACTIVE
    # Whether it runs nothing of the job, and can start.
    ready: bool = False
    # Why it cannot, or why it was excluded.
    unfit: Finding | None = None
    # Whether it reaches other ports of the master than the master port.
    direct: bool = True
    contact: Contact = Contact.CONNECTED
    unheard_since: float | None = None
    # Whether the user has been told that it is out of reach.
    missed: bool = False

    def unheard_for(self, now: float) -> float:
        return 0.0 if self.unheard_since is None else now - self.unheard_since
