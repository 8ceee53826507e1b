"""The search for a repair, where real NCCL meets a fault of the machine. `make incidents` has more."""

import json

import pytest

from rankup.report import Report
from tests.gpu.simulator import Machine, every_link

pytestmark = [pytest.mark.simulated, pytest.mark.one_torch, pytest.mark.slow]

# A hang is given less time than in `make incidents`.
IMPATIENT_RANKUP = """
import sys
from rankup.cli.main import main
from rankup.preflight import trial

trial.PATIENCE["collective"] = 2 * trial._LEAST_PATIENCE
sys.exit(main())
"""


@pytest.fixture
def check(start):
    def run(node, *flags, hangs=False):
        rankup = ("-c", IMPATIENT_RANKUP) if hangs else ("-m", "rankup")
        process = start(node.python, *rankup, "check", "--json", "--backend=nccl", *flags, host=node)
        assert process.wait() in (0, 1), process.output
        return Report.from_dict(json.loads(process.stdout))

    return run


def proven(report):
    return {
        name: value
        for finding in report.findings
        for remedy in finding.remedies
        if remedy.verified
        for name, value in remedy.env.items()
    }


def test_acs_alone_is_no_fault(make_nodes, check):
    report = check(*make_nodes(Machine(4, per_switch=2, acs=True)))
    assert (report.status, report.warnings) == ("ok", ())
    assert {row.name: row.outcome for row in report.checks}["ACS and IOMMU"] == "warning"
    assert {link.transport for link in report.links} == {"P2P/CUMEM"}


def test_nvlink_is_kept_when_only_pcie_hangs(make_nodes, check):
    bridged = [(0, 1), (2, 3)]
    over_pcie = [link for link in every_link(4) if link not in bridged]
    machine = Machine(4, per_switch=2, nvlinks=bridged, swallowing=over_pcie, acs=True)
    report = check(*make_nodes(machine), hangs=True)
    (finding,) = report.findings
    assert (finding.cause, proven(report)) == ("p2p-hang", {"NCCL_P2P_LEVEL": "NVL"})
    assert "hangs in the first all-reduce" in finding.summary
    assert "ACS redirects peer-to-peer traffic at 0000:10:00.0" in finding.summary
    assert "ACS and the IOMMU" in finding.remedies[-1].summary


def test_a_tenth_gpu_on_a_switch_of_its_own_costs_only_the_links_between_switches(make_nodes, check):
    (node,) = make_nodes(Machine(10, per_switch=3, peer_limit=8, display=range(9)))
    report = check(node)
    finding = report.findings[0]
    assert (finding.cause, finding.confidence) == ("p2p-limit", "certain")
    assert proven(report) == {"NCCL_P2P_LEVEL": "PIX"}
    assert "peer mapping resources exhausted" in finding.evidence[0].text
    assert "display server" in finding.summary
    assert check(node, "--nproc-per-node=8").status == "ok"


def test_wrong_values_are_a_failure(make_nodes, check):
    report = check(*make_nodes(Machine(2, corrupting=[(0, 1)])))
    assert (report.cause, proven(report)) == ("data-corruption", {"NCCL_P2P_DISABLE": "1"})
    # Every job without RDMA logs a harmless warning about GDRCopy.
    assert not any("NCCL WARN" in each.text for each in report.findings[0].evidence)


def test_cumem_is_turned_off_where_its_handles_cannot_be_shared(make_nodes, check):
    assert proven(check(*make_nodes(Machine(2, cumem_fails=["sharing"])))) == {"NCCL_CUMEM_ENABLE": "0"}


# With the first, torch cannot even be imported.
@pytest.mark.parametrize("nccl", ["2.27.7", "2.21.5"])
def test_torchs_own_libnccl_takes_the_place_of_one_that_does_not_fit(make_nodes, runs, jobs, nccl):
    (node,) = make_nodes(Machine(2), nccl=nccl)
    process = runs.node("--nproc-per-node=2", jobs / "own_settings.py", host=node)
    report = runs.report(process)
    assert (process.wait(), report["status"], report["cause"]) == (0, "repaired", "library-mismatch")
    assert "Load the libnccl that came with torch" in process.stderr
    assert "summed on nccl" in process.stdout


def test_a_fault_that_hides_another_needs_both_repairs(make_nodes, check):
    report = check(*make_nodes(Machine(2, corrupting=[(0, 1)], cumem_fails=["host-sharing"])))
    assert proven(report) == {"NCCL_P2P_DISABLE": "1", "NCCL_CUMEM_HOST_ENABLE": "0"}
    assert {finding.cause for finding in report.findings} == {"data-corruption", "shm-exhausted"}


def test_trials_that_fill_dev_shm_leave_it_free(make_nodes, check):
    (node,) = make_nodes(Machine(2, corrupting=[(0, 1)], cumem_fails=["host-allocation"]))
    node.sh("mount -t tmpfs -o size=24m shm /dev/shm")
    report = check(node)
    assert "--backend rankup" in report.findings[0].remedies[0].command
    # An empty file is spared, since another job may be just making it.
    assert node.sh("find /dev/shm -type f ! -empty") == ""
