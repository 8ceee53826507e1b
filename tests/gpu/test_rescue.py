"""A survivor's save on NCCL, where the CPU runs ahead of a collective that never ends."""

import pytest

from tests.support.processes import free_port

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.one_torch, pytest.mark.timeout(600)]


def start_job(runs, node, jobs, *flags):
    place = ("--no-check", "--nproc-per-node=2", f"--master-port={free_port()}")
    return runs.node(*place, *flags, jobs / "interrupted_step.py", host=node)


def test_without_the_gate_an_abort_spoils_the_weights(runs, node, jobs, tmp_path):
    (tmp_path / "hang-1").touch()
    job = start_job(runs, node, jobs)
    assert job.wait(300) != 0
    assert "after the abort the weights are spoilt" in job.stdout, job.output


def test_a_rescue_saves_the_last_whole_step_behind_a_stuck_stream_and_after_an_abort(runs, node, jobs):
    job = start_job(runs, node, jobs, "--jit-checkpoint", "--stall-after=3", "--kill-after=20")
    assert job.wait(550) == 0, job.output
    for line in ("step 2 is right", "the weights are intact", "step 4 is right", "the end is right"):
        assert line in job.stdout, job.output
    assert not any(each["steps_lost"] for each in runs.report(job)["attempts"])
