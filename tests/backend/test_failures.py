"""The backend neither hangs nor lies: mismatches, dead peers and timeouts raise everywhere, with names."""

import os
import re
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from rankup.backend import recorder
from tests.backend.ranks import outcome, set_timeout, sum_of_ranks
from tests.support.processes import eventually

CALLS = {
    "all_reduce(4 x float32, sum)": lambda: dist.all_reduce(torch.ones(4)),
    "all_reduce(5 x float32, sum)": lambda: dist.all_reduce(torch.ones(5)),
    "all_reduce(4 x int32, sum)": lambda: dist.all_reduce(torch.ones(4, dtype=torch.int32)),
    "all_reduce(4 x float32, max)": lambda: dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX),
    "all_reduce(3000000 x float32, sum)": lambda: dist.all_reduce(torch.ones(3_000_000)),
    "broadcast(4 x float32, root 0)": lambda: dist.broadcast(torch.ones(4), 0),
    "broadcast(100000 x float32, root 0)": lambda: dist.broadcast(torch.ones(100_000), 0),
    "broadcast(100000 x float32, root 1)": lambda: dist.broadcast(torch.ones(100_000), 1),
    "barrier()": dist.barrier,
}
USUAL = "all_reduce(4 x float32, sum)"


def call(name):
    return outcome(CALLS[name])


def restart(store, rank, size):
    dist.destroy_process_group()
    dist.init_process_group("rankup", f"file://{store}", world_size=size, rank=rank)


def everyone_says(ranks):
    (text,) = {rank.result() for rank in ranks}
    return text


@pytest.mark.parametrize(("size", "others"), [(2, "rank 0"), (3, "ranks 0, 2"), (5, "ranks 0, 2-4")])
def test_a_different_call_raises_on_every_rank(make_ranks, transport, tmp_path, size, others):
    ranks = make_ranks(size, transport).join()
    pairs = [(USUAL, odd) for odd in CALLS if odd != USUAL]
    pairs.append(("broadcast(100000 x float32, root 0)", "broadcast(100000 x float32, root 1)"))
    for attempt, (usual, odd) in enumerate(pairs):
        ranks.run(call, "barrier()")
        for index, rank in enumerate(ranks):
            rank.begin(call, odd if index == 1 else usual)
        assert everyone_says(ranks) == (
            "MismatchError: rankup: ranks disagree on collective 2 of group 0: "
            f"{others} called {usual}; rank 1 called {odd}"
        )
        assert all("ranks disagree on collective 2" in text for text in ranks.run(call, USUAL))
        for index, rank in enumerate(ranks):
            rank.begin(restart, tmp_path / str(attempt), index, size)
        ranks.results()


def all_to_all_where_rank_2_expects_too_much():
    expected = [1, 2, 1] if dist.get_rank() == 2 else [1, 1, 1]
    return outcome(dist.all_to_all_single, torch.zeros(sum(expected)), torch.ones(3), expected, [1, 1, 1])


def test_split_sizes_that_do_not_fit_raise_on_bystanders_too(make_ranks):
    (text,) = set(make_ranks(3).join().run(all_to_all_where_rank_2_expects_too_much))
    assert text.startswith("MismatchError")
    assert "rank 2 called all_to_all(float32, sending [1, 1, 1], expecting [1, 2, 1])" in text


def all_to_all_where_rank_1_expects_too_much():
    expected = [1 + dist.get_rank(), 1]
    return outcome(dist.all_to_all_single, torch.zeros(sum(expected)), torch.ones(2), expected, [1, 1])


def test_split_sizes_that_do_not_fit_raise_between_two_ranks(make_ranks):
    (text,) = set(make_ranks(2).join().run(all_to_all_where_rank_1_expects_too_much))
    assert text.endswith("rank 1 called all_to_all(float32, sending [1, 1], expecting [2, 1])")


def mismatch_in_a_subgroup():
    group = dist.new_group([1, 2])
    rank = dist.get_rank()
    return rank and outcome(sum_of_ranks, rank, group), sum_of_ranks()


