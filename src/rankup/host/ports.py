"""Who holds a TCP port."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
from pathlib import Path

_LISTEN = "0A"
_LONGEST_NAME = 80


def owner(port: int) -> str:
    """Describe the holder of `port`, such as `python train.py (pid 812, user ana)`; empty if unknown."""
    sockets = _sockets_on(port)
    if not sockets:
        return ""
    wanted = {f"socket:[{inode}]" for inode in sockets}
    # Children inherit their parent's sockets, and the parent usually has the lowest id.
    for pid in sorted(int(name) for name in os.listdir("/proc") if name.isdigit()):
        with contextlib.suppress(OSError):
            if _holds(pid, wanted):
                return f"{_program(pid)} (pid {pid}, user {_user(os.stat(f'/proc/{pid}').st_uid)})"
    # Only root sees the descriptors of other users, and nobody those of another container.
    return f"a process of user {_user(next(iter(sockets.values())))}"


def _sockets_on(port: int) -> dict[str, int]:
    """The inode and user id of the listeners on `port`, or else of the connections that start there."""
    listeners: dict[str, int] = {}
    others: dict[str, int] = {}
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            for row in Path("/proc/net", table).read_text().splitlines()[1:]:
                _, local, _, state, _, _, _, uid, _, inode = row.split()[:10]
                if int(local.rpartition(":")[2], 16) == port and inode != "0":
                    (listeners if state == _LISTEN else others)[inode] = int(uid)
    return listeners or others


def _holds(pid: int, sockets: set[str]) -> bool:
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{pid}/fd/{descriptor}") in sockets:
                return True
    return False


def _program(pid: int) -> str:
    """The program and its script or module. Other arguments are left out: they may hold secrets."""
    words = Path(f"/proc/{pid}/cmdline").read_bytes().decode(errors="replace").split("\0")
    name = os.path.basename(words[0].split(" ")[0])
    arguments = iter(words[1:] if name.startswith("python") else ())
    for word in arguments:
        option = re.fullmatch(r"-[bBdEiIOPqsSuvx]*([cmWX])(.*)", word, re.DOTALL)
        value = option and (option[2] or next(arguments, ""))
        if option and option[1] in "cm":
            name += f" -m {value}" * (option[1] == "m")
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
