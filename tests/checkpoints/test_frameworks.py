"""Unmodified scripts of Trainer and Lightning. matrix.py has the other cases, which take too long for CI."""

import pytest
import torch

from tests.checkpoints.support import undisturbed, weights, without_rankup
from tests.integration.outcomes import need_package

pytestmark = [pytest.mark.integration, pytest.mark.timeout(900)]
TRAINER = ("with_trainer.py", "--keep=1", "--accumulate=2", "--evaluate=6")


def test_trainer_resumes_unasked_from_the_newest_whole_checkpoint(jobs, tmp_path):
    need_package("transformers")
    node = jobs.run("--recover", TRAINER, "kill:1:12:rng_state_1.pth kill:0:22:end")
    assert jobs.steps(node)[:2] == [(0, 4), (8, None)], node.output
    assert weights(node.stdout) == undisturbed(*TRAINER)
    assert [each.name for each in tmp_path.glob("out/_rankup/*/*/*")] == ["checkpoint-12"]


def test_trainer_loses_no_step_when_rank_0_dies_or_the_job_is_preempted(jobs, tmp_path):
    need_package("transformers")
    first = jobs.run("--jit-checkpoint", TRAINER, "kill:0:8:backward preempt:1:17:forward", status=75)
    assert jobs.steps(first) == [(0, 0), (7, None)], first.output
    second = jobs.run("--jit-checkpoint", TRAINER)
    assert jobs.steps(second) == [(17, 0)], second.output
    assert weights(second.stdout) == undisturbed(*TRAINER)
    assert [each.name for each in tmp_path.glob("out/*")] == ["checkpoint-22"]


def test_a_survivor_writes_what_lightning_would_have_and_the_job_resumes_from_it(jobs, tmp_path):
    need_package("lightning")
    node = jobs.run("--jit-checkpoint", ("with_lightning.py",), "kill:0:14:forward")
    assert jobs.steps(node) == [(0, 0), (13, 0)], node.output
    without_rankup(tmp_path, "with_lightning.py", "--every=13")
    ours, own = (torch.load(next(tmp_path.glob(f"**/{name}=13.ckpt"))) for name in ("rankup-step", "step"))
    for key in ("epoch", "global_step", "loops", "lr_schedulers"):
        assert ours[key] == own[key]
    torch.testing.assert_close(ours["state_dict"], own["state_dict"], rtol=0, atol=0)
    states = (each["optimizer_states"][0]["state"] for each in (ours, own))
    torch.testing.assert_close(*states, rtol=0, atol=0)
