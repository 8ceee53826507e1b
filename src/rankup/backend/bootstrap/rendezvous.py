"""The ranks' endpoints, collected through torch's store.

A store may still hold the keys of an earlier group of the same name, after a restart or a second
`init_process_group`. So rank 0 opens each round under a fresh name, and a rank believes only an address
book that holds its own fresh endpoint.
"""

from __future__ import annotations

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rankup import records
from rankup.backend.errors import MismatchError, PeerTimeoutError
from rankup.phrases import name_numbers

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

_ROUND = "rankup/round"


@dataclass(frozen=True)
class RankEndpoint:
    """How to reach one rank. `network` is equal for ranks that share a loopback interface."""

    rank: int  # Global.
    group_size: int
    host: str
    pid: int
    process: str
    network: str
    slot: int  # The group's, in that process.
    secret: str = ""  # Whoever dials that process signs with it.
    addresses: tuple[str, ...] = ()
    port: int = 0
    doorbell: str = ""  # The name of its abstract Unix socket, if it offers to share memory.
    has_core: bool = False
    nonce: str = field(default_factory=lambda: secrets.token_hex(16))

    @property
    def place(self) -> str:
        """Equal for ranks that will try to share memory."""
        return self.network if self.doorbell else self.process


@dataclass(frozen=True)
class AddressBook:
    round: str
    endpoints: tuple[RankEndpoint, ...]

    @property
    def uses_core(self) -> bool:
        """All or none: the two paths lay out shared memory differently, and their zeros may differ."""
        return all(endpoint.has_core for endpoint in self.endpoints)


def gather(
    store: Store, endpoint: RankEndpoint, ranks: Sequence[int], group: str, timeout: float
) -> AddressBook:
    """Wait until all of the global `ranks` have come."""
    is_first = endpoint.rank == ranks[0]
    current = ""
    if is_first:
        store.set(_ROUND, secrets.token_hex(8))
    for _ in _polls(timeout):
        if not store.check([_ROUND]):
            continue
        if (latest := store.get(_ROUND).decode()) != current:
            current = latest
            store.set(f"{current}/{endpoint.rank}", json.dumps(records.encode(endpoint)))
        keys = [f"{current}/{rank}" for rank in ranks]
        if is_first and store.check(keys):
            endpoints = tuple(
                records.decode(RankEndpoint, json.loads(data)) for data in store.multi_get(keys)
            )
            book = AddressBook(current, endpoints)
            store.set(f"{current}/book", json.dumps(records.encode(book)))
            return _consistent(book, group)
        if store.check([f"{current}/book"]):
            book = records.decode(AddressBook, json.loads(store.get(f"{current}/book")))
            if endpoint in book.endpoints:
                return _consistent(book, group)
    # Without a live round, nothing is known of the others but that the first rank has not opened one.
    live = current and not store.check([f"{current}/book"])
    absent = [rank for rank in ranks if not store.check([f"{current}/{rank}"])] if live else []
    raise PeerTimeoutError(
        f"rankup: timed out after {timeout:g} s in the start of group {group}: "
        f"{name_numbers('rank', absent or ranks[:1])} did not join"
    )


def _consistent(book: AddressBook, group: str) -> AddressBook:
    believers: dict[int, list[int]] = {}
    for endpoint in book.endpoints:
        believers.setdefault(endpoint.group_size, []).append(endpoint.rank)
    if len(believers) > 1:
        parts = [f"{name_numbers('rank', ranks)} gave {size}" for size, ranks in believers.items()]
        raise MismatchError(f"rankup: ranks disagree on the size of group {group}: {'; '.join(parts)}")
    return book


def _polls(timeout: float) -> Iterator[None]:
    """Yield until `timeout`, ever less often: a waiting rank adds about a tenth to the wait."""
    start = time.monotonic()
    yield
    while (waited := time.monotonic() - start) < timeout:
        time.sleep(min(0.0005 + waited / 10, 0.1))
        yield
