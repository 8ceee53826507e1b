"""`run`, `check` and `explain` give the same cause and the same ranks for the same fault."""

import io
import json

import pytest

import rankup
from rankup.diagnose.hangs import find_hang
from rankup.host.libnccl import Library
from rankup.host.settings import CommSettings, Setting
from rankup.host.survey import Survey
from rankup.job.state import JobState
from rankup.preflight import cross_checks
from rankup.preflight.inventory import Inventory, SurveyedNode
from rankup.preflight.static_checks import StaticChecks
from rankup.probe.messages import Runtime
from tests.diagnose.test_hangs import late, waiting
from tests.explain.samples import timed_out
from tests.explain.test_comparing_ranks import in_subgroup
from tests.explain.test_dumps import dump, explain_dumps
from tests.support.processes import RANKUP, TORCHRUN, free_port
from tests.support.runs import FAULTY_JOB


def answer(report):
    return report.cause, report.findings[0].ranks


def saved(path):
    return answer(rankup.Report.from_dict(json.loads(path.read_text())))


def explained(log):
    return answer(rankup.explain(io.BytesIO(log.encode())))


def test_an_exception_on_one_rank(start, tmp_path):
    job = ("--standalone", "--nproc-per-node=2", FAULTY_JOB, "raise", 1)
    plain, watched = start(*TORCHRUN, *job), start(*RANKUP, "run", "--no-check", "--report=run.json", *job)
    plain.wait()
    watched.wait()
    assert saved(tmp_path / "run.json") == explained(plain.output) == ("user-exception", (1,))


def test_a_missing_interface_on_one_node(start, tmp_path):
    def on_two_nodes(*command, script=(FAULTY_JOB, "none")):
        place = (
            "--nnodes=2",
            "--nproc-per-node=1",
            "--master-addr=127.0.0.1",
            f"--master-port={free_port()}",
        )
        return [
            start(*command, *place, f"--node-rank={node}", *script, env={"GLOO_SOCKET_IFNAME": interface})
            for node, interface in enumerate(["lo", "ens5"])
        ]

    for node in (
        *on_two_nodes(*RANKUP, "check", "--backend=gloo", "--no-torch", "--report=check.json", script=()),
        *on_two_nodes(*RANKUP, "run", "--no-check", "--report=run.json"),
    ):
        node.wait()
    # Under torchrun, node 0 would wait for half an hour.
    _, plain = on_two_nodes(*TORCHRUN)
    plain.wait()
    answers = {saved(tmp_path / "check.json"), saved(tmp_path / "run.json"), explained(plain.output)}
    assert answers == {("wrong-interface", (1,))}


def live(*snapshots):
    finding = find_hang(JobState.of(snapshots, live=True)).finding
    return finding.cause, finding.ranks


def test_a_missed_collective_whether_live_dumped_or_logged(tmp_path):
    waits = dump("broadcast", "all_reduce", unfinished=1)
    answers = {
        live(waiting(0), late(1), waiting(2)),
        answer(explain_dumps(tmp_path, waits, dump("broadcast"), waits)),
        explained("".join(timed_out(rank, 9) for rank in (0, 2, 3))),
        explained("".join(in_subgroup(rank, rank) for rank in (0, 2, 3))),
    }
    assert answers == {("rank-stalled", (1,))}


def test_another_collective_whether_live_dumped_or_logged(tmp_path):
    operations = ("all_reduce", "broadcast", "all_reduce")
    logged = [(rank, name.replace("_", "").upper()) for rank, name in enumerate(operations)]
    answers = {
        live(*(waiting(rank, operation=name) for rank, name in enumerate(operations))),
        answer(explain_dumps(tmp_path, *(dump(name, unfinished=1) for name in operations))),
        explained("".join(timed_out(rank, 9, name) for rank, name in logged)),
        explained("".join(in_subgroup(rank, rank, name) for rank, name in logged)),
    }
    assert answers == {("collective-mismatch", (1,))}


@pytest.mark.parametrize(
    ("versions", "protocols", "expected"),
    [
        (["2.27.7", "2.21.5", "2.27.7"], ["LL"] * 3, ("library-mismatch", (1,))),
        (["2.27.7"] * 3, ["Simple", "LL", "LL"], ("settings-mismatch", (0,))),
        (["2.27.7", "2.21.5"], ["LL"] * 2, ("library-mismatch", ())),
    ],
)
def test_hosts_that_differ_whether_surveyed_or_logged(versions, protocols, expected):
    members, log = [], ""
    for rank, (version, protocol) in enumerate(zip(versions, protocols, strict=True)):
        survey = Survey(hostname=f"gpu{rank}", config=CommSettings({"NCCL_PROTO": Setting(protocol)}))
        runtime = Runtime(nccl=Library(version=version))
        members.append(SurveyedNode(rank, survey.hostname, range(rank, rank + 1), survey, runtime=runtime))
        for said in (
            f"NCCL version {version}+cuda12.4",
            f"NCCL_PROTO set by environment to {protocol}",
            f"comm 0x55 rank {rank} nranks {len(versions)} cudaDev 0 busId 1b000 - Init START",
        ):
            log += f"gpu{rank}:20:31 [0] NCCL INFO {said}\n"
    checks = StaticChecks()
    checks.check_job(Inventory(tuple(members)), cross_checks.NCCL_JOB)
    (surveyed,) = (each.finding for each in checks.suspicions)
    logged = explained(log + "RuntimeError: NCCL error: unhandled system error\n")
    assert (surveyed.cause, surveyed.ranks) == logged == expected
