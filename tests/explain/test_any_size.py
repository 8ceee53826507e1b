"""A log too large to read whole gets the same summary, or none that rests on what was not read."""

import io
import textwrap

import pytest

from rankup.ingest import blocks, gaps, reader, skim
from rankup.ingest.log import JobLog
from rankup.ingest.sources import Source
from rankup.postmortem import explain
from tests.explain.samples import CLOSED, OOM, STEPS, comm, nccl, raised, start_up, timed_out, warning


@pytest.fixture(autouse=True)
def _skim_everything(monkeypatch):
    monkeypatch.setattr(reader, "CLOSE_READING", 0)
    monkeypatch.setattr(blocks, "BLOCK", 1 << 16)
    monkeypatch.setattr(skim, "_CROWDED", 100)


def explained(*pieces):
    return explain(io.BytesIO("".join(pieces).encode()))


def timeouts(size, silent):
    return "".join(timed_out(rank, 812) for rank in range(size) if rank != silent)


def test_one_silent_rank_among_thousands_is_named():
    assert explained(timeouts(5000, silent=4321)).findings[0].ranks == (4321,)


def test_it_is_named_in_a_job_with_many_communicators():
    started = "".join(comm(rank, 64, "Init COMPLETE") for rank in range(64)) * 100
    assert explained(started, STEPS, timeouts(64, silent=40)).findings[0].ranks == (40,)


@pytest.mark.parametrize("between", ["", nccl(0, "Connected all rings") * 3000], ids=["near", "far"])
def test_a_rank_that_began_its_set_up_and_never_finished_is_named(between):
    begun = "".join(comm(rank, 64, "Init START") for rank in range(64))
    done = "".join(comm(rank, 64, "Init COMPLETE") for rank in range(64) if rank != 40)
    assert explained(begun, between, done).findings[0].ranks == (40,)


def test_nobody_is_blamed_for_lines_that_were_not_read(monkeypatch):
    monkeypatch.setattr(skim, "_MOST_PROCESS_LINES", 2500)
    (finding,) = explained(comm(0, 3200, "Init COMPLETE"), STEPS, timeouts(3200, silent=None)).findings
    assert (finding.cause, finding.ranks) == ("collective-timeout", ())


def test_a_flood_of_warnings_hides_no_failure():
    flood = warning(0, "NET/IB : Got async event : GID table change") * 6000
    assert explained(flood, STEPS).status == "ok"
    assert explained(flood, warning(1, "Duplicate GPU detected"), flood).cause == "duplicate-gpu"
    assert explained(flood, raised("KeyError: 1"), flood).cause == "user-exception"


@pytest.mark.parametrize(
    ("inside", "cause"),
    [
        ("", "peer-exited"),
        ("KeyError: 1\n", "user-exception"),
        (raised("RuntimeError: shapes differ"), "user-exception"),
        (f"{OOM}\n", "gpu-oom"),
        (
            "loading\n" * 20_000 + "[rank3]: RuntimeError: shapes differ\n" + "loading\n" * 20_000,
            "user-exception",
        ),
    ],
    ids=["nothing", "another class", "a traceback", "a rule's phrase", "a pause"],
)
def test_a_long_flood_of_errors_hides_no_other(monkeypatch, inside, cause):
    monkeypatch.setattr(skim, "_LONG_FLOOD", 2)
    monkeypatch.setattr(skim, "_PER_SHAPE", 10)
    flood = f"[rank0]: {CLOSED}\n" * 5000
    assert explained(flood, inside, flood).cause == cause


def test_a_rank_is_named_beyond_those_whose_links_are_read(monkeypatch):
    monkeypatch.setattr(skim, "_MOST_LINKED", 10)
    report = explained(start_up(600), timeouts(600, silent=555))
    assert (report.findings[0].ranks, len(report.links) < 600) == ((555,), True)


@pytest.mark.parametrize("length", [3000, 3450, 9000])
def test_a_loss_is_non_finite_only_if_it_is_in_all_the_last_lines(length):
    def steps(value_at):
        return "".join(f"step {step} loss {value_at(step)}\n" for step in range(length))

    assert explained(steps(lambda step: "nan" if step > 2000 else 2.5)).cause == "non-finite"
    assert explained(steps(lambda step: 2.5 if 20 < step < length - 2 else "nan")).status == "ok"


def test_no_hang_is_read_into_lines_that_were_skipped():
    assert explained(start_up(), "loading\n" * 50, STEPS, "writing\n" * 20_000).status == "ok"
    assert explained("loading\n" * 20_000, start_up()).cause == "p2p-hang"


def test_a_job_is_known_for_one_wherever_it_says_so():
    filler = "writing\n" * 20_000
    assert explained(filler, filler).cause == "insufficient-evidence"
    assert explained(filler, "Initializing distributed: GLOBAL_RANK: 0, MEMBER: 1/2\n", filler).status == "ok"


