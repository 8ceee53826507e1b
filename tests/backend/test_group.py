"""The process group's surface: asynchrony, messages, odd tensors, wrong arguments, and the recorder."""

import contextlib
import gc
import json
import threading
import warnings

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from rankup.backend import recorder
from tests.backend.ranks import Ranks, outcome, sum_of_ranks
from tests.support.needs import need
from tests.support.processes import eventually


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    with contextlib.closing(Ranks([None] * 3, tmp_path_factory.mktemp("ranks"))) as ranks:
        yield ranks.join()


def async_calls_return_before_the_peers_come_and_end_unattended():
    rank, tensors = dist.get_rank(), [torch.ones(count) for count in (3, 500_000)]
    if rank:
        dist.recv(torch.empty(1), 0)
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    if not rank:
        assert not any(work.is_completed() for work in works)
        for peer in (1, 2):
            dist.send(torch.empty(1), peer)
    eventually(lambda: all(work.is_completed() for work in works))
    assert all(tensor.eq(3).all() for tensor in tensors)
    assert works[0].is_success()
    assert works[0].result()[0] is tensors[0]


def a_blocking_call_keeps_its_place_behind_async_ones():
    tensor = torch.ones(300_000)
    for _ in range(5):
        dist.all_reduce(tensor, async_op=True)
    dist.all_reduce(tensor)
    assert tensor.eq(3**6).all()


def a_callbacks_collective_has_the_same_place_on_every_rank():
    def follow(future):
        return dist.all_reduce(future.value()[0][:2], async_op=True).get_future().wait()

    # Rank 0 adds its callback before the collective can end, and the others after it has.
    if dist.get_rank():
        dist.recv(torch.empty(1), 0)
    first, second = torch.ones(3), torch.ones(5)
    work = dist.all_reduce(first, async_op=True)
    if dist.get_rank():
        work.wait()
    future = work.get_future().then(follow)
    later = dist.all_reduce(second, async_op=True)
    if not dist.get_rank():
        for peer in (1, 2):
            dist.send(torch.empty(1), peer)
    future.wait()
    later.wait()
    assert (first.tolist(), second.tolist()) == ([9, 9, 3], [3] * 5)


def groups_run_side_by_side():
    groups = [dist.new_group(), dist.new_group()]
    tensors = [torch.ones(100_000), torch.ones(7)]
    order = [0, 1] if dist.get_rank() else [1, 0]
    for work in [dist.all_reduce(tensors[i], group=groups[i], async_op=True) for i in order]:
        work.wait()
    assert all(tensor.eq(3).all() for tensor in tensors)


def destroyed_groups_leave_no_threads_or_descriptors():
    def cycle():
        group = dist.new_group()
        dist.all_reduce(torch.ones(1), group=group, async_op=True).wait()
        dist.destroy_process_group(group)
        del group
        gc.collect()  # Torch 2.5 only drops its references.
        return psutil.Process().num_fds(), threading.active_count()

    dist.barrier()
    assert cycle() == cycle() == cycle()


def messages_match_by_tag_then_in_order():
    sizes = {5: 3, 7: 100_000}
    if dist.get_rank() == 0:
        sent = [(tag, torch.full((sizes[tag],), float(n))) for n, tag in enumerate((5, 7, 5, 7))]
        for work in [dist.isend(tensor, 1, tag=tag) for tag, tensor in sent]:
            work.wait()
    elif dist.get_rank() == 1:
        for tag, expected in (7, 1), (7, 3), (5, 0), (5, 2):
            tensor = torch.empty(sizes[tag])
            dist.recv(tensor, 0, tag=tag)
            assert tensor.eq(expected).all()


def a_recv_from_any_source_tells_which():
    if dist.get_rank():
        dist.send(torch.full((50_000,), dist.get_rank()), 0)
        return
    tensor = torch.empty(50_000, dtype=torch.int64)
    assert {(dist.recv(tensor), tensor.unique().item()) for _ in range(2)} == {(1, 1), (2, 2)}


def a_coalesced_batch_has_one_handle():
    rank, tensor = dist.get_rank(), torch.empty(2)
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as batch:
        dist.isend(torch.full((2,), float(rank)), (rank + 1) % 3)
        dist.irecv(tensor, (rank - 1) % 3)
    batch.wait()
    assert tensor.tolist() == [(rank - 1) % 3] * 2


def objects_travel():
    gathered = [None] * 3
    dist.all_gather_object(gathered, {"rank": "x" * dist.get_rank()})
    assert gathered == [{"rank": ""}, {"rank": "x"}, {"rank": "xx"}]


