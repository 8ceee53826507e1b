"""Asks a question of a driver or a library in a child, which may hang or crash in our place."""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

# `python -m` would let a file in the user's directory stand in for a module that the child imports.
_RUN_MODULE = (
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
)
_ANSWER = "rankup-answer "


@dataclass(frozen=True)
class Reply:
    """`answer` is the last one that the child gave. `problem` is empty if the child also ended well."""

    answer: Any
    output: str
    problem: str


def ask(module: str, *arguments: str, timeout: float) -> Reply:
    """Run `module` as a program, and collect what it passes to `answer`."""
    child = subprocess.Popen(
        [sys.executable, "-c", _RUN_MODULE, module, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    try:
        output = child.communicate(timeout=timeout)[0]
        problem = f"ended with status {child.returncode}" if child.returncode else ""
    except subprocess.TimeoutExpired as late:
        output, problem = late.output or b"", f"gave no answer within {timeout:g} s"
    finally:
        child.kill()
        # A process that is stuck inside a driver outlives even SIGKILL.
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=1)
    last, rest = None, []
    for line in output.decode(errors="replace").splitlines():
        if line.startswith(_ANSWER):
            with contextlib.suppress(ValueError):
                last = json.loads(line.removeprefix(_ANSWER))
        elif line:
            rest.append(line)
    return Reply(last, "\n".join(rest), problem)


def answer(value: Any) -> None:
    """In the child: give JSON data to the parent. A later answer replaces an earlier one."""
    print(f"\n{_ANSWER}{json.dumps(value)}", flush=True)
