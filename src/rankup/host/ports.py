"""Who holds a TCP port."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
from pathlib import Path

import psutil

_LONGEST_NAME = 80


def owner(port: int) -> str:
    """Describe the holder of `port`, such as `python train.py (pid 812, user ana)`; empty if unknown."""
    sockets = [
        each
        for each in psutil.net_connections("tcp")
        if each.laddr and each.laddr.port == port and each.status != psutil.CONN_TIME_WAIT
    ]
    # Without a listener, an outgoing connection has taken the port.
    listeners = [each for each in sockets if each.status == psutil.CONN_LISTEN]
    for pid in filter(None, (each.pid for each in listeners or sockets)):
        with contextlib.suppress(psutil.Error):
            process = _first_holder(psutil.Process(pid), port)
            return f"{_program(process.cmdline())} (pid {process.pid}, user {process.username()})"
    return _hidden_holder(port) if sockets else ""


def _first_holder(process: psutil.Process, port: int) -> psutil.Process:
    """Children inherit their parent's sockets, as a DataLoader's workers do the store's."""
    with contextlib.suppress(psutil.Error):
        for parent in process.parents():
            if not any(each.laddr and each.laddr.port == port for each in parent.net_connections("tcp")):
                break
            process = parent
    return process


def _hidden_holder(port: int) -> str:
    """The process is another user's or container's. Anyone may read a socket's user, but psutil does not."""
    for table in Path("/proc/net").glob("tcp*"):
        for row in table.read_text().splitlines():
            _, local, _, _, _, _, _, uid, _, inode = row.split()[:10]
            if local.endswith(f":{port:04X}") and inode != "0":
                return f"a process of user {_user(int(uid))}"
    return ""


def _program(words: list[str]) -> str:
    """The program and its script or module. Other arguments are left out: they may hold secrets."""
    name = os.path.basename(words[0].split(" ")[0]) if words else ""
    arguments = iter(words[1:] if name.startswith("python") else ())
    for word in arguments:
        option = re.fullmatch(r"-[bBdEiIOPqsSuvx]*([cmWX])(.*)", word, re.DOTALL)
        value = option and (option[2] or next(arguments, ""))
        if option and option[1] in "cm":
            if option[1] == "m":
                name += f" -m {value}"
            break
        if word and not word.startswith("-"):
            name += f" {os.path.basename(word)}"
            break
    return name[:_LONGEST_NAME] or "a process"


def _user(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
