"""`rankup status` on an NCCL job, whose ranks wait far from the line that issued the collective."""

import json

import pytest

from tests.support.processes import RANKUP, eventually, free_port


@pytest.mark.gpu
@pytest.mark.one_torch
def test_who_waits_for_whom_and_then_the_rate(runs, start, node, jobs, tmp_path):
    options = ("--no-check", "--stall-after=2", "--nproc-per-node=2", f"--master-port={free_port()}")
    job = runs.node(*options, jobs / "hangs.py", "cpu_ahead", "steady", host=node)

    def status():
        process = start(*RANKUP, "status", job.pid, "--json", host=node)
        assert process.wait() == 0, process.output
        return json.loads(process.stdout)

    job.wait_for("is in `load_batch`")
    stalled = eventually(lambda: (now := status())["waits"] and now)
    assert [(each["ranks"], each["waits_for"]) for each in stalled["waits"]] == [([0], [1])]
    waiting, late = stalled["ranks"]
    assert (stalled["state"], late["function"], late["waits_in"]) == ("stalled", "load_batch", "")
    assert waiting["waits_in"].startswith("all_reduce #")

    (tmp_path / "cpu_ahead").touch()
    eventually(lambda: (now := status())["state"] == "running" and now["collectives_per_second"])
