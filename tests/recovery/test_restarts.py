"""A script that resumes from its own checkpoint ends with the weights of an undisturbed run."""

import signal
import sys
from pathlib import Path

import pytest

import rankup
from rankup.coordinator import event_log
from tests.support.needs import needs_gloo_recorder

# Long enough for the slowest start-up on a busy machine not to count as the hang.
RECOVER = ("--recover", "--no-check", "--stall-after=2", "--kill-after=15")


def test_a_crash_under_c10d_rendezvous(make_hosts, runs, training):
    hosts = make_hosts(2)
    training.pause_at(12)
    flags = ("--no-check", "--max-restarts=1", "--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=node0")
    nodes = [runs.node(*flags, *training.words, host=host) for host in hosts]
    training.signal(nodes[1], 12, signal.SIGSEGV)
    training.assert_recovers(nodes, hosts, ["process-crashed"])
    assert "rank 1 of 2 trains from step 10" in nodes[1].stdout

    report = runs.report(nodes[1])
    first, second = report["attempts"]
    # The ranks' start-up is part of what was lost.
    assert first["lost_seconds"] > second["start"] - first["start"] - first["seconds"] + 0.5
    directory = Path(report["facts"]["run folder"])
    assert "trains from step 0" in (directory / "attempt-1/rank-1.log").read_text()
    assert "trains from step 10" in (directory / "attempt-2/rank-1.log").read_text()
    assert rankup.explain(directory) == rankup.explain(directory / "report.json")
    assert rankup.explain(directory / "attempt-1").cause == "process-crashed"
    for node in nodes:
        path = Path(runs.report(node)["facts"]["run folder"], event_log.NAME)
        assert all(entry.what == again for entry, again in event_log.replay(*event_log.read(path)))


@pytest.mark.slow
def test_a_crash_of_any_command(make_hosts, runs, training):
    hosts = make_hosts(2)
    training.pause_at(12)
    one_rank = ("sh", "-c", 'RANK=$NODE_RANK WORLD_SIZE=2 exec "$@"', "sh", sys.executable, *training.words)
    nodes = runs.on_hosts(hosts, "--no-check", "--max-restarts=1", "--", *one_rank)
    training.signal(nodes[0], 12, signal.SIGSEGV)
    training.assert_recovers(nodes, hosts, ["process-crashed"])


@needs_gloo_recorder
@pytest.mark.slow
def test_a_crash_and_then_a_hang(make_hosts, runs, training):
    hosts = make_hosts(2)
    training.pause_at(12, 22)
    nodes = runs.on_hosts(hosts, *RECOVER, *training.words)
    training.signal(nodes[0], 12, signal.SIGKILL)
    training.signal(nodes[1], 22, signal.SIGSTOP)
    training.assert_recovers(nodes, hosts, ["job-killed", "rank-stalled"])


@pytest.mark.slow
def test_a_repair_holds_in_every_attempt(make_hosts, runs, training):
    hosts = make_hosts(2)
    for host in hosts:
        host.allow_inbound_only(29500)
    training.pause_at(12)
    nodes = runs.on_hosts(hosts, "--recover", *training.words)
    training.signal(nodes[1], 12, signal.SIGSEGV)
    for node in nodes:
        report = runs.report(node)
        assert (node.wait(), report["status"], len(report["attempts"])) == (0, "repaired", 2), node.output


@pytest.mark.slow
def test_an_exception_that_always_recurs_stops_the_third_attempt(make_hosts, runs, training, tmp_path):
    (tmp_path / "raise-12").touch()
    for node in runs.on_hosts(make_hosts(2), *RECOVER, *training.words):
        report = runs.report(node)
        assert (node.wait(), report["cause"], len(report["attempts"])) == (1, "user-exception", 3)
        assert 'raise ValueError("bad sample")' in report["findings"][0]["traceback"]
        assert "Stopping: the same failure at the same place" in node.stderr


@pytest.mark.parametrize("victim", [0, 1])
def test_the_schedulers_signal_restarts_nothing(make_hosts, runs, victim):
    hosts = make_hosts(2)
    nodes = runs.on_hosts(hosts, *RECOVER, "--", "sh", "-c", "echo ready; exec tail -f /dev/null")
    for node in nodes:
        node.wait_for("ready")
    nodes[victim].popen.terminate()
    assert [(node.wait(), node.stdout) for node in nodes] == [(143, "ready\n")] * 2
    assert [host.processes() for host in hosts] == [[], []]
