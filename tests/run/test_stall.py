from dataclasses import replace

import pytest

from rankup.diagnosis.snapshot import Snapshot, group_stacks
from rankup.diagnosis.stall import find_stall
from rankup.logs.flight import Collective, Frame, read_collectives

C10D = "/env/site-packages/torch/distributed/distributed_c10d.py"
IN_LOADER = (Frame("/job/train.py", 30, "main"), Frame("/job/data.py", 18, "__getitem__"))


def history(count, group="0", backend="nccl"):
    return tuple(
        Collective(group, n, "all_reduce", backend, "4 float", done=True) for n in range(1, count + 1)
    )


def waiting(rank, done=15, operation="all_reduce", tensors="4 float", group="0", **fields):
    frames = (Frame("/job/train.py", 41, "main"), Frame(C10D, 1, operation))
    pending = Collective(group, done + 1, operation, "nccl", tensors)
    return Snapshot(
        rank, **{"host": "a", "frames": frames, "collectives": (*history(done, group), pending), **fields}
    )


def late(rank, **fields):
    return Snapshot(rank, **{"host": "b", "frames": IN_LOADER, "collectives": history(15), **fields})


def verdict(*snapshots):
    stall = find_stall(snapshots)
    return stall.finding.cause, stall.finding.ranks, stall.hopeless


def test_a_thousand_ranks_read_like_three():
    snapshots = [late(rank) if rank == 511 else waiting(rank) for rank in range(1024)]
    assert find_stall(snapshots).finding.summary == (
        "Ranks 0-510, 512-1023 wait in all_reduce #16 at train.py:41; "
        "rank 511 on b is in `__getitem__`, data.py:18."
    )
    assert [len(stack.ranks) for stack in group_stacks(snapshots)] == [1, 1023]


def test_a_stopped_rank_is_blamed_even_inside_the_collective():
    assert verdict(waiting(0), waiting(1, state="stopped")) == ("rank-stalled", (1,), False)


def test_a_rank_that_has_finished_will_never_come():
    assert verdict(waiting(0), late(1, state="finished")) == ("collective-mismatch", (1,), True)


def test_a_helper_that_finished_before_init_proves_nothing():
    assert not find_stall([waiting(0), late(1, state="finished", joined=False)]).hopeless


@pytest.mark.parametrize("odd", [{"operation": "broadcast"}, {"tensors": "8 float"}, {"tensors": "4 half"}])
def test_the_minority_is_at_fault(odd):
    assert verdict(waiting(0, **odd), waiting(1), waiting(2)) == ("collective-mismatch", (0,), True)


def test_between_two_ranks_the_one_that_breaks_the_habit_is_at_fault():
    assert verdict(waiting(0), waiting(1, tensors="9 float"))[1] == (1,)
    assert verdict(waiting(0, done=0), waiting(1, done=0, tensors="9 float"))[1] == (0, 1)


def test_uneven_all_to_all_is_no_mismatch():
    ranks = [waiting(rank, operation="all_to_all", tensors=f"{rank} float") for rank in (0, 1)]
    assert verdict(*ranks) == ("collective-timeout", (), False)


def test_when_all_have_arrived_the_transport_is_at_fault():
    assert verdict(waiting(0, done=0), waiting(1, done=0)) == ("p2p-hang", (), False)
    assert verdict(waiting(0), waiting(1, host="b")) == ("peer-unreachable", (), False)


def test_the_wait_is_followed_through_subgroups_to_its_end():
    first = waiting(0, group="1", groups={"1": (0, 1)})
    second = waiting(1, group="2", groups={"2": (1, 2)})
    bystander = late(3)
    assert verdict(first, second, late(2), bystander) == ("rank-stalled", (2,), False)


def test_groups_entered_in_opposite_order_are_a_deadlock_only_if_both_ranks_block():
    groups = {"1": (0, 1), "2": (0, 1)}
    one, other = waiting(0, group="1", groups=groups), waiting(1, group="2", groups=groups)
    assert verdict(one, other) == ("collective-mismatch", (0, 1), True)
    assert not find_stall([one, replace(other, frames=IN_LOADER)]).hopeless


def test_a_rank_that_is_still_importing_holds_up_init():
    in_init = Snapshot(0, frames=(Frame("/job/train.py", 9, "main"), Frame(C10D, 1, "init_process_group")))
    importing = Snapshot(
        1, joined=False, frames=(*IN_LOADER, Frame("<frozen importlib._bootstrap>", 1, "_load"))
    )
    assert verdict(in_init, importing) == ("rank-stalled", (1,), False)
    assert [each.progress().phase for each in (in_init, importing)] == ["init", "importing"]
    assert verdict(replace(in_init, world_size=3), replace(in_init, rank=1)) == ("rank-missing", (2,), False)


def test_nccls_entries_are_read_and_nonsense_is_left_out():
    entry = {
        "process_group": ["0", "default_pg"],
        "collective_seq_id": 7,
        "profiling_name": "nccl:all_reduce_barrier",
        "input_sizes": [[1]],
        "input_dtypes": ["Float"],
        "state": "started",
        "retired": False,
    }
    (collective,) = read_collectives({"entries": [None, {**entry, "input_sizes": "x"}, entry]})
    assert (collective.number, collective.signature, collective.done) == (7, "barrier", False)


def test_a_finished_rank_dooms_only_a_call_that_is_known_to_need_it():
    in_recv = Snapshot(0, frames=(Frame("/job/train.py", 9, "main"), Frame(C10D, 1, "recv")))
    finished = late(1, state="finished")
    assert verdict(in_recv, finished, late(2)) == ("rank-stalled", (2,), False)
    assert verdict(in_recv, finished) == ("collective-mismatch", (1,), False)
    assert not find_stall([waiting(0, group="members unknown"), finished]).hopeless


def test_a_mismatch_ends_nothing_while_a_rank_is_still_at_work():
    assert not find_stall([waiting(0, operation="broadcast"), waiting(1), late(2)]).hopeless


def test_the_backends_of_one_group_count_apart():
    first = waiting(0)
    on_gloo = Collective("0", 16, "barrier", "gloo", done=True)
    assert verdict(first, late(1, collectives=(*history(15), on_gloo))) == ("rank-stalled", (1,), False)


def test_coalesced_collectives_are_no_mismatch():
    first = waiting(0)
    both = replace(first, collectives=(*first.collectives, Collective("0", 16, "coalesced", "nccl")))
    assert not find_stall([both, waiting(1)]).hopeless
