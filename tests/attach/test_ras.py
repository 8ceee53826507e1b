"""NCCL's RAS. recorded/ has answers of NCCL's own RAS code, linked into four Gloo ranks on two hosts.

Each step was an all-reduce in a pair and then one of the whole job, and rank 3 stopped before step 5.
"""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from rankup.attach import ras
from rankup.diagnose import attached
from rankup.job.stacks import Frame
from rankup.job.state import RankSnapshot
from tests.support.attaching import attach

RECORDED = Path(__file__).with_name("recorded")
# A rank that answers on RAS's port as NCCL 2.27 did, and prints what it is asked.
LISTENER = """
import os, socket, sys
server = socket.create_server(("127.0.0.1", 28028), reuse_port=True)
print("up", os.getpid(), flush=True)
def train():  # Under another name it would be an idle server.
    while True:
        with server.accept()[0] as client:
            print(client.recv(100), flush=True)
            client.sendall(open(sys.argv[1], "rb").read())
train()
"""


def seen_from_node0(before, now):
    world = max(ras.parse(now).communicators, key=lambda each: each.size)
    ranks = [SimpleNamespace(rank=each.rank, process=each) for each in world.ranks[:2]]
    frames = (Frame("train.py", 9, "main", "loss.item()"),)
    local = {rank: RankSnapshot(rank, "node0", world_size=4, frames=frames, waited=2.0) for rank in (0, 1)}
    snapshots = ras.add_counts(local, SimpleNamespace(ranks=ranks), ras.parse(before), ras.parse(now), 2)
    return attached.conclude(snapshots.values())


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("ras-2.28.9.txt", "rank 3 on 198.18.0.2 has not made that call"),
        ("ras-2.28.9-stopped.txt", "does not answer"),
    ],
)
def test_counts_name_a_rank_on_another_host_and_not_the_one_behind_it(name, words):
    answer = (RECORDED / name).read_text()
    finding = seen_from_node0(answer, answer).findings[0]
    assert (finding.cause, finding.ranks) == ("rank-stalled", (3,))
    assert words in finding.summary


def test_counts_that_grow_are_progress_whatever_the_stacks_show():
    answer = (RECORDED / "ras-2.28.9.txt").read_text()
    assert seen_from_node0(answer, re.sub(r'("AllReduce": )', r"\g<1>1", answer)).status == "ok"


def prose(ranks, *warnings):
    """As NCCL 2.27.7 writes it, in src/ras/client_support.cc."""
    start = (RECORDED / "ras-2.27.7.txt").read_text().partition("#0-0")[0]
    start = start.replace("1          4        4\n", f"1          {ranks}        {ranks}\n")
    return start + "#0-0 (ae94423cfbb2ef4a) MISMATCH\n" + "".join(f"  {line}\n" for line in warnings)


DIFFER = "Communicator ranks have different AllReduce operation counts"
WHERE = " -- GPU 0 managed by process 4242 on node 198.18.0.2"


@pytest.mark.parametrize(
    ("ranks", "warnings", "launched"),
    [
        (
            3,
            ["2 ranks have launched up to operation 6", f"Rank 1 has launched up to operation 5{WHERE}"],
            [6, 5, 6],
        ),
        (
            2,
            [
                f"Rank 0 has launched up to operation 1{WHERE}",
                "Rank 1 has not launched any operations -- [?]",
            ],
            [1, 0],
        ),
        (
            5,
            [
                *("3 ranks have launched up to operation 6", "2 ranks have launched up to operation 5"),
                *(f"Rank 0{WHERE}", f"Rank 4{WHERE}"),
            ],
            [5, 6, 6, 6, 5],
        ),
        # Neither half is listed.
        (4, ["2 ranks have launched up to operation 6", "2 ranks have launched up to operation 5"], None),
        # A subgroup numbers its ranks by itself.
        (
            8,
            ["2 ranks have launched up to operation 6", f"Rank 1 has launched up to operation 5{WHERE}"],
            None,
        ),
        (
            3,
            ["2 ranks have launched up to operation 6", f"Rank 9 has launched up to operation 5{WHERE}"],
            None,
        ),
    ],
)
def test_prose_gives_counts_only_where_every_ranks_follows_from_it(ranks, warnings, launched):
    answer = ras.parse(prose(ranks, DIFFER, *warnings))
    assert [[each.launched for each in one.ranks] for one in answer.communicators] == [launched] * bool(
        launched
    )
    assert DIFFER in answer.problems


def test_the_counts_of_nccl_before_2_26_are_only_quoted():
    """They include the collectives of CUDA graphs, which not every rank counts."""
    lines = ("2 ranks have launched up to operation 6", f"Rank 1 has launched up to operation 5{WHERE}")
    assert not ras.parse(prose(3, DIFFER.replace("AllReduce", "collective"), *lines)).communicators


def test_an_answer_of_another_shape_is_no_evidence():
    with pytest.raises(ras.Unavailable, match="shape"):
        ras.parse('OK\nOK\n{"communicators": 1}')


def test_prose_is_quoted_and_a_port_that_another_job_shares_is_left_alone(start, make_hosts):
    (host,) = make_hosts(1)

    def job(port):
        env = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_PORT": port}
        process = start(sys.executable, "-c", LISTENER, RECORDED / "ras-2.27.7.txt", host=host, env=env)
        process.wait_for("up")
        return process

    ours = job("1")
    quoted = [each["text"] for each in attach(start, ours, host=host)["findings"][0]["evidence"]]
    assert any(line.startswith("Rank 1 has launched up to operation 5") for line in quoted)
    other = job("2")
    assert "another job shares its port" in attach(start, ours, host=host)["facts"]["NCCL's RAS"]
    assert (ours.stdout + other.stdout).count("STATUS") == 1


def test_run_shares_the_port_with_its_own_ranks_under_other_agents_alone(start, make_hosts):
    (host,) = make_hosts(1)

    def rank_of(run_id):
        argv = (sys.executable, "-c", LISTENER, RECORDED / "ras-2.27.7.txt")
        process = start(*argv, host=host, env={ras.RUN_ID_VARIABLE: run_id})
        process.wait_for("up")
        return process

    def ask(rank):
        pid = rank.stdout.split()[1]
        code = f"from rankup.attach import ras; print(ras.of_running_job({{{pid}: 0}}, 4).problems)"
        process = start(sys.executable, "-c", code, host=host)
        assert process.wait() == 0, process.output
        return process.stdout

    ours, sibling = rank_of("ours"), rank_of("ours")
    assert "MISMATCH" in ask(ours)
    stranger = rank_of("another")
    assert "another job shares its port" in ask(ours)
    assert (ours.stdout + sibling.stdout + stranger.stdout).count("STATUS") == 1
