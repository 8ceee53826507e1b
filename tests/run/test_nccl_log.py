"""NCCL logs to the run directory, until the user or the script asks for a log of their own."""

import re
import shlex
import subprocess
import sys
import tempfile
import time

import pytest

from rankup.agent import environment, nccl_logs
from rankup.agent.directory import Logs
from rankup.agent.heartbeats import Heartbeats
from rankup.agent.nccl_logs import NcclLogs
from rankup.job.spec import JobSpec
from rankup.launchers.launcher import Launcher
from tests.run.local_group import running

# What NCCL would read.
SHOW = """
import ctypes
getenv = ctypes.CDLL(None).getenv
getenv.restype = ctypes.c_char_p
print(*((getenv(name) or b"-").decode() for name in (b"NCCL_DEBUG", b"NCCL_DEBUG_FILE")))
"""


def python(first=""):
    return sys.executable, "-c", f"import os, subprocess\n{first}\n{SHOW}"


def shell(first):
    return "sh", "-c", f"{first}; exec {shlex.join(python())}"


def run_in_a_job(directory, command):
    env = environment.base(Launcher([], JobSpec()), Logs(directory), "nobody")
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout.strip()


@pytest.mark.parametrize("level", ["Info", "Warn"])
@pytest.mark.parametrize(
    "command",
    [
        python(),
        ("sh", "-c", 'echo "$NCCL_DEBUG $NCCL_DEBUG_FILE"'),
        python(f"subprocess.run({python()}, env=dict(os.environ)); os._exit(0)"),
    ],
    ids=["python", "another program", "a child with a copy of the environment"],
)
def test_nccl_logs_to_a_file_that_is_not_in_the_run_directory(tmp_path, monkeypatch, command, level):
    monkeypatch.setattr(nccl_logs, "level", lambda: level)
    pattern = rf"{level} {tempfile.gettempdir()}/rankup-nccl-\w+/nccl\.%h\.%p\.log"
    assert re.fullmatch(pattern, run_in_a_job(tmp_path, command))


@pytest.mark.parametrize(
    ("env", "command", "seen"),
    [
        ({"NCCL_DEBUG": "WARN"}, python(), "WARN -"),
        ({"NCCL_DEBUG_SUBSYS": "ALL"}, python(), "- -"),
        ({"NCCL_DEBUG_FILE": "mine"}, python(), "- mine"),
        ({}, python("os.environ['NCCL_DEBUG'] = 'INFO'"), "INFO -"),
        ({}, python("os.environ.setdefault('NCCL_DEBUG', 'WARN')"), "WARN -"),
        ({}, python("os.environ['NCCL_DEBUG_SUBSYS'] = 'ALL'"), "- -"),
        ({}, python("os.environ.update(NCCL_DEBUG_FILE='mine', NCCL_DEBUG='INFO')"), "INFO mine"),
        ({}, shell("export NCCL_DEBUG=INFO"), "INFO -"),
        ({}, shell("export NCCL_DEBUG_SUBSYS=ALL"), "- -"),
    ],
)
def test_any_log_setting_of_the_users_holds_as_it_would_without_rankup(
    tmp_path, monkeypatch, env, command, seen
):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert run_in_a_job(tmp_path, command) == seen


@pytest.mark.parametrize(
    ("devices", "level"), [("", "INFO"), ("nvidiactl", "INFO"), ("kfd", "WARN"), ("kfd nvidiactl", "INFO")]
)
def test_rccl_logs_only_warnings(tmp_path, devices, level):
    (tmp_path / "dev").mkdir()
    for name in devices.split():
        (tmp_path / "dev" / name).touch()
    assert nccl_logs.level(tmp_path).upper() == level


def test_the_log_is_bounded_while_it_is_being_written(tmp_path, monkeypatch):
    monkeypatch.setattr(nccl_logs, "_PART_LIMIT", 8192)
    copies = []
    logs, path = NcclLogs(tmp_path, lambda *copy: copies.append(copy)), tmp_path / "nccl.host.7.log"
    with path.open("wb", buffering=0) as log:
        for number in range(2000):
            log.write(b"NCCL INFO %d %s\n" % (number, b"." * 100))
            logs.measure_and_trim()
            assert path.stat().st_blocks * 512 <= 4 * 8192
        log.write(b"NCCL WARN the end\n")
    assert logs.excerpts_of(7, time.monotonic())[0].text.endswith("NCCL WARN the end\n")
    logs.close()
    *lines, last = b"".join(data for _, data in copies).splitlines()
    assert [int(line.split()[2]) for line in lines] == list(range(2000))
    assert (last, copies[0][0], tmp_path.exists()) == (b"NCCL WARN the end", "nccl.host.7", False)


@pytest.mark.parametrize(
    ("story", "kept"),
    [
        # A word is a warning. Numbers are a heartbeat: what each group has begun, and what it has finished.
        ("1/1 old 1/1 2/2", ""),
        ("1/1 old 2/2 3/3 new 4/3 4/3", "new"),
        ("1/1 old 2/1 4/3 6/5", ""),
        ("old 0/0 0/0", "old"),
        ("1/1 idle 1/1 1/1", "idle"),
        # torch counts an operation that has failed as finished.
        ("1/1 2/1 failing 2/1 2/2 2/2", "failing"),
        ("1/1,1/1 2/1,2/2 stuck 2/1,3/3 2/1,4/4 2/1,5/5", "stuck"),
        ("1/1,1/1 2/1,2/2 slow 2/1,3/3 2/2,4/4 2/2,5/5", ""),
        ("9/9 old 1/1 2/2", ""),
    ],
)
def test_warnings_that_a_rank_has_got_past_are_left_out(tmp_path, story, kept):
    logs, heartbeats, path = NcclLogs(tmp_path), Heartbeats(), tmp_path / "nccl.host.example.7.log"
    rest = {"begun": 0, "numbers": "", "position": "", "outline": []}
    rest |= dict.fromkeys(("in_distributed", "trains", "rests"), False)
    for step in story.split():
        if step.isalpha():
            with path.open("a") as log:
                log.write(f"NCCL WARN {step}\n")
            logs.measure_and_trim()
        else:
            groups = {name: tuple(map(int, each.split("/"))) for name, each in enumerate(step.split(","))}
            heartbeats.take({"statuses": groups, **rest}, time.monotonic())
    excerpts = logs.excerpts_of(7, heartbeats.healthy_at)
    assert [each.text for each in excerpts] == ([f"NCCL WARN {kept}\n"] if kept else [])
    assert all(kept in path.read_text().splitlines()[each.first_line - 1] for each in excerpts)


async def test_every_process_s_warnings_can_be_read_while_the_job_runs(tmp_path):
    script = """
        import subprocess
        warns = 'echo "NCCL WARN of $1" >${NCCL_DEBUG_FILE%/*}/nccl.host.$2.log; touch $1; exec sleep 600'
        subprocess.Popen(["sh", "-c", warns, "-", "rank", str(os.getpid())])
        subprocess.Popen(["sh", "-c", warns.replace("$2", "$$"), "-", "program"])
        hold()
        """
    async with running(tmp_path, script) as job:
        await job.until(lambda: job.has("rank", "program"))
        excerpts = {(each.host, each.rank, each.text) for each in await job.group.nccl_excerpts()}
    assert excerpts == {("here", 0, "NCCL WARN of rank\n"), ("here", None, "NCCL WARN of program\n")}
    assert sorted(path.read_text() for path in job.logs.path.glob("nccl.*")) == sorted(
        t for *_, t in excerpts
    )
