"""Which processes are a job's ranks, and what is said when they cannot be found or read."""

import json
import shlex
import sys

import pytest

from rankup.attach import jobs
from tests.support.hosts import why_no_namespaces
from tests.support.needs import need
from tests.support.processes import RANKUP

# Starts itself once more for each set of variables in its argument, and says when all are up.
TREE = """
import json, os, signal, subprocess, sys
for env, below in json.loads(sys.argv[1]):
    command = [*sys.orig_argv[:3], json.dumps(below)]
    subprocess.Popen(command, env={**os.environ, **env}, stdout=subprocess.PIPE).stdout.readline()
print("up", flush=True)
signal.pause()
"""
# The effect of Yama, which not every kernel has: a process's variables can be read, but not its memory.
WITHOUT_PTRACE = """
import ctypes, os, platform, struct, sys
call = {"x86_64": 310, "aarch64": 270}[platform.machine()]
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, call), (6, 0, 0, 0x5000D), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(code))) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""


def torchrun(*ranks, port=29500, below=()):
    shared = {"WORLD_SIZE": "8", "MASTER_PORT": str(port), "TORCHELASTIC_RUN_ID": "none"}
    return [({**shared, "RANK": str(rank), "LOCAL_RANK": str(rank % 2)}, below) for rank in ranks]


def mpi(*ranks):
    return [({"OMPI_COMM_WORLD_RANK": str(rank), "OMPI_COMM_WORLD_SIZE": "8"}, ()) for rank in ranks]


def plant(start, tree):
    launcher = start(sys.executable, "-c", TREE, json.dumps(tree))
    launcher.wait_for("up")
    return launcher


@pytest.mark.parametrize(
    "tree",
    [
        pytest.param(torchrun(2, 3, below=[({}, ())]), id="ranks with workers"),
        pytest.param(torchrun(2, 3, below=[({"RANK": "0", "WORLD_SIZE": "1"}, ())]), id="with an engine"),
        pytest.param([({"RANK": "1", "WORLD_SIZE": "4"}, torchrun(2, 3))], id="torchrun in a Kubeflow pod"),
        pytest.param([({"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "4"}, torchrun(2, 3))], id="under srun"),
        pytest.param(mpi(2, 3), id="mpirun"),
        pytest.param(
            [({}, [({"LOCAL_RANK": "1", "NODE_RANK": "1", "WORLD_SIZE": "8"}, ())])], id="Lightning"
        ),
    ],
)
def test_the_same_ranks_are_found_from_every_process_of_the_job(start, tree):
    launcher = plant(start, tree)
    for process in (launcher, *launcher.descendants()):
        assert [(each.rank, each.world_size) for each in jobs.choose(process.pid).ranks] == [(2, 8), (3, 8)]


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ([], "you have no distributed job on this host\n"),
        (torchrun(0, 1) + torchrun(0, port=29501), "there are 2 jobs; give the process id of one of these:"),
    ],
)
def test_with_no_job_or_several_it_says_so_and_lists_them(start, tree, message):
    need(not why_no_namespaces(), why_no_namespaces())
    script = f"{shlex.join([sys.executable, '-c', TREE, json.dumps(tree)])} > up &"
    script = f"mkfifo up; {script} read line < up; {shlex.join(RANKUP)} attach"
    attach = start("unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", script)
    assert attach.wait() == 2
    assert message in attach.stderr
    assert (": 2 ranks, " in attach.stderr and ": 1 rank, " in attach.stderr) == bool(tree)


def test_a_process_that_is_no_job_is_refused(start):
    idle = plant(start, [])
    for pid, message in ((idle.pid, "is no rank of a distributed job"), (1 << 40, "there is no process")):
        attach = start(*RANKUP, "attach", pid)
        assert attach.wait() == 2
        assert message in attach.stderr


@pytest.mark.parametrize(
    "confined",
    [(sys.executable, "-c", WITHOUT_PTRACE), ("setpriv", "--bounding-set=-all")],
    ids=["memory", "all"],
)
def test_where_ptrace_is_refused_it_says_what_to_do(start, confined):
    need(not why_no_namespaces(), why_no_namespaces())
    (rank,) = plant(start, torchrun(0)).descendants()
    attach = start(*confined, *RANKUP, "attach", rank.pid)
    assert attach.wait() == 2, attach.output
    assert f"-m rankup attach {rank.pid}" in attach.stderr
    assert "kernel.yama.ptrace_scope=0" in attach.stderr


def test_without_py_spy_it_says_how_to_install_it(start, monkeypatch, tmp_path, capsys):
    from rankup.cli.main import main

    job = plant(start, torchrun(0))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(tmp_path))
    assert main(["attach", str(job.pid)]) == 2
    assert f"{sys.executable} -m pip install py-spy" in capsys.readouterr().err
