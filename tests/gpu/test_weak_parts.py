"""GPUs and cards that work, but badly or not for long."""

import json
import signal

import pytest

from tests.gpu.simulator import Card, Machine
from tests.support.processes import rankup_on

pytestmark = [pytest.mark.simulated, pytest.mark.one_torch, pytest.mark.slow]
RESET, THERMAL_SLOWDOWN, POWER_CAP = 1, 0x40, 0x04
# On a busy machine, NVML's child can take longer to start than a failure waits for it.
PATIENT = """
import sys
from rankup.agent import symptom_reader
from rankup.cli.main import main
from rankup.coordinator import endings
symptom_reader._PATIENCE = endings._BEHIND_AN_ECHO = 7.0
sys.exit(main())
"""


def check(start, nodes, status=0):
    flags = ("check", "--json", "--backend=nccl")
    flags += (f"--nnodes={len(nodes)}", "--master-addr=node0") if len(nodes) > 1 else ()
    checks = [start(*rankup_on(node), *flags, f"--node-rank={n}", host=node) for n, node in enumerate(nodes)]
    assert {each.wait() for each in checks} == {status}, checks[0].output
    return json.loads(checks[0].stdout)


def test_each_weak_gpu_is_named_for_what_is_wrong_with_it(make_nodes, start):
    (node,) = make_nodes(Machine(4))
    node.set_gpu(0, gigaflops=4, clock_events=POWER_CAP, remapped=3)
    node.set_gpu(1, gigaflops=1)
    node.set_gpu(2, gigaflops=4, clock_events=THERMAL_SLOWDOWN, uncorrected=1)
    node.set_gpu(3, gigaflops=4, lanes=4, replays_a_second=100)
    report = check(start, [node])
    assert {each["cause"] for each in report["warnings"]} == {"gpu-degraded"}
    memory, clocks, links, speed = (each["summary"] for each in report["warnings"])
    assert "GPU 2 (0000:24:00.0) has had 1 uncorrected ECC error" in memory
    assert "GPU 2 (0000:24:00.0) is held down under load by hardware thermal slowdown" in clocks
    assert (
        "more PCIe replays; GPU 3 (0000:25:00.0) has PCIe x4 at 16 GT/s under load, and its peers x16"
        in links
    )
    assert speed.startswith("GPU 1 of node0 multiplies matrices at")
    assert "GPU 0" not in memory + clocks + links
    assert sum(each["kind"] == "link" for each in report["speeds"]) == 6


def test_a_slow_card_is_found_by_nccls_transfers_and_a_slow_port_by_its_rate(make_nodes, start):
    nodes = make_nodes(*(Machine(1, cards=[Card(rate=rate)]) for rate in (100, 100, 100, 50)))
    for node, megabytes in zip(nodes, (50, 12, 50, 50), strict=True):
        node.set_card_speed(0, megabytes)
    report = check(start, nodes)
    named = [(each["cause"], each["hosts"]) for each in report["warnings"]]
    assert named == [("slow-link", ["node3"]), ("slow-node", ["node1"])]


@pytest.mark.parametrize("condition", [{"recovery_action": RESET}, {"lost": True}], ids=["reset", "lost"])
def test_a_job_does_not_start_on_a_gpu_that_must_be_reset(make_nodes, runs, jobs, condition):
    (node,) = make_nodes(Machine(2))
    node.set_gpu(1, **condition)
    (run,) = runs.on_hosts([node], "--nproc-per-node=2", jobs / "many_groups.py", "nccl")
    report = runs.report(run)
    assert (run.wait(), report["cause"], report["findings"][0]["ranks"]) == (1, "gpu-fault", [1]), run.output
    assert "backends" not in run.stdout


def test_a_spare_takes_the_place_of_a_node_whose_gpu_must_be_reset(make_nodes, runs, training):
    hosts = make_nodes(Machine(1), Machine(1), Machine(1))
    hosts[1].set_gpu(0, recovery_action=RESET)
    nodes = runs.on_hosts(hosts[:2], "--recover", *training.words)
    spare = runs.node(
        "--nnodes=2", "--master-addr=node0", "--spare", "--recover", *training.words, host=hosts[2]
    )
    (attempt,) = runs.report(nodes[0])["attempts"]
    assert (attempt["cause"], attempt["nodes"], spare.wait()) == ("healthy", ["node0", "node2"], 0)
    assert "On node1, the driver asks for a reset for GPU 0" in nodes[0].stderr


def test_what_a_gpu_says_after_a_crash_is_evidence(make_nodes, start, training, tmp_path):
    (host,) = make_nodes(Machine(2))
    training.pause_at(3)
    node = start(
        host.python,
        "-c",
        PATIENT,
        "run",
        "--report=report.json",
        "--nproc-per-node=2",
        *training.words,
        host=host,
    )
    training.paused(node, 3)
    host.set_gpu(1, uncorrected=2)
    training.signal(node, 3, signal.SIGSEGV)
    node.wait()
    (finding,) = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert finding["cause"] == "process-crashed"
    assert "GPU 1 (0000:23:00.0) has had 2 uncorrected ECC errors" in finding["evidence"][-1]["text"]


def test_an_nvml_that_hangs_costs_only_its_own_checks(make_nodes, start):
    (node,) = make_nodes(Machine(2))
    node.set_gpu(1, hangs=True)
    report = check(start, [node])
    outcomes = {each["name"]: each["outcome"] for each in report["checks"]}
    assert (outcomes["GPU health"], outcomes["GPU speed"], report["warnings"]) == ("not checked", "ok", [])
    assert "NVML gave no answer within 30 s" in [each["detail"] for each in report["checks"]]
