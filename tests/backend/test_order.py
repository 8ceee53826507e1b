"""Collectives keep their order whoever calls them: any thread, a callback or a signal handler."""

import contextlib
import functools
import random
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from rankup.backend import calls, recorder
from rankup.backend.algorithms import opening
from rankup.backend.algorithms.context import GroupContext
from rankup.backend.topology import Topology
from rankup.backend.transport.exchange import Disagreement
from rankup.backend.transport.tcp import TcpLink
from tests.backend.ranks import Ranks, outcome, set_timeout, sum_of_ranks
from tests.support.processes import PATIENCE, eventually


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    with contextlib.closing(Ranks([None] * 3, tmp_path_factory.mktemp("ranks"))) as ranks:
        yield ranks.join()


class Program:
    """Drawn calls on one group. Every rank draws the same calls, and its own pauses between them.

    The calls have one size and differ only in their values, so only the order can pair them rightly.
    """

    def __init__(self, seed, group):
        self._group = group
        self._members = dist.get_process_group_ranks(group)
        self._draw = random.Random(seed)
        self._pauses = random.Random(f"{seed}/{dist.get_rank()}")
        self._count = self._draw.choice([4, 20_000])
        self._issued = []

    def run(self):
        self._steps(self._draw, depth=0)
        for _, _, ending in self._issued:
            ending.wait()
        values = [(tensor.unique().tolist(), [right]) for tensor, right, _ in self._issued if right]
        return len(values), [pair for pair in values if pair[0] != pair[1]]

    def _steps(self, draw, depth):
        handles = []
        for _ in range(draw.randint(1, 3) if depth else 25):
            if self._pauses.random() < 0.3:
                time.sleep(self._pauses.random() * 0.003)
            step = draw.choice(["async", "async", "blocking", "wait", "callback", "callback", "thread"])
            if step == "wait" and handles:
                draw.choice(handles).wait()
            elif step == "callback" and handles and depth < 2:
                source = draw.choice(handles)
                future = source.get_future() if isinstance(source, dist.Work) else source
                body = functools.partial(self._callback, random.Random(draw.random()), depth + 1)
                handles.append(future.then(body))
                self._issued.append((torch.zeros(1), None, handles[-1]))
            elif step == "thread" and not depth:
                with ThreadPoolExecutor(1) as thread:
                    handles.append(thread.submit(self._call, draw, async_op=True).result())
            elif handle := self._call(draw, async_op=step != "blocking"):
                handles.append(handle)

    def _callback(self, draw, depth, future):
        self._steps(draw, depth)

    def _call(self, draw, async_op):
        value, root = draw.randint(1, 10**6), draw.choice(self._members)
        tensor = torch.full((self._count,), value * (dist.get_rank() + 1))
        if draw.random() < 0.8:
            work = dist.all_reduce(tensor, group=self._group, async_op=async_op)
            right = value * sum(member + 1 for member in self._members)
        else:
            work, right = dist.broadcast(tensor, root, self._group, async_op), value * (root + 1)
        self._issued.append((tensor, right, work or threading.Barrier(1)))
        return work


@functools.cache
def groups():
    made = [dist.group.WORLD, dist.new_group(), dist.new_group([0, 2])]
    return [group for group in made if group != dist.GroupMember.NON_GROUP_MEMBER]


def run_programs(seed):
    """One in the main thread, and one in a thread for each other group."""
    first, *others = [Program(f"{seed}/{index}", group) for index, group in enumerate(groups())]
    with ThreadPoolExecutor(len(others)) as threads:
        running = [threads.submit(program.run) for program in others]
        return [first.run(), *(each.result() for each in running)]


@pytest.mark.parametrize("seed", range(20))
def test_drawn_programs_give_the_expected_values(three, seed):
    for results in three.run(run_programs, seed):
        for checked, wrong in results:
            assert checked >= 5
            assert wrong == []


