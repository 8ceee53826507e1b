"""The C core: its arithmetic, what it refuses, and the calls that it repeats by itself."""

import contextlib
import importlib
import itertools
import mmap
import operator
import os
import signal
import socket
import struct
import sys
import threading
import time
import unittest.mock
import weakref

import pytest
import torch
import torch.distributed as dist

from rankup.backend import native, operations, options, recorder, staging
from rankup.backend.native import core
from rankup.backend.staging import bytes_of
from rankup.bench.cases import Case
from rankup.bench.plan import COLLECTIVES, Plan
from tests.backend import reference
from tests.backend.ranks import Ranks, outcome, set_timeout, sum_of_ranks
from tests.support.needs import need
from tests.support.processes import PATIENCE, eventually

CORE = {"RANKUP_CORE": "auto"}
OPS = {
    "sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": operator.and_,
    "bor": operator.or_,
    "bxor": operator.xor,
}


@pytest.fixture(scope="module", autouse=True)
def built():
    need(core is not None, "the C core is not built: run `make core`")


def view(size):
    return memoryview(bytearray(size))


@pytest.fixture
def one_thread():
    """On a busy machine, torch's threads spend far longer waiting for each other than computing."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_every_kernel_of_every_instruction_set_agrees_with_torch(one_thread):
    generator = torch.Generator().manual_seed(0)
    for instruction_set, kernels in core.kernels().items():
        for (op, name), kernel in kernels.items():
            dtype = getattr(torch, name)
            for count in (1, 7, 33, 70_001):
                # Any bits at all, so NaNs, infinities and subnormal numbers too, at odd addresses.
                size = count * dtype.itemsize
                raw = torch.randint(256, (2, 1 + size), dtype=torch.uint8, generator=generator)
                left, right = (row[1:].clone().view(dtype) for row in raw)
                first, second = (bytes_of(row)[1:] for row in raw)
                kernel(first, second, (first, second)[count % 3 % 2])
                result = raw[count % 3 % 2, 1:].clone().view(dtype)
                torch.testing.assert_close(
                    result,
                    OPS[op](left, right),
                    rtol=0,
                    atol=0,
                    equal_nan=True,
                    msg=f"{instruction_set} {op} {name}",
                )


@pytest.mark.parametrize("sizes", [(4, 8, 8), (8, 4, 8), (8, 8, 4), (6, 6, 6)])
def test_a_kernel_refuses_operands_that_do_not_fit(sizes):
    with pytest.raises(ValueError, match="whole elements, and of one size"):
        native.KERNELS["sum", "float32"](*map(view, sizes))


@pytest.fixture
def rings():
    """Both ends of a link, its memory, and the second end's doorbell."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        memory = memoryview(mmap.mmap(-1, 32 * 1024))
        first = core.ring_channel(1, ours.fileno(), memory, True)
        yield first, core.ring_channel(0, theirs.fileno(), memory, False), memory, theirs


def test_a_schedule_refuses_steps_that_do_not_fit(rings):
    channel, kernel, whole = rings[0], native.KERNELS["sum", "float32"], view(16)
    send = (core.STEP_SEND, channel, view(4), None, None, None, -1, False)
    for steps, why in [
        ([(99, *send[1:])], "no such kind"),
        ([(core.STEP_SEND, None, *send[2:])], "needs a channel"),
        ([(*send[:6], 0, False)], "only an earlier one"),
        ([send, (core.STEP_SEND, channel, view(8), None, None, None, 0, False)], "as long"),
        ([(core.STEP_SEND, channel, whole[4:], *send[3:])], "past the end"),
        ([(core.STEP_COPY, None, view(4), view(8), None, None, -1, False)], "differ in size"),
        ([(core.STEP_CHECK, channel, view(8), view(16), None, None, -1, False)], "too short"),
        ([(core.STEP_REDUCE, channel, view(6), view(6), None, kernel, -1, False)], "whole elements"),
        ([(core.STEP_REDUCE, channel, view(4), view(4), None, print, -1, False)], "needs a kernel"),
    ]:
        with pytest.raises(ValueError, match=why):
            core.Schedule([steps], [whole[:8]])
    with pytest.raises(TypeError):
        core.Schedule([[(core.STEP_RECEIVE, channel, memoryview(b"read only"), *send[3:])]], [])
    with pytest.raises(ValueError, match="another size"):
        core.Schedule([[send]], [whole]).run([view(8)], print)


