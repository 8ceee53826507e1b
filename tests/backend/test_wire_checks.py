"""Lengths and descriptors from a peer are checked before they are used."""

import contextlib
import os
import socket
import tempfile
import threading

import pytest

from rankup.backend import messenger
from rankup.backend.messenger import Kind, Messenger
from rankup.backend.transport import shm
from rankup.backend.transport.link import LinkClosed
from rankup.backend.transport.tcp import TcpLink
from tests.support.processes import PATIENCE


@pytest.fixture
def pair():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield ours, theirs


@pytest.fixture
def descriptor():
    number = shm.allocate(shm.SMALLEST_SLOT)
    yield number
    os.close(number)


@pytest.mark.parametrize(("kind", "size"), [(Kind.FAULT, 2**60), (Kind.DATA, 8), (200, 0)])
def test_a_frame_too_long_unasked_for_or_unknown_ends_the_link(pair, kind, size):
    ours, theirs = pair
    frames, closed = [], threading.Event()
    receiver = Messenger({1: TcpLink(1, ours, "test")})
    receiver.handlers = dict.fromkeys(Kind, frames.append)
    receiver.on_closed.append(lambda peer: closed.set())
    receiver.start()
    theirs.sendall(messenger._HEADER.pack(Kind.STATUS, 7, 2) + b"ok" + messenger._HEADER.pack(kind, 0, size))
    assert closed.wait(PATIENCE)
    receiver.stop()
    assert [(frame.number, bytes(frame.payload)) for frame in frames] == [(7, b"ok")]


# The smallest ring is cut in two, so its slots are twice the size asked for.
@pytest.mark.parametrize(
    "notice", [shm._NOTICE.pack(2 * shm.SMALLEST_SLOT + 1, 0), shm._NOTICE.pack(0, 1), b"odd"]
)
def test_an_impossible_notice_ends_a_shared_memory_link(pair, descriptor, notice):
    ours, theirs = pair
    link = shm.ShmLink(1, ours, shm.attach(descriptor), first=True)
    theirs.sendall(notice)
    with contextlib.closing(link), pytest.raises(LinkClosed):
        link.read(memoryview(bytearray(8)))


def test_shared_memory_is_private_nameless_allocated_and_cannot_shrink(descriptor):
    status = os.fstat(descriptor)
    assert (status.st_mode & 0o777, status.st_nlink) == (0o600, 0)
    assert status.st_blocks * 512 >= status.st_size
    with pytest.raises(PermissionError):
        os.ftruncate(descriptor, 0)


def test_a_file_that_could_shrink_is_not_mapped():
    with tempfile.TemporaryFile() as file:
        file.truncate(2 * shm.SLOTS * shm.SMALLEST_SLOT)
        with pytest.raises(OSError, match=r"not sealed|Invalid argument"):
            shm.attach(file.fileno())
