"""Passes the job's output on untouched, and keeps a copy.

A process writes to a pipe, or to a pseudo-terminal if its output was a terminal, so that colours and
progress bars stay. Each destination has its own thread: a reader that stalls holds up only what it
would have held up without rankup.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import struct
import termios
import threading
import time
import tty
from collections.abc import Sequence
from dataclasses import dataclass

from rankup.agent.directory import Log

Identity = tuple[int, int]


@dataclass(eq=False)
class Stream:
    fd: int
    log: Log
    muted: bool = False


class Output:
    def __init__(self) -> None:
        # By the identity of a destination, and of each stream that leads to it.
        self._outlets: dict[Identity, _Outlet] = {}
        self._own_streams: set[Identity] = set()
        self._lock = threading.Lock()

    def tap(
        self, destinations: Sequence[int], log: Log, keep_apart: bool = False
    ) -> list[tuple[int, Stream]]:
        """For each destination, a descriptor to write to in its place, which the caller must close.

        Destinations that are one file share a stream, which keeps the order of what is written to them.
        """
        made: dict[Identity, tuple[int, Stream]] = {}
        taps = []
        with self._lock:
            for destination in destinations:
                identity = _identity(destination)
                if identity in made and not keep_apart:
                    taps.append((os.dup(made[identity][0]), made[identity][1]))
                    continue
                outlet = self._outlets.get(identity)
                while not (outlet and (opened := outlet.open(log))):
                    outlet = self._outlets[identity] = _Outlet(os.dup(destination))
                made[identity] = opened
                taps.append(opened)
                # A rank that inherits this stream gets one straight to the same destination.
                self._outlets[_identity(opened[0])] = outlet
                self._own_streams.add(_identity(opened[0]))
        return taps

    def is_tapped(self, fd: int) -> bool:
        return _identity(fd) in self._own_streams

    def drain(self, timeout: float) -> None:
        """Wait until what has been written so far is in the logs and passed on."""
        deadline = time.monotonic() + timeout
        for outlet in set(self._outlets.copy().values()):
            outlet.drain(deadline)

    def bytes_passed(self) -> int:
        return sum(outlet.copied for outlet in set(self._outlets.copy().values()))

    def resize(self) -> None:
        for outlet in set(self._outlets.copy().values()):
            outlet.resize()


class _Outlet:
    def __init__(self, destination: int) -> None:
        self._closed = False
        self._destination = destination
        self._streams: list[Stream] = []
        self.copied = self._copying = 0
        self._lock = threading.Lock()
        self._woken, self._wake = os.pipe()
        self._thread = threading.Thread(target=self._pump, name="rankup-output", daemon=True)

    def open(self, log: Log) -> tuple[int, Stream] | None:
        """None if the outlet has closed, after its last stream."""
        with self._lock:
            if self._closed:
                return None
            source, sink = _open_terminal() if os.isatty(self._destination) else os.pipe()
            stream = Stream(source, log)
            # The newest first: a rank's last lines come before its launcher's.
            self._streams.insert(0, stream)
            os.write(self._wake, b"\0")
        self.resize()
        if not self._thread.ident:
            self._thread.start()
        return sink, stream

    def drain(self, deadline: float) -> None:
        with self._lock:
            # What is there now, so that a rank that never stops writing holds nobody up.
            goal = self.copied + self._copying + sum(_unread(stream.fd) for stream in self._streams)
        while self.copied < goal and not self._closed and time.monotonic() < deadline:
            time.sleep(0.002)

    def resize(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            size = fcntl.ioctl(self._destination, termios.TIOCGWINSZ, bytes(8))
            for stream in self._streams:
                fcntl.ioctl(stream.fd, termios.TIOCSWINSZ, size)

    def _pump(self) -> None:
        while True:
            with self._lock:
                streams = list(self._streams)
                if not streams:
                    # Whoever reads the destination may be waiting for its end.
                    self._closed = True
                    for fd in (self._destination, self._woken, self._wake):
                        os.close(fd)
                    self._destination = -1
                    return
            watched = select.poll()
            for fd in (self._woken, *(stream.fd for stream in streams)):
                watched.register(fd, select.POLLIN)
            ready = dict(watched.poll())
            if self._woken in ready:
                os.read(self._woken, 4096)
            for stream in streams:
                if stream.fd in ready and not self._copy(stream):
                    with self._lock:
                        self._streams.remove(stream)
                        os.close(stream.fd)

    def _copy(self, stream: Stream) -> bool:
        """False at the stream's end, or if the destination's reader has left, which the job must feel."""
        with self._lock:
            try:
                data = os.read(stream.fd, 1 << 16)
            except OSError:
                # A pseudo-terminal ends with EIO.
                data = b""
            self._copying = len(data)
        if not data:
            return False
        stream.log.write(data)
        try:
            if not stream.muted:
                _write_all(self._destination, data)
        except BrokenPipeError:
            return False
        except OSError:
            # A full disk or a closed terminal costs the output, not the job.
            pass
        finally:
            with self._lock:
                self.copied, self._copying = self.copied + len(data), 0
        return True


def _open_terminal() -> tuple[int, int]:
    try:
        source, sink = os.openpty()
    except OSError:
        return os.pipe()
    # The real terminal translates line ends; this one must not do so first.
    tty.setraw(sink)
    return source, sink


def _write_all(fd: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:
            time.sleep(0.002)


def _unread(fd: int) -> int:
    try:
        return int(struct.unpack("i", fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))[0])
    except OSError:
        return 0


def _identity(fd: int) -> Identity:
    stat = os.fstat(fd)
    return stat.st_dev, stat.st_ino
