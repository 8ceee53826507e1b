import fcntl
import json
import shutil
import signal
from pathlib import Path

import pytest

from rankup.cli.main import main
from rankup.coordinator.reports import stopped_by_signal
from rankup.live.history import RUN_ID
from rankup.render.files import write_report
from rankup.report import Attempt, Finding, Host, Report
from tests.render.samples import CONTROLS, has_control_characters

RELEASED = Path(__file__).parents[1] / "released" / "run-directory"
HOSTS = ("gpu-a", "gpu-b", "gpu-c")


@pytest.fixture
def history(tmp_path, capsys):
    def read(*options):
        assert main(["history", f"--run-dir={tmp_path}", *options]) == 0
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in options else printed

    return read


def store(parent, stamp, report, hosts=HOSTS):
    """As a job's nodes do, each in a directory of its own."""
    for host in hosts:
        directory = parent / f"20260301-{stamp}-{host}-abcd_123"
        directory.mkdir()
        (directory / ".running").touch()
        if report:
            write_report(report, directory / "report.json")
    return directory


def failed_on(host, cause="gpu-fault", **fields):
    finding = Finding(cause, "certain", "A GPU is lost.", (1,), (host,))
    return Report("run", "failed", (finding,), hosts=tuple(map(Host, HOSTS)), **fields)


def test_a_failure_counts_once_however_many_hosts_stored_it(tmp_path, history):
    store(tmp_path, "100000", failed_on("gpu-b"))
    store(tmp_path, "100030", failed_on("gpu-b"))
    store(tmp_path, "110000", failed_on("gpu-c", facts={RUN_ID: "1"}), HOSTS[:2])
    store(tmp_path, "150000", failed_on("gpu-c", facts={RUN_ID: "1"}), HOSTS[2:])
    attempts = (
        Attempt(1, 0, 50, "process-crashed", hosts=("gpu-b (node 1)",)),
        Attempt(2, 60, 40, nodes=HOSTS),
    )
    slow = Finding("slow-rank", "likely", "", (2,), ("gpu-b",))
    store(tmp_path, "160000", Report("run", "ok", warnings=(slow,), attempts=attempts, facts={RUN_ID: "2"}))

    read = history("--json")
    assert [(run["started"][11:], run["status"], len(run["directories"])) for run in read["runs"]] == [
        ("16:00:00", "ok", 3),
        ("11:00:00", "failed", 3),
        ("10:00:30", "failed", 3),
        ("10:00:00", "failed", 3),
    ]
    assert [(each["host"], each["failures"], each["runs"], each["causes"]) for each in read["hosts"]] == [
        ("gpu-b", 4, 4, {"gpu-fault": 2, "process-crashed": 1, "slow-rank": 1}),
        ("gpu-c", 1, 4, {"gpu-fault": 1}),
    ]
    lines = [line.split() for line in history().out.splitlines()]
    assert lines[1][:10] == ["2026-03-01", "16:00", "1", "min", "40", "s", "3", "2", "ok", "healthy"]
    assert ["gpu-b", "4", "4"] in [line[:3] for line in lines]


@pytest.mark.parametrize("name", ["20261225-163306-node0-2sf1scp2", "renamed"])
def test_a_directory_of_the_first_release_is_read(tmp_path, history, name):
    shutil.copytree(RELEASED, tmp_path / name)
    read = history("--json")
    assert [(run["cause"], run["hosts"]) for run in read["runs"]] == [("user-exception", ["node0"])]
    assert [(each["host"], each["failures"]) for each in read["hosts"]] == [("node0", 1)]


@pytest.mark.parametrize(
    "damage", [b"", b'{"schema": 1, "status": "fai', b"\xff\xfe\0", b"[" * 100_000, b"{}"]
)
def test_a_damaged_directory_is_skipped_by_name(tmp_path, history, damage):
    store(tmp_path, "100000", failed_on("gpu-b"))
    damaged = store(tmp_path, "120000", None, ["gpu-a"])
    (damaged / "report.json").write_bytes(damage)
    printed = history()
    assert f"skipped {damaged}: " in printed.err
    assert "gpu-fault on gpu-b" in printed.out


def test_a_run_without_a_report_is_running_or_was_killed(tmp_path, history):
    store(tmp_path, "100000", None, ["gpu-a"])
    with (store(tmp_path, "110000", None, ["gpu-a"]) / ".running").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert [run["status"] for run in history("--json")["runs"]] == ["running", "unfinished"]


def test_names_stay_text_and_an_empty_directory_says_so(tmp_path, history):
    assert "There are no runs" in history().out
    store(tmp_path, "100000", failed_on(CONTROLS, cause=CONTROLS))
    assert not has_control_characters(history().out)


def test_ctrl_c_blames_no_host(tmp_path, history):
    store(tmp_path, "120000", Report("run", "failed", (stopped_by_signal("gpu-a", signal.SIGINT),)))
    assert history("--json")["hosts"] == []
