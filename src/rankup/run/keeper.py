"""The parent of a job, run as a script: it makes sure that nothing outlives the supervisor.

    keeper.py FD RLIMIT=SOFT,... COMMAND...

It writes the command's process id to the socket FD, and later its exit status. When the supervisor's
end closes, for whatever reason, it kills every descendant. As a subreaper it keeps those that detach.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import select
import signal
import sys
import time

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# A process stuck in a driver cannot be killed, and is not waited for beyond this.
_KILL_PATIENCE = 10.0


def descendants(ancestor: int) -> list[int]:
    """The live processes below `ancestor`, parents first."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as stat:
            state, parent = stat.read().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                children.setdefault(int(parent), []).append(int(name))
    found = children.pop(ancestor, [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def _start(limits: str, argv: list[str]) -> int:
    pid = os.fork()
    if pid:
        return pid
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # So that a script's `kill 0` does not reach the keeper.
    os.setpgid(0, 0)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    # Python may have added to the environment at start-up, as it does for the C locale.
    with open("/proc/self/environ", "rb") as original:
        env = dict(entry.partition(b"=")[::2] for entry in original.read().split(b"\0") if entry)
    for limit in filter(None, limits.split(",")):
        kind, soft = map(int, limit.split("="))
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(kind, (soft, resource.getrlimit(kind)[1]))
    try:
        os.execvpe(argv[0], argv, env)
    except OSError as error:
        os.write(2, f"rankup: cannot start {argv[0]!r}: {error.strerror}\n".encode())
        os._exit(127)


def _reap(command: int, supervisor: int) -> None:
    with contextlib.suppress(ChildProcessError):
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            if reaped[0] == command:
                with contextlib.suppress(OSError):
                    os.write(supervisor, b"%d\n" % os.waitstatus_to_exitcode(reaped[1]))


def main(supervisor: int, limits: str, argv: list[str]) -> None:
    os.set_inheritable(supervisor, False)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    # Schedulers signal every process of a job. A handler, unlike ignoring, is not passed on to the command.
    for name in ("CHLD", "TERM", "INT", "HUP", "QUIT", "USR1", "USR2"):
        if signal.getsignal(number := signal.Signals[f"SIG{name}"]) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    command = _start(limits, argv)
    try:
        os.write(supervisor, b"%d\n" % command)
        watched = select.poll()
        for fd in (supervisor, woken):
            watched.register(fd, select.POLLIN)
        while supervisor not in dict(watched.poll()):
            os.read(woken, 4096)
            _reap(command, supervisor)
    finally:
        deadline = time.monotonic() + _KILL_PATIENCE
        while (left := descendants(os.getpid())) and time.monotonic() < deadline:
            for pid in left:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.01)
        _reap(command, supervisor)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
