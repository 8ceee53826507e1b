"""Jobs that call NCCL without torch's process groups."""

import json

import pytest

from tests.gpu.simulator import Card, Machine
from tests.support.processes import RANKUP, eventually

pytestmark = [pytest.mark.simulated, pytest.mark.one_torch]
# The first answers in prose, and the second in JSON.
RELEASES = ["2.27.7", "2.30.7"]
ONE_RANK = ("sh", "-c", 'RANK=$NODE_RANK WORLD_SIZE=$0 LOCAL_RANK=0 exec "$@"')


@pytest.fixture
def train(runs, jobs, tmp_path):
    def start_on(hosts, *flags, words=()):
        command = (*ONE_RANK, len(hosts), hosts[0].python, jobs / "steps_without_torch.py", *words)
        nodes = runs.on_hosts(hosts, "--no-check", "--stall-after=4", *flags, "--", *command)
        eventually((tmp_path / "step-3").exists, "the first steps")
        return nodes

    return start_on


@pytest.fixture
def status(start):
    def ask(node, host):
        process = start(*RANKUP, "status", node.pid, "--json", host=host)
        assert process.wait() == 0, process.output
        return json.loads(process.stdout)

    return ask


@pytest.mark.parametrize("release", RELEASES)
def test_the_lagging_rank_is_named_on_another_host(make_nodes, train, status, runs, tmp_path, release):
    hosts = make_nodes(*[Machine(1)] * 3, torch=False, nccl=release)
    nodes = train(hosts)
    (tmp_path / "hold-2").touch()
    nodes[0].wait_for("Rank 2 holds up the job")
    assert "rank 2 on node2 is in `load_batch`" in nodes[0].stderr
    stalled = status(nodes[1], hosts[1])
    assert (stalled["state"], stalled["reason"]["ranks"]) == ("stalled", [2])
    assert [(each["ranks"], each["waits_for"]) for each in stalled["waits"]] == [([0, 1], [2])]

    (tmp_path / "hold-2").unlink()
    eventually(lambda: status(nodes[0], hosts[0])["state"] == "running", "the end of the stall")
    (tmp_path / "end").touch()
    assert [(node.wait(), runs.report(node)["status"]) for node in nodes] == [(0, "ok")] * 3


def test_counts_that_grow_keep_a_job_with_still_stacks_alive(make_nodes, train, status, runs, tmp_path):
    hosts = make_nodes(Machine(1), Machine(1), torch=False)
    nodes = train(hosts, "--kill-after=4", words=["uncounted"])
    # That is three times --kill-after.
    eventually(lambda: status(nodes[0], hosts[0])["ranks"][1]["collectives"] > 60, "60 steps")
    (tmp_path / "end").touch()
    assert [(node.wait(), node.stderr) for node in nodes] == [(0, "")] * 2


def test_a_loops_counter_keeps_a_job_alive_whose_ras_gives_no_counts(make_nodes, train, tmp_path):
    hosts = make_nodes(Machine(1), Machine(1), torch=False, nccl="2.27.7")
    nodes = train(hosts, "--kill-after=4")
    eventually((tmp_path / "step-60").exists, "60 steps")
    (tmp_path / "end").touch()
    assert [(node.wait(), node.stderr) for node in nodes] == [(0, "")] * 2


def test_a_hang_after_status_12_names_both_ends(make_nodes, train, runs):
    hosts = make_nodes(*[Machine(1, cards=[Card()])] * 2, torch=False, nccl="2.27.7")
    nodes = train(hosts, "--kill-after=8")
    hosts[1].kill_card(0, silently=True)
    for node in nodes:
        finding = runs.report(node)["findings"][0]
        assert (node.wait(), finding["cause"]) == (1, "ib-link-error"), node.output
        assert (finding["hosts"], finding["ranks"]) == (["node0", "node1"], [0, 1])
        assert any("status=12" in each["text"] for each in finding["evidence"])
