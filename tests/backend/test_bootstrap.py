"""How ranks find each other: shared memory, awkward networks, the relay, and strangers."""

import gc
import os
import re
import resource
import socket
import time
from datetime import timedelta

import psutil
import pytest
import torch.distributed as dist

from rankup.backend import communicator
from rankup.backend.bootstrap import dialler, handshake
from rankup.backend.multiplexer import Multiplexer
from rankup.control.rendezvous import assemble
from rankup.job.spec import JobSpec
from tests.backend import reference
from tests.backend.ranks import outcome, sum_of_ranks
from tests.support.processes import PATIENCE, eventually

DEBUG = {"RANKUP_DEBUG": "INFO"}
MASTER_PORT = 29500


def links(rank, group="0"):
    found = re.findall(rf"rankup INFO rank \d+ group {group}: rank (\d+) on \S+ via (.*)", rank.output)
    return {int(peer): description for peer, description in found}


def works(ranks):
    total = sum(range(len(ranks)))
    return ranks.run(sum_of_ranks) == ranks.run(sum_of_ranks, 700_000) == [total] * len(ranks)


def test_memory_is_shared_by_trial_and_not_by_host_name(make_ranks, make_hosts):
    first, second = make_hosts(2)
    second.sh(f"hostname {first.name}")
    ranks = make_ranks([first, first, second, second], DEBUG).join()
    assert [link.split()[0] for link in links(ranks[1]).values()] == ["shared", "TCP", "TCP"]
    assert works(ranks)
    assert "all_reduce(4 x float32, sum) uses tree" in ranks[0].output
    assert "all_reduce(700000 x float32, sum) uses two levels" in ranks[0].output


def mapped_memory():
    with open("/proc/self/maps") as maps:
        rows = [line.split() for line in maps if "memfd:rankup" in line]
    return {row[4]: int(row[0].split("-")[1], 16) - int(row[0].split("-")[0], 16) for row in rows}


def make_mesh_groups():
    own = [dist.new_subgroups(4)[0], dist.new_subgroups_by_enumeration([[i, i + 4] for i in range(4)])[0]]
    return [sum_of_ranks(300_000, group) for group in own]


def test_eight_ranks_with_seven_groups_fit_dockers_64_mib_and_take_no_file(make_ranks):
    ranks = make_ranks(8).join()
    assert ranks.run(make_mesh_groups)[7] == [22, 10]
    segments = {inode: size for mapped in ranks.run(mapped_memory) for inode, size in mapped.items()}
    assert 0 < sum(segments.values()) < 64 << 20
    assert not any("/dev/shm" in entry.path for entry in psutil.Process(ranks[0].pid).memory_maps())


def offer_at_once():
    gc.disable()  # as trainers do, to keep their ranks in step
    dialler._HEAD_START = 0


def test_memory_that_both_ends_of_a_link_offered_is_kept_once(make_ranks):
    ranks = make_ranks(8)
    ranks.run(offer_at_once)
    assert works(ranks.join())
    # Each pair has a link for the multiplexer, and one for the group.
    eventually(lambda: [len(each) for each in ranks.run(mapped_memory)] == [2 * 7] * 8)


def test_ten_ranks_make_a_tree_of_more_than_one_level(make_ranks):
    ranks = make_ranks(10).join()
    assert works(ranks)
    for collective in (reference.broadcast, reference.all_to_all_tensor):
        assert all(ranks.run(reference.check, collective, 10, "ten"))


