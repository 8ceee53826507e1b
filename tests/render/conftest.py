import fcntl
import os
import pty
import select
import struct
import subprocess
import termios

import pytest

from tests.support.processes import eventually


class Terminal:
    """A program on a real terminal."""

    def __init__(self, argv, columns, env, cwd):
        self._master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", 200, columns, 0, 0))
        inherited = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
        self._process = subprocess.Popen(
            ["setsid", "--ctty", *argv],
            stdin=slave,
            stdout=slave,
            stderr=slave,
            cwd=cwd,
            env={**inherited, "TERM": "xterm", **env},
        )
        os.close(slave)
        self._received = b""
        self._ended = False

    def _read(self):
        try:
            while select.select([self._master], [], [], 0)[0]:
                self._received += os.read(self._master, 65536)
        except OSError:
            self._ended = True
        return self._received.decode(errors="replace").replace("\r\n", "\n")

    def type(self, keys):
        os.write(self._master, keys.encode())

    def wait_for(self, text):
        eventually(lambda: text in self._read() or self._ended, repr(text))
        assert text in self._read()
        return self._read()

    def output(self):
        eventually(lambda: self._read() is not None and self._ended, "the program to end")
        return self._read()

    def close(self):
        self._process.kill()
        self._process.wait()
        os.close(self._master)


@pytest.fixture
def on_terminal(tmp_path):
    terminals = []

    def start(*argv, columns=80, **env):
        terminals.append(Terminal(argv, columns, env, tmp_path))
        return terminals[-1]

    yield start
    for terminal in terminals:
        terminal.close()
