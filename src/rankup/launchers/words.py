"""Reading another program's command line."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import os
import re
import shutil
import sys
from collections.abc import Collection, Sequence

_PYTHON = re.compile(r"python[\d.]*t?")
_MPI_LIBRARY = re.compile(r"\b(mpi4py|chainermn|horovod)\b")
_HEAD = 1 << 16


def leading_options(words: Sequence[str], switches: Collection[str]) -> tuple[dict[str, str], int]:
    """The options before the script, by their names with underscores, and where the script is."""
    options, index = {}, 0
    while index < len(words) and words[index].startswith("-"):
        flag, equals, value = words[index].partition("=")
        name = flag.lstrip("-").replace("-", "_")
        if not equals and name not in switches:
            index += 1
            value = words[index] if index < len(words) else ""
        options[name] = value
        index += 1
    return options, min(index, len(words))


def option(words: Sequence[str], *names: str) -> str:
    """The last value of any of the long options `names`, wherever it stands."""
    found = ""
    for word, following in zip(words, [*words[1:], ""], strict=True):
        flag, equals, value = word.partition("=")
        if flag.startswith("--") and flag[2:].replace("-", "_") in names:
            found = value if equals else following
    return found


def program(argv: Sequence[str]) -> tuple[str, int]:
    """The program's name, or the module's after `python -m`, and where its arguments start."""
    if is_python(argv[0]) and "-m" in argv[1:3] and (at := argv.index("-m") + 1) < len(argv):
        return argv[at], at + 1
    return os.path.basename(argv[0]), 1


def is_python(name: str) -> bool:
    return bool(_PYTHON.fullmatch(os.path.basename(name)))


def isolating_flags(argv: Sequence[str]) -> list[str]:
    """Those of a `python` command's flags that keep PYTHONPATH or sitecustomize out."""
    flags = itertools.takewhile(lambda word: word.startswith("-"), argv[1:] if is_python(argv[0]) else ())
    return [
        f"-{letter}"
        for flag in flags
        if re.fullmatch("-[bBEIOqsSu]+[cm]?", flag)
        for letter in flag
        if letter in "EIS"
    ]


def interpreter(name: str) -> str:
    """The Python that the program `name` is, or starts with; else the one that runs rankup."""
    first_line = _head(shutil.which(name) or "").partition("\n")[0]
    candidates = [name, *(first_line[2:].split() if first_line.startswith("#!") else [])]
    return next(filter(None, map(shutil.which, filter(is_python, candidates))), sys.executable)


def may_use_torch(argv: Sequence[str]) -> bool:
    """False for a compiled program, and for a script that names an MPI library and not torch."""
    if interpreter(argv[0]) == sys.executable and not importlib.util.find_spec("torch"):
        return False
    script = next((word for word in argv if word.endswith(".py")), None)
    if script is None:
        runs_a_shell_script = any(word.endswith(".sh") for word in argv)
        return (
            is_python(argv[0]) or runs_a_shell_script or _head(shutil.which(argv[0]) or "").startswith("#!")
        )
    text = _head(script)
    return "torch" in text or not _MPI_LIBRARY.search(text)


def _head(path: str) -> str:
    # A pipe would lose what is read from it.
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, errors="replace") as file:
                return file.read(_HEAD)
    return ""
