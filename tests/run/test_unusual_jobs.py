"""Healthy jobs that look like trouble: rankup may speak, and they finish untouched."""

import os
import sys
from pathlib import Path

import pytest

from tests.support.needs import needs_gloo_recorder

JOB = Path(__file__).with_name("jobs") / "unusual.py"
ONE_RANK = ("--no-check", "--stall-after=1", JOB)
TWO_RANKS = ("--nproc-per-node=2", *ONE_RANK)


def assert_outlasts_the_monitoring(runs, node, release):
    with pytest.raises(AssertionError, match="still running"):
        node.wait(4)
    release()
    assert (node.wait(), runs.report(node)["status"]) == (0, "ok"), node.output


@needs_gloo_recorder
@pytest.mark.parametrize(
    ("case", "said"),
    [
        ("unpickles_slowly", "Rank 0 holds up the job"),
        ("saves_in_a_thread", "wait for each other"),
        ("trains_in_a_thread", "is in `hold`"),
        ("loads_in_workers", "which is in `hold`, unusual.py"),
        ("one_group_stays_busy", "Rank 1 holds up the job. Rank 0 waits in all_reduce #2 at"),
    ],
)
def test_a_job_that_stands_still_is_described_and_goes_on(runs, tmp_path, case, said):
    node = runs.node(*TWO_RANKS, case)
    node.wait_for(said)
    assert_outlasts_the_monitoring(runs, node, (tmp_path / "go").touch)


@needs_gloo_recorder
def test_a_rank_whose_function_has_returned_may_still_have_a_thread_at_work(runs, tmp_path):
    node = runs.node("--no-check", "--stall-after=1", "--", sys.executable, JOB, "outlives_its_function")
    node.wait_for("is in `hold`")
    assert_outlasts_the_monitoring(runs, node, (tmp_path / "go").touch)


def test_a_descriptor_that_the_job_has_closed_is_never_written_to(runs, tmp_path):
    node = runs.node(*ONE_RANK, "closes_descriptors")
    node.wait_for("is in `hold`")
    assert_outlasts_the_monitoring(runs, node, (tmp_path / "go").touch)


@pytest.mark.parametrize(
    ("case", "said"),
    [
        ("resets_signals", "does not answer"),
        ("handles_signals", "does not answer"),
        ("keeps_signals", "is in `hold_the_interpreter`"),
    ],
)
def test_the_signal_that_asks_for_a_stack_is_sent_only_while_it_is_ours(runs, tmp_path, case, said):
    # Where py-spy fails, only the signal is left.
    (tmp_path / "py-spy").symlink_to("/bin/false")
    node = runs.node(
        "--stall-after=3", "--no-check", JOB, case, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    )
    node.wait_for(said)
    assert_outlasts_the_monitoring(runs, node, lambda: (tmp_path / "pipe").write_text(""))


@pytest.mark.parametrize("launcher", [(), ("--", sys.executable)])
def test_a_trial_that_the_job_starts_keeps_its_traceback(runs, launcher):
    node = runs.node("--no-check", *launcher, JOB, "reads_a_trial_s_error")
    assert (node.wait(), runs.report(node)["status"]) == (0, "ok"), node.output
