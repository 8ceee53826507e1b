"""What the preflight concludes from trials whose outcomes are given, and how few it needs."""

from dataclasses import replace

import pytest

from rankup.host.libnccl import Library
from rankup.preflight import backend_check, host_checks
from rankup.preflight.backend_result import BackendResult
from rankup.preflight.cache import LastRepair
from rankup.preflight.decision import DecisionBuilder
from rankup.preflight.network import Network
from rankup.preflight.static_checks import StaticChecks
from rankup.preflight.trial import TrialOutcome
from tests.preflight.model import (
    FAILS,
    HANGS,
    OPTIONS,
    STATUS_12,
    Failure,
    Job,
    always,
    dead_cards,
    inventory,
    needs,
    with_survey,
)

TCP = {"NCCL_IB_DISABLE": "1"}


def check(fault, machines=None, **options):
    return Job(machines or inventory(), fault).check(**options)


def trials(job):
    return [(run.backend, *run.env[min(run.env)]) for run in job.runs]


def test_the_last_repair_spares_the_search_and_is_earned_again():
    first = check(needs("NCCL_P2P_DISABLE"), inventory(link="NVL"))
    again = check(needs("NCCL_P2P_DISABLE"), inventory(link="NVL"), last=first.result.as_last_repair())
    assert trials(again) == [("nccl", "NCCL_P2P_DISABLE"), ("nccl",), ("nccl",)]
    assert again.report.findings == first.report.findings
    assert again.result.as_last_repair() == first.result.as_last_repair()


def test_the_last_repair_is_remembered_with_its_nodes():
    machines, fault = inventory(6, cards=2), dead_cards([(4, "mlx5_1")])
    first = check(fault, machines)
    again = check(fault, machines, last=first.result.as_last_repair())
    assert again.changes == first.changes
    assert all(len(run.env) == 6 for run in again.runs)


def test_the_last_repair_is_dropped_when_it_is_needless_or_useless():
    last = check(needs("NCCL_P2P_DISABLE")).result.as_last_repair()
    fixed = check(lambda _: None, last=last)
    assert (fixed.report.status, fixed.result.as_last_repair()) == ("ok", LastRepair())
    assert check(needs("NCCL_SHM_DISABLE"), last=last).changes == [{"NCCL_SHM_DISABLE": "1"}]


def test_a_swap_that_was_needed_before_spares_the_search():
    first = check(always(FAILS))
    again = check(always(FAILS), last=first.result.as_last_repair())
    assert first.decision.replaces == again.decision.replaces == ("nccl",)
    assert set(trials(again)) == {("nccl",), ("rankup",)}


@pytest.mark.parametrize("last", [LastRepair(), LastRepair(swap=True)])
def test_a_hang_without_evidence_only_offers_our_backend(last):
    job = check(always(HANGS), last=last)
    offer = job.report.warnings[0].remedies[-1]
    assert (job.report.status, job.decision.replaces) == ("ok", ())
    assert (offer.verified, offer.applied) == (True, False)
    assert "--backend rankup" in offer.command


def test_a_hang_behind_a_firewall_is_swapped_once_it_has_come_back():
    blocked = inventory().finding("peer-unreachable", "certain", "Blocked.")
    job = check(always(HANGS), network=Network(findings=(blocked,)))
    assert (job.decision.replaces, trials(job)) == (("nccl",), [("nccl",), ("rankup",), ("nccl",)])
    assert not job.decision.provisional


def test_advice_that_the_search_has_disproved_is_left_out():
    advised = inventory().finding("shm-exhausted", "certain", "", backend="nccl").remedies
    finding = check(lambda _: Failure("error", "shm-exhausted", "init")).report.findings[0]
    assert any(remedy.env for remedy in advised)
    assert (finding.cause, [remedy for remedy in finding.remedies if remedy.env]) == ("shm-exhausted", [])


def test_a_rank_that_only_suffered_is_not_blamed():
    """Recovery would exclude its node."""
    job = check(always(Failure("ECC error", "gpu-fault", "init", ranks=(0, 2))))
    assert job.report.findings[0].ranks == (2,)


@pytest.mark.parametrize(("alone", "ranks"), [(None, ()), (replace(FAILS, ranks=(3,)), (3,))])
def test_an_unexplained_error_blames_only_a_rank_that_fails_on_its_own(alone, ranks):
    finding = check(lambda run: alone if run.alone else replace(FAILS, ranks=(0,))).report.findings[0]
    assert (finding.cause, finding.ranks, bool(finding.hosts)) == (
        "insufficient-evidence",
        ranks,
        bool(ranks),
    )


@pytest.mark.parametrize("cause", ["ib-link-error", "ib-config", "net-plugin", "gpu-oom"])
def test_an_error_that_strikes_once_changes_nothing(cause):
    job = check(lambda run: None if run.number else Failure("error", cause), inventory(2, cards=2))
    assert (job.report.status, job.report.warnings, job.changes) == ("ok", (), [{}, {}])
    assert "an earlier trial fails in the first all-reduce" in job.report.checks[-1].detail


