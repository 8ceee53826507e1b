"""One connection of the network test, made as NCCL and Gloo make theirs: to a port that the kernel picked."""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import secrets
import socket
import threading

from rankup.preflight.messages import Dial, DialResult, Listener

# Many packets at any MTU, and no burden on any link.
_PAYLOAD = bytes(64 << 10)
# A lost SYN is sent again after one second, so each try sends two or more.
_FIRST_TIMEOUT, _SECOND_TIMEOUT = 1.2, 2.5
_SERVER_TIMEOUT = 10.0
_MOST_CALLERS = 256
_COMMON_MTUS = (1500, 1400, 1280)


class EchoServer:
    """Greets each caller, takes its payload and sends one back."""

    def __init__(self, address: str) -> None:
        self._socket = socket.create_server((address, 0), family=_family(address), backlog=_MOST_CALLERS)
        self.listener = Listener(address, self._socket.getsockname()[1], secrets.token_hex(8))
        self._room = threading.Semaphore(_MOST_CALLERS)
        self._thread = threading.Thread(target=self._accept, name="rankup-echo", daemon=True)
        self._thread.start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes accept()
        self._thread.join(1)
        self._socket.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while self._room.acquire():
                threading.Thread(target=self._answer, args=self._socket.accept()[:1], daemon=True).start()

    def _answer(self, caller: socket.socket) -> None:
        with caller, contextlib.suppress(OSError):
            caller.settimeout(_SERVER_TIMEOUT)
            caller.sendall(self.listener.greeting.encode())
            if _receive(caller, len(_PAYLOAD)) == _PAYLOAD:
                caller.sendall(_PAYLOAD)
        self._room.release()


def call(listener: Listener, second_try: bool = False) -> Dial:
    """The second try waits longer and, if the payload stalls, looks for a packet size that passes."""
    address = ipaddress.ip_address(listener.address)
    if address.is_multicast or address.is_unspecified or not listener.greeting:
        raise ValueError(f"refused to call {address}")
    timeout = _SECOND_TIMEOUT if second_try else _FIRST_TIMEOUT
    outcome = _exchange(listener, timeout)
    if outcome.stalled and second_try:
        headers = 40 if address.version == 4 else 60
        passing = (mtu for mtu in _COMMON_MTUS if _exchange(listener, timeout, mtu - headers).passed)
        return Dial(DialResult.STALL, next(passing, 0))
    return outcome


def _exchange(listener: Listener, timeout: float, segment: int = 0) -> Dial:
    with socket.socket(_family(listener.address)) as peer:
        peer.settimeout(timeout)
        if segment:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, segment)
        try:
            peer.connect((listener.address, listener.port))
            # Nothing is sent until the other end has shown that it is the job's own node.
            if _receive(peer, len(listener.greeting)) != listener.greeting.encode():
                return Dial(DialResult.STRANGER)
        except TimeoutError:
            return Dial(DialResult.TIMEOUT)
        except OSError as error:
            return Dial(
                DialResult.NO_ROUTE
                if error.errno in (errno.ENETUNREACH, errno.EHOSTUNREACH)
                else DialResult.REFUSED
            )
        with contextlib.suppress(OSError):
            peer.sendall(_PAYLOAD)
            if _receive(peer, len(_PAYLOAD)) == _PAYLOAD:
                return Dial(DialResult.OK)
        return Dial(DialResult.STALL)


def _receive(peer: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size and (piece := peer.recv(size - len(data))):
        data += piece
    return data


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
