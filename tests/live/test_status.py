"""Finding a job, who may ask, and a job of 1,024 ranks."""

import json
import os
import signal
import sys

import psutil
import pytest

from rankup import records
from rankup.live.status import JobStatus
from rankup.render.status import format_status
from tests.support.processes import eventually

IDLE = ("--no-check", "--", "sleep", "infinity")
# Once it has imported all that it needs, it becomes another user.
STRANGER = """
import os, re, socket, sys
from rankup.cli import main, status
status.build_parser().parse_args([])
os.setresuid(65534, 65534, 65534)
with socket.socket(socket.AF_UNIX) as connection:
    connection.connect("\\0" + re.search(r"@(rankup-status-\\S+)", open("/proc/net/unix").read())[1])
    print(connection.recv(1000))
sys.exit(main.main(["status"]))
"""


def is_running(status):
    return status["state"] == "running"


def test_no_job_one_job_and_several(make_hosts, runs, start, statuses):
    (host,) = make_hosts(1)
    none = statuses.run(host)
    assert (none.wait(), none.stdout) == (2, "")
    assert "no job of yours" in none.stderr

    first = runs.node(*IDLE, host=host)
    run = statuses.until(host, is_running)["run"]
    assert run["pid"] == first.pid

    stranger = start(sys.executable, "-c", STRANGER, host=host)
    assert (stranger.wait(), stranger.stdout) == (2, "b''\n"), stranger.output
    assert "only they can ask" in stranger.stderr

    second = runs.node(*IDLE, host=host)
    other = statuses.until(host, is_running, second.pid)["run"]
    for words, complaint in (((), "several jobs"), (("nonsense",), "no job here is nonsense")):
        refused = statuses.run(host, *words)
        assert refused.wait() == 2
        assert all(text in refused.stderr for text in (complaint, run["id"], other["id"]))
    for name in (run["id"][:6], run["directory"], os.path.basename(run["directory"])):
        assert json.loads(statuses.run(host, name, "--json").stdout)["run"] == run


def test_a_node_that_is_frozen_holds_up_no_answer(make_hosts, runs, statuses):
    hosts = make_hosts(2)
    nodes = runs.on_hosts(hosts, *IDLE)
    statuses.until(hosts[1], is_running)
    for frozen, asked, rank in ((nodes[1], hosts[0], 1), (nodes[0], hosts[1], 0)):
        frozen.popen.send_signal(signal.SIGSTOP)
        eventually(lambda pid=frozen.pid: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        status = statuses.until(asked, bool)
        frozen.popen.send_signal(signal.SIGCONT)
        assert [each["rank"] for each in status["ranks"] if each["state"] == "unknown"] == [rank]
    assert "Node 0, node0, does not answer" in status["notes"][0]


@pytest.mark.parametrize("shape", ["scattered", "stalled"])
def test_1024_ranks_are_all_there_and_fit_a_screen(make_hosts, start, statuses, shape):
    (host,) = make_hosts(1)
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    job = start(sys.executable, "-m", "tests.support.large_job", shape, 16, 64, host=host, cwd=root)
    job.wait_for("ready")
    data = statuses.until(host, lambda status: all(each["place"] for each in status["ranks"]))
    assert [(each["rank"], each["host"]) for each in data["ranks"]] == [
        (rank, f"gpu{rank // 64}") for rank in range(1024)
    ]
    screen = format_status(records.decode(JobStatus, data), width=100, height=24).splitlines()
    assert len(screen) < 24
    assert max(map(len, screen)) <= 100
    first_row = screen[next(at for at, row in enumerate(screen) if row.startswith("RANKS")) + 1]
    if shape == "stalled":
        assert first_row.split()[:4] == ["517", "gpu8", "data.py:18", "next_batch"]
        assert "Waiting: ranks 0-516, 518-1023 for rank 517, in all_reduce #9" in screen
    else:
        assert "other places" in screen[-1]
