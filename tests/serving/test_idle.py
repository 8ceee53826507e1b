"""Servers that rankup knows only by their stacks, several worlds in one job, and jobs that it cannot see."""

import re
import sys
import time

import pytest

from tests.support.attaching import attach, attach_once_stalled
from tests.support.processes import eventually

pytestmark = pytest.mark.slow
WAITS = ["queues", "broadcast"]


@pytest.fixture
def ask(tmp_path):
    (tmp_path / "requests").mkdir()
    return lambda name: (tmp_path / "requests" / name).touch()


@pytest.fixture
def serve(runs, jobs, ask):
    def start_server(*flags, words):
        node = runs.node("--no-check", *flags, "--", sys.executable, jobs / "server.py", *words)
        ask("first")
        node.wait_for("answered first")
        return node

    return start_server


def is_idle(status):
    return status["idle"]


@pytest.mark.parametrize("wait", WAITS)
def test_an_idle_server_raises_no_alarm_and_is_not_restarted(
    serve, ask, runs, start, statuses, tmp_path, wait
):
    flags = ("--stall-after=2", "--kill-after=3", "--recover", "--metrics-file=job.prom")
    node = serve(*flags, words=[wait])
    idle_until = time.monotonic() + 20
    status = statuses.until(None, is_idle, node.pid)
    assert status["state"] == "running"
    assert [(each["idle"], each["waits_in"]) for each in status["ranks"]] == [(True, "")] * 2
    eventually(
        lambda: len(re.findall(r"_idle\{.*\} 1", (tmp_path / "job.prom").read_text())) == 3, "the metrics"
    )
    assert "idle" in attach(start, node)["facts"]
    time.sleep(max(idle_until - time.monotonic(), 0))

    # Rank 1 has waited all that time, and now waits for a rank that works.
    ask("slow")
    node.wait_for("answered slow")
    ask("stop")
    report = runs.report(node)
    assert (report["status"], len(report["attempts"]), report["warnings"]) == ("ok", 1, [])
    assert "rankup" not in node.stderr


@pytest.mark.parametrize(("fault", "cause"), [("kill", "job-killed"), ("raise", "user-exception")])
def test_a_worker_that_fails_is_named_and_the_server_is_restarted(serve, ask, runs, fault, cause):
    node = serve("--recover", words=["broadcast"])
    ask(fault)
    node.wait_for("serving at", times=2)
    ask("stop")
    first, second = runs.report(node)["attempts"]
    assert (first["cause"], first["ranks"], second["cause"]) == (cause, [1], "healthy")
    assert ("ValueError: bad sampling parameter" in node.stderr) == (fault == "raise")


@pytest.mark.parametrize(
    ("wait", "fault", "ranks"), [("broadcast", "hang", [1]), ("queues", "hang-all", [0, 1])]
)
def test_a_worker_that_hangs_after_a_pause_is_named(serve, ask, runs, statuses, wait, fault, ranks):
    node = serve("--stall-after=2", "--kill-after=3", words=[wait])
    statuses.until(None, is_idle, node.pid)
    ask(fault)
    assert runs.root_cause(node) == ("rank-stalled", ranks)
    assert "in `forward`" in runs.report(node)["findings"][0]["summary"]


def test_attach_names_a_worker_that_hangs(start, jobs, ask):
    server = start(sys.executable, jobs / "server.py", "queues")
    ask("first")
    server.wait_for("answered first")
    ask("hang")
    (finding,) = attach_once_stalled(start, server)["findings"]
    assert (finding["cause"], finding["ranks"]) == ("rank-stalled", [1])


def test_a_training_job_that_waits_for_its_data_as_a_server_would_is_stalled(runs, jobs):
    node = runs.node("--no-check", "--kill-after=3", "--nproc-per-node=2", jobs / "stuck_input.py")
    assert runs.root_cause(node) == ("rank-stalled", [0])


def worlds(node):
    return (
        f"world-{port}" for port in re.search(r"serving at (\d+), training at (\d+)", node.stdout).groups()
    )


def test_a_trainer_that_hangs_beside_an_idle_server_is_named_in_its_world(serve, runs, statuses, tmp_path):
    node = serve("--stall-after=3", "--kill-after=4", words=["broadcast", "trainer"])
    server, trainer = worlds(node)
    expected = {(world, rank, world == server) for world in (server, trainer) for rank in range(2)}
    status = statuses.until(
        None,
        lambda status: {(r["world"], r["rank"], r["idle"]) for r in status["ranks"]} == expected,
        node.pid,
    )
    assert not status["idle"]
    (tmp_path / "hold-trainer").touch()
    (finding,) = runs.report(node)["findings"]
    assert (finding["cause"], finding["world"], finding["ranks"]) == ("rank-stalled", trainer, [0])
    assert finding["summary"].startswith(f"In world {trainer}: Rank 0 holds up the job.")


def test_a_server_that_fails_beside_a_trainer_is_named_in_its_world(serve, ask, runs, statuses):
    node = serve("--stall-after=3", words=["queues", "trainer"])
    statuses.until(None, lambda status: len(status["ranks"]) == 4, node.pid)
    ask("raise")
    (finding,) = runs.report(node)["findings"]
    assert (finding["cause"], finding["world"], finding["ranks"]) == (
        "user-exception",
        next(worlds(node)),
        [1],
    )


TRAINER_WITH_AN_ENGINE = """
import os, subprocess, sys, torch.distributed as dist
dist.init_process_group("gloo")
del os.environ["TORCHELASTIC_USE_AGENT_STORE"]
if dist.get_rank() == 0:
    subprocess.run([sys.executable, sys.argv[1], "queues"])
dist.barrier()
"""


def test_an_engine_that_a_rank_has_started_is_blamed_and_not_that_rank(runs, jobs, ask, tmp_path):
    (tmp_path / "job.py").write_text(TRAINER_WITH_AN_ENGINE)
    node = runs.node("--no-check", "--stall-after=3", "--nproc-per-node=2", "job.py", jobs / "server.py")
    ask("first")
    node.wait_for("answered first")
    ask("hang")
    node.wait_for(f"In world {next(worlds(node))}: Rank 1 holds up the job.")


def test_sglangs_loop_is_idle_or_busy_and_its_logged_exception_is_the_cause(
    runs, jobs, ask, statuses, tmp_path
):
    command = (sys.executable, "-m", "sglang.launch_server", "--tp", "2")
    node = runs.node("--no-check", "--", *command, env={"PYTHONPATH": str(jobs)})
    statuses.until(None, is_idle, node.pid)
    ask("again-and-again")
    statuses.until(None, lambda status: not status["idle"], node.pid)
    (tmp_path / "requests/again-and-again").unlink()
    ask("raise")
    assert runs.root_cause(node) == ("user-exception", [1])


def test_it_says_once_that_it_sees_no_rank_and_why(runs, tmp_path):
    script = "import os, time\nwhile not os.path.exists('end'): time.sleep(0.1)"
    node = runs.node("--no-check", "--kill-after=1", "--", sys.executable, "-I", "-c", script)
    node.wait_for("No rank has been seen")
    time.sleep(1)
    (tmp_path / "end").touch()
    assert node.wait() == 0
    (line,) = node.stderr.splitlines()
    assert "Python's -I keeps rankup out" in line
    assert "--kill-after cannot act" in line
