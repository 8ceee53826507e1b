"""The parent of a job, run as a script: it makes sure that nothing outlives the agent.

    /proc/self/fd/SELF FD RLIMIT=SOFT,... COMMAND...

It writes lines to the socket FD: `pid N` for the command, `signal N` for each signal that it gets itself, and
`exit N` when the command ends. When the agent's end closes, for whatever reason, it kills every descendant,
those that have detached too, writes `survivors N`, and removes the files that NCCL has left in /dev/shm.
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
from collections.abc import Callable

if __name__ == "__main__":
    # It runs without site-packages, so that no hook of the job's runs here.
    sys.path.append(os.path.realpath(__file__).rsplit("/", 3)[0])

from rankup.host import processes, shm

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# A process stuck in a driver cannot be killed, and is not waited for beyond this.
_KILL_PATIENCE = 10.0


def _start(limits: str, argv: list[str]) -> int:
    pid = os.fork()
    if pid:
        return pid
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # So that a script's `kill 0` does not reach the subreaper.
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


def become_subreaper() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill(find: Callable[[], list[int]]) -> int:
    """Until `find` finds no more, since a process may fork as it is killed. Returns how many are left."""
    deadline = time.monotonic() + _KILL_PATIENCE
    while (left := find()) and time.monotonic() < deadline:
        processes.send_signal(left, signal.SIGKILL)
        time.sleep(0.01)
    return len(left)


def _tell(agent: int, what: bytes, number: int) -> None:
    with contextlib.suppress(OSError):
        os.write(agent, b"%s %d\n" % (what, number))


def _reap(command: int, agent: int) -> None:
    with contextlib.suppress(ChildProcessError):
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            if reaped[0] == command:
                _tell(agent, b"exit", os.waitstatus_to_exitcode(reaped[1]))


def main(agent: int, limits: str, argv: list[str]) -> None:
    os.set_inheritable(agent, False)
    become_subreaper()
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    # Schedulers signal every process of a job. A handler, unlike ignoring, is not passed on to the command.
    for name in ("CHLD", "TERM", "INT", "HUP", "QUIT", "USR1", "USR2"):
        if signal.getsignal(number := signal.Signals[f"SIG{name}"]) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    segments = shm.Segments()
    command = _start(limits, argv)
    try:
        _tell(agent, b"pid", command)
        watched = select.poll()
        for fd in (agent, woken):
            watched.register(fd, select.POLLIN)
        while True:
            ready = dict(watched.poll())
            for caught in os.read(woken, 4096) if woken in ready else b"":
                if caught != signal.SIGCHLD:
                    _tell(agent, b"signal", caught)
            _reap(command, agent)
            if agent in ready:
                return
    finally:
        _tell(agent, b"survivors", kill(lambda: processes.descendants(os.getpid())))
        _reap(command, agent)
        segments.remove_abandoned()


if __name__ == "__main__":
    os.close(int(os.path.basename(__file__)))
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
