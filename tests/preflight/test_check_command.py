"""`rankup check` and `check()` on this machine."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from rankup.errors import UsageError
from rankup.preflight import check
from tests.host.test_choice import library
from tests.support.processes import RANKUP, free_port


def test_check_in_a_notebook_imports_no_torch_and_changes_nothing(start, tmp_path):
    script = """
import os, sys
from rankup.preflight import check
before = dict(os.environ)
report = check()
print(report.status, report.cause, report.facts["ranks"], dict(os.environ) == before, "torch" in sys.modules)
print(report.findings[0].remedies[0].command, report.findings[0].remedies[0].verified)
"""
    env = {"GLOO_SOCKET_IFNAME": "ens5", "CUDA_VISIBLE_DEVICES": "", "TMPDIR": str(tmp_path)}
    process = start(sys.executable, "-c", script, env=env)
    assert process.wait() == 0, process.output
    assert process.stdout.splitlines() == [
        "failed wrong-interface 2 True False",
        "unset GLOO_SOCKET_IFNAME True",
    ]
    assert not list(tmp_path.glob("rankup-*"))


def test_json_has_the_rows_and_keeps_unknown_variables_out(start):
    env = {"NCCL_DEBUG": "DEBUG", "NCCL_LICENSE_TOKEN": "hunter2"}
    process = start(*RANKUP, "check", "--json", "--backend", "rankup", "--nproc-per-node", 3, env=env)
    assert process.wait() == 0, process.output
    report = json.loads(process.stdout)
    assert (report["status"], report["measurements"][0]["backend"]) == ("ok", "rankup")
    assert "NCCL_DEBUG='DEBUG' is not one of" in report["warnings"][0]["summary"]
    assert "hunter2" not in process.output


def test_nccl_without_a_gpu_fails_on_what_is_missing_first(start):
    process = start(*RANKUP, "check", "--json", "--backend", "nccl", env={"CUDA_VISIBLE_DEVICES": ""})
    assert process.wait() == 1, process.output
    report = json.loads(process.stdout)
    assert report["cause"] == ("invalid-device" if "NCCL" in report["hosts"][0]["facts"] else "launch-config")


@pytest.mark.integration
@pytest.mark.parametrize("release", ["old", "new"])
def test_without_torch_the_real_library_and_its_log_are_collected(make_hosts, start, release):
    path, (host,) = library(release), make_hosts(1)
    command = (*RANKUP, "check", "--json", "--no-torch", "--backend", "nccl")
    process = start(
        *command, host=host, env={"LD_LIBRARY_PATH": str(path.parent), "CUDA_VISIBLE_DEVICES": ""}
    )
    assert process.wait() == 1, process.output
    report = json.loads(process.stdout)
    assert report["hosts"][0]["facts"]["libnccl"] == str(path.resolve())
    assert report["hosts"][0]["facts"]["NCCL"].startswith("2.18.1" if release == "old" else "2.")
    assert "fails even with one rank" in report["findings"][0]["summary"]
    assert any("NCCL WARN" in line["text"] for line in report["findings"][0]["evidence"])


@pytest.mark.integration
@pytest.mark.parametrize("preloaded", [None, "old"])
def test_the_libnccl_that_gets_the_calls_is_the_one_reported(start, preloaded):
    script = "import ctypes, sys; from rankup.probe.probe import loaded_nccl\n"
    script += "ctypes.CDLL(sys.argv[1]); print(loaded_nccl())"
    env = {"LD_PRELOAD": str(library(preloaded))} if preloaded else {}
    process = start(sys.executable, "-c", script, library("new"), env=env)
    assert process.wait() == 0, process.output
    assert process.stdout.strip() == str(library(preloaded or "new").resolve())


@pytest.mark.parametrize(
    "arguments",
    [("--min-busbw", "nan"), ("--min-busbw", "0"), ("--backend", "mpi"), ("--nproc-per-node", "0")],
)
def test_a_wrong_call_exits_with_2(start, arguments):
    process = start(*RANKUP, "check", *arguments)
    assert (process.wait(), process.stdout) == (2, "")
    assert "Traceback" not in process.stderr


def test_the_function_spans_nodes_and_gives_each_the_same_report():
    port = free_port()
    with ThreadPoolExecutor() as pool:
        one, other = pool.map(
            lambda rank: check(
                3, nnodes=2, node_rank=rank, master_port=port, backend="gloo", probe_torch=False
            ),
            (0, 1),
        )
    assert one == other
    assert (one.status, one.facts["ranks"], len(one.hosts)) == ("ok", "6", 2)


def test_the_function_refuses_a_backend_that_it_cannot_probe():
    with pytest.raises(UsageError, match="nccl, gloo or rankup"):
        check(backend="mpi")
