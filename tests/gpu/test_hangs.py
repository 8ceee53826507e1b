"""Hang detection on torch's own NCCL process groups."""

import re

import pytest

from tests.gpu.simulator import Machine
from tests.support.processes import eventually, free_port

# Each scenario of jobs/hangs.py in which rank 1 is late, and what rank 0 then waits in.
LATE = {
    "first_collective": r"all_reduce #1|the set-up of the communicator",
    "ddp_set_up": r"all_gather #1 of group|the set-up of the communicator of group",
    "ddp": r"all_reduce #\d+",
    "in_a_batch": r"send to rank 1 and recv from rank 1",
    "after_a_batch": r"all_reduce #\d+",
    "first_send": r"recv from rank 1",
    "uneven_gather": r"all_gather #\d+",
    "cpu_ahead": r"all_reduce #\d+",
    "several_groups": r"all_reduce #3 of group tp",
}
NAMED = re.compile(r"Rank 1 holds up the job\. Rank 0 waits in (.*) at \S+; rank 1 on \S+ is in `load_batch`")


def start_job(runs, node, jobs, *words, **options):
    *flags, scenarios = words
    place = ("--no-check", "--nproc-per-node=2", f"--master-port={free_port()}")
    return runs.node(*place, *flags, jobs / "hangs.py", *scenarios, host=node, **options)


@pytest.mark.gpu
def test_a_late_rank_is_named_alone_and_the_job_finishes_untouched(runs, node, jobs, tmp_path):
    job = start_job(runs, node, jobs, "--stall-after=2", LATE)
    for done, (scenario, call) in enumerate(LATE.items()):
        eventually(lambda done=done: len(NAMED.findall(job.stderr)) > done or job.popen.poll() is not None)
        assert re.match(call, "".join(NAMED.findall(job.stderr)[done:])), job.output
        (tmp_path / scenario).touch()
    assert job.wait() == 0, job.output
    assert job.stdout.count("has finished") == 2
    report = runs.report(job)
    assert report["status"] == "ok"
    assert "blind spots" not in report["facts"]
    assert "collective-mismatch" not in [warning["cause"] for warning in report["warnings"]]


@pytest.mark.gpu
def test_unequal_shards_are_a_mismatch_that_needs_no_stall_after(runs, node, jobs):
    job = start_job(runs, node, jobs, "--stall-after=3600", ["unequal_gather"])
    # Whether the job is ended too depends on NCCL, which may let the rank with the smaller shard go on.
    job.wait_for("The ranks disagree on collective #3")
    for rank, count in enumerate((4, 6)):
        assert re.search(rf"rank {rank} on \S+ called all_gather_into_tensor of {count} float", job.stderr)
    job.popen.terminate()
    report = runs.report(job)
    assert "collective-mismatch" in [each["cause"] for each in report["findings"] + report["warnings"]]


@pytest.mark.gpu
@pytest.mark.one_torch
def test_a_recorder_that_is_off_is_said_once_and_lowers_the_confidence(runs, node, jobs, tmp_path):
    # RAS would stand in for the recorder.
    env = {"TORCH_FR_BUFFER_SIZE": "0", "NCCL_RAS_ENABLE": "0"}
    job = start_job(runs, node, jobs, "--stall-after=2", ["after_a_batch"], env=env)
    job.wait_for("is in `load_batch`")
    (tmp_path / "after_a_batch").touch()
    report = runs.report(job)
    assert report["status"] == "ok"
    assert job.stderr.count("cannot be read: its buffer size is set to 0") == 1
    assert {each["confidence"] for each in report["warnings"] if "load_batch" in each["summary"]} == {
        "possible"
    }


@pytest.mark.simulated
def test_a_gpu_that_stops_is_named(runs, make_nodes, jobs):
    (node,) = make_nodes(Machine(2))
    job = start_job(runs, node, jobs, "--stall-after=3", ["steady"])
    job.wait_for("is training", times=2)
    node.stop_gpu(1, after_sending=True)
    job.wait_for("the GPU has stopped")
    assert re.search(r"Rank 1 holds up the job\. Rank 1 on \S+ has not finished all_reduce #\d+", job.stderr)
    assert job.popen.poll() is None
