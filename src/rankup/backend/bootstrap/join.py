"""What a rank does before it knows its peers: listen, and exchange endpoints."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from rankup.backend.bootstrap import addresses, rendezvous
from rankup.backend.bootstrap.dialler import Dialler
from rankup.backend.bootstrap.rendezvous import AddressBook, RankEndpoint
from rankup.backend.multiplexer import Multiplexer
from rankup.backend.settings import BackendSettings

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store


def join(
    store: Store,
    rank: int,
    ranks: Sequence[int],
    group: str,
    timeout: float,
    settings: BackendSettings,
    multiplexer: Multiplexer,
    slot: int,
    dialler: Dialler | None,
) -> AddressBook:
    """This process is the global rank `ranks[rank]`. Alone in its group, it has no `dialler`."""
    endpoint = RankEndpoint(
        ranks[rank],
        len(ranks),
        socket.gethostname(),
        os.getpid(),
        multiplexer.process,
        addresses.network_identity(),
        slot,
    )
    if dialler is None:
        return AddressBook("0", (endpoint,))
    endpoint = replace(
        endpoint,
        secret=multiplexer.secret,
        addresses=addresses.own_addresses(settings.interfaces),
        port=dialler.port,
        doorbell=dialler.doorbell if settings.shared_memory else "",
        has_core=multiplexer.has_core,
    )
    return rendezvous.gather(store, endpoint, ranks, group, timeout)