EMPTIED, FIRST_HEADER = 64, 256  # Where the first end's ring has them.


@pytest.mark.parametrize("size", [0, 769, 57 << 24, 2**32 - 1])
def test_an_impossible_length_in_shared_memory_closes_the_link(rings, size):
    first, second, memory, _ = rings
    assert first.write(view(8)) == 8
    assert struct.unpack_from("=Q", memory, FIRST_HEADER) == (1 << 32 | 8,)
    struct.pack_into("=Q", memory, FIRST_HEADER, 1 << 32 | size)
    assert second.read(view(4096)) == -1


@pytest.mark.parametrize("emptied", [17, 2**31])
def test_room_that_was_never_used_closes_the_link(rings, emptied):
    first, _, memory, _ = rings
    assert [first.write(view(1)) for _ in range(17)] == [1] * 16 + [0]
    struct.pack_into("=I", memory, EMPTIED, emptied)
    assert first.write(view(1)) == -1


def test_a_piece_of_the_wrong_length_is_not_reduced(rings):
    first, second, _, _ = rings
    data, kernel = view(8), native.KERNELS["sum", "uint8"]
    first.write(memoryview(b"four"))
    schedule = core.Schedule([[(core.STEP_REDUCE, second, data, data, None, kernel, -1, True)]], [data])
    assert (schedule.run([data], print), bytes(data)) == ((core.RUN_CLOSED, 0), bytes(8))


def test_what_a_peer_wrote_before_its_end_is_delivered(rings):
    first, second, _, doorbell = rings
    second.write(memoryview(b"last"))
    doorbell.close()
    data = view(8)
    schedule = core.Schedule([[(core.STEP_RECEIVE, first, data, None, None, None, -1, False)]], [data])
    assert (schedule.run([data], print), bytes(data[:4])) == ((core.RUN_CLOSED, 1), b"last")


def test_one_rank_without_the_core_puts_only_its_own_groups_on_the_python_path(make_ranks):
    ranks = make_ranks(
        3, [{"RANKUP_CORE": each, "RANKUP_DEBUG": "INFO"} for each in ("auto", "auto", "off")]
    ).join()
    for size in (2, 3):
        for count in (5, 300_001):
            assert all(ranks.run(repeat_on_other_tensors, size, count))
    assert all(ranks.run(reference.check, reference.send_and_recv, 3, "mixed"))
    assert "group 0: collectives run in Python, for want of the C core on rank 2" in ranks[0].output
    assert "collectives run in the C core" in ranks[0].output


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    with contextlib.closing(Ranks([None] * 4, tmp_path_factory.mktemp("ranks"), CORE)) as ranks:
        yield ranks.join()


def repeat_on_other_tensors(size, count):
    group, rank = reference.first_ranks(size), dist.get_rank()
    if rank >= size:
        return True
    for turn in range(6):
        values = torch.arange(count) % 97 + turn
        # The third is not contiguous, and an average is more than its schedule.
        total, mean, copy = (
            (values * (rank + 1.0)).repeat_interleave(step)[::step] for step in [1 + (turn == 2)] * 3
        )
        mode = {"group": group, "async_op": turn > 3}
        handles = [dist.all_reduce(total, **mode), dist.all_reduce(mean, dist.ReduceOp.AVG, **mode)]
        for handle in filter(None, [*handles, dist.broadcast(copy, 1, **mode), dist.barrier(**mode)]):
            handle.wait()
        right = values * (size * (size + 1) / 2)
        assert (total.equal(right), mean.equal(right / size), copy.equal(values * 2.0)) == (True,) * 3
    return True


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("count", [0, 5, 513, 1_200_001])
def test_a_repeated_call_works_on_its_own_tensor(four, size, count):
    assert all(four.run(repeat_on_other_tensors, size, count))