def torchs_shorthand_overloads_work():
    group, tensor = dist.group.WORLD, torch.tensor([float(dist.get_rank())])
    group.allreduce(tensor).wait()
    group.allreduce([tensor.add_(dist.get_rank())], ReduceOp.MAX).wait()
    group.broadcast(tensor.add_(dist.get_rank()), 1).wait()
    gathered = [torch.empty(1) for _ in range(3)]
    group.allgather(gathered, tensor).wait()
    assert torch.cat(gathered).tolist() == [6, 6, 6]
    assert (group.name(), dist.get_backend()) == ("rankup", "rankup")


def functional_collectives_work():
    from torch.distributed import _functional_collectives as functional

    group, tensor = dist.group.WORLD, torch.arange(3.0) + dist.get_rank()
    total = functional.all_reduce(tensor, "sum", group)
    dist.barrier()  # The handle must outlive its operation.
    assert total.tolist() == [3, 6, 9]
    assert functional.all_gather_tensor(tensor[:1], 0, group).tolist() == [0, 1, 2]
    assert functional.reduce_scatter_tensor(tensor, "sum", 0, group).tolist() == [3 + 3 * dist.get_rank()]
    assert functional.all_to_all_single(tensor, None, None, group).tolist() == tensor.tolist()


def elements_pair_up_by_index_whatever_the_layout():
    values = torch.arange(24.0).view(1, 2, 3, 4)
    layouts = [values, values.contiguous(memory_format=torch.channels_last), values.mT.contiguous().mT]
    tensor = layouts[dist.get_rank()].clone()
    dist.all_reduce(tensor)
    assert torch.equal(tensor, values * 3)


def special_tensors_work():
    with torch.inference_mode():
        inferred = torch.ones(4, 2)[:, 0]
    conjugate = torch.tensor([1 + 2j]).conj()
    for tensor in (inferred, torch.nn.Parameter(torch.ones(2, 3).t()), torch.tensor(1.0)):
        dist.all_reduce(tensor, async_op=True).wait()
        assert tensor.eq(3).all()
    # The dispatcher would hand any backend a copy of it.
    backend().allreduce([conjugate]).wait()
    assert conjugate.item() == 3 - 6j


def storage_stays_resizable_as_fsdp_needs():
    tensor = torch.ones(100)
    dist.all_reduce(tensor)
    tensor.untyped_storage().resize_(0)
    assert tensor.untyped_storage().nbytes() == 0


def overflow_is_silent_and_a_float16_mean_avoids_it():
    huge, large = torch.full((2,), 3e38), torch.full((2,), 60_000, dtype=torch.float16)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dist.all_reduce(huge)
    dist.all_reduce(large, ReduceOp.AVG)
    assert huge.isinf().all()
    assert large.tolist() == pytest.approx([60_000] * 2, rel=2e-3)


def rarer_dtypes_and_premul_sum_work():
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16, torch.uint32, torch.uint64):
        tensor = torch.tensor([1.0, 2.0]).to(dtype)
        dist.all_reduce(tensor)
        assert tensor.float().tolist() == [3, 6]
    tensor = torch.ones(2)
    dist.all_reduce(tensor, dist._make_nccl_premul_sum(float(dist.get_rank() + 1)))
    assert tensor.tolist() == [6, 6]


def the_profiler_sees_collectives():
    with torch.profiler.profile() as profile:
        sum_of_ranks()
        dist.broadcast(torch.ones(1), 0, async_op=True).wait()
        sent = dist.isend(torch.ones(1), (dist.get_rank() + 1) % 3)
        dist.recv(torch.ones(1), (dist.get_rank() - 1) % 3)
        sent.wait()
    names = {event.name for event in profile.events()}
    assert names >= {"rankup:all_reduce", "rankup:broadcast", "rankup:send", "rankup:recv"}


@pytest.mark.parametrize(
    "check",
    [
        async_calls_return_before_the_peers_come_and_end_unattended,
        a_blocking_call_keeps_its_place_behind_async_ones,
        a_callbacks_collective_has_the_same_place_on_every_rank,
        groups_run_side_by_side,
        messages_match_by_tag_then_in_order,
        a_recv_from_any_source_tells_which,
        a_coalesced_batch_has_one_handle,
        objects_travel,
        torchs_shorthand_overloads_work,
        functional_collectives_work,
        elements_pair_up_by_index_whatever_the_layout,
        special_tensors_work,
        storage_stays_resizable_as_fsdp_needs,
        overflow_is_silent_and_a_float16_mean_avoids_it,
        rarer_dtypes_and_premul_sum_work,
        the_profiler_sees_collectives,
    ],
    ids=lambda function: function.__name__,
)
def test_on_three_ranks(three, check):
    assert three.run(check) == [None] * 3