def test_a_caught_error_in_a_long_run_is_survived():
    steps = "".join(f"step {step} loss 2.5\n" for step in range(9000))
    assert explained(steps, raised(OOM), steps).status == "ok"


CHATTER = "writing a file of samples\n" * 4000
FRAME = '  File "/env/starlette/routing.py", line 7, in app\n    go()\n'
SHARP = "NET/IB :SHARP coll init error: Cannot create SHArP job(-11)"
SURVIVED = {
    "a caught error": raised("ValueError: bad sample"),
    "a caught lack of memory": raised(OOM),
    "a rank's caught error": textwrap.indent(raised("ValueError: bad sample"), "[1,3]<stderr>:"),
    "a deep one": raised("ValueError: bad sample").replace("    step(batch)\n", FRAME * 70),
    "a destructor's": "Exception ignored in: <function Loader.__del__>\n" + raised(CLOSED),
    "a thread's": "Exception in thread Thread-7:\n" + raised("ConnectionResetError: [Errno 104] reset"),
    "a warning": warning(0, "NET/IB : something new"),
    "a later communicator's": warning(1, SHARP) + nccl(1, "init.cc:765 -> 2") + comm(1, 4, "Init COMPLETE"),
}
WORK = {
    "steps": lambda step: f"step {step} loss 2.5\n" * 8,
    "answers": lambda step: f'INFO: 10.4.0.2:{step} - "POST /v1/x HTTP/1.1" 200 OK\n' * 8,
}


def uncaught(exception):
    return raised(exception, rank=2).replace("in main", "in <module>")


@pytest.mark.parametrize("times", [1, 100])
@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("survived", SURVIVED)
def test_what_a_job_survived_far_from_the_end_of_its_log(survived, work, times):
    def worked(first, count):
        return "".join(map(WORK[work], range(first, first + count)))

    troubled = (SURVIVED[survived] + worked(20 * each, 20) for each in range(times))
    log = "".join([start_up(), CHATTER, *troubled, worked(2000, 200), CHATTER])
    assert explained(log).status == "ok"
    assert explained(log, uncaught("KeyError: 1"), CHATTER).findings[0].ranks == (2,)


def test_the_last_lines_may_begin_inside_a_caught_traceback():
    steps = "".join(f"step {step} loss 2.5\n" for step in range(100))
    assert explained(CHATTER, (SURVIVED["a deep one"] + steps) * 80).status == "ok"


def test_an_error_that_was_caught_often_can_still_end_the_job():
    steps = "".join(f"step {step} loss 2.5\n" for step in range(300))
    assert explained((raised(OOM) + steps) * 100, uncaught(OOM), CHATTER).cause == "gpu-oom"
    caught = raised("KeyError: 1")
    assert (
        explained((caught + steps) * 100, caught.replace("in main", "in <module>")).cause == "user-exception"
    )


def test_a_job_that_finished_far_from_the_end_of_its_log():
    killed = raised("RuntimeError: DataLoader worker (pid 7) is killed by signal: Aborted.")
    summary = "{'train_runtime': 512.3, 'epoch': 3.0}\n"
    assert explained(CHATTER, summary, CHATTER, killed, "eval loss 2.1\n").status == "ok"


@pytest.mark.parametrize(
    "end",
    [
        "{'train_runtime': 61.2}",
        "`Trainer.fit` stopped: `max_epochs=3` reached.",
        "Done training in 61.2 seconds",
        ':::MLLOG {"key": "run_stop"}',
        "[launch.py:351:main] Process 80 exits successfully.",
        "Error waiting on exit barrier. Elapsed: 0.01 seconds",
        "Training complete",
        "Training finished",
        "# Avg bus bandwidth : 120.4",
        "Dataset train_1 execution finished in 3.1 seconds",
        "The job has successfully finished",
        "INFO: Application startup complete.",
        "The server is fired up and ready to roll!",
        "Started HTTPService at 0.0.0.0:8000",
    ],
)
def test_a_milestone_is_read_wherever_it_stands(end):
    filler = "a line of no interest\n" * 9000
    log = JobLog()
    log.read(Source("job.log", io.BytesIO(f"{filler}{end}\n{filler}".encode()).read))
    assert log.progressed


def test_a_large_start_up_leaves_the_search_for_steps_its_windows(monkeypatch):
    monkeypatch.setattr(gaps, "_MOST_WINDOWS", 20)
    connecting = nccl(0, "Connected all rings") * 40
    started = "".join(connecting + comm(rank, 64, "Init COMPLETE") for rank in range(64))
    caught = 'Traceback (most recent call last):\n  File "/work/score.py", line 9, in score\nKeyError: 1\n'
    steps = "".join(f"step {step} loss 2.25\n" for step in range(3000))
    assert explained(started, caught, "saving\n" * 20, steps, "saving\n" * 300).status == "ok"
