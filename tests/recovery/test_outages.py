"""A node is cut off or frozen, and comes back."""

import os
import signal

import psutil
import pytest

from tests.support.processes import eventually

pytestmark = pytest.mark.slow
RECOVER = ("--recover", "--no-check")
HOLDS = "Holding its ranks still"
# Each write is a line. The first rank 1 saves without end, and its handler for SIGTERM saves too.
WRITES = """
import os, signal, socket, sys, time
import torch.distributed as dist

def write(what):
    with open("writes", "a") as file:
        file.write(f"{socket.gethostname()} {what}\\n")

signal.signal(signal.SIGTERM, lambda *_: (write("handler"), os._exit(0)))
dist.init_process_group("gloo")
dist.barrier()
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    print("trains as", os.getpid(), flush=True)
    while dist.get_rank() == 1:
        write("old")
        time.sleep(0.05)
elif dist.get_rank() == 1:
    write("new")
    print("has saved", flush=True)
    while not os.path.exists("go"):
        time.sleep(0.05)
dist.barrier()
time.sleep(0.05)
"""


def test_the_job_goes_on_when_an_outage_heals(make_hosts, runs, training):
    hosts = make_hosts(2)
    training.pause_at(12)
    nodes = runs.on_hosts(hosts, *RECOVER, *training.words)
    rank = psutil.Process(training.paused(nodes[1], 12))
    training.paused(nodes[0], 12)
    hosts[1].sh("ip link set eth0 down")
    training.go_on(12)
    nodes[0].wait_for("waiting up to 900 s for node1 to come back")
    eventually(lambda: rank.status() == psutil.STATUS_STOPPED)
    hosts[1].sh("ip link set eth0 up")
    training.assert_recovers(nodes, hosts, [])


def test_a_node_that_comes_back_makes_a_shrunken_job_whole(make_hosts, runs, training):
    hosts = make_hosts(2)
    training.pause_at(12)
    flags = (*RECOVER, "--nnodes=1:2", "--rdzv-backend=c10d", "--rdzv-endpoint=node0")
    nodes = [runs.node(*flags, *training.words, host=host) for host in hosts]
    eventually(lambda: "rank 1 of 2 trains" in nodes[1].stdout, "both nodes in one attempt")
    training.paused(nodes[1], 12)
    hosts[1].sh("ip link set eth0 down")
    nodes[0].wait_for("rank 0 of 1 trains from step 10")
    hosts[1].sh("ip link set eth0 up")
    nodes[1].wait_for("rank 1 of 2 trains from step 10")
    training.go_on(12)
    assert [node.wait() for node in nodes] == [0, 0], nodes[0].output
    assert runs.report(nodes[0])["attempts"][-1]["nodes"] == ["node0", "node1"]


@pytest.mark.parametrize("fault", ["cut off", "frozen"])
def test_a_replaced_node_never_writes_again(make_hosts, runs, tmp_path, fault):
    hosts = make_hosts(3)
    (script := tmp_path / "writes.py").write_text(WRITES)
    nodes = runs.on_hosts(hosts[:2], *RECOVER, script)
    spare = runs.node("--nnodes=2", "--master-addr=node0", *RECOVER, "--spare", script, host=hosts[2])
    spare.wait_for("waiting for a place")
    nodes[1].wait_for("trains as")
    # A machine that thaws runs all its processes at once, so only rankup is let go.
    if fault == "frozen":
        for pid in hosts[1].processes():
            os.kill(pid, signal.SIGSTOP)
    else:
        hosts[1].sh("ip link set eth0 down")
    spare.wait_for("has saved")
    hosts[1].sh("ip link set eth0 up")
    rank = int(nodes[1].stdout.split("trains as")[1].split()[0])
    for pid in set(hosts[1].processes()) - {rank} if fault == "frozen" else ():
        os.kill(pid, signal.SIGCONT)
    assert nodes[1].wait() == 75, nodes[1].output
    (tmp_path / "go").touch()
    assert [node.wait() for node in (nodes[0], spare)] == [0, 0], nodes[0].output
    writes = [line for line in (tmp_path / "writes").read_text().splitlines() if "node0" not in line]
    assert (set(writes[:-1]), writes[-1]) == ({"node1 old"}, "node2 new")
    assert HOLDS in nodes[1].stderr
    assert not hosts[1].processes()
