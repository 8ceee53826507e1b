"""What a rank does before it knows its peers: listen, and exchange cards."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from rankup.backend.bootstrap import addresses, roster
from rankup.backend.bootstrap.roster import Card, Roster

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

    from rankup.backend.bootstrap.dialler import Dialler
    from rankup.backend.messenger import Messenger
    from rankup.backend.settings import Settings


def join(
    store: Store,
    rank: int,
    ranks: Sequence[int],
    group: str,
    timeout: float,
    settings: Settings,
    messenger: Messenger,
    dialler: Dialler | None,
) -> Roster:
    """This process is the global rank `ranks[rank]`. Alone in its group, it has no `dialler`."""
    card = Card(
        ranks[rank],
        len(ranks),
        socket.gethostname(),
        os.getpid(),
        messenger.multiplexer.process,
        addresses.network_identity(),
        messenger.slot,
    )
    if dialler is None:
        return Roster("0", (card,))
    card = replace(
        card,
        secret=messenger.multiplexer.secret,
        addresses=addresses.own_addresses(settings.interfaces),
        port=dialler.port,
        doorbell=dialler.doorbell if settings.shared_memory else "",
    )
    return roster.gather(store, card, ranks, group, timeout)