@pytest.mark.parametrize(("hosts", "node"), [(2, 0), (2, 1), (3, 0), (3, 2), (4, 1), (7, 6), (64, 37)])
def test_a_dead_card_is_left_out_on_its_host_alone(hosts, node):
    job = check(dead_cards([(node, "mlx5_1")]), inventory(hosts, cards=3))
    kept = {"NCCL_IB_HCA": "=mlx5_0:1,mlx5_2:1"}
    assert job.changes == [kept if each == node else {} for each in range(hosts)]
    (finding,) = job.report.findings
    assert (finding.cause, finding.hosts, job.report.warnings) == ("ib-link-error", (f"node{node}",), ())
    assert "over NET/IB" in finding.remedies[0].cost


def test_two_dead_cards_still_leave_rdma():
    job = check(dead_cards([(1, "mlx5_0"), (2, "mlx5_2")]), inventory(6, cards=3))
    assert not any("NCCL_IB_DISABLE" in each for each in job.changes)
    assert (job.report.status, [bool(each) for each in job.changes].count(True)) == ("repaired", 2)


def test_tcp_is_for_all_and_its_cost_is_said():
    job = check(dead_cards([(2, "mlx5_0")]), inventory(4, cards=1))
    cost = job.report.findings[0].remedies[0].cost
    assert job.changes == [TCP] * 4
    assert "NET/IB becomes NET/Socket on 4 links" in cost
    assert "two hosts that need no repair reach" in cost
    assert [each.cause for each in job.report.warnings] == ["slow-transport"]


def test_a_wrong_gid_is_not_hidden_by_the_trial_over_tcp():
    wrong, dead = needs("NCCL_IB_GID_INDEX", STATUS_12), dead_cards([(1, "mlx5_0")])
    machines = inventory(2, cards=2, env={"NCCL_IB_GID_INDEX": "0"})
    job = check(lambda run: None if "NCCL_IB_DISABLE" in run.env[0] else wrong(run) or dead(run), machines)
    assert job.changes == [{"NCCL_IB_GID_INDEX": "3"}, {"NCCL_IB_GID_INDEX": "3", "NCCL_IB_HCA": "=mlx5_1:1"}]


@pytest.mark.parametrize("cards", [1, 2])
def test_a_node_that_can_be_replaced_is_not_worth_a_costly_repair(cards):
    machines, fault = inventory(4, cards=cards), dead_cards([(2, "mlx5_0")])
    job = check(fault, machines, replaceable=frozenset({1, 2, 3}), nccl_worked=True)
    finding = job.report.findings[0]
    assert (job.report.status, finding.hosts, finding.ranks) == ("failed", ("node2",), (8, 9, 10, 11))
    assert (job.changes, finding.remedies[0].applied) == ([], False)
    assert check(fault, machines, replaceable=frozenset({3}), nccl_worked=True).report.status == "repaired"


def test_a_free_repair_is_better_than_a_spare():
    machines = inventory(4, cards=1, env={"NCCL_IB_GID_INDEX": "0"})
    job = check(needs("NCCL_IB_GID_INDEX", STATUS_12, on=[2]), machines, replaceable=frozenset({2}))
    assert (job.report.status, job.changes[2]) == ("repaired", {"NCCL_IB_GID_INDEX": "3"})


def test_of_two_hosts_the_one_whose_port_is_down_is_at_fault():
    machines = inventory(2, cards=1)
    machines = with_survey(
        machines, 1, rdma_ports=(replace(machines.members[1].survey.rdma_ports[0], active=False),)
    )
    job = check(needs("NCCL_IB_DISABLE", FAILS), machines, replaceable=frozenset({1}))
    assert (job.report.status, job.report.findings[0].hosts) == ("failed", ("node1",))


def test_a_job_that_has_run_on_nccl_never_gets_our_backend():
    job = check(always(FAILS), inventory(2), nccl_worked=True)
    assert (job.report.status, job.decision.replaces) == ("failed", ())


@pytest.mark.parametrize(
    ("setting", "cure"),
    [
        ({"NCCL_NET": "IB"}, "NCCL_IB_DISABLE"),
        ({"NCCL_NET": "IB"}, "NCCL_NET"),
        ({"NCCL_NET": "AWS Libfabric"}, "NCCL_NET_PLUGIN"),
        ({"NCCL_NVLS_ENABLE": "1"}, "NCCL_NVLS_ENABLE"),
        ({"NCCL_MNNVL_ENABLE": "1"}, "NCCL_MNNVL_ENABLE"),
        ({"NCCL_MNNVL_ENABLE": "1"}, "NCCL_CUMEM_ENABLE"),
    ],
)
def test_a_fallback_that_the_user_has_forbidden_is_not_even_tried(setting, cure):
    job = check(needs(cure, FAILS), inventory(2, link="NVL", cards=1, env=setting, domain="rack"))
    assert (job.report.status, job.changes, job.decision.replaces) == ("failed", [], ())
    assert not any(cure in changed or backend != "nccl" for backend, *changed in trials(job))
    assert "You have set {}={}".format(*setting.popitem()) in job.report.findings[0].summary


