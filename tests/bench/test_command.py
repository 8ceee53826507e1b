"""`rankup bench` with real ranks."""

import json
import os

import psutil

from rankup.bench import Plan, bench
from rankup.job.spec import JobSpec
from tests.support.processes import RANKUP, eventually, is_alive

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
ENDLESS = ("bench", "all_reduce", "--backend=rankup", "--device=cpu", "-e8", "-n1000000000", "--json")


def test_two_backends_side_by_side(start, tmp_path):
    flags = "all_reduce -b 8 -e 2M -f 512 -n 3 --device cpu --report out.json"
    job = start(*RANKUP, "bench", *flags.split(), env=LOOPBACK)
    assert job.wait() == 0, job.output
    rows = [line.split() for line in job.stdout.splitlines() if line.strip() and not line.startswith("#")]
    assert [(row[0], row[6], row[10]) for row in rows] == [
        (size, "0", "0") for size in ("8", "4096", "2097152")
    ]
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["status"] == "ok"
    assert [point["backend"] for point in report["measurements"]] == ["gloo"] * 3 + ["rankup"] * 3


def test_two_hosts_with_one_open_port_get_the_same_report(start, make_hosts):
    hosts = make_hosts(2)
    hosts[0].allow_inbound_only(29500)
    hosts[1].allow_inbound_only()
    flags = "alltoall -b 1M -e 1M --backend rankup --nnodes 2 --master-addr node0 --json"
    jobs = [
        start(*RANKUP, "bench", *flags.split(), f"--node-rank={i}", host=host) for i, host in enumerate(hosts)
    ]
    assert [job.wait() for job in jobs] == [0, 0], jobs[0].output
    first, second = (json.loads(job.stdout) for job in jobs)
    assert first == second
    assert [(point["size"], point["wrong"]) for point in first["measurements"]] == [(2**20, 0)]


def test_nodes_with_different_flags_are_refused(start, make_hosts):
    flags = ["bench", "all_reduce", "--nnodes=2", "--master-addr=node0"]
    jobs = [
        start(*RANKUP, *flags, f"--node-rank={i}", f"-n{i + 1}", host=host)
        for i, host in enumerate(make_hosts(2))
    ]
    for job in jobs:
        assert job.wait() == 2
        assert "iterations is 2 on node1, but 1 on node0" in job.stderr


def test_a_backend_that_fails_costs_only_its_own_column(start):
    flags = "all_reduce -e 8 --backend gloo --backend rankup --json"
    job = start(*RANKUP, "bench", *flags.split(), env={"GLOO_SOCKET_IFNAME": "nope0"})
    assert job.wait() == 1
    report = json.loads(job.stdout)
    assert report["findings"][0]["summary"].startswith("On gloo")
    assert report["cause"] == "wrong-interface"
    assert [point["backend"] for point in report["measurements"]] == ["rankup"]


def first_on_the_path(directory):
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))}


def test_wrong_values_fail_the_run(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'probe.py' in ' '.join(sys.orig_argv):\n"
        "    import torch.distributed\n"
        "    torch.distributed.broadcast = lambda *arguments: None\n"
    )
    flags = "broadcast -b4K -e4K --backend=rankup --json"
    job = start(*RANKUP, "bench", *flags.split(), env=first_on_the_path(tmp_path))
    assert job.wait() == 1
    report = json.loads(job.stdout)
    assert report["cause"] == "data-corruption"
    assert report["measurements"][0]["wrong"] > 900


def test_an_unknown_backend_is_a_wrong_call(start):
    job = start(*RANKUP, "bench", "all_reduce", "--backend=glue", "--nproc-per-node=1")
    assert job.wait() == 2
    assert "knows no backend 'glue'" in job.stderr


def test_a_torch_that_cannot_be_imported_is_explained(start, tmp_path):
    (tmp_path / "torch.py").write_text(
        "raise ImportError('libtorch_cuda.so: undefined symbol: ncclCommSplit')"
    )
    job = start(*RANKUP, "bench", "all_reduce", "--backend=gloo", "--json", env=first_on_the_path(tmp_path))
    assert (job.wait(), json.loads(job.stdout)["cause"]) == (1, "library-mismatch")


def ranks_of(job):
    def found():
        probes = job.descendants_running("probe.py")
        ranks = [each for each in probes if each.parent() in probes]
        return len(ranks) == 2 and sorted(ranks, key=psutil.Process.create_time)

    return eventually(found)


def test_a_killed_rank_is_reported(start):
    job = start(*RANKUP, *ENDLESS)
    ranks_of(job)[0].kill()
    assert job.wait() == 1
    assert json.loads(job.stdout)["cause"] == "job-killed"


def test_ranks_that_are_stuck_are_given_up(monkeypatch):
    monkeypatch.setattr("rankup.bench.ranks._GRACE_SECONDS", 0.0)
    plan = Plan("all_reduce", ("rankup",), largest=8, iterations=10**9, timeout=2.0)
    before = psutil.Process().children()
    (finding,) = bench(plan, JobSpec(nproc=1)).findings
    assert (finding.cause, "did not finish a size in 2 s" in finding.summary) == ("collective-timeout", True)
    assert not any(map(is_alive, set(psutil.Process().children()) - set(before)))


def test_ranks_end_with_the_command(start):
    job = start(*RANKUP, *ENDLESS)
    ranks = ranks_of(job)
    job.popen.kill()
    eventually(lambda: not any(map(is_alive, ranks)), "the ranks to end")
