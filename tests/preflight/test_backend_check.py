"""What the preflight concludes from trials whose outcomes are given, and how few it needs."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from rankup.host.gpus import Gpu, Gpus
from rankup.host.libnccl import Library
from rankup.host.limits import SharedMemory
from rankup.host.settings import CommSettings, Setting
from rankup.host.survey import Survey
from rankup.preflight import backend_check, host_checks
from rankup.preflight.cache import LastRepair
from rankup.preflight.decision import DecisionBuilder
from rankup.preflight.handler import PreflightOptions
from rankup.preflight.inventory import Inventory, SurveyedNode
from rankup.preflight.network import Network
from rankup.preflight.static_checks import StaticChecks
from rankup.preflight.trial import TrialOutcome
from rankup.probe.messages import Runtime
from rankup.report import Finding

MIB = 1 << 20
PASSES, HANGS, FAILS = (
    TrialOutcome("done"),
    TrialOutcome("collective", hung=True),
    TrialOutcome("init", error="error 2"),
)


def inventory(hosts=1, link="PIX", nccl="2.27.7", torch="2.9.0"):
    gpus = tuple(Gpu(f"GPU-{n}", distances=tuple("" if n == m else link for m in range(4))) for n in range(4))
    survey = Survey(
        nvml=Gpus("570", 12080, gpus),
        visible_gpus=tuple(gpu.uuid for gpu in gpus),
        shm=SharedMemory(64 * MIB, 64 * MIB),
    )
    runtime = Runtime(torch=torch, cuda="12.8", nccl=Library(version=nccl))
    return Inventory(
        tuple(
            SurveyedNode(
                n, f"node{n}", range(4 * n, 4 * n + 4), replace(survey, network_id=str(n)), runtime=runtime
            )
            for n in range(hosts)
        )
    )


@pytest.fixture
def check_nccl(monkeypatch):
    """Gives the result, and the backend and variables of each trial. `nccl` is an outcome by variables."""

    def run(nccl, last=None, network=None):
        trials = []

        def trial(_, backend, changes, **options):
            trials.append((backend, *changes[0].env))
            return nccl(changes[0].env) if backend == "nccl" else PASSES

        monkeypatch.setattr(backend_check.Trials, "run", trial)
        rpc = SimpleNamespace(say=print, show=print, ask=lambda *_: [True])
        subject = backend_check.BackendCheck(rpc, inventory(), "nccl", network or Network(), StaticChecks())
        return subject.with_trial(last or LastRepair()), trials

    return run


def needs(variable):
    return lambda env: PASSES if variable in env else HANGS


def test_the_last_repair_spares_the_search_and_is_proven_again(check_nccl):
    first, searched = check_nccl(needs("NCCL_P2P_DISABLE"))
    again, trials = check_nccl(needs("NCCL_P2P_DISABLE"), first.as_last_repair())
    assert len(searched) > 2
    assert trials == [("nccl", "NCCL_P2P_DISABLE"), ("nccl",)]
    assert again.problems[0][0] == first.problems[0][0]
    assert (again.proven, again.as_last_repair()) == (True, first.as_last_repair())


def test_the_last_repair_is_dropped_when_it_is_needless_or_useless(check_nccl):
    last = check_nccl(needs("NCCL_P2P_DISABLE"))[0].as_last_repair()
    fixed, _ = check_nccl(lambda _: PASSES, last)
    assert (fixed.problems, fixed.as_last_repair()) == ([], LastRepair())
    other, _ = check_nccl(needs("NCCL_SHM_DISABLE"), last)
    assert [dict(each.changes[0].env) for each in other.repairs] == [{"NCCL_SHM_DISABLE": "1"}]


def test_a_swap_that_was_needed_before_spares_the_search(check_nccl):
    first, _ = check_nccl(lambda _: FAILS)
    again, trials = check_nccl(lambda _: FAILS, first.as_last_repair())
    assert (first.swap, again.swap, again.proven) == (True, True, True)
    assert set(trials) == {("nccl",), ("rankup",)}


@pytest.mark.parametrize("last", [LastRepair(), LastRepair(swap=True)])
def test_a_hang_without_evidence_only_offers_our_backend(check_nccl, last):
    result, _ = check_nccl(lambda _: HANGS, last)
    ((finding, _),) = result.problems
    assert (result.swap, result.proven, result.curable) == (False, False, False)
    assert (finding.remedies[-1].verified, finding.remedies[-1].applied) == (True, False)
    assert "--backend rankup" in finding.remedies[-1].command


def test_a_hang_behind_a_firewall_is_swapped(check_nccl):
    blocked = inventory().finding("peer-unreachable", "certain", "Blocked.")
    result, trials = check_nccl(lambda _: HANGS, network=Network(findings=(blocked,)))
    assert (result.swap, result.proven, trials) == (True, True, [("nccl",), ("rankup",)])


def test_a_rank_that_only_suffered_is_not_blamed(check_nccl):
    """Recovery would exclude its node."""
    fault = Finding("gpu-fault", "certain", "ECC error.", ranks=(2,))
    result, _ = check_nccl(lambda _: replace(FAILS, ranks=(0, 2), found=fault))
    assert result.problems[0][0].ranks == (2,)


@pytest.mark.parametrize(("alone", "ranks"), [(PASSES, ()), (replace(FAILS, ranks=(3,)), (3,))])
def test_an_unexplained_error_blames_only_a_rank_that_fails_on_its_own(monkeypatch, alone, ranks):
    def trial(*_, **options):
        return alone if options.get("alone") else replace(FAILS, ranks=(0,))

    monkeypatch.setattr(backend_check.Trials, "run", trial)
    rpc = SimpleNamespace(say=print, show=print)
    subject = backend_check.BackendCheck(rpc, inventory(), "nccl", Network(), StaticChecks())
    ((finding, _),) = subject.with_trial(LastRepair()).problems
    assert (finding.cause, finding.ranks, bool(finding.hosts)) == (
        "insufficient-evidence",
        ranks,
        bool(ranks),
    )


def test_a_fault_that_both_backends_meet_is_one_finding_with_both_repairs():
    blocked = inventory().finding("peer-unreachable", "certain", "Blocked.")
    results = [
        backend_check.BackendResult(
            backend, Network(), [(blocked, None)], swap=True, proven=True, passed=PASSES
        )
        for backend in ("nccl", "gloo")
    ]
    options = PreflightOptions(
        backend=None, fix=True, min_busbw=None, use_cache=False, probe_torch=True, python=""
    )
    decision = DecisionBuilder(inventory(), options, StaticChecks(), results).build(())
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
    static.note_pass("gloo")
    assert static.suspicions
    static.note_pass("nccl")
    assert (static.suspicions, static.checks[0].outcome) == ([], "ok")


@pytest.mark.parametrize(("torch", "outcome"), [("2.15.0+cu130", "ok"), ("2.16.0+cu130", "warning")])
def test_the_way_back_from_nccl2_ends_with_2_15(torch, outcome):
    (member,) = inventory(torch=torch).members
    config = CommSettings({"TORCH_DIST_USE_NCCL2": Setting("0")})
    checked = Inventory((replace(member, survey=replace(member.survey, config=config)),))
    assert static_checks_of(checked, "settings").checks[0].outcome == outcome