def in_both_timings(program):
    """Rank 0 goes through `program` before its first collective can end. The others wait after each call."""

    def run():
        rank, tensors = dist.get_rank(), {}

        def all_reduce(value):
            tensors[value] = torch.full((4,), value)
            return dist.all_reduce(tensors[value], async_op=True)

        def call(value):
            work = all_reduce(value)
            assert not rank or work.wait()
            return work

        if rank:
            dist.recv(torch.empty(1), 0)
        endings = program(call, all_reduce)
        for peer in () if rank else (1, 2):
            dist.send(torch.empty(1), peer)
        for ending in endings:
            ending.wait()
        dist.barrier()
        return {value: tensor.unique().item() for value, tensor in tensors.items()}

    return run()


def a_callback_added_after_a_later_call(call, all_reduce):
    future = call(1).get_future()
    return [call(10), future.then(lambda _: all_reduce(100)), call(1000)]


def callbacks_added_against_the_order_of_their_futures(call, all_reduce):
    first, second = call(1).get_future(), call(10).get_future()
    second.add_done_callback(lambda _: all_reduce(100))
    return [first.then(lambda _: all_reduce(1000))]


def a_chain_of_callbacks(call, all_reduce):
    chain = call(1).get_future().then(lambda _: all_reduce(10).get_future().wait())
    return [call(100), chain.then(lambda _: all_reduce(1000))]


@pytest.mark.parametrize(
    "program",
    [
        a_callback_added_after_a_later_call,
        callbacks_added_against_the_order_of_their_futures,
        a_chain_of_callbacks,
    ],
    ids=lambda function: function.__name__,
)
def test_a_callback_has_the_place_where_it_was_added(three, program):
    assert three.run(in_both_timings, program) == [{1: 3, 10: 30, 100: 300, 1000: 3000}] * 3


def a_callback_runs_although_a_later_collective_cannot():
    if dist.get_rank():
        dist.recv(torch.empty(1), 0)
        sum_of_ranks()
        dist.recv(torch.empty(1), 0)
        return sum_of_ranks()
    first, second = (dist.all_reduce(torch.zeros(4), async_op=True) for _ in range(2))
    called = first.get_future().then(lambda _: None)
    for ending in (called, second):
        for peer in (1, 2):
            dist.send(torch.empty(1), peer)
        ending.wait()
    return second.result()[0].unique().item()


def test_a_callback_does_not_wait_for_later_collectives(three):
    assert three.run(a_callback_runs_although_a_later_collective_cannot) == [3, 3, 3]


def a_messages_callback_waits_for_another_message():
    if dist.get_rank() == 1:
        dist.recv(torch.empty(1), 0)
        for value in (1.0, 2.0):
            dist.send(torch.tensor([value]), 0)
    if dist.get_rank():
        return None
    first, second = torch.zeros(1), torch.zeros(1)
    both = dist.irecv(first, 1).get_future().then(lambda _: dist.recv(second, 1))
    dist.send(torch.empty(1), 1)
    return both.wait(), first.item(), second.item()


def test_a_messages_callback_does_not_hold_up_other_messages(three):
    assert three.run(a_messages_callback_waits_for_another_message)[0] == (1, 1, 2)


def has_started(number):
    return recorder.dump(False)["pg_status"]["0"]["last_started_collective"] == number


def interrupt_an_all_reduce(number):
    """The handler runs while the collective waits for the peer, and lets the peer go on."""
    results = []

    def handler(*_):
        dist.send(torch.empty(1), 1)
        results.append(outcome(sum_of_ranks, 7))

    def signal_when_it_waits():
        eventually(lambda: has_started(1))
        signal.pthread_kill(threading.main_thread().ident, number)

    if dist.get_rank():
        dist.recv(torch.empty(1), 0)
        return [sum_of_ranks(500_000), sum_of_ranks(7)]
    signal.signal(number, handler)
    threading.Thread(target=signal_when_it_waits).start()
    return [sum_of_ranks(500_000), *results]


