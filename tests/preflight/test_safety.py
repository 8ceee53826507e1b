"""A peer changes only what is on the list, and a check that cannot run costs only itself."""

import contextlib
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rankup.control.cluster import ClusterError
from rankup.control.rendezvous import assemble
from rankup.job.spec import JobSpec
from rankup.preflight import check, echo, host_checks, preflight
from rankup.preflight.changes import Changes, RefusedChangeError
from rankup.preflight.messages import (
    DialRequest,
    DialResult,
    Listener,
    PreflightDecision,
    PreflightRequest,
    Trial,
)
from rankup.preflight.plan import PreflightPlan
from rankup.report import Report
from tests.support.processes import PATIENCE, eventually, free_port

DEFAULTS = {
    "backend": "gloo",
    "fix": True,
    "min_busbw": None,
    "use_cache": False,
    "probe_torch": False,
    "say": print,
}


def outcomes(report):
    return {each.name: each.outcome for each in report.checks}


def two_nodes(lead, follow):
    port = free_port()

    def node(index, work):
        with assemble(JobSpec(2, node_rank=index, master_port=port), print) as cluster:
            return work(cluster)

    with ThreadPoolExecutor() as pool:
        return pool.submit(node, 0, lead), pool.submit(node, 1, follow)


@pytest.mark.parametrize(
    "env",
    [
        {"LD_PRELOAD": "other.so"},
        {"PATH": None},
        {"NCCL_NET_PLUGIN": "/opt/plugin.so"},
        {"NCCL_TOPO_FILE": "topology.xml"},
        {"NCCL_ALGO": "Ring"},
        {"NCCL_P2P_DISABLE": "1\n"},
        {"NCCL_IB_GID_INDEX": "٣"},
        {"NCCL_IB_HCA": "=mlx5_0:1 and more"},
        {"NCCL_HOSTID": "anything"},
        {"GLOO_SOCKET_IFNAME": "eth1"},
        {"NCCL_SOCKET_IFNAME": "^eth0"},
    ],
)
def test_a_change_that_is_not_on_the_list_is_refused(env):
    Changes({"NCCL_SOCKET_IFNAME": "=eth0", "NCCL_IB_HCA": "=mlx5_0:1,mlx5_1:1", "NCCL_ALGO": None}).validate(
        ["eth0"]
    )
    with pytest.raises(RefusedChangeError):
        Changes(env).validate(["eth0"])


@pytest.mark.parametrize(
    ("changes", "fix"),
    [
        (Changes({"PYTHONPATH": "elsewhere"}), True),
        ({"limits": ["core"]}, True),
        (Changes({"NCCL_P2P_DISABLE": "1"}), False),
    ],
)
def test_a_node_stops_rather_than_take_such_a_decision(changes, fix):
    decision = PreflightDecision(Report("run", "repaired"), (Changes(), changes))
    _, follower = two_nodes(
        lambda cluster: cluster.broadcast(PreflightRequest("finish", decision), PATIENCE),
        lambda cluster: preflight(cluster, **{**DEFAULTS, "fix": fix}),
    )
    with pytest.raises(ClusterError, match="not followed"):
        follower.result()


def test_a_node_refuses_such_a_trial_and_a_foreign_address():
    def lead(cluster):
        errors = []
        for request in (
            PreflightRequest("start", Trial(0, "gloo", Changes({"HOME": "x"}))),
            PreflightRequest("listen", "0.0.0.0"),
            PreflightRequest("dial", DialRequest((Listener("127.0.0.1", free_port(), "hello"),))),
        ):
            cluster.broadcast(request, PATIENCE)
            errors.append(cluster.gather(None, PATIENCE)[1]["error"])
        cluster.broadcast(PreflightRequest("finish", PreflightDecision(Report("run", "ok"))), PATIENCE)
        return errors

    leader, follower = two_nodes(lead, lambda cluster: preflight(cluster, **DEFAULTS))
    trial, listen, dial = leader.result()
    assert "refused to change 'HOME'" in trial
    assert "not an address of this node" in listen
    assert "no node of the job has declared" in dial
    assert follower.result().env == {}


def test_no_fix_on_one_node_holds_for_all(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "ens5")
    nodes = two_nodes(
        lambda cluster: preflight(cluster, **DEFAULTS),
        lambda cluster: preflight(cluster, **{**DEFAULTS, "fix": False}),
    )
    assert [node.result().env for node in nodes] == [{}, {}]


def test_a_stranger_at_the_address_is_sent_nothing():
    with socket.create_server(("127.0.0.1", 0)) as stranger, ThreadPoolExecutor() as pool:
        call = pool.submit(echo.call, Listener(*stranger.getsockname(), "the right hello"), True)
        with stranger.accept()[0] as caller:
            caller.sendall(b"SSH-2.0-OpenSSH")
            assert caller.recv(1) == b""
    assert call.result().result is DialResult.STRANGER


def test_a_broken_torch_is_not_checked_and_stops_no_job(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('numpy is too old')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with assemble(JobSpec(), print) as cluster:
        report = preflight(cluster, **{**DEFAULTS, "probe_torch": True}).report
    (trial,) = (each for each in report.checks if each.name == "all-reduce on Gloo")
    assert (report.status, trial.outcome) == ("ok", "not checked")
    assert "numpy is too old" in trial.detail


def test_a_libnccl_that_keeps_torch_from_loading_is_a_finding(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text(
        "raise ImportError('libtorch_cuda.so: undefined symbol: ncclCommRegister')"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    report = check(backend="gloo")
    assert (report.status, report.cause) == ("failed", "library-mismatch")
    assert "ncclCommRegister" in report.findings[0].evidence[0].text


def test_a_missing_interpreter_is_not_checked(tmp_path):
    with assemble(JobSpec(), print) as cluster:
        report = preflight(
            cluster, **{**DEFAULTS, "probe_torch": True}, python=str(tmp_path / "python")
        ).report
    assert (report.status, outcomes(report)["all-reduce on Gloo"]) == ("ok", "not checked")


def test_a_bug_in_one_check_costs_only_that_check(monkeypatch):
    monkeypatch.setitem(host_checks.EVERY_JOB, "/dev/shm", lambda *_: 1 / 0)
    found = outcomes(check(backend="gloo", probe_torch=False))
    assert (found["/dev/shm"], found["ulimit -n"]) == ("not checked", "ok")


def test_a_bug_in_the_leader_lets_every_node_start(monkeypatch):
    monkeypatch.setattr(PreflightPlan, "run", lambda _: 1 / 0)
    for node in two_nodes(*[lambda cluster: preflight(cluster, **DEFAULTS)] * 2):
        assert (node.result().report.status, outcomes(node.result().report)) == (
            "ok",
            {"preflight": "not checked"},
        )


def test_the_probe_dies_with_rankup(start, tmp_path):
    script = "import os, signal; from rankup.probe.runner import ProbeRunner; import sys\n"
    script += "runner = ProbeRunner(sys.executable); runner.runtime(240); print('ready', flush=True)\n"
    script += "signal.pause()"
    process = start(sys.executable, "-c", script, env={"TMPDIR": str(tmp_path)})
    process.wait_for("ready")
    (probe,) = process.descendants()
    process.popen.kill()
    with contextlib.suppress(psutil.NoSuchProcess):
        eventually(lambda: probe.status() == psutil.STATUS_ZOMBIE, "the probe to die")
