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
        "other.py": runs.node(*spare, "other.py"),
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
