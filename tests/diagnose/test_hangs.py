"""The hang analysis, on jobs that are described by hand. test_recorded.py has real ones."""

from dataclasses import replace

import pytest

from rankup.diagnose.hangs import find_hang
from rankup.diagnose.mismatch import strays_by_stack
from rankup.diagnose.progress import group_stacks, progress
from rankup.job.collectives import Collective, Group
from rankup.job.stacks import Frame
from rankup.job.state import JobState, RankSnapshot

TORCH = "/env/site-packages/torch"
C10D = f"{TORCH}/distributed/distributed_c10d.py"
MAIN = Frame("/job/train.py", 41, "main")
IN_LOADER = (Frame("/job/train.py", 30, "main"), Frame("/job/data.py", 18, "__getitem__"))
ASLEEP = (Frame("/job/train.py", 50, "save", "time.sleep(60)"),)


def call(number, operation="all_reduce", tensors="4 float", group="0", **fields):
    fields = {"backend": "nccl", "kind": operation, **fields}
    return Collective(group, number, operation, tensors=tensors, **fields)


def history(count, group="0"):
    return tuple(call(number, group=group, state="completed") for number in range(1, count + 1))


def waiting(rank, done=15, operation="all_reduce", tensors="4 float", group="0", **fields):
    collectives = (*history(done, group), call(done + 1, operation, tensors, group))
    frames = (MAIN, Frame(C10D, 1, operation))
    return RankSnapshot(rank, **{"host": "a", "frames": frames, "collectives": collectives, **fields})


def late(rank, **fields):
    return RankSnapshot(rank, **{"host": "b", "frames": IN_LOADER, "collectives": history(15), **fields})


def transferring(rank, **peers):
    transfer = Collective("0", 0, "batch_isend_irecv", "nccl", point_to_point=True, **peers)
    return waiting(rank, collectives=(transfer,))


def hang(*snapshots, **options):
    return find_hang(JobState.of(snapshots), **options)


def diagnosis(*snapshots, **options):
    found = hang(*snapshots, **options)
    return found.finding.cause, found.finding.ranks, found.fatal


def test_a_thousand_ranks_read_like_three():
    snapshots = [late(rank) if rank == 511 else waiting(rank) for rank in range(1024)]
    assert hang(*snapshots).finding.summary == (
        "Rank 511 holds up the job. Ranks 0-510, 512-1023 wait in all_reduce #16 at train.py:41; "
        "rank 511 on b is in `__getitem__`, data.py:18."
    )
    assert [len(stack.ranks) for stack in group_stacks(snapshots)] == [1, 1023]


def test_a_stopped_rank_is_blamed_even_inside_the_collective():
    assert diagnosis(waiting(0), waiting(1, state="stopped")) == ("rank-stalled", (1,), False)


def test_a_rank_that_has_finished_will_never_come():
    assert diagnosis(waiting(0), late(1, state="finished")) == ("collective-mismatch", (1,), True)


def test_a_rank_whose_process_is_still_there_may_yet_come():
    assert diagnosis(waiting(0), late(1, state="exiting")) == ("collective-mismatch", (1,), False)


@pytest.mark.parametrize("state", ["finished", "dead"])
def test_a_rank_may_outlive_an_asynchronous_call_that_nobody_answers(state):
    assert not hang(waiting(0, frames=ASLEEP), late(1, state=state)).fatal


def test_a_helper_that_finished_before_init_proves_nothing():
    assert not hang(waiting(0), late(1, state="finished", joined=False)).fatal


@pytest.mark.parametrize("odd", [{"operation": "broadcast"}, {"tensors": "8 float"}, {"tensors": "4 half"}])
def test_the_minority_is_at_fault(odd):
    assert diagnosis(waiting(0, **odd), waiting(1), waiting(2)) == ("collective-mismatch", (0,), True)


def test_between_two_ranks_the_one_that_breaks_the_habit_is_at_fault():
    assert diagnosis(waiting(0), waiting(1, tensors="9 float"))[1] == (1,)
    assert diagnosis(waiting(0, done=0), waiting(1, done=0, tensors="9 float"))[1] == (0, 1)


def test_a_mismatch_is_proven_only_by_two_unfinished_calls():
    went_on = late(1, collectives=(*history(15), call(16, "broadcast", state="completed")))
    assert diagnosis(waiting(0), went_on, waiting(2)) == ("collective-mismatch", (1,), False)


def test_on_nccl_a_barrier_can_complete_an_all_reduce_of_one_float():
    assert not hang(waiting(0, operation="barrier", tensors=""), waiting(1, tensors="1 float")).fatal


def test_a_mismatch_ends_nothing_while_a_rank_is_still_at_work():
    assert not hang(waiting(0, operation="broadcast"), waiting(1), late(2)).fatal
    assert not hang(waiting(0, operation="broadcast", frames=ASLEEP), waiting(1)).fatal


