"""The rebuilt job, and what follows from comparing its ranks or from a log that just ends."""

import pytest

from rankup.report import Link
from tests.explain.samples import (
    STEPS,
    SYSTEM_ERROR,
    bootstrap,
    comm,
    explained,
    nccl,
    raised,
    start_up,
    timed_out,
    warning,
)

HEADING = (
    "#  Rank  0 Group  0 Pid  70 on gpu1 device  0 [0x01] NVIDIA RTX A6000\n"
    "#  Rank  1 Group  0 Pid  70 on gpu1 device  1 [0x21] NVIDIA RTX A6000\n"
    "#       size         count      type   redop    root     time   algbw   busbw #wrong\n"
)
ROW = "           8             2     float     sum      -1    10.1    0.00    0.00      0\n"
TWO_SOCKETS = "NET/Socket : Using [0]eth0:10.4.0.1<0> [1]{}<0>"


def cannot_reach(address):
    return warning(0, f"Net : Connect to {address}<40113> failed : Connection timed out")


def test_the_job_is_rebuilt():
    report = explained(
        nccl(0, "NCCL_P2P_LEVEL set by environment to PXB."), start_up(3, finished=[0, 2]), STEPS
    )
    assert report.status == "ok"
    assert report.links == (Link(0, 1, "P2P/IPC"), Link(1, 2, "P2P/IPC"), Link(2, 0, "P2P/IPC"))
    assert [(each.rank, each.host, each.phase) for each in report.ranks] == [
        (0, "gpu1", "NCCL ready"),
        (1, "gpu1", "connecting"),
        (2, "gpu1", "NCCL ready"),
    ]
    assert report.hosts[0].facts == {
        "NCCL_P2P_LEVEL": "PXB",
        "interfaces": "eth0 10.4.0.1",
        "network": "Socket",
    }
    assert (report.facts["NCCL"], report.facts["ring"]) == ("2.14.3", "0 1 2")
    assert report.facts["tree"] == "1->0 2->1 (root: rank 0)"


@pytest.mark.parametrize(
    ("said", "transport"),
    [
        ("Ring 00 : 0[0] -> 1[1] via direct shared memory", "SHM"),
        ("Ring 00 : 0 -> 1 [send] via NET/IB/0", "NET/IB/0"),
        ("Channel 00 : 0[3b000] -> 1[5e000] via P2P/direct pointer", "P2P/direct pointer"),
        ("Channel 00/0 : 0[0] -> 1[1] [receive] via NET/Socket/0", "NET/Socket/0"),
        ("Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read", "P2P/CUMEM/read"),
    ],
)
def test_links_in_every_wording(said, transport):
    assert explained(nccl(0, said), STEPS).links == (Link(0, 1, transport),)


def test_a_subgroup_does_not_renumber_the_ranks():
    subgroup = nccl(
        3, "comm 0x9 rank 0 nranks 2 cudaDev 3 - Init START", "Channel 00/0 : 0[3] -> 1[4] via SHM"
    )
    report = explained(start_up(4), subgroup, STEPS)
    assert [each.rank for each in report.ranks] == [0, 1, 2, 3]
    assert {link.transport for link in report.links} == {"P2P/IPC"}


def test_pytorchs_misread_version_is_put_right():
    assert explained(raised(SYSTEM_ERROR)).facts["NCCL"] == "2.10.3"


def test_both_ends_of_a_failed_link_are_named():
    failure = warning(9, "failed to open CUDA IPC handle : 60 peer mapping resources exhausted")
    report = explained(start_up(10, finished=range(1, 9)), failure)
    assert (report.cause, report.findings[0].ranks) == ("p2p-limit", (0, 9))
    assert [(link.source, link.target) for link in report.links if link.broken] == [(9, 0)]


