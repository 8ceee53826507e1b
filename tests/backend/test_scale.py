"""Large groups: links on demand, connections shared between groups, and news along the tree."""

import contextlib
import os
import re
import signal

import pytest
import torch
import torch.distributed as dist

from rankup.backend import communicator, links, topology
from rankup.backend.algorithms import all_gather, all_reduce, reduce_scatter
from rankup.backend.topology import Topology
from tests.backend import reference, test_order
from tests.backend.ranks import Ranks, outcome, set_timeout, sum_of_ranks
from tests.backend.test_bootstrap import DEBUG, MASTER_PORT, join_the_relays_cluster


def act_large(most_connections):
    """A few ranks do as hundreds would. In the tree of six, 0 is over 1 and 2, 1 over 3 and 4, 2 over 5."""
    topology.MOST_SMALL, topology.FAN_OUT = 3, 2
    links.FRUGAL_FROM, links.MOST_CONNECTIONS = 4, most_connections
    all_reduce.MOST_DIRECT = all_gather.MOST_DIRECT = reduce_scatter.MOST_DIRECT = 2


def large(ranks, most_connections=2):
    ranks.run(act_large, most_connections)
    return ranks.join()


@pytest.fixture(scope="module")
def six(tmp_path_factory):
    with contextlib.closing(Ranks([None] * 6, tmp_path_factory.mktemp("ranks"), DEBUG)) as ranks:
        yield large(ranks)


@pytest.mark.parametrize("collective", reference.COLLECTIVES, ids=lambda function: function.__name__)
def test_collectives_are_right_over_shared_connections(six, collective):
    assert all(six.run(reference.check, collective, 6, "lanes"))
    assert "via a connection shared with other groups" in six[0].output


@pytest.mark.parametrize("seed", range(3))
def test_groups_that_share_connections_run_side_by_side(six, seed):
    assert [
        wrong for results in six.run(test_order.run_programs, seed) for _, wrong in results if wrong
    ] == []


def sockets(rank):
    descriptors = f"/proc/{rank.pid}/fd"
    targets = [outcome(os.readlink, f"{descriptors}/{name}") for name in os.listdir(descriptors)]
    return sum(target.startswith("socket:") for target in targets)


def sums_in_new_groups(count, size):
    return {sum_of_ranks(size, dist.new_group()) for _ in range(count)}


def test_more_groups_take_no_more_sockets(make_ranks):
    ranks = large(make_ranks(6), most_connections=0)
    assert ranks.run(sums_in_new_groups, 1, 100_000) == [{15}] * 6
    before = list(map(sockets, ranks))
    assert ranks.run(sums_in_new_groups, 5, 100_000) == [{15}] * 6
    assert all(now <= then for now, then in zip(map(sockets, ranks), before, strict=True))


def connected_peers():
    messenger = dist.group.WORLD._get_backend(torch.device("cpu"))._communicator.mailbox._messenger
    return list(filter(messenger.is_connected, range(dist.get_world_size())))


def receive_from(source):
    return outcome(dist.recv, torch.ones(50_000), source)


def send_to(target):
    return outcome(dist.send, torch.ones(50_000), target)


def test_a_pair_is_connected_when_it_first_talks(make_ranks):
    ranks = large(make_ranks(6))
    assert ranks.run(sum_of_ranks) == [15] * 6
    assert ranks.run(connected_peers) == [[1, 2], [0, 3, 4], [0, 5], [1], [1], [2]]
    ranks[0].run(dist.destroy_process_group)  # They do not need the root for it.
    ranks[3].begin(send_to, 5)
    assert (ranks[5].run(receive_from, None), ranks[3].result()) == (3, None)
    assert ranks[3].run(connected_peers) == [1, 5]


def behind_one_port(make_ranks, hosts, ranks_per_host):
    hosts[0].allow_inbound_only(MASTER_PORT)
    hosts[1].allow_inbound_only()
    envs = make_ranks(hosts).run(join_the_relays_cluster, 2, hosts[0].address)
    return make_ranks(
        [host for host in hosts for _ in range(ranks_per_host)],
        [{**DEBUG, **env} for env in envs for _ in range(ranks_per_host)],
    )


