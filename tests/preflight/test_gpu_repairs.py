"""The whole preflight, with ranks that act out what the real NCCL of tests/gpu cannot meet."""

NCCL = ("--backend", "nccl")


def row(report, name):
    return next(check for check in report.checks if check.name == name)


def trials(machine):
    """The backend of each trial. Every rank that gets to start writes a line."""
    return [line.split()[-1] for line in dict.fromkeys((machine.root / "trials").read_text().splitlines())]


def test_a_healthy_machine_is_left_alone_and_its_trials_are_not_repeated(machine, simulate):
    box = machine(4)
    (first,) = simulate("run", box)
    assert (first.report.status, first.report.warnings, first.env, first.backend) == ("ok", (), {}, None)
    assert first.said == ""
    assert trials(box) == ["nccl", "gloo"]

    (second,) = simulate("run", box)
    assert trials(box) == ["nccl", "gloo"]
    assert "from an earlier run" in row(second.report, "all-reduce on NCCL").detail

    box.nvml["driver"] = "560.28.03"
    simulate("run", box)
    simulate("run", box, env={"NCCL_ALGO": "Ring"})
    simulate("run", box, nproc=2)
    assert trials(box) == ["nccl", "gloo"] * 4


def test_a_bare_error_ends_with_the_evidence_and_no_guess(machine, simulate):
    (node,) = simulate("check", machine(2, faults=["mystery"]))
    (finding,) = node.report.findings
    assert (node.report.status, finding.cause, finding.confidence) == (
        "failed",
        "insufficient-evidence",
        "possible",
    )
    assert "fails even with one rank" in finding.summary
    assert "unhandled system error" in finding.evidence[-1].text
    assert any("Bootstrap : Using" in line for line in finding.evidence[-1].before)
    facts = node.report.hosts[0].facts
    assert (facts["NCCL"], facts["driver"], facts["GPUs"]) == ("2.21.5", "550.54.15", "2 x NVIDIA A40")
    assert "--backend rankup" in finding.remedies[0].command


def test_our_backend_is_the_last_repair_and_replaces_only_what_is_broken(machine, simulate):
    box = machine(2, faults=["mystery"])
    (node,) = simulate("run", box)
    assert (node.report.status, node.backend, node.replaces, node.env) == ("repaired", "rankup", ["nccl"], {})
    assert trials(box).index("rankup") > 3


def test_nvls_is_turned_off_for_a_fabric_that_is_not_ready(machine, simulate):
    box = machine(2, near="NVL", faults=["nvls"])
    box.nvml["fabric_state"] = 2
    (node,) = simulate("run", box, flags=NCCL)
    assert (node.report.cause, node.env) == ("fabric-manager", {"NCCL_NVLS_ENABLE": "0"})


def test_a_rank_that_crashes_is_named(machine, simulate):
    (node,) = simulate("run", machine(2, faults=["segfault", "no rankup"]), flags=NCCL)
    finding = node.report.findings[0]
    assert (node.report.status, finding.ranks) == ("failed", (1,))
    assert "SIGSEGV" in finding.evidence[-1].text


def test_a_repair_below_min_busbw_is_refused(machine, simulate):
    (node,) = simulate("run", machine(2, near="NVL", faults=["nvls"]), flags=("--min-busbw", "10"))
    finding = node.report.findings[0]
    assert (node.report.status, node.env) == ("failed", {})
    assert "5 GB/s, below --min-busbw 10" in finding.summary
    assert (finding.remedies[0].verified, finding.remedies[0].applied) == (True, False)


def test_min_busbw_does_not_stop_a_job_that_needs_no_repair(machine, simulate):
    (node,) = simulate("run", machine(2), flags=("--min-busbw", "10"))
    assert (node.report.status, node.report.warnings) == ("ok", ())
    (node,) = simulate("run", machine(2), flags=("--min-busbw", "100"))
    assert (node.report.status, [each.cause for each in node.report.warnings]) == ("ok", ["slow-transport"])


def test_without_fix_nothing_changes_and_only_a_known_backend_stops_the_job(machine, simulate):
    box = machine(2, near="NVL", faults=["nvls"])
    (known,) = simulate("no-fix", box, flags=NCCL)
    assert (known.report.status, known.report.cause, known.env) == ("failed", "fabric-manager", {})
    (unknown,) = simulate("no-fix", box)
    assert (unknown.report.status, unknown.report.warnings[0].cause, unknown.env) == (
        "ok",
        "fabric-manager",
        {},
    )


def test_more_ranks_than_gpus_may_be_a_job_for_the_cpu(machine, simulate):
    box = machine(1)
    (node,) = simulate("run", box, nproc=4)
    assert (node.report.status, node.report.warnings[0].cause) == ("ok", "invalid-device")
    assert trials(box) == ["gloo"]


def test_nodes_that_differ_are_named(machine, simulate):
    boxes = [machine(1, nccl=version) for version in ("2.21.5", "2.21.5", "2.19.3")]
    for box in boxes:
        box.nvml["gpus"] *= 3
    node, *_ = simulate("check", *boxes, nproc=1, env=[{}, {"NCCL_PROTO": "LL"}, {}])
    blamed = {warning.cause: warning.ranks for warning in node.report.warnings}
    assert (node.report.status, blamed) == ("ok", {"library-mismatch": (2,), "settings-mismatch": (1,)})


def test_a_job_that_may_use_gloo_starts_even_if_nccl_is_beyond_repair(machine, simulate):
    box = machine(2, faults=["mystery", "no rankup"])
    (node,) = simulate("run", box, env={"GLOO_SOCKET_IFNAME": "ens5"})
    assert (node.report.status, node.report.warnings[0].cause) == ("ok", "insufficient-evidence")
    box.runtime["faults"].append("no gloo")
    (node,) = simulate("run", box)
    assert (node.report.status, node.backend) == ("failed", None)


def test_one_process_for_each_rank_shares_out_the_gpus(machine, simulate):
    boxes = [machine(2) for _ in range(3)]
    node, *_ = simulate("check", *boxes, nproc=1, flags=NCCL)
    (warning,) = node.report.warnings
    assert (warning.cause, warning.ranks) == ("invalid-device", (2,))


def test_a_probe_that_dies_during_the_search_still_tells_what_it_saw(machine, simulate):
    (node,) = simulate("run", machine(2, faults=["nvls", "wedged"], near="NVL"), flags=NCCL)
    assert (node.report.status, node.report.warnings[0].cause, node.env) == ("ok", "fabric-manager", {})
    assert row(node.report, "repairs for NCCL").outcome == "not checked"
