"""A link over a connected stream socket: direct TCP, or the relay."""

from __future__ import annotations

import contextlib
import select
import socket
import struct

from rankup.backend.native import core
from rankup.backend.transport.link import LinkClosed, PeerLink, StreamLink

# A piece is reduced straight after the kernel has copied it, so it should fit the L2 cache.
PIECE = 512 * 1024

_LEAST_ROUND_TRIP = struct.Struct("148xI")  # tcpi_min_rtt of struct tcp_info, in microseconds.
_NEARBY_MICROSECONDS = 1000


def _avoid_pacing(connection: socket.socket) -> None:
    """BBR spreads out a collective's bursts, which can halve its speed. It is left to distant peers."""
    if connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"bbr"):
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LEAST_ROUND_TRIP.size)
        if len(info) == _LEAST_ROUND_TRIP.size and _LEAST_ROUND_TRIP.unpack(info)[0] < _NEARBY_MICROSECONDS:
            # Any user may choose Reno, and at such a distance CUBIC acts like it.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


class TcpLink(StreamLink):
    def __init__(self, peer: int, connection: socket.socket, description: str) -> None:
        super().__init__(peer, connection.fileno(), PIECE, description)
        connection.setblocking(False)
        self.connection = connection
        with contextlib.suppress(OSError):  # The relay's end may be a Unix socket.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Cloud firewalls forget idle connections. These probes prevent that, and give up after an hour.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in (
                (socket.TCP_KEEPIDLE, 60),
                (socket.TCP_KEEPINTVL, 30),
                (socket.TCP_KEEPCNT, 120),
            ):
                connection.setsockopt(socket.IPPROTO_TCP, option, value)
            _avoid_pacing(connection)

    def for_core(self) -> PeerLink:
        self.channel = core.socket_channel(self.peer, self.descriptor, PIECE)
        return self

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
        if self.channel:
            self.channel.close()
        self.connection.close()
