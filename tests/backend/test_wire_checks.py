"""Lengths and descriptors from a peer are checked before they are used."""

import contextlib
import math
import os
import socket
import tempfile
import threading

import pytest

from rankup.backend.bootstrap.rendezvous import RankEndpoint
from rankup.backend.frames import HEADER
from rankup.backend.messenger import FrameKind, Messenger
from rankup.backend.multiplexer import Multiplexer
from rankup.backend.transport import lane, shm
from rankup.backend.transport.link import LinkClosed
from rankup.backend.transport.tcp import TcpLink
from tests.support.processes import PATIENCE, eventually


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


@pytest.fixture
def messenger(pair):
    """Rank 0 of three, with rank 1 at the other end of `pair`. It keeps the `frames` that it gets."""
    multiplexer = Multiplexer(0)
    messenger = Messenger(multiplexer)
    messenger.frames, messenger.closed = [], threading.Event()
    messenger.handlers = dict.fromkeys(FrameKind, messenger.frames.append)
    messenger.on_closed.append(lambda peer: messenger.closed.set())
    messenger.start(
        [RankEndpoint(rank, 3, "host", 1, f"process {rank}", "network", 0) for rank in range(3)], 0
    )
    multiplexer.add("process 1", TcpLink(1, pair[0], "test"))
    yield messenger
    multiplexer.stop()


def frame(slot, number, payload):
    return HEADER.pack(slot, 1, FrameKind.STATUS, number, len(payload)) + payload


@pytest.mark.parametrize(
    ("source", "kind", "size"),
    [
        (1, FrameKind.FAULT, 2**60),
        (1, FrameKind.DATA, 8),
        (1, 200, 0),
        (2, FrameKind.FAULT, 0),
        (2**31, FrameKind.FAULT, 0),
    ],
    ids=["too long", "not asked for", "unknown", "in another rank's name", "from no member"],
)
def test_a_wrong_frame_ends_the_link(pair, messenger, source, kind, size):
    pair[1].sendall(frame(messenger.slot, 7, b"ok") + HEADER.pack(messenger.slot, source, kind, 0, size))
    assert messenger.closed.wait(PATIENCE)
    assert [(frame.number, bytes(frame.payload)) for frame in messenger.frames] == [(7, b"ok")]


@pytest.mark.parametrize("size", [0, HEADER.size, 1_000_000])
def test_a_frame_for_a_closed_group_is_skipped(pair, messenger, size):
    pair[1].sendall(frame(messenger.slot + 1, 6, b"x" * size) + frame(messenger.slot, 7, b"ok"))
    pair[1].close()
    assert messenger.closed.wait(PATIENCE)
    assert [(frame.number, bytes(frame.payload)) for frame in messenger.frames] == [(7, b"ok")]


def test_a_frame_that_an_interrupt_has_torn_ends_the_link_and_is_not_repeated(pair, messenger):
    link, torn = messenger.multiplexer.link_to("process 1"), []
    messenger.on_torn = lambda *report: torn.append(report)

    def interrupted(data):
        del link.write
        link.write(data)
        raise KeyboardInterrupt

    pair[1].sendall(frame(messenger.slot, 7, b"ok"))
    eventually(lambda: messenger.frames)
    link.write = interrupted
    with pytest.raises(KeyboardInterrupt):
        messenger.post(1, FrameKind.STATUS, 1, b"once")
    assert messenger.closed.wait(PATIENCE)
    assert (pair[1].makefile("rb").read().count(b"once"), torn) == (1, [(1, "KeyboardInterrupt")])


def test_the_thread_serves_again_after_a_caller_has_taken_its_turn(pair, messenger):
    for number in range(0, 200, 2):
        pair[1].sendall(frame(messenger.slot, number, b"attended"))
        messenger.multiplexer.attend(lambda count=number: len(messenger.frames) > count, math.inf)
        pair[1].sendall(frame(messenger.slot, number + 1, b"left"))
    pair[1].close()
    assert messenger.closed.wait(PATIENCE)
    assert [frame.number for frame in messenger.frames] == list(range(200))


@pytest.mark.parametrize(("default", "chosen"), [(b"bbr", b"reno"), (b"cubic", b"cubic")])
def test_only_bbr_is_replaced_on_a_nearby_link(default, chosen):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as connection:
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, default)
        except OSError:
            pytest.skip(f"this kernel or user has no {default.decode()}")
        connection.connect(server.getsockname())
        for _ in range(20):  # One round trip may be slow.
            connection.send(b"!")
        TcpLink(1, connection, "test")
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0") == chosen


def test_a_lane_takes_no_more_than_its_window_and_no_credit_that_is_not_due():
    with contextlib.closing(lane.Bell()) as bell:
        link = lane.Lane(1, bell, len, print)
        assert sum(link.write(memoryview(bytes(lane.PIECE))) for _ in range(100)) == lane.WINDOW
        for total in (-1, lane.WINDOW + 1):
            with pytest.raises(ValueError, match="not written"):
                link.on_credit(total)
        link.on_bytes(memoryview(bytes(lane.WINDOW)))
        with pytest.raises(ValueError, match="overrun"):
            link.on_bytes(memoryview(b"x"))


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
