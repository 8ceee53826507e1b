"""Hand-written loops, with real ranks."""

import pytest
import torch

from tests.checkpoints.support import undisturbed, weights

LOOP = ("loop.py",)


def test_a_restart_that_would_train_from_nothing_stops_before_it_overwrites_anything(jobs, tmp_path):
    node = jobs.run("--recover", (*LOOP, "--loads=nothing", "--own-handler"), "kill:1:24:forward", status=1)
    finding = jobs.report(node)["findings"][0]
    assert finding["cause"] == "not-resumed"
    assert "optimizer.load_state_dict" in finding["remedies"][0]["summary"]
    assert torch.load(tmp_path / "last.pt")["step"] >= 20


def test_rank_0_saves_the_last_step_after_a_crash_and_all_save_on_a_signal(jobs):
    job, faults = (*LOOP, "--workers=1"), "kill:1:14:backward preempt:1:23:forward"
    first = jobs.run("--jit-checkpoint", job, faults, status=75)
    assert jobs.steps(first) == [(0, 0), (13, None)], first.output
    assert jobs.report(first)["requeue"]
    assert "Saved with save(23) on the signal" in first.stderr
    assert weights(jobs.run("--jit-checkpoint", job).stdout) == undisturbed(*LOOP)


@pytest.mark.slow
def test_a_checkpoint_that_was_torn_in_place_stops_the_job_by_name(jobs):
    node = jobs.run("--recover", (*LOOP, "--in-place"), "kill:0:20:save", status=1)
    assert [each["cause"] for each in jobs.report(node)["attempts"]] == ["job-killed", "checkpoint-damaged"]


@pytest.mark.slow
def test_sharded_state_is_saved_on_a_signal_but_never_rescued_and_a_torn_save_is_set_aside(jobs, tmp_path):
    faults = "kill:1:20:save term:1:25:forward"
    first = jobs.run("--jit-checkpoint", ("sharded.py",), faults, status=75)
    assert jobs.steps(first) == [(0, 10), (10, None)], first.output
    assert "Rank 0 has not saved its state: the state is sharded" in first.stderr
    assert [each.name for each in tmp_path.glob("out.torn/*/*")] == ["step-20"]
    second = jobs.run("--jit-checkpoint", ("sharded.py",))
    assert jobs.steps(second) == [(25, 0)]
    assert weights(second.stdout) == undisturbed("sharded.py")
