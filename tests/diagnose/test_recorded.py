"""Hangs of three ranks as torch's own recorders held them. record.py makes the recordings."""

import functools
import gzip
import json
from pathlib import Path

import pytest

from rankup.agent.rank_details import read_details
from rankup.diagnose.hangs import find_hang
from rankup.job.state import JobState, RankSnapshot
from rankup.postmortem import explain
from tests.diagnose.record import LATE, RECORDINGS

CASES = [(name, scenario) for name, (scenarios, _) in RECORDINGS.items() for scenario in scenarios]
MISMATCHES = ("unequal_gather", "unequal_scatter", "unequal_coalesced", "extra_barrier")


@functools.cache
def recording(name):
    return json.loads(
        gzip.decompress(Path(__file__).with_name("recorded").joinpath(f"{name}.json.gz").read_bytes())
    )


def cases(*scenarios):
    return pytest.mark.parametrize(("name", "scenario"), [case for case in CASES if case[1] in scenarios])


def live(name, scenario):
    snapshots = []
    for rank, message in enumerate(recording(name)[scenario]):
        frames, record = read_details(message)
        assert not record.unrecorded
        snapshots.append(
            RankSnapshot(rank, frames=frames, collectives=record.collectives, groups=record.groups)
        )
    return find_hang(JobState.of(snapshots))


def from_dumps(name, scenario, directory):
    """As torch writes them on a timeout, with no stack of the rank."""
    for rank, message in enumerate(recording(name)[scenario]):
        (dump,) = message["dumps"]
        entries = [{key: value for key, value in each.items() if key != "frames"} for each in dump["entries"]]
        config = {"0": {"ranks": [0, 1, 2]}, **message["members"]}
        (directory / f"trace_{rank}.json").write_text(
            json.dumps({**dump, "pg_config": config, "entries": entries})
        )
    return explain(directory).findings[0]


@cases(*LATE, "uneven_gather")
def test_a_late_rank_is_named_alone_and_nothing_is_ended(name, scenario):
    hang = live(name, scenario)
    assert (hang.finding.cause, hang.finding.ranks, hang.fatal) == ("rank-stalled", (1,), False)
    assert hang.finding.summary.startswith("Rank 1 holds up the job.")
    assert "is in `load_batch`" in hang.finding.summary


@cases(*MISMATCHES)
def test_a_mismatch_is_proven(name, scenario):
    hang = live(name, scenario)
    # NCCL's barrier has taken one float from the others' all-reduce, so only one side is unfinished.
    fatal = scenario != "extra_barrier" or name.startswith("gloo")
    assert (hang.finding.cause, hang.finding.ranks, hang.fatal) == ("collective-mismatch", (1,), fatal)
    assert "at hangs.py:" in hang.finding.summary


@cases("opposite_order", "both_receive")
def test_a_cycle_is_named_without_the_rank_behind_it(name, scenario):
    hang = live(name, scenario)
    assert (hang.finding.cause, hang.finding.ranks, hang.fatal) == ("collective-mismatch", (0, 1), False)
    assert hang.finding.summary.endswith("Rank 2 is waiting behind.")


@cases("gpu_stops", "gpu_stops_before")
def test_a_gpu_that_stops_is_named_if_the_record_shows_it(name, scenario):
    hang = live(name, scenario)
    shown = scenario == "gpu_stops" or name.endswith("timing")
    assert (hang.finding.ranks, hang.fatal) == ((1,) if shown else (), False)
    assert "GPU has stopped" in hang.finding.summary


@cases("several_groups")
def test_groups_go_by_their_mesh_names(name, scenario):
    assert "all_reduce #3 of group tp at hangs.py" in live(name, scenario).finding.summary


@cases("ddp", "after_a_batch", "cpu_ahead", "several_groups", "opposite_order", "gpu_stops", *MISMATCHES)
def test_dumps_give_the_answer_of_the_live_job(name, scenario, tmp_path):
    found, expected = from_dumps(name, scenario, tmp_path), live(name, scenario).finding
    assert (found.cause, found.ranks) == (expected.cause, expected.ranks)
