"""A link through shared memory: a ring of slots each way, and a Unix socket as the doorbell.

The writer fills a slot, then sends a notice with its length. The reader hands slots back with a later
notice. No flag or counter lives in the shared memory: the kernel's lock on the socket orders each notice
after the accesses that it announces, on weakly ordered processors such as Arm too.

The memory is a memfd. It has no name, so it takes no room in /dev/shm, only a process that was handed the
descriptor can map it, and it is gone with the last such process. It is allocated and sealed before it is
mapped, so touching it cannot raise SIGBUS.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import select
import socket
import struct
from collections import deque

from rankup.backend.native import core
from rankup.backend.transport.channel import ChannelLink
from rankup.backend.transport.link import LinkClosed, PeerLink

SLOTS = 4
SMALLEST_SLOT = 4096
LARGEST_SLOT = 512 * 1024
_SMALL_MEMORY = 1024 * 1024
_NOTICE = struct.Struct("=II")  # The length of a newly filled slot or 0, and how many slots come back.

# Python builds for an old glibc, such as conda's, lack os.memfd_create and these names.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_F_SEAL_SHRINK = 2


def slot_size(budget: int, peers: int) -> int:
    """The slot size at which a rank's rings to `peers` others fit in `budget` bytes."""
    slot = LARGEST_SLOT
    while slot > SMALLEST_SLOT and slot * SLOTS * peers > budget:
        slot //= 2
    return slot


def allocate(slot: int) -> int:
    """A descriptor of memory for one link, with smaller slots if the system refuses `slot`."""
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    descriptor: int = create(b"rankup", _MFD_CLOEXEC | _MFD_ALLOW_SEALING) if create else -1
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    try:
        os.fchmod(descriptor, 0o600)
        while True:
            try:
                os.posix_fallocate(descriptor, 0, 2 * SLOTS * slot)
                break
            except OSError:
                if slot == SMALLEST_SLOT:
                    raise
                slot //= 2
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def attach(descriptor: int) -> mmap.mmap:
    """Map memory from `allocate`, after checking that it is what it should be."""
    size = os.fstat(descriptor).st_size
    sealed = fcntl.fcntl(descriptor, _F_GET_SEALS) & _F_SEAL_SHRINK
    if not sealed or not 0 < size <= 2 * SLOTS * LARGEST_SLOT or size % (2 * SLOTS * SMALLEST_SLOT):
        raise OSError("the peer's shared memory has the wrong size or is not sealed")
    return mmap.mmap(descriptor, size)


class ShmLink(PeerLink):
    def __init__(self, peer: int, doorbell: socket.socket, memory: mmap.mmap, first: bool) -> None:
        """The two ends must differ in `first`, which picks the half that each writes."""
        # Each slot costs system calls, so a small ring is better cut in two than in four.
        self._slots = SLOTS if len(memory) >= _SMALL_MEMORY else SLOTS // 2
        slot = len(memory) // (2 * self._slots)
        super().__init__(peer, doorbell.fileno(), slot, f"shared memory, {len(memory) // 1024} KiB")
        doorbell.setblocking(False)
        self.connection, self.memory, self.first = doorbell, memory, first
        slots = [memoryview(memory)[start : start + slot] for start in range(0, len(memory), slot)]
        halves = slots[: self._slots], slots[self._slots :]
        self._outgoing, self._incoming = halves if first else halves[::-1]
        self._written = self._announced = 0
        self._free = self._slots
        self._owed = 0
        self._unsent = b""
        self._arrived: deque[memoryview] = deque()

    def for_core(self) -> PeerLink:
        channel = core.ring_channel(self.peer, self.descriptor, memoryview(self.memory), self.first)
        return ChannelLink(self.peer, self.connection, channel, self.description, is_ring=True)

    def write(self, data: memoryview) -> int:
        size = self.write_first(data)
        if self._unsent:
            try:
                self._ring()
            except OSError:
                raise LinkClosed(self.peer) from None
        return size

    def write_first(self, data: memoryview) -> int:
        if not self._free:
            self._listen()
            if not self._free:
                return 0
        size = min(len(data), self.piece)
        self._outgoing[self._written % self._slots][:size] = data[:size]
        self._written += 1
        self._free -= 1
        self._note(size)
        return size

    def read(self, into: memoryview) -> int:
        if not self._arrived:
            self._listen()
            if not self._arrived:
                return 0
        piece = self._arrived[0]
        size = len(piece)
        if size > len(into):
            size = len(into)
            into[:] = piece[:size]
            self._arrived[0] = piece[size:]
        else:
            into[:size] = piece
            self.release()
        return size

    def borrow(self, size: int) -> memoryview | None:
        if not self._arrived:
            self._listen()
            if not self._arrived:
                return None
        if len(self._arrived[0]) != size:
            raise LinkClosed(self.peer)
        return self._arrived[0]

    def release(self) -> None:
        self._arrived.popleft()
        self._owed += 1
        # Where data flows both ways, slots go back with the notices of `write`, at no cost.
        if self._owed >= self._slots // 2:
            self._note(0)
            with contextlib.suppress(OSError):  # A peer that has sent everything may be gone.
                self._ring()

    def events(self, writing: bool) -> int:
        return 0 if (self._free if writing else self._arrived) else select.POLLIN

    def close(self) -> None:
        self.connection.close()
        self._outgoing = self._incoming = []
        self._arrived.clear()
        self._free = 0

    def _note(self, size: int) -> None:
        self._unsent += _NOTICE.pack(size, self._owed)
        self._owed = 0

    def _ring(self) -> None:
        # At most 2 * SLOTS notices are unread, so the socket is never full.
        notices, self._unsent = self._unsent, b""
        self.connection.send(notices, socket.MSG_NOSIGNAL)

    def _listen(self) -> None:
        try:
            notices = self.connection.recv(2 * SLOTS * _NOTICE.size)
        except BlockingIOError:
            return
        except OSError:
            notices = b""
        if not notices or len(notices) % _NOTICE.size:
            raise LinkClosed(self.peer)
        for size, returned in _NOTICE.iter_unpack(notices):
            self._free += returned
            if size > self.piece or self._free > self._slots:
                raise LinkClosed(self.peer)
            if size:
                self._arrived.append(self._incoming[self._announced % self._slots][:size])
                self._announced += 1
