"""Which checkpoint a job takes, on real files."""

import asyncio
import os
import shutil

import pytest

from rankup.agent import checkpoint_files
from rankup.inprocess import ledger
from rankup.inprocess.ledger import Job, Ledger
from rankup.job.training import TornCheckpoint

JOB = Job("run1", "command")


def save(book, directory, step, finish=True):
    path = directory / f"checkpoint-{step}"
    book.begin(str(path))
    path.mkdir(exist_ok=True)
    (path / "weights").write_text("12345678")
    if finish:
        book.commit(str(path), step)
    return path


def reopened(directory, job):
    (book := Ledger(directory, "", job)).inherit()
    return book.choose().path


@pytest.fixture
def book(tmp_path):
    return Ledger(tmp_path, "", JOB)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda path: (path / "weights").write_text("1234"), "has 4 of 8 bytes of weights, and is now in"),
        (lambda path: (path / "weights").unlink(), "lacks weights, and is now in"),
        (shutil.rmtree, "is gone"),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(book, tmp_path, damage, said):
    earlier = save(book, tmp_path, 10)
    damage(save(book, tmp_path, 20))
    path, (fault,) = book.choose()
    assert (path, said in fault) == (str(earlier), True)
    assert book.choose() == (str(earlier), ())


def test_an_unfinished_checkpoint_is_set_aside_whole(book, tmp_path):
    earlier = save(book, tmp_path, 10)
    save(book, tmp_path, 20, finish=False)
    assert book.choose().path == str(earlier)
    assert [each.read_text() for each in tmp_path.glob("_rankup/torn/*/checkpoint-20/*")] == ["12345678"]


def test_if_none_is_whole_nothing_is_moved(book, tmp_path):
    save(book, tmp_path, 10)
    torn = save(book, tmp_path, 10, finish=False)
    assert book.choose() == ("", (f"{torn} was not finished",))
    assert torn.exists()


def test_a_file_that_was_about_to_be_replaced_is_still_whole(book, tmp_path):
    (path := tmp_path / "last.ckpt").write_text("old")
    book.commit(str(path), 10)
    book.begin(str(path))
    assert book.choose() == (str(path), ())


def test_another_runs_checkpoints_are_taken_only_after_a_requeue_of_the_same_command(book, tmp_path):
    path = save(book, tmp_path, 10)
    assert reopened(tmp_path, Job("run2", "command")) == ""
    asyncio.run(checkpoint_files.close_ledgers([str(book.path)], 75))
    assert reopened(tmp_path, Job("run3", "other arguments")) == ""
    assert reopened(tmp_path, Job("run4", "command")) == str(path)
    assert reopened(tmp_path, Job("run5", "command")) == ""


def test_a_job_that_fails_after_an_excluded_node_has_exited_with_75_is_not_requeued(book, tmp_path):
    save(book, tmp_path, 10)
    for status in (75, 1):
        asyncio.run(checkpoint_files.close_ledgers([str(book.path)], status))
    assert reopened(tmp_path, Job("run2", "command")) == ""


def test_slurms_own_requeue_needs_no_exit_status_but_a_second_run_in_an_allocation_is_a_new_job(tmp_path):
    path = save(Ledger(tmp_path, "", Job("run1", "command", "77", 0)), tmp_path, 10)
    assert reopened(tmp_path, Job("run2", "command", "77", 0)) == ""
    assert reopened(tmp_path, Job("run3", "command", "78", 1)) == ""
    assert reopened(tmp_path, Job("run4", "command with a date", "77", 1)) == str(path)


def test_of_two_requeued_jobs_with_one_command_neither_is_guessed_at(tmp_path):
    for step in (10, 20):
        save(book := Ledger(tmp_path, "", Job(f"run{step}", "command")), tmp_path, step)
        ledger.mark_requeued(book.path)
    assert reopened(tmp_path, JOB) == ""


def test_two_trainings_in_one_directory_adopt_nothing(book, tmp_path):
    save(book, tmp_path, 10)
    book.mark_shared()
    assert book.choose() == ("", ())


def test_a_finished_job_leaves_only_its_checkpoints(book, tmp_path):
    save(book, tmp_path, 10)
    asyncio.run(checkpoint_files.close_ledgers([str(book.path)], 0))
    assert os.listdir(tmp_path) == ["checkpoint-10"]


@pytest.mark.parametrize("named", ["global_step20", "global_st", ""])
def test_deepspeeds_pointer_goes_back_with_the_checkpoint(tmp_path, named):
    for name in ("global_step10", "global_step20"):
        (tmp_path / name).mkdir()
    (pointer := tmp_path / "latest").write_text(named)
    torn = TornCheckpoint(str(tmp_path / "global_step20"), str(tmp_path / "global_step10"), str(pointer))
    asyncio.run(checkpoint_files.set_aside([torn, torn]))
    assert pointer.read_text() == "global_step10"
    assert [each.name for each in tmp_path.glob(".torn/*/*")] == ["global_step20"]
