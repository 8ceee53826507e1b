"""The cases that take too long for CI. They need root, and peft: pytest tests/checkpoints/matrix.py"""

import os
import signal
import time

import pytest

from tests.checkpoints.support import JOBS, PATIENCE, undisturbed, weights, without_rankup

pytestmark = pytest.mark.timeout(1800)
HANGS = "--stall-after=3 --kill-after=20"
LOOP = ("loop.py",)


@pytest.mark.parametrize(
    "options", [("--lora", "--accumulate=2", "--keep=1"), ("--asks",)], ids=["lora", "plain"]
)
def test_trainer_outlives_a_crash_a_hang_a_kill_in_a_save_a_lost_node_and_a_preemption(
    jobs, runs, make_hosts, tmp_path, options
):
    job, hosts = ("with_trainer.py", *options), make_hosts(3)
    faults = "kill:0:6:update hang:1:10:forward kill:0:12:optimizer.pt pause:1:15:forward term:1:19:forward"
    flags, env = ("--no-check", "--jit-checkpoint", *HANGS.split()), {"FAULTS": faults}
    words = (*flags, JOBS / job[0], *options)
    (tmp_path / "pause").touch()
    nodes = runs.on_hosts(hosts[:2], *words, env=env)
    spare = runs.node("--nnodes=2", "--master-addr=node0", "--spare", *words, host=hosts[2], env=env)
    while "fault pause" not in nodes[1].stdout:
        assert nodes[1].popen.poll() is None, nodes[0].output
        time.sleep(0.2)
    hosts[1].lose_power()
    (tmp_path / "pause").unlink()
    assert [each.wait(2 * PATIENCE) for each in (nodes[0], spare)] == [75, 75], nodes[0].output
    assert jobs.steps(nodes[0]) == [(0, 0), (6, 0), (9, 0), (12, 0), (14, None)], nodes[0].output
    again = runs.on_hosts([hosts[0], hosts[2]], *words, env=env)
    assert [each.wait(PATIENCE) for each in again] == [0, 0], again[0].output
    assert jobs.steps(again[0]) == [(19, 0)]
    assert weights(again[0].stdout) == undisturbed(*job)


def test_a_node_that_cannot_see_the_checkpoint_is_named(jobs, runs, make_hosts, tmp_path):
    hosts = make_hosts(2)
    (tmp_path / "out").mkdir()
    hosts[1].sh(f"mount -t tmpfs none {tmp_path}/out")
    words = ("--no-check", "--recover", JOBS / "with_trainer.py")
    nodes = runs.on_hosts(hosts, *words, env={"FAULTS": "kill:1:6:forward"})
    assert nodes[0].wait(PATIENCE) == 1, nodes[0].output
    assert jobs.report(nodes[0])["cause"] == "checkpoint-damaged"
    assert "node1 cannot see" in nodes[0].stderr
    assert (tmp_path / "out/checkpoint-4/trainer_state.json").exists()


def test_a_rescue_onto_a_full_disk_leaves_the_last_checkpoint_whole(jobs, runs, make_hosts, tmp_path):
    (host,), job = make_hosts(1), ("with_trainer.py",)
    (tmp_path / "pause").touch()
    host.sh(f"mkdir {tmp_path}/out && mount -t tmpfs -o size=2m none {tmp_path}/out")
    words = ("--no-check", "--jit-checkpoint", "--nproc-per-node=2", JOBS / job[0])
    node = runs.node(*words, host=host, env={"FAULTS": "pause:1:7:forward kill:1:7:backward"})
    node.wait_for("fault pause")
    host.sh(f"cat /dev/zero > {tmp_path}/out/filler || true")
    (tmp_path / "pause").unlink()
    node.wait_for("has not saved its state")
    host.sh(f"rm {tmp_path}/out/filler")
    assert node.wait(PATIENCE) == 0, node.output
    assert "No space left on device" in node.stderr
    assert (jobs.steps(node), weights(node.stdout)) == ([(0, 2), (4, 0)], undisturbed(*job))


@pytest.mark.parametrize(
    ("flags", "fault", "step"),
    [
        ("--recover", "kill:0:20:save", 15),
        (f"--jit-checkpoint {HANGS}", "hang:1:14:forward", 13),
        ("--jit-checkpoint", "term:1:14:forward", 14),
    ],
    ids=["kill in a save", "hang", "signal"],
)
def test_lightning_ends_as_its_own_resume_from_that_step_would(jobs, tmp_path, flags, fault, step):
    job = ("with_lightning.py",)
    if "term" in fault:
        jobs.run(flags, job, fault, status=75)
    node = jobs.run(flags, job, fault)
    assert jobs.steps(node)[-1] == (step, 0), node.output
    (tmp_path / "plain").mkdir()
    without_rankup(tmp_path / "plain", *job, f"--every={step}")
    assert weights(node.stdout) == without_rankup(tmp_path / "plain", *job, f"--resume=own/step={step}.ckpt")


@pytest.mark.parametrize(
    ("library", "file", "torn"),
    [
        ("accelerate", "random_states_1.pkl", "out/checkpoints.torn/*/checkpoint_1"),
        ("deepspeed", "zero_pp_rank_1_mp_rank_00_optim_states.pt", "out/.torn/*/global_step20"),
    ],
)
def test_a_script_that_loads_by_itself_finds_no_torn_checkpoint(jobs, tmp_path, library, file, torn):
    job = ("self_loading.py", library)
    node = jobs.run("--recover", job, f"kill:1:20:{file}")
    assert list(tmp_path.glob(torn)), node.output
    assert (jobs.steps(node)[1][0], weights(node.stdout)) == (10, undisturbed(*job))


def test_weights_alone_are_reported_and_the_job_goes_on(jobs):
    node = jobs.run("--recover", (*LOOP, "--loads=weights"), "kill:1:24:forward")
    assert "resumes at step 20 with the weights alone" in node.stderr


def test_max_restarts_alone_changes_no_framework(jobs, tmp_path):
    node = jobs.run("--max-restarts=1", ("with_trainer.py",), "kill:1:6:forward")
    assert jobs.steps(node) == [(0, 5), (0, 0)]
    assert "although the job has saved" in node.stderr
    assert "_rankup" not in os.listdir(tmp_path / "out")


def test_the_scripts_own_handler_stays_in_charge(jobs, runs):
    words = ("--no-check", "--jit-checkpoint", "--standalone", "--nproc-per-node=2", JOBS / "loop.py")
    node = runs.node(*words, "--own-handler", "--pace=1", env={"TIMES": "1"})
    node.wait_for("step 2 at")
    os.kill(node.pid, signal.SIGTERM)
    assert node.wait() == 75
    assert ("saved by the script's handler" in node.stdout, "Saved with" in node.stderr) == (True, False)


def test_a_survivor_that_dies_in_its_rescue_leaves_the_last_checkpoint_whole(jobs):
    node = jobs.run("--jit-checkpoint", LOOP, "kill:1:14:forward kill:0:13:save")
    assert (jobs.steps(node), weights(node.stdout)) == ([(0, 3), (10, 0)], undisturbed(*LOOP))
    assert "it died or was stopped first" in node.stderr
