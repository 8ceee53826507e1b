"""How a process ended that is not our child, and has been reaped. Linux tells that from 6.15."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct

# struct pidfd_info begins with a mask of what is asked and told, and ends with the wait status.
_INFO, _GET_INFO, _INFO_EXIT = struct.Struct("Q52xi"), 0xC040FF0B, 8


class Pidfd:
    def __init__(self, pid: int) -> None:
        self._fd: int | None = None
        with contextlib.suppress(OSError, AttributeError):
            self._fd = os.pidfd_open(pid)

    def last_status(self) -> int | None:
        """Negative for a signal. It can be asked once."""
        fd, self._fd = self._fd, None
        if fd is None:
            return None
        try:
            told, status = _INFO.unpack(fcntl.ioctl(fd, _GET_INFO, _INFO.pack(_INFO_EXIT, 0)))
            return os.waitstatus_to_exitcode(status) if told & _INFO_EXIT else None
        except OSError:
            return None
        finally:
            os.close(fd)
