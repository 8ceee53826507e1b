"""Send and recv under load, where a peer's memory cannot be read, and when a rank ends half-way."""

import ctypes
import os
import random
import re
import signal
import struct
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.backend.ranks import outcome
from tests.support.hosts import why_no_namespaces
from tests.support.needs import need
from tests.support.processes import eventually, free_port

LIBC = ctypes.CDLL(None, use_errno=True)
COUNTS = [0, 1, 1000, 16_384, 16_385, 300_000, 700_001]  # Around the limits of an offer and of a chunk.
kept = []


def exchange(count=700_001, turn=0):
    rank, values, received = dist.get_rank(), torch.arange(count) % 251 + turn, torch.empty(count)
    for work in [dist.isend((values + rank).float(), 1 - rank), dist.irecv(received, 1 - rank)]:
        work.wait()
    return received.equal((values + 1 - rank).float())


def drawn_messages(tag):
    """Every rank draws the same messages, and its own order of waiting for them."""
    draw, rank, checked = random.Random(tag), dist.get_rank(), 0
    for _ in range(12):
        works, expected = [], []
        for _ in range(draw.randint(1, 25)):
            source, target, value = draw.randrange(3), draw.randrange(3), draw.randrange(1000)
            count, step = draw.choice(COUNTS), draw.choice([1, 1, 1, 2])
            if rank == source:
                works.append(dist.isend(torch.arange(count, dtype=torch.int32) + value, target, tag=tag))
            if rank == target:
                expected.append((torch.empty(count * step, dtype=torch.int32)[::step], value))
                works.append(dist.irecv(expected[-1][0], source, tag=tag))
        random.Random(rank).shuffle(works)
        for work in works[: draw.choice([0, len(works)])]:
            work.wait()
        eventually(lambda works=works: all(work.is_completed() for work in works))
        for tensor, value in expected:
            assert tensor.equal(torch.arange(len(tensor), dtype=torch.int32) + value)
        checked += len(expected)
    return checked


def drawn_messages_in_threads():
    with ThreadPoolExecutor(3) as threads:
        return sum(threads.map(drawn_messages, range(3)))


@pytest.mark.parametrize("cores", ["auto auto auto", "auto auto off"])
def test_drawn_messages_of_several_threads_arrive_whole_and_in_order(make_ranks, transport, cores):
    ranks = make_ranks(3, [{**transport, "RANKUP_CORE": each} for each in cores.split()]).join()
    assert min(ranks.run(drawn_messages_in_threads)) > 100


def forbid_reading_other_processes(action):
    """A seccomp filter for all threads."""
    call, seccomp = {"x86_64": (310, 317), "aarch64": (270, 277)}[os.uname().machine]
    load_number, jump_if_equal, give, allow = 0x20, 0x15, 0x06, 0x7FFF0000
    rules = [(load_number, 0, 0, 0), (jump_if_equal, 0, 1, call), (give, 0, 0, action), (give, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    no_new_privileges, with_filter, all_threads = 38, 1, 1
    assert LIBC.prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    assert LIBC.syscall(seccomp, with_filter, all_threads, program) == 0


@pytest.mark.parametrize("action", [0x80000000, 0x00050001], ids=["kill", "EPERM"])
def test_large_messages_arrive_under_seccomp(make_ranks, action):
    ranks = make_ranks(2).join()
    assert all(ranks.run(exchange))
    ranks[0].run(forbid_reading_other_processes, action)
    assert all(ranks.run(exchange, 700_001, 1))


def become_unreadable():
    """The kernel then refuses its peer as Yama would."""
    if os.getuid() == 0:
        os.setuid(65534)
    set_dumpable = 4
    assert LIBC.prctl(set_dumpable, *map(ctypes.c_ulong, (0, 0, 0, 0))) == 0


def test_large_messages_arrive_where_the_kernel_refuses_to_read_a_peer(make_ranks):
    ranks = make_ranks(2).join()
    assert all(ranks.run(exchange))
    ranks.run(become_unreadable)
    assert [ranks.run(exchange, 700_001, turn) for turn in (1, 2)] == [[True, True]] * 2


@pytest.mark.slow
def test_large_messages_arrive_between_pid_namespaces(start):
    need(not why_no_namespaces(), why_no_namespaces())
    script = (
        f"import torch.distributed as d, {__name__} as t; d.init_process_group('rankup'); assert t.exchange()"
    )
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env |= {"RANKUP_DEBUG": "INFO", "RANKUP_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    # Both have pid 1, and the same addresses.
    command = ["unshare", "--pid", "--fork", "--kill-child", "setarch", "-R", sys.executable, "-c", script]
    for job in [start(*command, env={**env, "RANK": str(rank)}) for rank in range(2)]:
        assert job.wait() == 0, job.output
        assert "via shared memory" in job.stderr


def offer_then_give_up_and_reuse_the_memory():
    """Below the group, so that the peer has not heard of it when it receives."""
    mailbox = dist.group.WORLD._get_backend(torch.device("cpu"))._communicator.mailbox
    message = mailbox.post(True, tensor := torch.ones(700_001), 1, 0)
    dist.barrier()
    message._request.cancel(RuntimeError())
    kept.append(tensor.fill_(2))


def receive_while_sending():
    dist.isend(torch.ones(1), 0)
    return outcome(dist.irecv(torch.zeros(700_001), 0).wait, timedelta(seconds=0.3))


def test_a_send_that_was_given_up_is_not_received(make_ranks):
    sender, receiver = ranks = make_ranks(2).join()
    sender.begin(offer_then_give_up_and_reuse_the_memory)
    receiver.begin(dist.barrier)
    ranks.results()
    assert receiver.run(receive_while_sending).startswith("PeerTimeoutError")


def exchange_for_ever():
    os.write(2, b"exchanging\n")
    while True:
        assert exchange(3_000_000)


def test_a_rank_that_is_killed_in_the_middle_of_messages_is_named(make_ranks, transport):
    survivor, victim = ranks = make_ranks(2, transport).join()
    for rank in ranks:
        rank.begin(outcome, exchange_for_ever)
    eventually(lambda: all("exchanging" in rank.output for rank in ranks))
    victim.kill()
    assert re.match(r"PeerLostError: rankup: rank 1 .* died before the end of", survivor.result())


def interrupt_a_recv_and_wait_again():
    work = dist.irecv(tensor := torch.zeros(1), 1)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    with pytest.raises(KeyboardInterrupt):
        work.wait()
    dist.send(torch.tensor([7.0]), 1)
    work.wait()
    return tensor.item()


def echo():
    dist.recv(tensor := torch.zeros(1), 0)
    dist.send(tensor, 0)


def test_a_wait_can_be_interrupted_and_the_message_goes_on(make_ranks):
    first, second = make_ranks(2).join()
    second.begin(echo)
    assert first.run(interrupt_a_recv_and_wait_again) == 7


def send_without_keeping_anything():
    dist.isend(tensor := torch.full((300_000,), 3.0), 1)
    reference = weakref.ref(tensor)
    del tensor
    torch.full((300_000,), 4.0)
    dist.barrier()
    return eventually(lambda: reference() is None)


def receive_later():
    dist.barrier()
    dist.recv(tensor := torch.zeros(300_000), 0)
    return tensor.unique().item()


def test_a_send_keeps_its_tensor_until_its_end_and_no_longer(make_ranks):
    ranks = make_ranks(2).join()
    ranks[0].begin(send_without_keeping_anything)
    ranks[1].begin(receive_later)
    assert ranks.results() == [True, 3]
