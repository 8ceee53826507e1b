"""The search for a repair, where real NCCL meets a fault of an RDMA card. `make incidents` has more."""

import json

import pytest

from rankup.report import Report
from tests.gpu.simulator import Card, Machine
from tests.support.processes import rankup_on

pytestmark = [pytest.mark.simulated, pytest.mark.one_torch, pytest.mark.slow]

SOUND = Machine(1, cards=[Card()])
DEAD = Machine(1, cards=[Card(silent=True)])


@pytest.fixture
def check(start, make_nodes):
    def run(*machines, env=None):
        nodes = make_nodes(*machines)
        place = ["--backend=nccl", f"--nnodes={len(nodes)}", f"--master-addr={nodes[0].name}"]
        processes = [
            start(*rankup_on(node), "check", "--json", *place, f"--node-rank={index}", host=node, env=env)
            for index, node in enumerate(nodes)
        ]
        assert {process.wait() for process in processes} <= {0, 1}, processes[0].output
        return Report.from_dict(json.loads(processes[0].stdout)), [node.name for node in nodes]

    return run


def proven(report):
    return [remedy for finding in report.findings for remedy in finding.remedies if remedy.verified]


def test_an_empty_gid_is_overridden_aloud_and_rdma_is_kept(check):
    machine = Machine(1, cards=[Card(addresses=("link-local", "empty", "routed"))])
    report, _ = check(machine, machine, env={"NCCL_IB_GID_INDEX": "3"})
    (remedy,) = proven(report)
    assert (report.cause, remedy.env) == ("ib-config", {"NCCL_IB_GID_INDEX": "5"})
    assert "GID 3 of mlx5_0:1 is empty" in report.findings[0].summary
    assert "overrides your NCCL_IB_GID_INDEX=3 from the environment" in remedy.summary
    assert "over NET/IB" in remedy.cost


def test_a_low_memlock_limit_is_raised_before_rdma_is_given_up(check):
    report, _ = check(*[Machine(1, cards=[Card()], memlock=(64 << 10, 8 << 20))] * 2)
    assert report.cause == "memlock-limit"
    assert [(remedy.env, remedy.command) for remedy in proven(report)] == [({}, "ulimit -S -l 8192")]


def test_gpudirect_is_turned_off_only_where_it_is_broken(check):
    report, names = check(SOUND, Machine(1, cards=[Card()], gpudirect="broken"))
    (remedy,) = proven(report)
    assert (remedy.env, report.findings[0].hosts) == ({"NCCL_NET_GDR_LEVEL": "LOC"}, (names[1],))
    assert f"This is for {names[1]}." in remedy.summary


def test_pairs_find_the_host_with_the_dead_card_and_tcp_says_its_cost(check):
    report, names = check(SOUND, DEAD, SOUND)
    (remedy,) = proven(report)
    assert (report.cause, report.findings[0].hosts) == ("ib-link-error", (names[1],))
    assert remedy.env == {"NCCL_IB_DISABLE": "1"}
    assert "NET/IB becomes NET/Socket" in remedy.cost
    assert "two hosts that need no repair reach" in remedy.cost
    assert [warning.cause for warning in report.warnings] == ["slow-transport"]


def test_nccl_net_keeps_a_job_off_tcp(check):
    report, _ = check(SOUND, DEAD, env={"NCCL_NET": "IB"})
    assert (report.status, report.cause, proven(report)) == ("failed", "ib-link-error", [])
    assert "You have set NCCL_NET=IB" in report.findings[0].summary
    assert not any("NCCL_IB_DISABLE" in remedy.env for remedy in report.findings[0].remedies)
