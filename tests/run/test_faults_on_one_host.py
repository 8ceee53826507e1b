import json
import stat
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.needs import needs_gloo_recorder
from tests.support.processes import RANKUP
from tests.support.runs import FAULTY_JOB

TWO_RANKS = ("--no-check", "--nproc-per-node=2")


@pytest.mark.parametrize(
    ("fault", "cause", "status", "shown"),
    [
        ("segfault", "process-crashed", 139, "in misbehave"),
        ("exit", "user-exception", 3, "exited with status 3"),
        pytest.param("quit", "collective-mismatch", 1, "finished the script", marks=needs_gloo_recorder),
    ],
)
def test_the_rank_that_left_is_blamed_and_not_the_one_that_noticed(runs, fault, cause, status, shown):
    node = runs.node(*TWO_RANKS, FAULTY_JOB, fault)
    assert runs.root_cause(node) == (cause, [1]), node.output
    assert node.wait() == status
    assert shown in node.stderr


@pytest.mark.parametrize("moment", ["socket.connect", "exit handlers"])
def test_a_signal_to_a_launcher_on_its_way_out_adds_no_traceback(runs, tmp_path, moment):
    (tmp_path / "launch.py").write_text(
        textwrap.dedent(f"""
        import atexit, signal, sys
        from torch.distributed.run import main

        def on_event(event, _):
            if event == {moment!r} and hasattr(sys, "last_value"):
                print("signalled", flush=True)
                signal.raise_signal(signal.SIGTERM)

        sys.addaudithook(on_event)
        atexit.register(on_event, "exit handlers", ())
        main()
        """)
    )
    launch = (sys.executable, "launch.py", "--standalone", "--nproc-per-node=2", FAULTY_JOB, "raise")
    node = runs.node("--no-check", "--", *launch)
    assert runs.root_cause(node) == ("user-exception", [1]), node.output
    assert "signalled" in node.stdout
    assert node.output.count("Traceback") == 1, node.output


def test_a_rank_that_sends_another_size_is_among_those_blamed(runs):
    node = runs.node(*TWO_RANKS, "--stall-after=2", FAULTY_JOB, "size")
    cause, ranks = runs.root_cause(node)
    assert cause == "collective-mismatch", node.output
    assert 1 in ranks


@needs_gloo_recorder
@pytest.mark.slow
def test_a_timeout_blames_the_rank_that_was_waited_for(runs):
    node = runs.node(*TWO_RANKS, "--stall-after=600", FAULTY_JOB, "sleep", env={"JOB_TIMEOUT": "10"})
    assert runs.root_cause(node) == ("rank-stalled", [1]), node.output


@needs_gloo_recorder
def test_a_slow_job_gets_one_note_for_the_place_and_ends_well(runs, tmp_path):
    node = runs.node(*TWO_RANKS, "--stall-after=1", FAULTY_JOB, "slow")
    node.wait_for("waits in all_reduce #4")
    (tmp_path / "go3").touch()
    node.wait_for("slow at 5")
    with pytest.raises(AssertionError, match="still running"):
        node.wait(2.5)
    (tmp_path / "go5").touch()
    assert node.wait() == 0
    assert node.stderr.count("waits in all_reduce") == 1
    report = runs.report(node)
    assert (report["status"], report["cause"]) == ("ok", "healthy")
    assert [rank["phase"] for rank in report["ranks"]] == ["finished, collective 11"] * 2


def test_a_snapshot_imports_no_part_of_torch_and_hides_none(runs, tmp_path):
    (tmp_path / "job.py").write_text(
        textwrap.dedent("""
        import os, sys, time, torch, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.barrier()
        before = set(sys.modules)
        while not os.path.exists("go"):
            time.sleep(0.05)
        print([name for name in set(sys.modules) - before if name.startswith("torch")], torch.onnx.__name__)
        torch.overrides.get_overridable_functions()
        dist.destroy_process_group()
        """)
    )
    node = runs.node("--no-check", "--stall-after=1", "--", sys.executable, "job.py")
    node.wait_for("job.py:7")
    (tmp_path / "go").touch()
    assert (node.wait(), node.stdout.splitlines()[-1]) == (0, "[] torch.onnx")
    assert "deprecated" not in node.stderr


def test_the_run_directory_is_private_and_has_the_logs_and_no_secret(runs, start):
    node = runs.node(*TWO_RANKS, FAULTY_JOB, "raise", env={"HUB_TOKEN": "hunter2-hunter2"})
    report = runs.report(node)
    directory = Path(report["facts"]["run folder"])
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    assert json.loads((directory / "report.json").read_text()) == report
    assert "hunter2" not in json.dumps(report)
    assert "bad sample <HUB_TOKEN>" in report["findings"][0]["summary"]
    evidence = report["findings"][0]["evidence"][0]
    assert (
        (directory / evidence["source"])
        .read_text()
        .splitlines()[evidence["line"] - 1]
        .startswith("ValueError")
    )
    explained = start(*RANKUP, "explain", "--json", directory)
    assert explained.wait() == 1
    assert json.loads(explained.stdout)["cause"] == "user-exception"


@pytest.mark.parametrize("fault", ["raise", pytest.param("barrier", marks=needs_gloo_recorder)])
def test_a_restart_shows_the_failure_and_trains_on(runs, fault):
    words = ("--standalone", "--max-restarts=1", "--stall-after=2", FAULTY_JOB, fault)
    node = runs.node(*TWO_RANKS, *words)
    assert node.wait() == 0, node.output
    assert node.stderr.count("restarting after a failure") == 1
    assert ("Traceback" in node.stderr) == (fault == "raise")
    # On a busy machine, starting and exiting get notes too.
    failures = [each for each in runs.report(node)["warnings"] if each["cause"] != "rank-stalled"]
    assert failures[-1]["ranks"] == [1]


@needs_gloo_recorder
def test_an_earlier_process_group_is_not_compared_with_the_present_one(runs, tmp_path):
    (tmp_path / "job.py").write_text(
        textwrap.dedent("""
        import os, time, torch, torch.distributed as dist
        place = {"rank": int(os.environ["RANK"]), "world_size": 2}
        dist.init_process_group("gloo", "file://" + os.path.abspath("first"), **place)
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("gloo", "file://" + os.path.abspath("second"), **place)
        if dist.get_rank() == 1:
            time.sleep(600)
        dist.all_reduce(torch.ones(1))
        """)
    )
    node = runs.node(*TWO_RANKS, "--stall-after=1", "job.py")
    node.wait_for("Rank 0 waits in all_reduce #1 at job.py:10; rank 1 on")


SPAWNS_AND_IS_KILLED = """
import os, signal, time, torch

def rank(number):
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=number, world_size=2)
    torch.distributed.barrier()
    os.kill(os.getpid(), signal.SIGKILL) if number else time.sleep(600)

torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
"""


def test_spawn_tells_how_its_rank_ended_and_its_own_account_is_left_out(runs):
    node = runs.node("--no-check", "--", sys.executable, "-c", SPAWNS_AND_IS_KILLED)
    assert runs.root_cause(node) == ("job-killed", [1]), node.output
    assert "ProcessExitedException" not in node.stderr
    assert "Terminating process" not in node.stderr