def test_when_all_have_arrived_the_transport_is_at_fault():
    assert diagnosis(waiting(0, done=0), waiting(1, done=0)) == ("p2p-hang", (), False)
    assert diagnosis(waiting(0), waiting(1, host="b")) == ("peer-unreachable", (), False)
    assert diagnosis(transferring(0, sends_to=(1,)), transferring(1, receives_from=(0,)))[:2] == (
        "p2p-hang",
        (),
    )


def test_a_communicator_that_all_are_building_may_only_be_slow():
    building = (Collective("0", 1, "", "nccl", "connecting"),)
    finding = hang(waiting(0, collectives=building), waiting(1, collectives=building)).finding
    assert (finding.cause, finding.confidence) == ("collective-timeout", "possible")
    assert "may only be slow" in finding.summary


def test_the_wait_is_followed_through_subgroups_to_its_end():
    first = waiting(0, group="1", groups={"1": Group.of((0, 1))})
    second = waiting(1, group="2", groups={"2": Group.of((1, 2), "tp")})
    bystander = late(3)
    assert diagnosis(first, second, late(2), bystander) == ("rank-stalled", (2,), False)
    summary = hang(first, second, late(2), bystander).finding.summary
    assert "Rank 1 waits in all_reduce #16 of group tp at" in summary
    assert summary.endswith("Rank 0 is waiting behind.")


def test_groups_that_share_a_name_are_told_apart_by_their_members():
    low, high = ({"1": Group.of(members)} for members in ((0, 1), (2, 3)))
    ranks = [waiting(0, group="1", groups=low), late(1, collectives=history(15, "1"), groups=low)]
    ranks += [waiting(rank, operation="broadcast", group="1", groups=high) for rank in (2, 3)]
    assert diagnosis(*ranks) == ("rank-stalled", (1,), False)


def test_a_receive_waits_for_its_sender_alone():
    assert diagnosis(transferring(0, receives_from=(1,)), late(1), late(2), late(3))[1] == (1,)


def test_a_cycle_names_the_ranks_in_it_and_ends_nothing():
    groups = dict.fromkeys("12", Group.of((0, 1)))
    one, other = waiting(0, group="1", groups=groups), waiting(1, group="2", groups=groups)
    assert diagnosis(one, other, *map(waiting, range(2, 6))) == ("collective-mismatch", (0, 1), False)
    assert diagnosis(one, replace(other, frames=ASLEEP)) == ("rank-stalled", (1,), False)


def test_the_one_rank_that_every_cycle_passes_through_has_strayed():
    groups = {"1": Group.of(range(4))}
    others = [waiting(rank, group="1", groups=groups) for rank in (1, 2, 3)]
    assert diagnosis(waiting(0), *others) == ("collective-mismatch", (0,), False)


def test_a_ring_of_sends_gets_its_own_advice():
    finding = hang(*(transferring(rank, sends_to=((rank + 1) % 20,)) for rank in range(20))).finding
    assert (finding.cause, finding.ranks) == ("collective-mismatch", tuple(range(20)))
    assert "batch_isend_irecv" in finding.remedies[0].summary


def test_a_rank_that_has_not_finished_what_its_peers_have_has_a_stuck_gpu():
    assert diagnosis(waiting(0, done=16), waiting(1), waiting(2, done=16)) == ("rank-stalled", (1,), False)


def test_where_only_one_has_finished_the_rest_are_not_blamed():
    found = hang(waiting(0, done=16), *map(waiting, range(1, 8)))
    assert (found.finding.cause, found.finding.ranks, found.fatal) == ("collective-timeout", (), False)
    assert "unless a GPU has stopped" in found.finding.summary


def test_the_root_of_a_broadcast_may_finish_before_a_member_has_come():
    sent = late(0, collectives=(*history(15), call(16, "broadcast", state="completed")))
    assert diagnosis(sent, waiting(1, operation="broadcast"), late(2))[1] == (2,)


def test_where_part_of_the_job_moves_only_lasting_waits_count():
    busy = [waiting(rank, group="2", groups={"2": Group.of((2, 3))}, waited=0.1) for rank in (2,)]
    stuck = waiting(0, group="1", groups={"1": Group.of((0, 1))}, waited=40.0)
    assert diagnosis(stuck, late(1), *busy, late(3), min_wait=15)[1] == (1,)


def test_a_rank_that_is_still_importing_holds_up_init():
    in_init = RankSnapshot(0, frames=(MAIN, Frame(C10D, 1, "init_process_group")))
    importing = RankSnapshot(
        1, joined=False, frames=(*IN_LOADER, Frame("<frozen importlib._bootstrap>", 1, "_load"))
    )
    assert diagnosis(in_init, importing) == ("rank-stalled", (1,), False)
    assert [progress(each).phase for each in (in_init, importing)] == ["init", "importing"]
    assert diagnosis(replace(in_init, world_size=3), replace(in_init, rank=1)) == (
        "rank-missing",
        (2,),
        False,
    )


