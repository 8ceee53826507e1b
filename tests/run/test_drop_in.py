"""What a job sees under `rankup run` is what it sees under torchrun."""

import json
import sys
import textwrap

import pytest

from tests.support.processes import RANKUP, TORCHRUN, free_port
from tests.support.runs import FAULTY_JOB

SHOW = """
import json, os, sys
names = "RANK LOCAL_RANK WORLD_SIZE GROUP_RANK MASTER_ADDR MASTER_PORT ROLE_NAME TORCHELASTIC_RUN_ID".split()
os.write(1, json.dumps([[os.environ[name] for name in names], sys.argv[1:], sys.path]).encode() + b"\\n")
"""


def test_flags_variables_and_arguments_arrive_as_under_torchrun(runs, start, tmp_path):
    (tmp_path / "show.py").write_text(SHOW)
    words = ("--master_port", free_port(), "--role", "r", "--rdzv-id=j", "-m", "show", "--report", "--", "-x")
    env = {"PET_NPROC_PER_NODE": "2"}
    theirs = start(*TORCHRUN, *words, env=env)
    assert theirs.wait() == 0
    ours = runs.node("--no-check", *words, env=env)
    assert ours.wait() == 0
    assert len(ours.stdout.splitlines()) == 2
    assert sorted(ours.stdout.splitlines()) == sorted(theirs.stdout.splitlines())


def test_torchruns_own_redirection_still_works(runs, tmp_path):
    (tmp_path / "say.py").write_text("print('hello')")
    node = runs.node("--no-check", "--log-dir=logs", "--redirects=1", "say.py")
    assert node.wait() == 0
    assert "hello" not in node.output
    assert next(tmp_path.glob("logs/**/stdout.log")).read_text() == "hello\n"


def test_a_rank_that_is_not_python_is_named(runs):
    script = '[ "$RANK" = 1 ] && exit 7; sleep 600'
    node = runs.node("--no-check", "--nproc-per-node=2", "--no-python", "sh", "-c", script)
    assert runs.root_cause(node) == ("user-exception", [1])
    assert node.wait() == 7


def test_a_helper_that_fails_in_a_wrapper_script_does_not_end_the_job(runs):
    script = "python3 -c 'import absent' || echo tolerated $(python3 -c 'print(42)')"
    node = runs.node("--no-check", "--no-python", "sh", "-c", script)
    assert node.wait() == 0
    assert node.stdout == "tolerated 42\n"
    assert "No module named 'absent'" in node.stderr


def test_the_users_sitecustomize_still_runs(runs, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MINE = True")
    (tmp_path / "job.py").write_text("import sys; print(sys.modules['sitecustomize'].MINE)")
    node = runs.node("--no-check", "--", sys.executable, "job.py", env={"PYTHONPATH": str(tmp_path / "site")})
    assert (node.wait(), node.stdout) == (0, "True\n")


def test_a_job_on_one_node_keeps_off_a_taken_default_port(make_hosts, runs, hold_port):
    (host,) = make_hosts(1)
    hold_port(host, 29500)
    node = runs.node("--no-check", "--nproc-per-node=2", FAULTY_JOB, "none", host=host)
    assert node.wait() == 0, node.output


def test_c10d_rendezvous_across_hosts(make_hosts, runs):
    words = ("--no-check", "--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=node1", FAULTY_JOB, "none")
    nodes = [runs.node(*words, host=host) for host in make_hosts(2)]
    assert [node.wait() for node in nodes] == [0, 0], nodes[0].output
    assert all("ends at 20" in node.stdout for node in nodes)


def test_an_elastic_job_grows_and_shrinks(make_hosts, runs, tmp_path):
    (tmp_path / "job.py").write_text(
        textwrap.dedent("""
        import os, time
        print("world of", os.environ["WORLD_SIZE"])
        while not os.path.exists("go"):
            time.sleep(0.05)
        """)
    )
    hosts = make_hosts(2)
    words = ("--no-check", "--nnodes=1:2", "--rdzv-backend=c10d", "--rdzv-endpoint=node0")
    words += ("--rdzv-conf=last_call_timeout=1", "job.py")
    first = runs.node(*words, host=hosts[0])
    first.wait_for("world of 1")
    second = runs.node(*words, host=hosts[1])
    first.wait_for("world of 2")
    second.wait_for("world of 2")
    second.popen.terminate()
    assert second.wait() == 143
    first.wait_for("node1 has left the job")
    assert first.popen.poll() is None


@pytest.mark.parametrize(("fault", "cause"), [("barrier", "collective-mismatch"), ("sleep", "rank-stalled")])
def test_the_monitoring_sees_our_backend(runs, fault, cause):
    options = ("--no-check", "--backend=rankup", "--nproc-per-node=2", "--stall-after=1")
    node = runs.node(*options, FAULTY_JOB, fault)
    if fault == "sleep":
        node.wait_for("Rank 0 waits in all_reduce #6 at faulty_job.py:")
    else:
        assert runs.root_cause(node) == (cause, [1]), node.output


def test_with_a_token_a_node_that_lacks_it_is_turned_away(runs):
    place = ("--no-check", "--nnodes=2", f"--master-port={free_port()}")
    leader = runs.node(*place, "--", "true", env={"RANKUP_TOKEN": "sesame"})
    stranger = runs.node(*place, "--node-rank=1", "--", "true", env={"RANKUP_TOKEN": "barley"})
    stranger.wait_for("has another RANKUP_TOKEN")
    leader.wait_for("has another RANKUP_TOKEN")
    member = runs.node(*place, "--node-rank=1", "--", "true", env={"RANKUP_TOKEN": "sesame"})
    assert (leader.wait(), member.wait()) == (0, 0)
    assert "sesame" not in json.dumps(runs.report(leader))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name a script"),
        (["absent.py"], "absent.py: no such script"),
        (["--", "absent"], "absent: no such program"),
        (["--"], "no command"),
        (["--stall-afterr", "3", "a.py"], "unknown option --stall-afterr"),
        (["--stall-after=0", "a.py"], "seconds above 0"),
        (["--min-busbw=nan", "a.py"], "GB/s above 0"),
        (["--backend=a b", "a.py"], "invalid backend_name value: 'a b'"),
        (["--nnodes=2", "--node-rank=2", "--", "true"], "from 0 to 1"),
    ],
)
def test_a_wrong_call_is_named(start, words, message):
    process = start(*RANKUP, "run", *words)
    assert process.wait() == 2
    assert message in process.stderr
