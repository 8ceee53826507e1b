"""`rankup attach` on NCCL jobs under plain torchrun."""

import pytest

from rankup.attach.jobs import has_loaded
from tests.support.attaching import attach, attach_once_stalled
from tests.support.processes import eventually, free_port


@pytest.mark.gpu
@pytest.mark.one_torch
def test_a_late_rank_is_named_and_the_job_goes_on_to_make_progress(start, node, jobs, tmp_path):
    late = ("ddp", "cpu_ahead")
    torchrun = (
        node.python,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        f"--master-port={free_port()}",
    )
    job = start(*torchrun, jobs / "hangs.py", *late, "steady", host=node)
    eventually(lambda: sum(has_loaded(each, b"libtorch") for each in job.descendants()) >= 2)
    for scenario in late:

        def in_scenario(scenario=scenario):
            report = attach_once_stalled(start, job)
            frames = [frame for stack in report["stacks"] for frame in stack["frames"]]
            return report if sum(frame.startswith("load_batch") for frame in frames) else None

        finding = eventually(in_scenario)["findings"][0]
        assert (finding["cause"], finding["ranks"]) == ("rank-stalled", [1]), finding
        assert "is in `load_batch`" in finding["summary"]
        (tmp_path / scenario).touch()
    job.wait_for("is training", times=2)
    assert attach(start, job)["status"] == "ok"
