"""Entries of shapes that the recordings do not hold: of old releases, damaged, or of no known kind."""

import pytest

from rankup.diagnose.hangs import find_hang
from rankup.ingest.flight import read_record
from rankup.job.state import JobState, RankSnapshot


def entry(number, name="all_reduce", size=4, done=True, **fields):
    return {
        "process_group": ["0", "default_pg"],
        "collective_seq_id": number,
        "p2p_seq_id": 0,
        "profiling_name": f"nccl:{name}",
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
        "state": "completed" if done else "scheduled",
        "retired": done,
        **fields,
    }


def summary(*dumps):
    records = [read_record([each if isinstance(each, dict) else {"entries": each}]) for each in dumps]
    hang = find_hang(
        JobState.of(
            RankSnapshot(rank, collectives=each.collectives, unrecorded=each.unrecorded)
            for rank, each in enumerate(records)
        )
    )
    return hang.finding.cause, hang.finding.ranks, hang.fatal


WAITING = [entry(1), entry(2, done=False)]


def test_nccls_entries_are_read_and_nonsense_is_left_out():
    barrier = entry(7, "all_reduce_barrier", size=1, done=False, state="started")
    (collective,) = read_record([{"entries": [None, {**barrier, "input_sizes": "x"}, barrier]}]).collectives
    assert (collective.number, collective.signature, collective.pending) == (7, "barrier", True)


@pytest.mark.parametrize(
    "dump",
    [
        [entry(1), None],
        [entry(1), entry(2, state="queued")],
        [entry(1), entry("two")],
        [entry(1), entry(2, process_group="0")],
        [entry(1), entry(2, input_sizes=[["n"]])],
        [entry(1), entry(2, frames=[7])],
        {"entries": "none"},
        {"version": "3.0", "entries": [entry(1)]},
        {"pg_status": {"0": {"last_enqueued_collective": 2, "last_completed_collective": 1}}},
    ],
)
def test_an_unknown_shape_is_never_evidence_against_a_rank(dump):
    assert summary(WAITING, WAITING, [entry(1)]) == ("rank-stalled", (2,), False)
    assert summary(WAITING, WAITING, dump) == ("insufficient-evidence", (), False)


def test_an_operation_of_an_unknown_kind_is_compared_with_none():
    assert summary(WAITING, [entry(1), entry(2, "all_shuffle", done=False)]) == (
        "collective-timeout",
        (),
        False,
    )


def test_uneven_all_to_all_is_no_mismatch():
    dumps = [[entry(1), entry(2, "all_to_all", size, done=False)] for size in (3, 5)]
    assert summary(*dumps) == ("collective-timeout", (), False)


def test_coalesced_collectives_are_no_mismatch():
    assert summary([*WAITING, entry(2, "coalesced", done=False, input_sizes=[])], WAITING) == (
        "collective-timeout",
        (),
        False,
    )


def test_where_batches_raise_the_number_as_on_torch_2_5_numbers_prove_nothing():
    def batch(number):
        send = entry(number, "send 0->1", done=False, is_p2p=True)
        return [send, entry(number, "coalesced", input_sizes=[])]

    one = [entry(1), *batch(2), entry(3, done=False), entry(4, "broadcast", done=False)]
    other = [entry(1), *batch(2), *batch(3), entry(4, done=False)]
    assert summary(one, other) == ("collective-timeout", (), False)
    assert summary(one, other[:-1]) == ("rank-stalled", (1,), False)


def test_a_call_that_raised_is_not_unfinished_once_a_later_one_has_finished():
    def dump(size):
        return [
            entry(1, size=size, done=False, profiling_name="nccl2:all_reduce"),
            entry(2, profiling_name="nccl2:all_reduce"),
        ]

    assert not any(each.pending for each in read_record([{"entries": dump(3)}]).collectives)
    assert not summary(dump(3), dump(5))[2]


def test_an_earlier_group_of_the_same_name_is_left_out():
    record = read_record([{"entries": [entry(9, pg_id=0), entry(1, pg_id=1)]}])
    assert [each.number for each in record.collectives] == [1]
