"""NCCL logs to the run directory, until the user or the script asks for a log of their own."""

import shlex
import sys

import pytest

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


@pytest.mark.parametrize(
    "command",
    [
        python(),
        ("sh", "-c", 'echo "$NCCL_DEBUG $NCCL_DEBUG_FILE"'),
        python(f"subprocess.run({python()}, env=dict(os.environ)); os._exit(0)"),
    ],
    ids=["python", "another program", "a child with a copy of the environment"],
)
def test_nccl_logs_to_the_run_directory(runs, command):
    node = runs.node("--no-check", "--", *command)
    directory = runs.report(node)["facts"]["run folder"]
    level, path = node.stdout.split()
    assert (level.upper(), path) == ("INFO", f"{directory}/nccl.%h.%p.log")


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
def test_any_log_setting_of_the_users_holds_as_it_would_without_rankup(runs, env, command, seen):
    node = runs.node("--no-check", "--", *command, env=env)
    assert (node.wait(), node.stdout.strip()) == (0, seen)
