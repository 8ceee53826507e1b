"""Real processes for tests: their output goes to files, and none outlives its test."""

import contextlib
import os
import socket
import subprocess
import sys
import time

import psutil

RANKUP = (sys.executable, "-m", "rankup")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
# Deadlines only catch a hang. They are long, so that a busy machine fails no test.
PATIENCE = 180


def rankup_on(host):
    """The command, under the Python of `host` if there is one."""
    return (host.python, "-m", "rankup") if host else RANKUP


def is_alive(process):
    """A zombie is not: a test that is a subreaper inherits some, and never reaps them."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def eventually(condition, what="the condition", timeout=PATIENCE):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


class Process:
    def __init__(self, argv, output_stem, host=None, env=None, cwd=None, stdin=subprocess.DEVNULL):
        self._out, self._err = output_stem.with_suffix(".out"), output_stem.with_suffix(".err")
        argv = host.command(*argv, cwd=cwd) if host else [str(word) for word in argv]
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.popen = subprocess.Popen(
                argv, stdin=stdin, stdout=out, stderr=err, cwd=cwd, env={**os.environ, **(env or {})}
            )
        self.pid = self.popen.pid

    @property
    def stdout(self):
        return self._out.read_text(errors="replace")

    @property
    def stderr(self):
        return self._err.read_text(errors="replace")

    @property
    def output(self):
        return self.stdout + self.stderr

    def wait(self, timeout=PATIENCE):
        """The exit status."""
        try:
            return self.popen.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {timeout} s:\n{self.output}") from None

    def wait_for(self, text, times=1):
        eventually(lambda: self.popen.poll() is not None or self.output.count(text) >= times, repr(text))
        assert self.output.count(text) >= times, f"it ended without {text!r}:\n{self.output}"

    def descendants(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(self.pid).children(recursive=True)
        return []

    def descendants_running(self, word):
        """Those with this in their command line. Others may end meanwhile."""
        found = []
        for each in self.descendants():
            with contextlib.suppress(psutil.Error):
                found += [each] if word in " ".join(each.cmdline()) else []
        return found

    def close(self):
        if self.popen.poll() is None:
            for process in (*self.descendants(), self.popen):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.popen.wait()