def repeat_every_collective(size, count):
    """Return how many were worked out in Python."""
    group = reference.first_ranks(size)
    if dist.get_rank() >= size:
        return 0
    with unittest.mock.patch.object(operations, "Operation", wraps=operations.Operation) as made:
        for name, root, op in itertools.product(COLLECTIVES[:-1], (0, 1), ("sum", "max")):
            for round_ in range(3):
                case = Case(Plan(name, op=op, root=root), count, torch.device("cpu"), group)
                case.fill(round_)
                before = made.call_count
                case.call()
                assert case.count_wrong(round_) == 0, (name, root, op, round_)
                assert not round_ or made.call_count == before, (name, root, op, round_)
    return made.call_count


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("count", [3, 70_001])
def test_every_collective_is_repeated_without_python_and_keeps_its_root_and_operation(four, size, count):
    assert all(four.run(repeat_every_collective, size, count)[:size])


def test_the_fields_of_every_type_of_options_are_found():
    assert list(options.offsets()) == options._TYPES


def repeat_on_tensors_that_look_the_same(with_dlpack):
    if not with_dlpack:  # As before torch 2.10.
        with unittest.mock.patch.object(torch.Tensor, "__dlpack_c_exchange_api__", None, create=True):
            importlib.reload(staging)
    # Past the dispatcher, which would resolve some of them.
    backend, opts = dist.group.WORLD._get_backend(torch.device("cpu")), dist.AllreduceOptions()
    values = torch.tensor([[1.0, 2.0], [3.0, 4.0]]) + dist.get_rank()
    total, original = 4 * (values - dist.get_rank()) + 6, values.clone()
    odd = dist.get_rank() % 2
    for tensor, right in [
        (values.clone(), total),
        (values.t().contiguous().t() if odd else values.clone(), total),
        (torch._neg_view(-values) if odd else values.clone(), total),
        (original._lazy_clone(), total),
        (torch.nn.Parameter(values.clone()), total),
        (values.int(), total.int()),
        (values * 1j, total * 1j),
        ((values * -1j).conj() if odd else values * 1j, total * 1j),
    ]:
        work = backend.allreduce([tensor], opts)
        assert work.result()[0] is tensor
        assert tensor.detach().resolve_conj().resolve_neg().equal(right), tensor
        dist.barrier()
    return original.equal(values)


@pytest.mark.parametrize("with_dlpack", [True, False])
def test_a_repeat_is_not_fooled_by_a_tensor_that_looks_the_same(make_ranks, with_dlpack):
    assert all(make_ranks(4, CORE).join().run(repeat_on_tensors_that_look_the_same, with_dlpack))


def repeat_with_other_overlaps(size, count):
    group, rank = reference.first_ranks(size), dist.get_rank()
    if rank >= size:
        return True
    whole, own = torch.arange(float(size * count)), slice(rank * count, (rank + 1) * count)
    sent = torch.cat([whole[own] + peer for peer in range(size)])
    for inside in (False, True, False, True):
        gathered = torch.zeros_like(whole)
        part = gathered[own].copy_(whole[own]) if inside else whole[own].clone()
        reference.all_gather_single(gathered, part, group)
        assert gathered.equal(whole)
        part = gathered[:count] if inside else torch.zeros(count)
        reference.reduce_scatter_single(part, gathered, group=group)
        assert part.equal(whole[own] * size)
        source = whole + rank
        result = source if inside else torch.zeros_like(whole)
        dist.all_to_all_single(result, source, group=group)
        assert result.equal(sent)
    return True


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("count", [3, 700_001])
def test_a_repeat_minds_how_its_tensors_overlap(four, size, count):
    assert all(four.run(repeat_with_other_overlaps, size, count))


def record_of_repeats():
    for shape in [(2, 3), (6,)] * 150:
        dist.all_reduce(torch.ones(shape))
    (dist.recv if dist.get_rank() else dist.send)(torch.ones(1), 1 - dist.get_rank())
    dist.all_reduce(torch.ones(6))
    dist.barrier()
    fields = ("profiling_name", "collective_seq_id", "input_sizes", "retired")
    return [[entry[field] for field in fields] for entry in recorder.dump(True)["entries"]]


