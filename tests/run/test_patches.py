"""What rankup changes inside a job: in any Python, with the right backend, and aloud if it cannot."""

import ast
import os
import re
import sys
import textwrap
from pathlib import Path

import pytest

from rankup.agent import patching
from rankup.inprocess import libraries, patches, swap
from tests.preflight import faults
from tests.support.processes import free_port

SITE = Path(patching.python_path(None))
MIXED = {"cpu": "gloo", "cuda": "nccl"}


@pytest.mark.parametrize(
    ("asked", "replaces", "backend"),
    [
        ({"": "nccl"}, {"nccl"}, "rankup"),
        ({"": "nccl2"}, {"nccl"}, "rankup"),
        ({"cuda": "nccl-lazy"}, {"nccl"}, "rankup"),
        ({"": "gloo"}, {"nccl"}, ""),
        ({"": "nccl2"}, {"gloo"}, ""),
        (MIXED, {"gloo"}, "cpu:rankup,cuda:nccl"),
        ({"cpu": "gloo", "cuda": "nccl2"}, {"gloo"}, "cpu:rankup,cuda:nccl2"),
        (MIXED, {"nccl"}, "rankup"),
        (MIXED, {"gloo", "nccl"}, "rankup"),
        (MIXED, set(), "rankup"),
        ({"": "mpi"}, set(), ""),
        ({"": "fake"}, set(), ""),
    ],
)
def test_a_working_nccl_is_never_replaced(asked, replaces, backend):
    assert swap.choose(asked, "rankup", replaces) == backend


@pytest.mark.parametrize(
    ("asked", "probed"),
    [("nccl2", "nccl"), ("cpu:gloo,cuda:NCCL", "nccl"), ("cpu:gloo", "gloo"), ("mpi", "mpi")],
)
def test_every_name_of_a_backend_gets_its_trial(asked, probed):
    assert patching.backend_to_probe(asked) == probed


GROUPS = """
import torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

dist.init_process_group()
groups = [dist.group.WORLD, dist.new_group(), init_device_mesh("cpu", (1, 2)).get_group(1)]
if hasattr(dist, "split_group"):
    groups.append(dist.split_group(split_ranks=[[0, 1]]))
    alone = dist.split_group(split_ranks=[[1]])
    assert (alone not in (None, dist.GroupMember.NON_GROUP_MEMBER)) == (dist.get_rank() == 1)
for group in groups:
    value = torch.ones(1)
    dist.all_reduce(value, group=group)
    assert (dist.get_backend(group), value.item()) == ("rankup", 2)
dist.destroy_process_group()
"""


def test_the_swap_reaches_every_way_to_make_a_group(runs, tmp_path):
    asks_for_nccl = re.sub(r"(init_process|new)_group\(\)", r"\1_group(backend='nccl')", GROUPS)
    (tmp_path / "job.py").write_text(asks_for_nccl)
    node = runs.node("--no-check", "--backend=rankup", "--nproc-per-node=2", "job.py")
    assert node.wait() == 0, node.output


def test_a_script_that_names_no_backend_is_repaired_too(make_hosts, runs, tmp_path):
    (tmp_path / "job.py").write_text(GROUPS)
    hosts = make_hosts(2)
    faults.only_the_master_port_open(hosts)
    for node in runs.on_hosts(hosts, f"--master-port={faults.MASTER_PORT}", "job.py"):
        assert (node.wait(), runs.report(node)["status"]) == (0, "repaired"), node.output


@pytest.mark.slow
def test_our_backend_has_its_relay_without_a_preflight(make_hosts, runs, tmp_path):
    (tmp_path / "job.py").write_text(GROUPS)
    hosts = make_hosts(2)
    faults.only_the_master_port_open(hosts)
    flags = ("--no-check", "--backend=rankup", f"--master-port={faults.MASTER_PORT}")
    for node in runs.on_hosts(hosts, *flags, "job.py"):
        assert node.wait() == 0, node.output


@pytest.mark.slow
def test_a_swap_that_cannot_reach_the_script_is_not_announced(make_hosts, runs):
    hosts = make_hosts(2)
    faults.only_the_master_port_open(hosts)
    job = (f"--master-port={faults.MASTER_PORT}", "--", sys.executable, "-I", "-c", "")
    for node in runs.on_hosts(hosts, *job):
        assert (runs.report(node)["status"], runs.report(node)["cause"]) == ("failed", "peer-unreachable")
        assert "repaired" not in node.stderr
    assert any("cannot replace" in check["detail"] for check in runs.report(node)["checks"])


def test_a_patch_that_does_not_fit_is_said_once_and_its_repair_is_withdrawn(runs, tmp_path, hold_port):
    # A release of torch in which the function that rankup wraps has another name.
    (tmp_path / "torch/distributed").mkdir(parents=True)
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/distributed/rendezvous.py").write_text("def make_store(host, port): ...")
    hold_port(None, port := free_port())
    script = f"{sys.executable} -c 'import torch.distributed.rendezvous'"
    node = runs.node("--no-check", f"--master-port={port}", "--", "sh", "-ec", f"{script}; {script}")
    report = runs.report(node)
    assert (node.wait(), node.stderr.count("cannot move the store")) == (0, 1)
    assert (report["status"], report["warnings"][0]["cause"]) == ("ok", "port-in-use")
    assert not any(remedy["applied"] for remedy in report["warnings"][0]["remedies"])


def test_every_function_that_patches_a_library_is_a_row_of_the_table():
    helpers = {"report_error", "meet_satellite"}
    written = {
        node.name
        for path in Path(libraries.__file__).parent.glob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
    }
    assert {patch.key for patch in patches.PATCHES} == written - helpers


def test_sitecustomize_needs_no_newer_syntax_than_python_2_has():
    tree = ast.parse((SITE / "sitecustomize.py").read_text(), feature_version=(3, 4))
    assert not any(
        isinstance(node, ast.JoinedStr) or getattr(node, "returns", None) or getattr(node, "annotation", None)
        for node in ast.walk(tree)
    )


def test_a_python_that_is_too_old_to_watch_runs_silently_with_the_users_sitecustomize(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    script = textwrap.dedent("""
        import sys
        sys.version_info = (3, 6, 15)
        import sitecustomize
        print("_rankup_inprocess" in sys.modules)
        """)
    env = {"PYTHONPATH": os.pathsep.join([str(SITE), str(tmp_path)])}
    process = start(sys.executable, "-S", "-c", script, env=env, cwd="/")
    assert (process.wait(), process.output) == (0, "mine\nFalse\n")
