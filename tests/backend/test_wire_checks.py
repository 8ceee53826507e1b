"""Lengths and descriptors from a peer are checked before they are used."""

import contextlib
import os
import socket
import tempfile
import threading

import pytest
import torch

from rankup.backend.bootstrap.rendezvous import RankEndpoint
from rankup.backend.frames import HEADER, MOST_INLINE, FrameKind, Header
from rankup.backend.messenger import Messenger
from rankup.backend.multiplexer import Multiplexer
from rankup.backend.staging import DTYPE_CODES
from rankup.backend.transport import lane, shm, tcp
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


@pytest.fixture(params=["auto", "off"], ids=["core", "Python"])
def messenger(pair, request, monkeypatch):
    """Rank 0 of three, with rank 1 at the other end of `pair`. It keeps the `frames` that it gets."""
    monkeypatch.setenv("RANKUP_CORE", request.param)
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


def frame(slot, number, payload, kind=FrameKind.STATUS, **fields):
    return HEADER.pack(*Header(slot, 1, kind, number=number, size=len(payload), **fields)) + payload


def post(messenger, sending, tensor):
    return messenger.multiplexer.engine.post(messenger.slot, sending, 1, 0, tensor)


def offer(messenger, tensor):
    fields = {"dtype": DTYPE_CODES[tensor.dtype], "total": tensor.nbytes}
    return frame(messenger.slot, 1, b"", FrameKind.OFFER, **fields)


def next_frame(stream):
    header = Header._make(HEADER.unpack(stream.read(HEADER.size)))
    return header, stream.read(header.size)


def received(pair, messenger):
    """All the frames up to the end of the link."""
    pair[1].shutdown(socket.SHUT_WR)
    assert messenger.closed.wait(PATIENCE)
    return [(frame.number, bytes(frame.payload)) for frame in messenger.frames]


WRONG_FRAMES = {
    "too long": {"kind": FrameKind.FAULT, "size": 2**60},
    "too much data": {"kind": FrameKind.DATA, "size": 2**60},
    "an offer of another length": {"kind": FrameKind.OFFER, "total": 8},
    "unknown": {"kind": 200},
    "an event": {"kind": FrameKind.MISMATCH},
    "in another rank's name": {"kind": FrameKind.FAULT, "source": 2},
    "an offer in another rank's name": {"kind": FrameKind.OFFER, "source": 2},
    "from no member": {"kind": FrameKind.OFFER, "source": 2**31},
}


@pytest.mark.parametrize("wrong", WRONG_FRAMES)
def test_a_wrong_frame_ends_the_link(pair, messenger, wrong):
    header = Header(**{"slot": messenger.slot, "source": 1, **WRONG_FRAMES[wrong]})
    pair[1].sendall(
        frame(messenger.slot, 7, b"ok") + HEADER.pack(*header) + frame(messenger.slot, 8, b"late")
    )
    assert messenger.closed.wait(PATIENCE)
    assert [(frame.number, bytes(frame.payload)) for frame in messenger.frames] == [(7, b"ok")]


@pytest.mark.parametrize(("kind", "size"), [("STATUS", 0), ("STATUS", HEADER.size), ("DATA", 1_000_000)])
def test_a_frame_for_a_closed_group_is_skipped(pair, messenger, kind, size):
    pair[1].sendall(
        frame(messenger.slot + 1, 6, b"x" * size, FrameKind[kind]) + frame(messenger.slot, 7, b"ok")
    )
    assert received(pair, messenger) == [(7, b"ok")]


def test_more_data_than_was_offered_ends_the_link_and_is_not_stored(pair, messenger):
    memory = torch.zeros(2 * MOST_INLINE, dtype=torch.uint8)
    request = post(messenger, False, tensor := memory[: MOST_INLINE + 1])
    pair[1].sendall(offer(messenger, tensor))
    assert next_frame(pair[1].makefile("rb"))[0].kind == FrameKind.ACCEPT
    with contextlib.suppress(OSError):
        pair[1].sendall(frame(messenger.slot, 1, b"x" * (len(tensor) + 1), FrameKind.DATA))
    assert messenger.closed.wait(PATIENCE)
    assert (request.is_done, memory.any().item()) == (False, False)


def test_a_recv_that_is_cancelled_half_way_gets_no_more_and_the_link_goes_on(pair, messenger):
    request = post(messenger, False, tensor := torch.zeros(500_000, dtype=torch.uint8))
    pair[1].sendall(offer(messenger, tensor))
    assert next_frame(pair[1].makefile("rb"))[0].kind == FrameKind.ACCEPT
    data = frame(messenger.slot, 1, b"x" * len(tensor), FrameKind.DATA)
    pair[1].sendall(data[:400_000])
    request.cancel(RuntimeError())
    pair[1].sendall(data[400_000:] + frame(messenger.slot, 7, b"ok"))
    assert received(pair, messenger) == [(7, b"ok")]
    assert (request.has_ended, request.is_done, tensor[400_000:].any().item()) == (True, False, False)


def test_a_send_that_is_cancelled_half_way_sends_nothing_that_is_written_later(pair, messenger):
    request, stream = (
        post(messenger, True, tensor := torch.ones(5 << 20, dtype=torch.uint8)),
        pair[1].makefile("rb"),
    )
    pair[1].sendall(frame(messenger.slot, next_frame(stream)[0].number, b"", FrameKind.ACCEPT))
    assert stream.peek(1)
    request.cancel(RuntimeError())
    tensor.fill_(2)
    messenger.post(1, FrameKind.FAULT)
    (header, data), (last, _) = next_frame(stream), next_frame(stream)
    assert (header.kind, set(data), last.kind) == (FrameKind.DATA, {1}, FrameKind.FAULT)


def test_the_thread_serves_again_after_a_caller_has_attended(pair, messenger):
    tensor = torch.empty(0)
    for number in range(50):
        request = post(messenger, False, tensor)
        pair[1].sendall(offer(messenger, tensor))
        assert request.attend() or request.sleep(PATIENCE)
        pair[1].sendall(frame(messenger.slot, number, b"left"))
        eventually(lambda count=number: len(messenger.frames) > count)
    assert len(received(pair, messenger)) == 50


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
        assert tcp.congestion_control(connection) == chosen


def test_a_distant_link_gets_the_hosts_congestion_control_back(monkeypatch):
    monkeypatch.setattr(tcp, "_NEARBY_MICROSECONDS", 0)
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as connection:
        default = tcp.congestion_control(connection)
        tcp.avoid_pacing(connection).connect(server.getsockname())
        assert not tcp.congestion_control(connection).startswith(b"bbr")
        TcpLink(1, connection, "test")
        assert tcp.congestion_control(connection) == default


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