def test_a_signal_handler_may_call_a_collective_inside_another(make_ranks):
    assert make_ranks(2).join().run(interrupt_an_all_reduce, signal.SIGTERM) == [[1, 1]] * 2


@pytest.mark.skipif(not hasattr(dist.BarrierOptions, "asyncOp"), reason="no call runs in the caller's thread")
def test_a_handler_that_was_not_foreseen_is_refused_and_does_not_hang(make_ranks):
    first, second = make_ranks(2).join().run(interrupt_an_all_reduce, signal.SIGWINCH)
    assert (first[0], second) == (1, [1, 1])
    assert first[1] == (
        "AbortedError: rankup: rank 0 cannot wait for a collective in a finalizer or signal handler that has "
        "interrupted all_reduce(500000 x float32, sum), collective 1 of group 0"
    )


def handle_a_signal_at_every_line():
    """Whatever lock the backend holds at a line, the handler's calls must not need it."""
    handled = []

    def calls_of_every_kind(tag):
        work = dist.all_reduce(total := torch.ones(1), async_op=True)
        done = work.get_future().then(lambda _: dist.barrier())
        sent = dist.group.WORLD.send([total.new_ones(1)], 0, tag)
        dist.group.WORLD.recv([received := torch.zeros(1)], 0, tag).wait()
        for ending in (work, done, sent):
            ending.wait()
        dist.barrier()
        return (total + received).item()

    def trace(frame, event, argument):
        if not frame.f_globals["__name__"].startswith("rankup.backend."):
            return None
        signal.raise_signal(signal.SIGUSR1)
        return trace

    signal.signal(signal.SIGUSR1, lambda *_: handled.append(calls_of_every_kind(tag=1)))
    sys.settrace(trace)
    try:
        return calls_of_every_kind(tag=0), set(handled), len(handled) > 100
    finally:
        sys.settrace(None)


def test_a_signal_may_come_at_any_line(make_ranks):
    assert make_ranks(1).join().run(handle_a_signal_at_every_line) == [(2, {2}, True)]


def block_the_worker():
    global release
    release, entered = threading.Event(), threading.Event()
    work = dist.all_reduce(torch.ones(1), async_op=True)
    work.get_future().then(lambda _: entered.set() or release.wait(PATIENCE))
    dist.send(torch.empty(1), 1)
    assert entered.wait(PATIENCE)


def let_the_callback_begin():
    dist.recv(torch.empty(1), 0)
    dist.all_reduce(torch.ones(1))


@pytest.fixture
def stuck_rank(make_ranks):
    first, second = ranks = make_ranks(2).join()
    first.begin(block_the_worker)
    second.begin(let_the_callback_begin)
    ranks.results()
    return first


def test_a_wait_behind_a_stuck_callback_ends_at_the_timeout(stuck_rank):
    stuck_rank.run(set_timeout, 0.2)
    assert stuck_rank.run(outcome, sum_of_ranks) == (
        "PeerTimeoutError: rankup: timed out after 0.2 s in group 0: on rank 0, a future's callback has not "
        "returned"
    )


def numbers_before_and_after_the_callback():
    def numbers():
        return [entry["collective_seq_id"] for entry in recorder.dump(True)["entries"] if not entry["is_p2p"]]

    dist.barrier(async_op=True)
    before = numbers()
    release.set()
    eventually(lambda: has_started(2))
    return before, numbers()


def test_the_recorder_gives_no_number_that_a_callback_could_still_take(stuck_rank):
    assert stuck_rank.run(numbers_before_and_after_the_callback) == ([1], [1, 2])


def test_the_same_call_under_another_number_is_a_disagreement():
    call = calls.signature_of("barrier")
    ours, theirs = socket.socketpair()
    with ours, theirs:
        context = GroupContext(Topology(0, "ab"), {1: TcpLink(1, ours, "test")}, print)
        context.begin(call, 7)
        theirs.sendall(call.stamp(8))
        with pytest.raises(Disagreement):
            opening.agree(context)