def test_the_recorder_has_repeated_calls_in_order_among_the_others(make_ranks):
    entries, _ = make_ranks(2, CORE).join().run(record_of_repeats)
    assert [number for _, number, *_ in entries] == [*range(48, 301), 300, 301, 302]
    assert entries[-5:] == [
        ["rankup:all_reduce", 299, [[2, 3]], True],
        ["rankup:all_reduce", 300, [[6]], True],
        ["rankup:send 0->1", 300, [[1]], True],
        ["rankup:all_reduce", 301, [[6]], True],
        ["rankup:barrier", 302, [], True],
    ]


def tensor_is_freed():
    dist.all_reduce(tensor := torch.ones(12_345))
    reference = weakref.ref(tensor)
    del tensor
    return eventually(lambda: reference() is None)


def test_a_compiled_call_does_not_keep_its_tensor(four):
    assert all(four.run(tensor_is_freed))


def all_reduce_without_letting_go_of_the_gil():
    tensor = torch.zeros(300_000)
    dist.all_reduce(tensor)
    values = tensor.fill_(1).numpy()
    workers = [thread.ident for thread in threading.enumerate() if thread.name == "rankup-worker"]
    sys.setswitchinterval(10 * PATIENCE)
    eventually(lambda: all(sys._current_frames()[each].f_code.co_name == "_serve" for each in workers))
    work, deadline = dist.all_reduce(tensor, async_op=True), time.monotonic() + PATIENCE / 2
    while values[-1] != 2 and time.monotonic() < deadline:
        pass
    return float(values[-1]), work.wait()


def test_an_asynchronous_call_needs_no_gil(make_ranks):
    assert make_ranks(2, CORE).join().run(all_reduce_without_letting_go_of_the_gil) == [(2, True)] * 2


def signal_during_a_repeated_call():
    handled = []
    sum_of_ranks()

    def handler(*_):
        dist.send(torch.empty(1), 1)
        handled.append(sum_of_ranks())

    def signal_when_it_waits():
        eventually(lambda: recorder.dump(False)["pg_status"]["0"]["last_started_collective"] == 2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGWINCH)

    tensor = torch.full((4,), 10.0)
    if dist.get_rank():
        dist.recv(torch.empty(1), 0)
        dist.all_reduce(tensor)
        return tensor[0].item(), [sum_of_ranks()]
    signal.signal(signal.SIGWINCH, handler)
    threading.Thread(target=signal_when_it_waits).start()
    dist.all_reduce(tensor)
    return tensor[0].item(), handled


def test_any_signal_handler_may_call_inside_a_repeated_call(make_ranks):
    assert make_ranks(2, CORE).join().run(signal_during_a_repeated_call) == [(20, [1])] * 2


def test_repeated_calls_that_differ_raise_on_every_rank(make_ranks):
    ranks = make_ranks(2, CORE).join()
    assert ranks.run(sum_of_ranks, 4) == ranks.run(sum_of_ranks, 50_000) == [1, 1]
    for rank, count in zip(ranks, (4, 50_000), strict=True):
        rank.begin(outcome, sum_of_ranks, count)
    assert set(ranks.results()) == {
        "MismatchError: rankup: ranks disagree on collective 3 of group 0: "
        "rank 0 called all_reduce(4 x float32, sum); rank 1 called all_reduce(50000 x float32, sum)"
    }


def test_a_repeated_call_times_out(make_ranks):
    ranks = make_ranks(2, CORE).join()
    ranks.run(sum_of_ranks)
    ranks[0].run(set_timeout, 0.3)
    assert ranks[0].run(outcome, sum_of_ranks).endswith("collective 2 of group 0: rank 1 did not call it")


def test_a_repeated_call_notices_a_death_while_it_waits_for_another_rank(make_ranks):
    ranks = make_ranks(4, CORE).join()
    ranks.run(sum_of_ranks)
    ranks[2].begin(outcome, sum_of_ranks)
    os.kill(ranks[3].pid, signal.SIGKILL)
    assert ranks[2].result().startswith("PeerLostError: rankup: rank 3 ")