def limit_file_size(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize(("limit", "link"), [(100_000, "shared memory, 64 KiB"), (20_000, "TCP")])
def test_shared_memory_shrinks_then_gives_way_to_tcp(make_ranks, limit, link):
    ranks = make_ranks(2, DEBUG)
    ranks.run(limit_file_size, limit)
    assert works(ranks.join())
    assert links(ranks[0])[1].startswith(link)


def join_as_user(user, rank):
    # The prefix keeps torch 2.5 from printing the store, which it cannot do here.
    store = dist.PrefixStore("", dist.TCPStore("127.0.0.1", MASTER_PORT, 2, rank == 0))
    os.seteuid(user)
    dist.init_process_group("rankup", store=store, rank=rank, world_size=2)


def test_memory_is_not_shared_with_another_user(make_ranks, make_hosts):
    (host,) = make_hosts(1)
    ranks = make_ranks([host, host], DEBUG)
    for index, user in enumerate((0, 65534)):
        ranks[index].begin(join_as_user, user, index)
    ranks.results()
    assert links(ranks[0])[1].startswith("TCP")
    assert works(ranks)


@pytest.mark.parametrize("closed", [0, 1])
def test_either_side_may_dial(make_ranks, make_hosts, closed):
    hosts = make_hosts(2)
    hosts[closed].allow_inbound_only()
    ranks = make_ranks(hosts, DEBUG).join()
    assert links(ranks[closed])[1 - closed].startswith(f"TCP to {hosts[1 - closed].address}:")
    assert works(ranks)


def test_a_shared_bridge_address_and_a_dead_interface_are_passed_over(make_ranks, make_hosts):
    hosts = make_hosts(2)
    for index, host in enumerate(hosts):
        for name, address in ("docker0", "172.17.0.1/16"), ("island0", f"10.9.9.{index + 1}/24"):
            host.sh(
                f"ip link add {name} type bridge; ip address add {address} dev {name}; ip link set {name} up"
            )
    ranks = make_ranks(hosts, {**DEBUG, "RANKUP_SOCKET_IFNAME": "docker0,island0,eth0"}).join()
    assert hosts[1].address in links(ranks[0])[1]
    assert works(ranks)


def test_ipv6_alone_is_enough(make_ranks, make_hosts):
    hosts = make_hosts(2)
    for index, host in enumerate(hosts):
        host.sh(f"ip address flush eth0; ip address add fd00::{index + 1}/64 dev eth0 nodad")
    ranks = make_ranks(hosts, DEBUG).join()
    assert "fd00::2" in links(ranks[0])[1]
    assert works(ranks)


@pytest.mark.parametrize(
    ("rule", "outcome_of_dial"),
    [("meta l4proto tcp", "no answer"), ("meta length > 1000", "connected, but large packets got no answer")],
)
def test_ranks_that_cannot_connect_say_what_they_tried(make_ranks, make_hosts, rule, outcome_of_dial):
    hosts = make_hosts(2)
    for host in hosts:
        host.nft(f"table inet t {{ chain input {{ type filter hook input priority 0; {rule} drop; }}; }}")
    ranks = make_ranks(hosts)
    ranks.run(os.getpid)  # Both are up, so the short timeout is spent on dialling.
    ranks.begin_join(timeout=4, only=[1])
    ranks.begin_join(timeout=7, only=[0])  # It outlasts its peer, whose leaving is not the cause.
    assert re.fullmatch(
        r"UnreachableError: rankup: rank 0 \(node0\) and rank 1 \(node1\) cannot connect to each other in "
        rf"either direction; rank 0 tried {hosts[1].address}:\d+ \({outcome_of_dial}\)",
        ranks.results()[0],
    )


def join_the_relays_cluster(nodes, master):
    global cluster
    layout = JobSpec(
        nodes, node_rank=int(socket.gethostname()[4:]), master_addr=master, master_port=MASTER_PORT
    )
    cluster = assemble(layout, print)
    return cluster.relay_env()


def sum_in_a_group_that_may_not_wait_for_direct_links():
    dialler._RELAY_AFTER = 10 * PATIENCE
    return sum_of_ranks(group=dist.new_group(timeout=timedelta(seconds=PATIENCE)))


def test_the_relay_joins_ranks_that_cannot_dial_each_other(make_ranks, make_hosts):
    hosts = make_hosts(3)
    hosts[0].allow_inbound_only(MASTER_PORT)
    for host in hosts[1:]:
        host.allow_inbound_only()
    envs = make_ranks(hosts).run(join_the_relays_cluster, 3, hosts[0].address)
    ranks = make_ranks([*hosts, hosts[2]], [{**DEBUG, **env} for env in (*envs, envs[2])]).join()
    assert [link.split(",")[0] for link in links(ranks[2]).values()] == [
        "TCP through the relay",
        "TCP through the relay",
        "shared memory",
    ]
    assert ranks.run(sum_in_a_group_that_may_not_wait_for_direct_links) == [6] * 4
    for collective in (reference.all_reduce, reference.all_to_all_uneven, reference.send_and_recv):
        assert all(ranks.run(reference.check, collective, 4, "relay"))


def listening_port(rank):
    sockets = psutil.Process(rank.pid).net_connections("tcp")
    return next((each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN), None)


def name_of_the_process():
    return communicator._multiplexer.acquire(lambda: Multiplexer(1)).process


def test_strangers_on_a_data_port_do_not_disturb_the_start(make_ranks):
    ranks = make_ranks(2, {"RANKUP_TRANSPORT": "tcp"})
    process = ranks[1].run(name_of_the_process)
    ranks.begin_join(only=[1])
    port = eventually(lambda: listening_port(ranks[1]))
    greeting = handshake._GREETING.pack(handshake._MAGIC, b"another", process.encode(), 0)
    another_job = greeting + handshake._sign("another secret", b"greet", greeting) + handshake._PADDING
    strangers = []
    for words in (b"", b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 4096, greeting[:5], another_job):
        strangers.append(socket.create_connection(("127.0.0.1", port), PATIENCE))
        strangers[-1].sendall(words)
    ranks.begin_join(only=[0])
    assert ranks.results() == [None, None]
    assert works(ranks)
    for stranger in strangers:
        with stranger:
            assert outcome(stranger.recv, 1) in (
                b"",
                "ConnectionResetError: [Errno 104] Connection reset by peer",
            )
    assert listening_port(ranks[1]) is None


def test_ranks_that_never_join_are_named(make_ranks):
    ranks = make_ranks(3)
    ranks.begin_join(timeout=0.3, only=[0])
    assert ranks[0].result() == (
        "PeerTimeoutError: rankup: timed out after 0.3 s in the start of group 0: ranks 1, 2 did not join"
    )


def join_store(path, rank, size, delay=0.0):
    """Unlike the store of a file:// address, this one keeps its keys from one group to the next."""
    time.sleep(delay)
    dist.init_process_group("rankup", store=dist.FileStore(str(path)), rank=rank, world_size=size)


def test_keys_left_by_an_earlier_attempt_are_ignored(make_ranks, tmp_path):
    for late in (0, 1, 0):
        ranks = make_ranks(2)
        for index, rank in enumerate(ranks):
            rank.begin(join_store, tmp_path / "store", index, 2, 0.2 * (index == late))
        ranks.results()
        assert works(ranks)
        ranks.close()


def test_ranks_that_disagree_on_the_world_size_say_so(make_ranks, tmp_path):
    ranks = make_ranks(2)
    for index, rank in enumerate(ranks):
        rank.begin(outcome, join_store, tmp_path / "store", index, 2 + index)
    assert set(ranks.results()) == {
        "MismatchError: rankup: ranks disagree on the size of group 0: rank 0 gave 2; rank 1 gave 3"
    }


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("RANKUP_TRANSPORT", "ib", "RANKUP_TRANSPORT must be auto or tcp, not 'ib'"),
        ("RANKUP_CORE", "c", "RANKUP_CORE must be auto or off, not 'c'"),
        ("RANKUP_DEBUG", "1", "RANKUP_DEBUG must be WARN or INFO, not '1'"),
        ("RANKUP_SOCKET_IFNAME", "nope0", "RANKUP_SOCKET_IFNAME names nope0, but"),
    ],
)
def test_a_wrong_setting_is_named(make_ranks, variable, value, message):
    ranks = make_ranks(2, {variable: value})
    ranks.begin_join(only=[0])
    assert message in ranks[0].result()
