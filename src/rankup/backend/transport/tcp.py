"""A link over a connected stream socket: direct TCP, the relay, or a Unix socket."""

from __future__ import annotations

import contextlib
import select
import socket
import struct

from rankup.backend.native import core
from rankup.backend.transport.channel import ChannelLink
from rankup.backend.transport.link import LinkClosed, PeerLink, StreamLink

# A piece is reduced straight after the kernel has copied it, so it should fit the L2 cache.
PIECE = 512 * 1024

_LEAST_ROUND_TRIP = struct.Struct("148xI")  # tcpi_min_rtt of struct tcp_info, in microseconds.
_NEARBY_MICROSECONDS = 1000
_RENO = b"reno"


def congestion_control(connection: socket.socket) -> bytes:
    return connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0")


def avoid_pacing(fresh: socket.socket) -> socket.socket:
    """Call it before the socket dials or accepts: one that has connected with BBR stays paced for good.

    Pacing spreads out a collective's bursts, which can then take ten times as long.
    """
    with contextlib.suppress(OSError):
        if congestion_control(fresh).startswith(b"bbr"):
            # Any user may choose Reno, and nearby CUBIC acts like it.
            fresh.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, _RENO)
    return fresh


def _leave_bbr_to_distant_peers(connection: socket.socket) -> None:
    if (chosen := congestion_control(connection)) == _RENO:
        with socket.socket(connection.family) as untouched:
            chosen = congestion_control(untouched)
    if chosen.startswith(b"bbr"):
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LEAST_ROUND_TRIP.size)
        nearby = (
            len(info) == _LEAST_ROUND_TRIP.size and _LEAST_ROUND_TRIP.unpack(info)[0] < _NEARBY_MICROSECONDS
        )
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, _RENO if nearby else chosen)


class TcpLink(StreamLink):
    def __init__(self, peer: int, connection: socket.socket, description: str) -> None:
        super().__init__(peer, connection.fileno(), PIECE, description)
        connection.setblocking(False)
        self.connection = connection
        with contextlib.suppress(OSError):  # It may be a Unix socket.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Cloud firewalls forget idle connections. These probes prevent that, and give up after an hour.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in (
                (socket.TCP_KEEPIDLE, 60),
                (socket.TCP_KEEPINTVL, 30),
                (socket.TCP_KEEPCNT, 120),
            ):
                connection.setsockopt(socket.IPPROTO_TCP, option, value)
            _leave_bbr_to_distant_peers(connection)

    def for_core(self) -> PeerLink:
        channel = core.socket_channel(self.peer, self.descriptor, PIECE)
        return ChannelLink(self.peer, self.connection, channel, self.description, is_ring=False)

    def write(self, data: memoryview) -> int:
        try:
            return self.connection.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0
        except OSError:
            raise LinkClosed(self.peer) from None

    def read(self, into: memoryview) -> int:
        try:
            count = self.connection.recv_into(into)
        except BlockingIOError:
            return 0
        except OSError:
            count = 0
        if not count:
            raise LinkClosed(self.peer)
        return count

    def events(self, writing: bool) -> int:
        return select.POLLOUT if writing else select.POLLIN

    def close(self) -> None:
        self.connection.close()