@pytest.mark.parametrize(
    ("pieces", "cause", "confidence"),
    [
        ([start_up()], "p2p-hang", "likely"),
        (["Tokenizing: 100% 9/9 [00:01<00:00, 8.1it/s]\n", start_up()], "p2p-hang", "likely"),
        ([start_up(), raised("KeyboardInterrupt")], "p2p-hang", "likely"),
        ([start_up(), "rank 0 holds 4 shards\n"], "p2p-hang", "possible"),
        (
            [start_up(), timed_out(0, 1), timed_out(1, 1), timed_out(2, 1), timed_out(3, 1)],
            "p2p-hang",
            "likely",
        ),
        ([start_up(), timed_out(0, 70)], "collective-timeout", "certain"),
        ([HEADING], "p2p-hang", "possible"),
        ([bootstrap(0)], "insufficient-evidence", "possible"),
        ([comm(rank, 4, "Init START") for rank in (0, 1, 3)], "rank-missing", "possible"),
    ],
)
def test_a_log_that_ends_early(pieces, cause, confidence):
    finding = explained(*pieces).findings[0]
    assert (finding.cause, finding.confidence) == (cause, confidence)


@pytest.mark.parametrize(
    "pieces",
    [
        [start_up(), STEPS],
        [start_up(), "rank 0 has tensor([6.])\n"],
        [start_up(), comm(0, 4, "Destroy COMPLETE")],
        [start_up(via="SHM/direct/direct")],
        [start_up(via="P2P/IPC/read")],
        [start_up(channels=24)],
        [HEADING, ROW],
    ],
)
def test_no_hang_is_read_into_a_job_that_went_on_or_does_not_use_pcie(pieces):
    assert explained(*pieces).status == "ok"


def test_the_rank_that_never_finished_is_named():
    (finding,) = explained(start_up(via="SHM/direct", finished=[0, 1, 3])).findings
    assert (finding.cause, finding.ranks) == ("insufficient-evidence", (2,))


@pytest.mark.parametrize(
    ("pieces", "cause"),
    [
        ([bootstrap(0), cannot_reach("10.4.7.2")], "peer-unreachable"),
        ([bootstrap(0), cannot_reach("203.0.113.9")], "peer-unreachable"),
        ([bootstrap(0), cannot_reach("192.168.1.2")], "wrong-interface"),
        ([cannot_reach("fe80::1%ib0")], "wrong-interface"),
        ([bootstrap(0, "docker0:172.17.0.1"), cannot_reach("10.4.0.2")], "wrong-interface"),
        ([bootstrap(0, "lo:127.0.0.1"), raised(SYSTEM_ERROR)], "insufficient-evidence"),
        ([bootstrap(0, "lo:127.0.0.1"), bootstrap(1, host="gpu2")], "wrong-interface"),
        ([bootstrap(0, network="IB"), bootstrap(1, host="gpu2"), raised(SYSTEM_ERROR)], "net-plugin"),
        (
            ["NCCL version 2.18.1+cuda12.1\nNCCL version 2.21.5+cuda12.4\n", raised(SYSTEM_ERROR)],
            "library-mismatch",
        ),
        (
            [
                nccl(0, "NCCL_PROTO set by environment to LL"),
                nccl(1, "NCCL_PROTO set by environment to Simple", host="gpu2"),
                timed_out(0, 1),
            ],
            "settings-mismatch",
        ),
    ],
)
def test_what_the_hosts_chose_explains_a_failure(pieces, cause):
    assert explained(*pieces).cause == cause


def test_the_host_on_another_subnet_is_blamed():
    hosts = [bootstrap(rank, f"eth0:192.168.{1 + (rank == 2)}.{rank + 1}", f"gpu{rank}") for rank in range(4)]
    (finding,) = explained(*hosts, raised(SYSTEM_ERROR)).findings
    assert (finding.cause, finding.hosts) == ("wrong-interface", ("gpu2",))


def test_a_link_on_a_bridge_gets_the_good_interface_as_advice():
    link = nccl(
        0, TWO_SOCKETS.format("br-0a1b2c3d:172.18.0.1"), "Channel 00 : 0[a] -> 1[a] [send] via NET/Socket/1"
    )
    (finding,) = explained(link, nccl(0, "Call to connect returned Connection timed out, retrying")).findings
    assert (finding.cause, finding.remedies[0].env) == ("wrong-interface", {"NCCL_SOCKET_IFNAME": "eth0"})


