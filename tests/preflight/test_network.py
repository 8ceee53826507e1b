"""`rankup check` on test hosts with real firewalls, MTUs and interfaces."""

import sys

import pytest

from tests.preflight import faults

NETWORK_ONLY = ("--no-torch", "--backend", "gloo")


@pytest.fixture
def check(on_hosts):
    def run(hosts, *arguments, **options):
        processes, reports = on_hosts(hosts, "check", *arguments, **options)
        assert all(report == reports[0] for report in reports)
        assert {process.status for process in processes} == {int(reports[0].status == "failed")}
        return reports[0]

    return run


def broken(report):
    return {(route.source, route.target) for route in report.routes if route.outcome != "ok"}


def test_healthy_hosts_pass_with_a_measured_bandwidth_and_nothing_left(make_hosts, check):
    hosts = make_hosts(2)
    report = check(hosts, "--nproc-per-node", 2)
    assert (report.status, report.warnings) == ("ok", ())
    assert {each.outcome for each in report.checks} == {"ok"}
    assert (len(report.routes), report.facts["ranks"]) == (2, "4")
    assert report.measurements[0].busbw > 0
    assert [host.processes() for host in hosts] == [[], []]


def test_one_bad_host_among_sixteen_is_named_with_few_calls(make_hosts, check):
    hosts = make_hosts(16)
    hosts[11].allow_inbound_only()
    report = check(hosts, *NETWORK_ONLY)
    (finding,) = report.findings
    assert (finding.cause, finding.hosts, finding.ranks) == ("peer-unreachable", ("node11",), (11,))
    assert "other hosts cannot connect to node11" in finding.summary
    assert {target for _, target in broken(report)} == {"node11"}
    assert len(report.routes) <= 6 * 16
    assert [each.outcome for each in report.checks if each.name.startswith("all-reduce")] == ["not checked"]


def test_one_bad_link_is_named_with_its_direction(make_hosts, check):
    hosts = make_hosts(4)
    faults.drop_calls(hosts[3], source=hosts[1])
    report = check(hosts, *NETWORK_ONLY)
    assert broken(report) == {("node1", "node3")}
    assert "no way from node1 to node3" in report.findings[0].summary


def test_an_mtu_black_hole_is_named_with_the_size_that_passes(make_hosts, check):
    hosts = make_hosts(2)
    faults.mtu_black_hole(hosts)
    finding = check(hosts, *NETWORK_ONLY).findings[0]
    assert (finding.cause, finding.confidence) == ("mtu-blackhole", "certain")
    assert "eth0 has an MTU of 9000, while 1500 bytes pass" in finding.summary
    assert any("mtu 1500" in remedy.command for remedy in finding.remedies)


def test_an_interface_that_leads_nowhere_gives_way_to_one_that_works(make_hosts, check):
    hosts = make_hosts(2)
    for number, host in enumerate(hosts):
        host.sh(f"ip link add lab type bridge; ip address add 10.{number}.0.1/24 dev lab; ip link set lab up")
        host.resolve(host.name, f"10.{number}.0.1")
    hosts[1].sh("ip link set eth0 down; ip link set eth0 name ens5; ip link set ens5 up")
    finding = check(hosts).findings[0]
    assert finding.cause == "wrong-interface"
    proven = [remedy for remedy in finding.remedies if remedy.verified and not remedy.applied]
    assert [dict(each.env) for each in proven] == [{"GLOO_SOCKET_IFNAME": name} for name in ("eth0", "ens5")]
    assert "This is for node1" in proven[1].summary


def test_a_block_that_gloo_does_not_need_is_only_a_warning(make_hosts, check):
    hosts = make_hosts(2)
    reports = []
    # Gloo dials each pair from one side, so exactly one of these two firewalls is harmless.
    for closed in hosts:
        closed.allow_inbound_only(faults.MASTER_PORT)
        reports.append(check(hosts))
        closed.nft("flush ruleset")
    failed, harmless = sorted(reports, key=lambda report: report.status)
    assert (failed.status, failed.cause) == ("failed", "peer-unreachable")
    assert (harmless.status, [each.cause for each in harmless.warnings]) == ("ok", ["peer-unreachable"])


def test_a_firewall_behind_a_loopback_hostname_is_found_too(make_hosts, check):
    hosts = make_hosts(2)
    faults.hostname_on_loopback(hosts)
    faults.only_the_master_port_open(hosts)
    report = check(hosts, *NETWORK_ONLY)
    assert [finding.cause for finding in report.findings] == ["peer-unreachable", "hostname-unresolved"]


def test_a_taken_master_port_is_named_and_the_other_checks_still_run(make_hosts, check, start):
    hosts = make_hosts(2)
    squatter = start(sys.executable, "-um", "http.server", faults.MASTER_PORT, host=hosts[0])
    squatter.wait_for("Serving")
    report = check(hosts, *NETWORK_ONLY)
    assert report.cause == "port-in-use"
    assert f"-m http.server (pid {squatter.pid}" in report.findings[0].summary
    assert not any(remedy.applied for remedy in report.findings[0].remedies)
    assert len(report.routes) == 2
