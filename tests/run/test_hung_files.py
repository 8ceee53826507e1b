"""rankup's own files never hold a job up. A FIFO that nobody reads stands for a file system that hangs."""

import os
import signal
import sys
import threading
import tracemalloc

import pytest

from rankup.agent import directory, notes
from rankup.host import background
from tests.support.processes import eventually

IMPATIENT = """
import sys
from rankup.cli.main import main
from rankup.host import background
background.PATIENCE = 3.0
sys.exit(main())
"""


@pytest.fixture
def said(monkeypatch):
    monkeypatch.setattr(notes, "say", (lines := []).append)
    return lines


def test_memory_stays_bounded_and_the_log_goes_on_when_the_disk_is_back(tmp_path, monkeypatch, said):
    monkeypatch.setattr(background, "_BACKLOG", 1 << 20)
    writer, is_back = background.Writer(notes.say), threading.Event()
    writer.submit(is_back.wait)
    log = directory.Logs(tmp_path, writer).log("rank-0")
    tracemalloc.start()
    for number in range(1000):
        log.write(b"%d %s\n" % (number, b"." * 50_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 << 20
    assert said == ["its file system does not answer, or is too slow"]
    is_back.set()
    eventually(lambda: writer.submit(int), "room in the backlog")
    log.write(b"the end\n")
    writer.wait()
    assert (tmp_path / "rank-0.log").read_text().endswith(" bytes are lost here]\nthe end\n")


def test_a_run_directory_that_hangs_from_the_start_is_done_without(tmp_path, monkeypatch):
    monkeypatch.setattr(background, "PATIENCE", 0.1)
    monkeypatch.setattr(directory.tempfile, "mkdtemp", lambda **_: threading.Event().wait())
    run = directory.RunDirectory(tmp_path)
    assert (run.path, run.problem) == (None, f"{tmp_path}: its file system does not answer")


def test_the_job_runs_on_and_a_signal_ends_it(start, tmp_path):
    os.mkfifo(tmp_path / "mine.json")
    job = "until [ -e hung ]; do sleep 0.05; done; seq 100000; touch done; exec sleep 600"
    flags = ("--no-check", "--run-dir=runs", "--report=mine.json")
    node = start(sys.executable, "-c", IMPATIENT, "run", *flags, "--", "sh", "-c", job)
    eventually(lambda: list(tmp_path.glob("runs/*/events.jsonl")), "the run directory")
    (run,) = tmp_path.glob("runs/*")
    for name in ("command.log", "report.json"):
        os.mkfifo(run / name)
    (tmp_path / "hung").touch()
    eventually((tmp_path / "done").exists, "the job's output")
    node.popen.send_signal(signal.SIGTERM)
    assert node.wait() == 128 + signal.SIGTERM
    assert node.stdout.split()[-1] == "100000"
    for loss in ("are being dropped", "the report is not kept", "could not write the report mine.json"):
        assert loss in node.stderr