def test_destroyed_groups_leave_nothing_behind(make_ranks):
    assert make_ranks(2).join().run(destroyed_groups_leave_no_threads_or_descriptors) == [None] * 2


WRONG_CALLS = {
    "Cannot use ReduceOp.BAND with torch.float32": lambda: dist.all_reduce(torch.ones(1), ReduceOp.BAND),
    "rank 7 is not in this group of 3": lambda: dist.group.WORLD.broadcast(torch.ones(1), 7),
    "rank -1 is not in this group of 3": lambda: dist.group.WORLD.send([torch.ones(1)], -1, 0),
    "expected 3 tensors, one per rank, not 1": lambda: dist.all_gather([torch.ones(1)], torch.ones(1)),
    "has 2 elements of torch.float32": lambda: dist.all_gather([torch.ones(2)] * 3, torch.ones(1)),
    "does not divide among 3 ranks": lambda: dist.all_to_all_single(torch.ones(4), torch.ones(4)),
    "do not divide dimension 0": lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3), [1, 1, 2]),
    "only in the COO layout, in all_reduce": lambda: backend().broadcast([torch.ones(1).to_sparse()], 0),
    "only ReduceOp.SUM, not MAX": lambda: dist.all_reduce(torch.ones(1).to_sparse(), ReduceOp.MAX),
    "whose storage was freed": lambda: dist.group.WORLD.allreduce(freed()),
}


def backend():
    """Past the dispatcher, which refuses some calls in its own words."""
    return dist.group.WORLD._get_backend(torch.device("cpu"))


def freed():
    tensor = torch.ones(9)
    tensor.untyped_storage().resize_(0)
    return tensor


def wrong_call(message):
    return outcome(WRONG_CALLS[message])


@pytest.mark.parametrize("message", WRONG_CALLS)
def test_a_wrong_argument_raises_in_the_caller_and_spares_the_group(three, message):
    text = three[0].run(wrong_call, message)
    assert text.startswith("ValueError")
    assert message in text
    assert three.run(sum_of_ranks) == [3, 3, 3]


def dump_with_calls_pending():
    dist.all_reduce(torch.ones(2, 3))
    if dist.get_rank() == 0:
        dist.broadcast(torch.ones(5, dtype=torch.int64), 0, async_op=True)
        eventually(lambda: recorder.dump(False)["pg_status"]["0"]["last_started_collective"] == 2)
        dist.barrier(async_op=True)
        dist.irecv(torch.ones(1), 1)
    return json.loads(json.dumps(recorder.dump(True)))


def test_the_recorder_shows_finished_running_and_queued_calls(make_ranks):
    dump, _ = make_ranks(2).join().run(dump_with_calls_pending)
    assert dump["pg_config"] == {"0": {"name": "0", "desc": "default_pg", "ranks": "[0, 1]"}}
    status = dump["pg_status"]["0"]
    assert (status["last_enqueued_collective"], status["last_completed_collective"]) == (3, 1)
    fields = ("profiling_name", "collective_seq_id", "is_p2p", "input_sizes", "input_dtypes", "retired")
    assert [[entry[field] for field in fields] for entry in dump["entries"]] == [
        ["rankup:all_reduce", 1, False, [[2, 3]], ["Float"], True],
        ["rankup:broadcast", 2, False, [[5]], ["Long"], False],
        ["rankup:recv 0<-1", 3, True, [[1]], ["Float"], False],
        ["rankup:barrier", 3, False, [], [], False],
    ]


def past_two_gibibytes():
    # NumPy asks for huge pages, and page faults are most of this test's time.
    rank, tensor = dist.get_rank(), torch.from_numpy(values := np.ones(2**31 + 4096, np.uint8))
    tensor[-1] = 10 + rank
    dist.all_reduce(tensor)
    summed = values[:-1].min(), values[:-1].max(), values[-1]
    tensor[-2] = 50 + rank
    (dist.recv if rank else dist.send)(tensor, 1 - rank)
    return summed, tensor[-2].item()


@pytest.mark.slow
def test_tensors_over_two_gibibytes(make_ranks, transport):
    need(psutil.virtual_memory().available > 6 * 2**30, "it takes 5 GiB of memory")
    assert make_ranks(2, transport).join().run(past_two_gibibytes) == [((2, 2, 21), 50)] * 2
