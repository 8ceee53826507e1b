"""A live job's failures and stalls, as the coordinator asks about them."""

import signal
from dataclasses import replace

import pytest

from rankup.coordinator import failures
from rankup.diagnose import live
from rankup.diagnose.pairs import common_end
from rankup.job.failures import STOP_LINE, Excerpt, ProcessFailure
from rankup.job.hang import HangKind
from rankup.job.settings import PolicySettings
from rankup.job.spec import Node
from rankup.job.state import JobState
from rankup.postmortem import explain_text
from tests.diagnose.test_hangs import late, waiting
from tests.explain.samples import (
    CLOSED,
    OOM,
    SYSTEM_ERROR,
    bootstrap,
    comm,
    no_answer,
    port_event,
    timed_out,
    warning,
)

NODES = [Node(f"gpu{node}", first_rank=node, addresses=("172.17.0.1", f"10.4.0.{node}")) for node in range(3)]
REMOTE = "torch.distributed.DistBackendError: NCCL error: remote process exited or there was a network error"


def raised(rank, exception, nccl=""):
    text = f'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n{exception}\n'
    logs = (Excerpt(f"rank-{rank}.log", 41, text), Excerpt(f"nccl.gpu{rank}.{700 + rank}.log", 1, nccl))
    return ProcessFailure("raised", f"gpu{rank}", rank, 1, text, logs)


def exited(rank, status, said="", **more):
    return ProcessFailure(
        "exited", f"gpu{rank}", rank, status, "", (Excerpt(f"rank-{rank}.log", 1, said),), **more
    )


def nccl_of(rank, said=""):
    host = f"gpu{rank}"
    return bootstrap(rank, f"eth0:10.4.0.{rank}", host, "IB") + comm(rank, 3, "Init COMPLETE", host) + said


def lost(rank, peer):
    return raised(rank, REMOTE, nccl_of(rank, no_answer(rank, f"10.4.0.{peer}", f"gpu{rank}")))


def logged(rank, said=""):
    return Excerpt(f"nccl.gpu{rank}.{700 + rank}.log", 1, nccl_of(rank, said), f"gpu{rank}", rank)


def by_run(failed, nccl_logs=()):
    job = JobState.after_rendezvous(NODES, 0, PolicySettings())
    return failures.root_cause(failed, job, None, nccl_logs)[0]


def by_explain(failed, nccl_logs=()):
    excerpts = (
        *(logged(rank) for rank in range(3)),
        *nccl_logs,
        *(it for each in failed for it in each.logs),
    )
    logs = {each.source: each.text for each in excerpts if each.text}
    return explain_text(
        {**logs, "rankup.log": "".join(each.log_line for each in failed) + STOP_LINE}
    ).findings[0]


FAULTS = {
    "an exception behind its echo": (
        [raised(0, CLOSED), raised(1, "KeyError: 'label'")],
        "user-exception",
        (1,),
    ),
    "a class with any name": ([raised(1, "Oops: 3"), raised(0, CLOSED)], "user-exception", (1,)),
    "the same on two ranks": ([raised(2, "KeyError: 7"), raised(1, "KeyError: 8")], "user-exception", (1, 2)),
    "a known error": ([raised(0, CLOSED), raised(2, OOM)], "gpu-oom", (2,)),
    "a reason behind a vague error": ([raised(0, SYSTEM_ERROR), raised(1, OOM)], "gpu-oom", (1,)),
    "a status": ([raised(0, CLOSED), exited(1, 3)], "user-exception", (1,)),
    "a status after a warning": ([exited(1, 3, warning(1, "Unheard of", "gpu1"))], "user-exception", (1,)),
    "a crash, and what it provoked": (
        [exited(1, -11), raised(0, "ValueError: no peer")],
        "process-crashed",
        (1,),
    ),
    "an abort": ([raised(0, CLOSED), exited(2, -6)], "process-crashed", (2,)),
    "a kill": ([raised(0, CLOSED), exited(1, -9, f"{OOM}\n"), exited(2, -15)], "job-killed", (1,)),
    "a SIGTERM that came first": ([exited(2, -15), raised(0, CLOSED)], "job-killed", (2,)),
    "a SIGTERM that came later": ([raised(0, CLOSED), exited(2, -15)], "peer-exited", ()),
    "the kernel's kill": ([exited(1, -9, out_of_memory=True), raised(0, CLOSED)], "host-oom", (1,)),
    "no status": ([raised(0, CLOSED), ProcessFailure("vanished", "gpu1", 1)], "process-crashed", (1,)),
    "a timeout that aborts": ([exited(0, -6, timed_out(0, 9))], "collective-timeout", ()),
    "one pair": ([lost(0, 1)], "ib-link-error", (0, 1)),
    "one pair, from both ends": ([lost(0, 1), lost(1, 0)], "ib-link-error", (0, 1)),
    "an end that two pairs share": ([lost(0, 2), lost(1, 2)], "ib-link-error", (2,)),
    "a crash as the failed link is torn down": (
        [
            replace(
                exited(0, -11),
                logs=(
                    Excerpt("rank-0.log", 1, "Fatal Python error: Segmentation fault\n"),
                    lost(0, 1).logs[1],
                ),
            )
        ],
        "ib-link-error",
        (0, 1),
    ),
    "a peer that had crashed": ([lost(0, 1), exited(1, -11)], "process-crashed", (1,)),
}