def test_a_rank_that_cannot_be_dialled_is_asked_to_call(make_ranks, make_hosts):
    ranks = large(behind_one_port(make_ranks, make_hosts(2), 3))
    ranks[2].begin(send_to, 5)
    assert (ranks[5].run(receive_from, None), ranks[2].result()) == (2, None)
    for collective in (reference.all_reduce, reference.all_to_all_uneven):
        assert all(ranks.run(reference.check, collective, 6, "relay"))


def test_two_hosts_of_nine_ranks_all_reduce_through_one_port(make_ranks, make_hosts):
    ranks = behind_one_port(make_ranks, make_hosts(2), 9).join()
    assert ranks.run(sum_of_ranks) == ranks.run(sum_of_ranks, 300_000) == [sum(range(18))] * 18
    assert "via TCP through the relay" in ranks[0].output


def give_up_dialling_after(seconds):
    communicator._DIAL_SECONDS = seconds


def test_a_blocked_path_that_the_tree_does_not_take_shows_at_the_start(make_ranks, make_hosts):
    hosts = make_hosts(3)
    for host, other in (hosts[1:], hosts[:0:-1]):
        rule = f"ip saddr {other.address} drop"
        host.nft(f"table inet t {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}")
    ranks = make_ranks([hosts[0], *hosts])
    ranks.run(act_large, 2)
    ranks[2].run(give_up_dialling_after, 5)
    ranks.begin_join()
    for text in ranks.results():
        assert text.startswith("UnreachableError: rankup: rank 2 (node1) and rank 3 (node2) cannot connect")


def test_a_mismatch_between_far_ranks_raises_on_all(make_ranks):
    ranks = large(make_ranks(6))
    for index, rank in enumerate(ranks):
        rank.begin(outcome, sum_of_ranks, 5 if index == 4 else 4)
    assert set(ranks.results()) == {
        "MismatchError: rankup: ranks disagree on collective 1 of group 0: "
        "ranks 0-3, 5 called all_reduce(4 x float32, sum); rank 4 called all_reduce(5 x float32, sum)"
    }


def reduce_for_ever():
    while True:
        sum_of_ranks(300_000)


@pytest.mark.parametrize("victim", [0, 1, 5], ids=["root", "inner", "leaf"])
def test_a_killed_rank_is_named_on_every_other(make_ranks, victim):
    ranks = large(make_ranks(6))
    assert ranks.run(sum_of_ranks, 300_000) == [15] * 6
    for rank in ranks:
        rank.begin(outcome, reduce_for_ever)
    ranks.pop(victim).kill()
    for text in ranks.results():
        assert re.match(rf"PeerLostError: rankup: rank {victim} \(.*\) died before the end of", text)


@pytest.mark.parametrize("verb", ["died", "left"])
def test_a_ranks_end_reaches_one_that_has_no_link_to_it(make_ranks, verb):
    ranks = large(make_ranks(6))
    ranks[3].kill() if verb == "died" else ranks[3].run(dist.destroy_process_group)
    assert re.match(rf"PeerLostError: rankup: rank 3 .* {verb} before", ranks[5].run(receive_from, 3))


def test_a_timeout_does_not_blame_the_ranks_behind_a_frozen_one(make_ranks):
    ranks = large(make_ranks(6))
    os.kill(ranks[1].pid, signal.SIGSTOP)
    ranks[5].run(set_timeout, 0.2)
    assert ranks[5].run(outcome, dist.barrier).endswith("ranks 0, 2 did not call it; rank 1 did not answer")


@pytest.mark.parametrize("places", [[0] * 100, range(100), [rank % 11 for rank in range(100)]])
def test_the_tree_leads_from_every_rank_to_every_other(places):
    shapes = [Topology(rank, places) for rank in range(100)]
    assert sum(len(shape.neighbours) for shape in shapes) == 2 * 99
    assert max(len(shape.neighbours) for shape in shapes) <= 2 * topology.FAN_OUT + 1
    for source in range(100):
        for target in range(100):
            way = [source]
            while way[-1] != target:
                way.append(shapes[way[-1]].step(way[-1], target))
                assert way[-1] in shapes[way[-2]].neighbours
                assert len(way) <= 7
