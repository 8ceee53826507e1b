"""Runs the command of --on-event. Whatever the command does costs one note, and never the job."""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import datetime, timezone

from rankup.live.notifications import Notification
from rankup.live.status import RunIdentity
from rankup.phrases import byte_size, clip, inert_lines

TIME_LIMIT = 10.0
_OUTPUT_LIMIT = 1 << 20
_MOST_WAITING = 100
# At the job's end, how long earlier events may hold up the last.
_BACKLOG_TIME = 3.0


def encode(notification: Notification, run: RunIdentity) -> bytes:
    """One line of JSON, in ASCII."""
    finding = notification.finding
    fields = {
        "event": notification.event,
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "text": " ".join(inert_lines(f"{run.program} on {run.host} {notification.what}")),
        "run": run.id,
        "program": run.program,
        "host": run.host,
        "directory": run.directory,
        "attempt": notification.attempt,
        "cause": finding.cause if finding else None,
        "summary": finding.summary if finding else "",
        "ranks": finding.ranks if finding else (),
        "hosts": finding.hosts if finding else (),
        "repeat": notification.repeat,
        "exit_status": notification.exit_status,
    }
    return json.dumps(fields).encode() + b"\n"


class EventHook:
    """One run of the command at a time, in the order of the events, on a thread of its own."""

    def __init__(self, command: str, say: Callable[[str], None], time_limit: float = TIME_LIMIT) -> None:
        self._command, self._say, self._time_limit = command, say, time_limit
        # The preflight changes this process's environment for a while.
        self._env = dict(os.environ)
        self._waiting: deque[tuple[str, bytes]] = deque(maxlen=_MOST_WAITING)
        self._changed = threading.Condition()
        self._closed_at: float | None = None
        self._has_complained = False
        self._thread = threading.Thread(target=self._work, name="rankup-hook", daemon=True)
        self._thread.start()

    def send(self, event: str, line: bytes) -> None:
        """Never waits."""
        with self._changed:
            if len(self._waiting) == _MOST_WAITING:
                self._complain("is too slow for the job's events, so the oldest are dropped")
            self._waiting.append((event, line))
            self._changed.notify()

    def close(self) -> None:
        """Waits for the latest event to be delivered, and briefly for those before it."""
        with self._changed:
            self._closed_at = time.monotonic()
            self._changed.notify()
        self._thread.join(_BACKLOG_TIME + self._time_limit + 2)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closed_at)
                if not self._waiting:
                    return
                while self._holds_up_the_end() and len(self._waiting) > 1:
                    self._waiting.popleft()
                event, line = self._waiting.popleft()
            try:
                problem = self._run(line)
            except (OSError, ValueError) as error:
                problem = f"could not be started: {error}"
            if problem:
                self._complain(f"{problem} (event: {event})")

    def _holds_up_the_end(self) -> bool:
        return bool(self._waiting and self._closed_at and time.monotonic() > self._closed_at + _BACKLOG_TIME)

    def _run(self, line: bytes) -> str:
        """Returns what went wrong."""
        pipe, began = subprocess.PIPE, time.monotonic()
        # In a session of its own, it has no terminal to prompt on, and all of it can be ended.
        shell = subprocess.Popen(
            self._command,
            shell=True,
            bufsize=0,
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.STDOUT,
            env=self._env,
            start_new_session=True,
        )

        def in_time() -> bool:
            return time.monotonic() - began < self._time_limit and not self._holds_up_the_end()

        with shell:
            output = _exchange(shell, line, in_time)
            floods = len(output) > _OUTPUT_LIMIT
            if floods or not _wait_for_group(shell, in_time):
                with contextlib.suppress(OSError):
                    os.killpg(shell.pid, signal.SIGKILL)
                killed = time.monotonic()
                _wait_for_group(shell, lambda: time.monotonic() - killed < 1)
                if floods:
                    return f"was killed for printing more than {byte_size(_OUTPUT_LIMIT)}"
                return f"was killed after {time.monotonic() - began:.0f} s"
        if not shell.returncode:
            return ""
        last_words = output[-1000:].decode(errors="replace").strip().rpartition("\n")[2]
        return f"has failed with status {shell.returncode}: {clip(last_words, 200)}".removesuffix(": ")

    def _complain(self, problem: str) -> None:
        if not self._has_complained:
            self._has_complained = True
            self._say(f"the --on-event command {problem}. Its later faults are not noted.")


def _exchange(shell: subprocess.Popen[bytes], line: bytes, in_time: Callable[[], bool]) -> bytearray:
    """As `Popen.communicate`, which would keep any amount of output."""
    assert shell.stdin
    assert shell.stdout
    output = bytearray()
    os.set_blocking(shell.stdin.fileno(), False)
    with selectors.DefaultSelector() as selector:
        selector.register(shell.stdin, selectors.EVENT_WRITE)
        selector.register(shell.stdout, selectors.EVENT_READ)
        while selector.get_map() and len(output) <= _OUTPUT_LIMIT and in_time():
            for key, _ in selector.select(0.1):
                if key.fileobj is shell.stdout:
                    output += (chunk := os.read(key.fd, 1 << 16))
                    if not chunk:
                        selector.unregister(shell.stdout)
                    continue
                try:
                    line = line[os.write(key.fd, line) :]
                except BrokenPipeError:
                    line = b""
                if not line:
                    selector.unregister(shell.stdin)
                    shell.stdin.close()
    return output


def _wait_for_group(shell: subprocess.Popen[bytes], in_time: Callable[[], bool]) -> bool:
    while shell.poll() is None or _group_lives(shell.pid):
        if not in_time():
            return False
        time.sleep(0.01)
    return True


def _group_lives(group: int) -> bool:
    # The agent is a subreaper, so it must reap what the shell leaves behind, or zombies would pile up.
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-group, os.WNOHANG)[0]:
            pass
    try:
        os.killpg(group, 0)
    except OSError:
        return False
    return True