@pytest.mark.parametrize(("failed", "cause", "ranks"), FAULTS.values(), ids=FAULTS)
def test_run_and_explain_name_the_same_cause_and_ranks(failed, cause, ranks):
    answers = {(each.cause, each.ranks) for each in (by_run(failed), by_explain(failed))}
    assert answers == {(cause, ranks)}


@pytest.mark.parametrize("number", [*signal.Signals, 40])
def test_any_signal_on_any_host_is_read_back(number):
    finding = by_run([replace(exited(1, -number), host="a host raised by hand"[: number % 7])])
    assert finding.cause in ("job-killed", "process-crashed")
    assert finding.ranks == (1,)


def test_the_evidence_has_its_line_in_the_whole_log():
    finding = by_run([raised(1, OOM)])
    assert [(each.source, each.line) for each in finding.evidence] == [("rank-1.log", 43)]
    assert finding.summary.startswith("Rank 1 on gpu1 raised torch.OutOfMemoryError")


def test_a_launcher_that_fails_without_a_word_is_not_the_scripts_exception():
    finding = by_run([ProcessFailure("exited", "gpu0", None, 2)])
    assert (finding.cause, finding.summary) == (
        "insufficient-evidence",
        "The launcher on gpu0 exited with status 2.",
    )


def test_the_exception_behind_a_thousand_echoes_is_found_by_reading_two(monkeypatch):
    echoes = [raised(rank, CLOSED.replace("18200", str(20000 + rank))) for rank in range(1000)]
    real, logs = raised(1000, "KeyError: 'label'"), []
    live._alone.cache_clear()
    monkeypatch.setattr(
        live, "root_finding", lambda log, read=live.root_finding: logs.append(log) or read(log)
    )
    assert failures.first_failure([*echoes, real]) is real
    assert len(logs) == 2
    assert by_run([*echoes, real]).ranks == (1000,)


@pytest.mark.parametrize("answer", [by_run, by_explain])
def test_the_end_whose_port_is_down_is_named_alone_until_it_is_back(answer):
    down, back = (port_event(1, event, host="gpu1") for event in ("port error(10)", "port active(9)"))
    finding = answer([lost(0, 1)], [logged(1, down)])
    assert (finding.hosts, finding.ranks, finding.pairs) == (("gpu1",), (1,), (("gpu0", "gpu1"),))
    assert answer([lost(0, 1)], [logged(1, down + back)]).hosts == ("gpu0", "gpu1")
    assert answer([lost(0, 1)], [logged(2, port_event(2, "port error(10)", host="gpu2"))]).hosts == (
        "gpu0",
        "gpu1",
    )


@pytest.mark.parametrize("answer", [by_run, by_explain])
def test_the_reporter_is_not_blamed_alone_for_a_peer_that_nobody_knows(answer):
    finding = answer([lost(0, 77)])
    assert (finding.hosts, finding.ranks) == (("10.4.0.77", "gpu0"), ())
    assert "do not say which host has 10.4.0.77" in finding.summary


def test_a_common_end_takes_different_pairs():
    assert common_end([("a", "b"), ("b", "a"), ("a", "b")]) == ""
    assert common_end([("a", "b"), ("c", "b")]) == "b"
    assert common_end([("a", "b"), ("b", "c"), ("c", "a")]) == common_end([]) == ""


@pytest.mark.parametrize("ranks", [[], [waiting(0), late(1), waiting(2)]], ids=["no torch", "a rank lags"])
def test_a_hang_after_a_failed_transfer_names_both_ends(ranks):
    logs = [replace(logged(0, no_answer(0, "10.4.0.2", "gpu0")), rank=None)]
    hang = failures.stall(JobState.of(ranks, live=True), 0, NODES, logs, ["MISMATCH"])
    assert (hang.kind, hang.fatal) == (HangKind.TRANSPORT, False)
    assert (hang.finding.cause, hang.finding.hosts) == ("ib-link-error", ("gpu0", "gpu2"))
    assert [each.source for each in hang.finding.evidence] == ["nccl.gpu0.700.log", "NCCL's RAS"]


@pytest.mark.parametrize(
    "said", [port_event(0, "port error(10)", host="gpu0"), warning(0, "Unheard of", "gpu0")]
)
def test_a_warning_that_jobs_survive_does_not_excuse_a_late_rank(said):
    job = JobState.of([waiting(0), late(1), waiting(2)], live=True)
    finding = failures.stall(job, 0, NODES, [logged(0, said)]).finding
    assert (finding.cause, finding.ranks) == ("rank-stalled", (1,))


def test_a_launcher_that_crashes_as_rankup_ends_a_hang_is_not_the_cause():
    crash = "[node0:21669] *** Process received signal ***\n[node0:21669] Signal: Segmentation fault (11)\n"
    assert explain_text({"command.log": crash}).cause == "process-crashed"
    assert explain_text({"command.log": crash, "rankup.log": STOP_LINE}).cause == "insufficient-evidence"