def test_repairs_that_keep_the_network_are_still_made_under_nccl_net():
    job = check(dead_cards([(1, "mlx5_0")]), inventory(2, cards=2, env={"NCCL_NET": "IB"}))
    assert job.changes == [{}, {"NCCL_IB_HCA": "=mlx5_1:1"}]


def test_multi_node_nvlink_is_given_up_by_name_and_not_by_way_of_cumem():
    def fault(run):
        is_off = {"NCCL_MNNVL_ENABLE", "NCCL_CUMEM_ENABLE", "NCCL_P2P_DISABLE"} & run.env[0].keys()
        return None if is_off else Failure(transport="P2P/MNNVL")

    machines = inventory(2, link="NVL", cards=1, domain="rack")
    job = check(fault, machines)
    assert (job.report.cause, job.changes) == ("fabric-manager", [{"NCCL_MNNVL_ENABLE": "0"}] * 2)
    assert "P2P/MNNVL becomes NET/IB" in job.report.findings[0].remedies[0].cost
    without_cumem = check(needs("NCCL_CUMEM_ENABLE"), machines).report.findings[0].remedies[0]
    assert "no traffic between hosts uses NVLink" in without_cumem.cost


@pytest.mark.parametrize("transport", ["NET/IB", "NET/IBext"])
def test_a_hang_over_any_infiniband_plugin_leads_to_rdma(transport):
    job = check(needs("NCCL_IB_DISABLE", Failure(transport=transport)), inventory(2, cards=1))
    assert job.runs[1].env[0] == TCP


def test_torchs_own_libnccl_is_tried_only_where_another_is_loaded():
    machines, fault = inventory(), lambda run: None if run.bundled or run.backend != "nccl" else FAILS
    for version, repaired in (("2.26.2", True), ("2.27.7", False)):
        member = replace(
            machines.members[0], bundled_nccl=Library("/site/nvidia/nccl/lib/libnccl.so.2", version)
        )
        job = check(fault, replace(machines, members=(member,)))
        assert (job.decision.changes[0].bundled_nccl, job.result.swap) == (repaired, not repaired)


def test_a_fault_that_spares_the_all_reduce_neither_stops_a_job_nor_swaps_its_backend():
    job = check(always(Failure("error", operation="send and receive")), nccl_worked=True)
    assert (job.report.status, job.decision.replaces) == ("ok", ())
    assert "fails in the first send and receive" in job.report.warnings[0].summary


@pytest.mark.parametrize(("hang", "seconds"), [(Failure(transport="P2P/CUMEM"), 20), (HANGS, 6)])
def test_a_hang_of_1024_gpus_is_searched_on_one_pair_of_hosts(hang, seconds):
    job = Job(inventory(128, 8, cards=8), needs("NCCL_P2P_DISABLE", hang, on=[77]), seconds).check()
    assert [node for node, changes in enumerate(job.changes) if changes] == [77]
    assert sum(len(run.env) > 2 for run in job.runs) == 3
    assert job.searched_for < backend_check.SEARCH_TIME


def test_a_fault_that_both_backends_meet_is_one_finding_with_both_repairs():
    blocked = inventory().finding("peer-unreachable", "certain", "Blocked.")
    results = [
        BackendResult(
            backend, Network(), [(blocked, None)], swap=True, proven=True, passed=TrialOutcome("done")
        )
        for backend in ("nccl", "gloo")
    ]
    decision = DecisionBuilder(inventory(), replace(OPTIONS, backend=None), StaticChecks(), results).build(())
    (finding,) = decision.report.findings
    assert [remedy.applied for remedy in finding.remedies] == [True, True, False]
    assert decision.replaces == ("nccl", "gloo")


def static_checks_of(checked, name):
    static = StaticChecks()
    static.check_hosts(checked, {name: {**host_checks.EVERY_JOB, **host_checks.NCCL_JOB}[name]})
    return static


@pytest.mark.parametrize(
    ("shape", "need"),
    [
        ({"link": "NVL"}, ""),
        ({"link": "PIX"}, "73.56 MiB"),
        ({"link": "NVL", "hosts": 2}, "126 MiB"),
        ({"link": "PIX", "hosts": 2, "nccl": "2.14.3"}, "89.56 MiB"),
    ],
)
def test_nccl_needs_dev_shm_for_pairs_without_nvlink_and_for_its_proxies(shape, need):
    warnings = static_checks_of(inventory(**shape), "/dev/shm for NCCL").about("shm-exhausted")
    assert [f"needs {need}" in each.summary for each in warnings] == ([True] if need else [])


def test_a_passed_trial_withdraws_the_estimate():
    static = static_checks_of(inventory(), "/dev/shm for NCCL")
    static.note_pass("rdma")
    assert static.suspicions
    static.note_pass("nccl")
    assert (static.suspicions, static.checks[0].outcome) == ([], "ok")


@pytest.mark.parametrize(("torch", "outcome"), [("2.15.0+cu130", "ok"), ("2.16.0+cu130", "warning")])
def test_the_way_back_from_nccl2_ends_with_2_15(torch, outcome):
    checked = inventory(torch=torch, env={"TORCH_DIST_USE_NCCL2": "0"})
    assert static_checks_of(checked, "settings").checks[0].outcome == outcome
