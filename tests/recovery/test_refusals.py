"""Flags that contradict each other, and spares that do not belong to the job."""

import os
import sys

import pytest

from tests.support.processes import RANKUP, free_port

# torchrun's ranks wait until the file `go` is there.
SCRIPT = "import os, time\nprint('ready', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.05)\n"


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--recover --max-restarts=0", "which --max-restarts 0 forbids"),
        ("--recover --nnodes=2 --spare --node-rank=1", "--spare goes in place of --node-rank"),
        ("--nnodes=2 --spare", "--spare needs --recover or --max-restarts"),
        ("--recover --spare", "--spare needs a job of several nodes"),
        ("--recover --nnodes=2 --rdzv-backend=etcd --rdzv-endpoint=localhost", "needs static or c10d"),
        ("--max-restarts=1 -- torchrun --max-restarts=2", "is 1 for rankup and 2 for torchrun"),
    ],
)
def test_flags_that_contradict_each_other(start, tmp_path, flags, said):
    (tmp_path / "train.py").write_text(SCRIPT)
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    node = start(*RANKUP, "run", *flags.split(), "train.py", env={"PATH": path})
    assert (node.wait(), node.stdout) == (2, "")
    assert said in node.stderr


def test_a_spare_with_another_script_token_or_torch_is_refused_by_name(runs, tmp_path):
    flags = ("--recover", "--no-check", "--nnodes=2", f"--master-port={free_port()}")
    (tmp_path / "train.py").write_text(SCRIPT)
    nodes = [runs.node(*flags, f"--node-rank={rank}", "train.py") for rank in (0, 1)]
    nodes[1].wait_for("ready")

    (edited := tmp_path / "edited").mkdir()
    (edited / "train.py").write_text(SCRIPT + "# edited\n")
    (tmp_path / "other.py").write_text(SCRIPT)
    (metadata := tmp_path / "site/torch-1.99.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: torch\nVersion: 1.99\n")
    spare, search_path = (*flags, "--spare"), ":".join([str(metadata.parent), *sys.path])
    refused = {
        "runs another script": runs.node(*spare, "other.py"),
        "its train.py differs": runs.node(*spare, "train.py", cwd=edited),
        "another RANKUP_TOKEN": runs.node(*spare, "train.py", env={"RANKUP_TOKEN": "other"}),
        "torch 1.99": runs.node(*spare, "train.py", env={"PYTHONPATH": search_path}),
    }
    for reason, node in refused.items():
        assert (node.wait(), runs.report(node)["cause"]) == (1, "launch-config"), node.output
        assert reason in node.stderr
    assert "Set the same RANKUP_TOKEN" in refused["another RANKUP_TOKEN"].stderr
    (tmp_path / "go").touch()
    assert [node.wait() for node in nodes] == [0, 0]


def test_a_second_job_on_the_port_is_told_who_has_it_and_runs_by_itself(runs, tmp_path):
    def node(place, name):
        ranks = 'echo "$0 has $NODE_RANK"; until [ -e "go-$0" ]; do sleep 0.05; done'
        return runs.node(*flags, place, "--", "sh", "-c", ranks, name)

    flags = ("--recover", "--no-check", "--nnodes=2", f"--master-port={free_port()}")
    first = [node(f"--node-rank={rank}", "secret-A") for rank in (0, 1)]
    first[1].wait_for("secret-A has 1")
    spare, second_1 = node("--spare", "B"), node("--node-rank=1", "B")
    assert spare.wait() == 1
    second_1.wait_for("this node has other arguments")
    for stranger in (spare, second_1):
        assert f"pid {first[0].pid} of user" in stranger.stderr
        assert "secret-A" not in stranger.output
    second_0 = node("--node-rank=0", "B")
    second_1.wait_for("B has 1")
    (tmp_path / "go-B").touch()
    (tmp_path / "go-secret-A").touch()
    assert [each.wait() for each in (*first, second_0, second_1)] == [0] * 4
    assert (runs.report(first[0])["status"], runs.report(second_0)["cause"]) == ("ok", "port-in-use")


def test_a_wrong_token_gets_its_advice_on_both_nodes(runs):
    flags = ("--no-check", "--nnodes=2", f"--master-port={free_port()}")
    stranger = runs.node(*flags, "--node-rank=1", "--", "true", env={"RANKUP_TOKEN": "other"})
    stranger.wait_for("waiting for node 0")
    node_0 = runs.node(*flags, "--join-timeout=5", "--", "true")
    (remedy,) = runs.report(node_0)["findings"][0]["remedies"]
    assert remedy["summary"] == "Set the same RANKUP_TOKEN on every node."
    assert remedy["summary"] in stranger.stderr
