"""The trials, the backend swap and the clean-up, on torch's own NCCL process groups."""

import json

import pytest

from rankup.inprocess import swap
from tests.gpu.simulator import Machine
from tests.support.processes import eventually, free_port


def segments(node):
    return {name for name in node.sh("ls /dev/shm").split() if name.startswith("nccl-")}


@pytest.mark.gpu
def test_trials_forked_from_one_import_pass_and_leave_nothing(node, start):
    before = segments(node)
    check = start(
        node.python, "-m", "rankup", "check", "--json", f"--nproc-per-node={min(node.gpus, 2)}", host=node
    )
    assert check.wait() == 0, check.output
    rows = {row["name"]: row["outcome"] for row in json.loads(check.stdout)["checks"]}
    assert (rows["all-reduce on NCCL"], rows["all-reduce on Gloo"]) == ("ok", "ok")
    assert segments(node) <= before


@pytest.mark.gpu
def test_the_swap_reaches_every_nccl_group(node, runs, jobs):
    flags = ("--no-check", "--backend=rankup", "--nproc-per-node=2", f"--master-port={free_port()}")
    job = runs.node(*flags, jobs / "many_groups.py", "nccl", host=node)
    assert (job.wait(), job.stdout) == (0, "backends rankup\n" * 2), job.output
    assert "blind spots" not in runs.report(job)["facts"]


@pytest.mark.gpu
@pytest.mark.one_torch
def test_a_mixed_group_keeps_nccl_when_only_gloo_is_replaced(node, runs, jobs):
    # As the preflight sets them when Gloo fails.
    env = {swap.BACKEND_VARIABLE: "rankup", swap.REPLACES_VARIABLE: "gloo"}
    flags = ("--no-check", "--nproc-per-node=2", f"--master-port={free_port()}")
    job = runs.node(*flags, jobs / "many_groups.py", "cpu:gloo,cuda:nccl", host=node, env=env)
    assert job.wait() == 0, job.output
    cpu = "gloo" if "keeps both" in job.stderr else "rankup"
    assert job.stdout.count(f"backends cpu:{cpu},cuda:nccl\n") == 2


@pytest.mark.simulated
@pytest.mark.one_torch
def test_an_ended_job_leaves_no_segment_and_its_script_gets_the_log_it_asked_for(make_nodes, runs, jobs):
    (node,) = make_nodes(Machine(2))
    job = runs.node("--no-check", "--nproc-per-node=2", jobs / "unanswered_receive.py", host=node)
    job.wait_for("summed 2.0", times=2)
    eventually(lambda: segments(node), "NCCL's segment")
    job.popen.terminate()
    assert (job.wait(), segments(node)) == (143, set())
    assert "Init COMPLETE" in job.stdout


@pytest.mark.simulated
@pytest.mark.one_torch
@pytest.mark.slow
def test_the_second_launch_takes_the_repair_without_a_search(make_nodes, runs):
    (node,) = make_nodes(Machine(2, corrupting=[(0, 1)]))
    command = ("--backend=nccl", "--nproc-per-node=2", "--", "python", "-c", "import os; print(os.environ)")
    for searches in (True, False):
        job = runs.node(*command, host=node)
        assert (runs.report(job)["status"], runs.report(job)["cause"]) == ("repaired", "data-corruption")
        assert "'NCCL_P2P_DISABLE': '1'" in job.stdout
        assert ("looking for a repair" in job.stderr) == searches
    assert segments(node) == set()


@pytest.mark.simulated
@pytest.mark.one_torch
def test_torch_counts_the_gpus_when_nvml_is_broken(make_nodes, start):
    (node,) = make_nodes(Machine(3, nvml_mismatch=True))
    check = start(node.python, "-m", "rankup", "check", "--json", "--no-torch", host=node)
    check.wait()
    report = json.loads(check.stdout)
    assert report["facts"]["ranks"] == "3"
    assert not any(".." in each["summary"] for each in report["warnings"] + report["findings"])


@pytest.mark.simulated
@pytest.mark.one_torch
@pytest.mark.slow
def test_a_hung_trial_shows_its_transport_and_that_set_up_ended(make_nodes, start):
    (node,) = make_nodes(Machine(2, swallowing=[(0, 1)]))
    # The usual deadline would only make the test longer.
    impatient = "from rankup.preflight import trial; trial.PATIENCE['collective'] = 10"
    script = f"import rankup; {impatient}; found = rankup.check(backend='nccl').findings[0]"
    script += "; print(*(line.text for line in found.evidence))"
    check = start(node.python, "-c", script, host=node)
    assert check.wait() == 0, check.output
    assert "via P2P/CUMEM" in check.stdout
    assert "Init COMPLETE" in check.stdout
    assert segments(node) == set()