def test_errors_name_global_ranks_and_spare_other_groups(make_ranks):
    results = make_ranks(3).join().run(mismatch_in_a_subgroup)
    assert [total for _, total in results] == [3, 3, 3]
    assert results[1][0].endswith(
        "of group 1: rank 1 called all_reduce(1 x float32, sum); rank 2 called all_reduce(2 x float32, sum)"
    )


def backward_against_a_stray_collective():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
    loss = model(torch.ones(3)).sum()
    return outcome(dist.barrier if dist.get_rank() else loss.backward)


def test_ddp_shows_the_error_of_its_future(make_ranks):
    for text in make_ranks(2).join().run(backward_against_a_stray_collective):
        assert "rank 0 called all_reduce(4 x float32, sum); rank 1 called barrier()" in text


def transfer_with_different_sizes():
    if dist.get_rank() == 0:
        return outcome(dist.send, torch.ones(4), 1)
    return outcome(dist.recv, torch.ones(8), 0)


def test_a_message_of_the_wrong_size_raises_on_both_sides(make_ranks):
    assert set(make_ranks(2).join().run(transfer_with_different_sizes)) == {
        "MismatchError: rankup: ranks disagree on a message with tag 0 in group 0: "
        "rank 0 called send(4 x float32); rank 1 called recv(8 x float32)"
    }


def reduce_for_ever(count):
    os.write(2, b"reducing\n")
    while True:
        sum_of_ranks(count)


@pytest.mark.parametrize(("size", "count"), [(2, 4), (2, 1_000_000), (3, 1_000_000), (5, 4)])
def test_a_killed_rank_is_named_on_every_other(make_ranks, transport, size, count):
    ranks = make_ranks(size, transport).join()
    for rank in ranks:
        rank.begin(outcome, reduce_for_ever, count)
    eventually(lambda: all("reducing" in rank.output for rank in ranks))
    victim = ranks.pop(1)
    victim.kill()
    for text in ranks.results():
        assert re.match(
            rf"PeerLostError: rankup: rank 1 \(\S+, pid {victim.pid}\) died before the end of", text
        )


def test_a_death_is_noticed_while_waiting_for_another_rank(make_ranks):
    # Rank 2 talks only to the root of the tree, which never calls.
    ranks = make_ranks(5).join()
    ranks[2].begin(call, USUAL)
    ranks[4].kill()
    assert re.match(r"PeerLostError: rankup: rank 4 .* died", ranks[2].result())


def fork_a_child_like_a_data_loader():
    reader, writer = os.pipe()
    if child := os.fork():
        os.read(reader, 1)
        return child
    os.write(2, f"{outcome(sum_of_ranks)}\n".encode())
    os.write(writer, b"!")
    time.sleep(600)
    os._exit(0)


def test_a_forked_child_does_not_hide_its_parents_death(make_ranks, transport):
    survivor, victim = make_ranks(2, transport).join()
    child = victim.run(fork_a_child_like_a_data_loader)
    try:
        assert "belongs to the process that this one was forked from" in victim.output
        for rank in (survivor, victim):
            rank.begin(sum_of_ranks)
        assert [survivor.result(), victim.result()] == [1, 1]
        os.kill(victim.pid, signal.SIGKILL)
        assert " died " in survivor.run(call, USUAL)
    finally:
        os.kill(child, signal.SIGKILL)


def receive_from(source):
    return outcome(dist.recv, torch.ones(4), source)


@pytest.mark.parametrize("source", [1, None])
def test_a_death_ends_a_recv_and_whoever_waits_behind_it(make_ranks, source):
    first, victim, last = make_ranks(3).join()
    first.begin(receive_from, source)
    last.begin(receive_from, 0)
    victim.kill()
    assert re.match(
        r"PeerLostError: rankup: rank 1 .* died before the end of recv", everyone_says([first, last])
    )


