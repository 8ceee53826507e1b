"""Stacks from py-spy. With --nonblocking it only reads memory, so the process is never paused or traced."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankup.errors import UsageError
from rankup.job.stacks import Frame

_SAMPLES_A_SECOND = 200
_PATIENCE = 20
_REFUSED = re.compile(r"Permission Denied|\(os error (1|13|38)\)", re.IGNORECASE)
_THREAD = re.compile(r"thread \((\w+)\)(?:: (.*))?")


@dataclass(frozen=True)
class ThreadDump:
    name: str
    holds_gil: bool
    frames: tuple[Frame, ...]
    # Each frame's local variables that are integers, such as a step's number. No other value is kept.
    integers: tuple[Mapping[str, int], ...]


@dataclass(frozen=True)
class ThreadSamples:
    """How often a thread was seen with each stack."""

    name: str
    stacks: Counter[tuple[Frame, ...]]

    @property
    def usual(self) -> tuple[Frame, ...]:
        return self.stacks.most_common(1)[0][0]


def dump(pid: int) -> list[ThreadDump]:
    """Every thread at one moment. None if the process has gone, or changed under the reading."""
    try:
        return [
            ThreadDump(
                thread["thread_name"] or "",
                thread["owns_gil"],
                tuple(
                    _frame(each["filename"], each["line"], each["name"]) for each in thread["frames"][::-1]
                ),
                tuple(_integers(each["locals"] or ()) for each in thread["frames"][::-1]),
            )
            for thread in json.loads(_run(pid, "dump", "--json", "--locals"))
        ]
    except ValueError:
        return []


def record(pid: int, seconds: int) -> list[ThreadSamples]:
    with tempfile.TemporaryDirectory(prefix="rankup-") as directory:
        output = Path(directory, "samples.json")
        options = (f"--rate={_SAMPLES_A_SECOND}", f"--duration={seconds}", f"--output={output}")
        _run(pid, "record", "--idle", "--threads", "--format=speedscope", *options, seconds=seconds)
        try:
            document = json.loads(output.read_bytes())
        except (OSError, ValueError):
            return []
    table = document["shared"]["frames"]
    frames = [_frame(each["file"], each["line"], each["name"]) for each in table]
    threads = []
    for profile in document["profiles"]:
        # The outermost frame is py-spy's own, and names the thread.
        samples = Counter(tuple(sample) for sample in profile["samples"] if len(sample) > 1)
        stacks: Counter[tuple[Frame, ...]] = Counter()
        for sample, times in samples.items():
            stacks[tuple(frames[index] for index in sample[1:])] += times
        if samples:
            label = _THREAD.match(table[samples.most_common(1)[0][0][0]]["name"])
            threads.append(ThreadSamples(label[2] or "" if label else "", stacks))
    return threads


def refusal(pid: int) -> UsageError:
    again = f"{shlex.quote(sys.executable)} -m rankup attach {pid}"
    return UsageError(
        f"the system does not let you read the memory of process {pid} (ptrace). Do one of these:\n"
        f'  as root:           sudo env "PATH=$PATH" {again}\n'
        "  for your own jobs: sudo sysctl kernel.yama.ptrace_scope=0\n"
        f"  in Docker:         docker exec --privileged CONTAINER {again}\n"
        "  in Kubernetes:     add SYS_PTRACE to the container's securityContext.capabilities\n"
        "  with no privilege: start the job as `rankup run -- COMMAND`, which needs none"
    )


def _run(pid: int, *arguments: str, seconds: int = 0) -> bytes:
    program = shutil.which(
        "py-spy", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    )
    if not program:
        raise UsageError(
            "py-spy reads the ranks' stacks, and is not installed. The job can stay as it is while you run:\n"
            f"  {shlex.quote(sys.executable)} -m pip install py-spy"
        )
    command = [program, *arguments, "--nonblocking", "--full-filenames", f"--pid={pid}"]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds + _PATIENCE
        )
    except subprocess.TimeoutExpired:
        return b""
    if done.returncode and _REFUSED.search(done.stderr.decode(errors="replace")):
        raise refusal(pid)
    return done.stdout


def _frame(file: str, line: int, name: str) -> Frame:
    # From Python 3.11 py-spy gives qualified names.
    return Frame(file, line, name.rpartition(".")[2])


def _integers(variables: Any) -> dict[str, int]:
    shown = ((each["name"], each["repr"] or "") for each in variables)
    return {name: int(text) for name, text in shown if re.fullmatch(r"-?[0-9]{1,18}", text)}