def test_sockets_over_infiniband_are_a_warning():
    report = explained(
        bootstrap(0, "ib0:10.9.0.1"), nccl(0, "Channel 00 : 0 -> 1 [send] via NET/Socket/0"), STEPS
    )
    assert (report.status, report.warnings[0].cause) == ("ok", "slow-transport")


IDLE = "[rank2]:[E] [PG ID 0 Rank 2] Last enqueued NCCL work: 8, last completed NCCL work: 8.\n"
NCCL2 = (
    "[rank{0}]:[E301 10:00:00.1 WorkNCCL.cpp:379] [TC][rank={0}][name=0] Operation timed out after 8000 ms\n"
)


def in_subgroup(rank, in_group, operation="ALLREDUCE", name=3):
    return timed_out(rank, 9, operation, in_group=in_group) + (
        f"[rank{rank}]:[E] [PG ID 2 PG GUID {name}(mesh_tp) Rank {in_group}]  failure detected by watchdog "
        "at work sequence id: 9 PG status: last enqueued work: 9, last completed work: 8\n"
    )


@pytest.mark.parametrize(
    ("pieces", "cause", "ranks"),
    [
        ([timed_out(0, 9), timed_out(1, 9)], "collective-timeout", ()),
        ([timed_out(0, 9), timed_out(1, 8), timed_out(2, 9)], "rank-stalled", (1,)),
        ([timed_out(0, 9), timed_out(1, 9), IDLE], "rank-stalled", (2,)),
        ([timed_out(rank, 9) for rank in (0, 1, 3)], "rank-stalled", (2,)),
        ([timed_out(0, 9), timed_out(1, 9, "BROADCAST"), timed_out(2, 9)], "collective-mismatch", (1,)),
        ([timed_out(0, 9), timed_out(1, 9), timed_out(2, 9, elements=65)], "collective-mismatch", (2,)),
        ([timed_out(0, 9, "SEND"), timed_out(1, 9, "RECV")], "collective-timeout", ()),
        ([timed_out(0, 9), timed_out(5, 9, "BROADCAST", in_group=1)], "collective-timeout", ()),
        ([in_subgroup(4, 0), in_subgroup(6, 1), in_subgroup(10, 3)], "rank-stalled", (8,)),
        ([in_subgroup(0, 0), in_subgroup(1, 1), IDLE], "rank-stalled", (2,)),
        ([in_subgroup(4, 0), in_subgroup(5, 1, "BROADCAST"), in_subgroup(6, 2)], "collective-mismatch", (5,)),
        ([in_subgroup(0, 0), in_subgroup(1, 0, "BROADCAST", name=4)], "collective-timeout", ()),
        ([NCCL2.format(rank) for rank in (0, 1, 3)], "rank-stalled", (2,)),
        ([NCCL2.format(rank) for rank in (0, 1, 2)], "collective-timeout", ()),
    ],
)
def test_timeouts_are_compared_within_one_group(pieces, cause, ranks):
    (finding,) = explained(*pieces).findings
    assert (finding.cause, finding.ranks) == (cause, ranks)


def test_a_ranks_silence_is_only_a_guess_and_none_in_the_first_collective():
    assert explained(*(timed_out(rank, 9) for rank in (0, 1, 3))).findings[0].confidence == "possible"
    first = explained(start_up(via="SHM/direct/direct"), *(timed_out(rank, 1) for rank in (0, 1, 3)))
    assert first.cause == "collective-timeout"


@pytest.mark.parametrize(("behind", "cause"), [(1, "rank-stalled"), (7, "collective-timeout")])
def test_gpus_are_called_stuck_only_if_they_are_few(behind, cause):
    def stuck_in(rank, number):
        return timed_out(rank, number) + (
            f"[rank{rank}]:[E301 10:00:00.2 ProcessGroupNCCL.cpp:1785] [PG ID 0 PG GUID 0(default_pg) "
            f"Rank {rank}] Exception (either an error or timeout) detected by watchdog at work: {number}, "
            f"last enqueued NCCL work: 950, last completed NCCL work: {number - 1}.\n"
        )

    assert explained(*(stuck_in(rank, 900 if rank < behind else 901) for rank in range(8))).cause == cause