def test_a_rank_that_left_is_named_but_the_rest_can_still_talk(make_ranks):
    first, leaver, last = make_ranks(3).join()
    leaver.run(dist.destroy_process_group)
    assert re.match(r"PeerLostError: rankup: rank 1 .* left before", first.run(receive_from, 1))
    last.begin(send_to, 0)
    assert first.run(receive_from, None) == 2
    assert last.result() is None
    assert re.match(
        r"PeerLostError: rankup: rank 1 .* left before the end of barrier", last.run(call, "barrier()")
    )


def send_to(target):
    return outcome(dist.send, torch.ones(4), target)


def broadcast_then_vanish():
    tensor = torch.full((200_000,), float(dist.get_rank() == 0))
    dist.broadcast(tensor, 0)
    if dist.get_rank() == 0:
        os._exit(0)
    return tensor.sum().item()


def test_a_rank_may_exit_as_soon_as_its_own_part_is_done(make_ranks, transport):
    ranks = make_ranks(4, transport).join()
    for rank in ranks:
        rank.begin(broadcast_then_vanish)
    assert [rank.result() for rank in ranks[1:]] == [200_000] * 3


def has_started(number):
    eventually(lambda: recorder.dump(False)["pg_status"]["0"]["last_started_collective"] == number)


def begin_all_reduce():
    global pending
    pending = dist.all_reduce(torch.ones(4), async_op=True)
    has_started(1)


def finish_all_reduce(seconds=0):
    return outcome(pending.wait, timedelta(seconds=seconds))


def test_a_timeout_names_the_absent_and_the_frozen(make_ranks):
    ranks = make_ranks(5).join()
    os.kill(ranks[4].pid, signal.SIGSTOP)
    for rank in ranks[:2]:
        rank.run(begin_all_reduce)
    ranks[2].run(set_timeout, 0.5)
    expected = (
        "PeerTimeoutError: rankup: timed out after 0.5 s in all_reduce(4 x float32, sum), collective 1 of "
        "group 0: rank 3 did not call it; rank 4 did not answer"
    )
    assert ranks[2].run(call, USUAL) == expected
    assert [rank.run(finish_all_reduce) for rank in ranks[:2]] == [expected] * 2


def test_a_wait_that_times_out_leaves_the_collective_running(make_ranks):
    early, late = make_ranks(2).join()
    early.run(begin_all_reduce)
    assert early.run(finish_all_reduce, 0.1).endswith("rank 1 did not call it")
    assert late.run(call, USUAL) is None
    assert early.run(finish_all_reduce) is True


def test_a_recv_times_out_naming_the_sender(make_ranks):
    assert make_ranks(2).join(timeout=0.2)[0].run(receive_from, 1) == (
        "PeerTimeoutError: rankup: timed out after 0.2 s in recv(4 x float32) in group 0: "
        "rank 1 did not call send"
    )


def monitored_barrier():
    return outcome(dist.group.WORLD.monitored_barrier, timedelta(seconds=0.2))


def test_a_monitored_barrier_has_its_own_timeout(make_ranks):
    assert make_ranks(3).join()[0].run(monitored_barrier).endswith("ranks 1, 2 did not call it")


def interrupted_barrier():
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    with pytest.raises(KeyboardInterrupt):
        dist.barrier()


def refusal_of_next_call():
    return eventually(lambda: call("barrier()"))


@pytest.mark.skipif(not hasattr(dist.BarrierOptions, "asyncOp"), reason="only the wait is interrupted")
def test_an_interrupted_collective_ends_the_group(make_ranks):
    first, second = make_ranks(2).join()
    first.run(interrupted_barrier)
    assert second.run(refusal_of_next_call) == (
        "AbortedError: rankup: rank 0 abandoned barrier(), collective 1 of group 0: KeyboardInterrupt"
    )


def abort_a_pending_collective():
    begin_all_reduce()
    dist.group.WORLD.abort()
    return finish_all_reduce()


def test_abort_ends_a_pending_collective(make_ranks):
    assert (
        make_ranks(2).join()[0].run(abort_a_pending_collective) == "AbortedError: rankup: group 0 is closed"
    )
