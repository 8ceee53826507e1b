import fcntl

from rankup.agent import directory
from rankup.agent.directory import RunDirectory
from tests.support.processes import eventually


def test_a_long_log_keeps_its_start_and_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(directory, "PART_LIMIT", 1000)
    run = RunDirectory(tmp_path).logs(None)
    for number in range(10_000):
        run.log("rank-0").write(b"line %d\n" % number)
    run.close()
    assert sum(path.stat().st_size for path in run.path.iterdir()) <= 3000
    assert (run.path / "rank-0.start.log").read_text().startswith("line 0\n")
    excerpt = run.log("rank-0").excerpt("line 9999\n")
    assert (run.path / excerpt.source).read_text().splitlines()[excerpt.first_line - 1] == "line 9999"


def test_old_runs_go_but_not_live_ones_or_the_users_own_directories(tmp_path, monkeypatch):
    monkeypatch.setattr(directory, "KEPT_RUNS", 1)
    host = directory.socket.gethostname()
    old, live, mine = (tmp_path / f"2020010{day}-000000-{host}-abcdefgh" for day in (1, 2, 3))
    for run in (old, live, mine):
        run.mkdir()
    (old / ".running").touch()
    with (live / ".running").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        newest = RunDirectory(tmp_path).path
    assert set(tmp_path.iterdir()) == {live, mine, newest}


def test_an_internal_error_leaves_its_traceback_once_and_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "hunter2-hunter2")
    run = RunDirectory(tmp_path)
    for key in ("again", "again", "hunter2-hunter2"):
        try:
            {}[key]
        except KeyError as error:
            path = run.keep_traceback(error)
    eventually(lambda: path.exists() and path.read_text().count("KeyError") == 2, "both tracebacks")
    assert "test_directory.py" in path.read_text()
    assert "KeyError: '<HUB_TOKEN>'" in path.read_text()
