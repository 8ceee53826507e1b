"""A slow rank on torch's own NCCL process groups."""

import pytest

from tests.gpu.simulator import Machine
from tests.support.paced_plan import Plan


@pytest.mark.simulated
@pytest.mark.one_torch
def test_a_rank_whose_host_is_late_is_named_alone(runs, make_nodes, tmp_path):
    plan = Plan(shape="blocking", backend="nccl", step=0.2, slow_rank=1, slowness=1)
    job = runs.node("--no-check", "--nproc-per-node=2", *plan.words(), host=make_nodes(Machine(2))[0])
    job.wait_for("rankup: Rank 1 on node0 is slow, which costs the job up to")
    (tmp_path / "stop").touch()
    report = runs.report(job)
    assert (job.wait(), report["status"]) == (0, "ok")
    assert [(each["cause"], each["ranks"]) for each in report["warnings"]] == [("slow-rank", [1])]
    assert "`work`" in report["warnings"][0]["summary"]
    assert "blind spots" not in report["facts"]