def test_a_finished_rank_dooms_only_a_call_that_is_known_to_need_it():
    in_recv = RankSnapshot(0, frames=(MAIN, Frame(C10D, 1, "recv")))
    finished = late(1, state="finished")
    assert diagnosis(in_recv, finished, late(2)) == ("rank-stalled", (2,), False)
    assert diagnosis(in_recv, finished) == ("collective-mismatch", (1,), False)
    assert not hang(waiting(0, group="members unknown"), finished).fatal


def test_a_dead_rank_dooms_only_a_call_that_is_known_to_need_it():
    dead = late(1, state="dead")
    in_init, in_recv = (
        RankSnapshot(0, frames=(MAIN, Frame(C10D, 1, name))) for name in ("init_process_group", "recv")
    )
    assert diagnosis(waiting(0), dead) == diagnosis(in_init, dead) == ("peer-exited", (1,), True)
    assert diagnosis(in_recv, dead) == ("peer-exited", (1,), False)


def test_a_rank_that_unpickles_what_it_gathered_waits_for_nobody():
    frames = (MAIN, Frame(C10D, 1, "gather_object"), Frame(C10D, 2, "_tensor_to_object"))
    assert diagnosis(late(0, frames=frames), waiting(1)) == ("rank-stalled", (0,), False)


def test_the_backends_of_one_group_count_apart():
    on_gloo = call(16, "barrier", backend="gloo", state="completed")
    assert diagnosis(waiting(0), late(1, collectives=(*history(15), on_gloo))) == (
        "rank-stalled",
        (1,),
        False,
    )


def test_a_record_that_cannot_be_read_is_no_evidence_but_a_stack_is():
    unread = RankSnapshot(1, unrecorded=("nccl",))
    assert diagnosis(waiting(0), unread) == ("insufficient-evidence", (), False)
    finding = hang(waiting(0), replace(unread, frames=IN_LOADER)).finding
    assert (finding.ranks, finding.confidence) == ((1,), "possible")
    assert not hang(waiting(0), replace(unread, state="finished")).fatal


def test_a_blind_spot_lowers_the_confidence():
    ranks = waiting(0), late(1)
    found = [find_hang(JobState.of(ranks, spots)).finding for spots in ([], ["A patch failed."])]
    assert [finding.confidence for finding in found] == ["certain", "likely"]


FULL_TENSOR = (MAIN, Frame(f"{TORCH}/distributed/tensor/_api.py", 1, "full_tensor"))


@pytest.mark.parametrize(
    ("hidden", "advice"), [("full_tensor", "full_tensor() gathers"), ("checkpoint", "on all ranks")]
)
@pytest.mark.parametrize("group", ["0", "1"])
def test_a_hidden_collective_is_the_odd_one_and_gets_its_own_advice(hidden, advice, group):
    collectives = (call(1, "all_gather", group=group, hidden_in=hidden),)
    groups = {"1": Group.of((0, 1))}
    finding = hang(waiting(0, collectives=collectives, groups=groups), waiting(1, done=0)).finding
    assert (finding.cause, finding.ranks) == ("collective-mismatch", (0,))
    assert advice in finding.remedies[0].summary


def test_when_a_record_has_died_with_its_rank_stacks_and_habit_are_left():
    def strays(*snapshots):
        return strays_by_stack(JobState.of(snapshots))

    crashed = RankSnapshot(1, state="dead")
    assert strays(waiting(0), replace(crashed, frames=FULL_TENSOR), waiting(2)) == ([1], "full_tensor")
    assert strays(waiting(0), crashed, waiting(2)) == ([], "")
    assert strays(waiting(0), crashed) == ([1], "")
    assert strays(waiting(0, tensors="1 float"), crashed) == ([0], "")
    assert strays(waiting(0, done=0), crashed) == ([0, 1], "")


def test_a_debugger_s_prompt_gets_its_own_advice():
    finding = hang(
        waiting(0), late(1, frames=(MAIN, Frame("/env/lib/python3.11/pdb.py", 9, "interaction")))
    ).finding
    assert "at a debugger's prompt in `main`, train.py:41" in finding.summary
    assert "breakpoint" in finding.remedies[0].summary


@pytest.mark.parametrize("members", [range(0), [5], range(3, 9000, 8), [0, 1, 4, 5, 8, 9, 30]])
def test_a_group_keeps_its_members_in_few_numbers(members):
    group = Group.of(members)
    assert group.members == tuple(members)
    assert len(group.spans) <= 4
