"""What users stored with a release opens whole, in every command that reads it."""

import json
import shutil

import jsonschema
import pytest

import rankup
from rankup.cli.main import main
from tests.released.stored import LATEST, STORED, assert_holds, read_json

RUNS = [STORED / "run-directory", *sorted(STORED.glob("*/runs/*"))]
ATTACHED = sorted(LATEST.glob("attach-*.json"))
REPORTS = [
    *sorted(STORED.rglob("report.json")),
    *sorted(STORED.glob("*/check.json")),
    *sorted(STORED.glob("*/bench.json")),
    *ATTACHED,
    LATEST / "explain.json",
]


def short(path):
    return str(path.relative_to(STORED))


@pytest.fixture
def rankup_command(capsys):
    def run(*words):
        status = main([str(each) for each in words])
        printed = capsys.readouterr()
        assert not printed.err
        return status, printed.out

    return run


@pytest.mark.parametrize("path", [*REPORTS, *RUNS], ids=short)
def test_explain_gives_the_stored_report_in_every_format(path, rankup_command, tmp_path):
    stored = read_json(path / "report.json" if path.is_dir() else path)
    files = [tmp_path / f"again.{suffix}" for suffix in ("json", "md", "html")]
    status, text = rankup_command("explain", path, *(f"--report={each}" for each in files))
    assert status == (stored["status"] == "failed")
    assert_holds(read_json(files[0]), stored)
    for finding in stored["findings"][:1]:
        assert all(finding["cause"] in each for each in (text, files[1].read_text(), files[2].read_text()))

    redacted = json.loads(rankup_command("explain", path, "--redact", "--json")[1])
    assert redacted["cause"] == stored["cause"]
    assert "node1" not in json.dumps(redacted)


@pytest.mark.parametrize("path", REPORTS, ids=short)
def test_the_published_schema_admits_it(path):
    jsonschema.validate(read_json(path), read_json(STORED.parents[1] / "docs" / "report.schema.json"))


@pytest.mark.parametrize("path", [RUNS[0], *LATEST.glob("runs/*-node1-*/attempt-1")], ids=short)
def test_the_logs_alone_give_the_same_cause(path, tmp_path):
    shutil.copytree(path, tmp_path / "run", ignore=shutil.ignore_patterns("report.json"))
    finding = rankup.explain(tmp_path / "run").findings[0]
    assert (finding.cause, finding.ranks) == ("user-exception", (1,))


def test_the_attach_reports_of_two_hosts_are_still_joined():
    joined, stored = rankup.explain(*ATTACHED).to_dict(), read_json(LATEST / "explain.json")
    for key in ("status", "cause", "hosts", "stacks"):
        assert_holds(joined[key], stored[key], key)
    for key in ("confidence", "ranks", "hosts"):
        assert joined["findings"][0][key] == stored["findings"][0][key]
    assert "`wait_for_go`" in joined["findings"][0]["summary"]


def test_history_reads_what_it_read_then(rankup_command, monkeypatch):
    monkeypatch.chdir(LATEST)
    history = json.loads(rankup_command("history", "--run-dir=runs", "--json")[1])
    assert_holds(history, read_json(LATEST / "history.json"))
    assert "rank-stalled on node1" in rankup_command("history", "--run-dir=runs")[1]


def test_history_joins_the_nodes_of_a_run_that_has_no_id(rankup_command):
    history = json.loads(rankup_command("history", f"--run-dir={STORED / '0.1.0/runs'}", "--json")[1])
    (run,) = history["runs"]
    assert (run["cause"], run["hosts"], len(run["directories"])) == ("rank-stalled", ["node0", "node1"], 2)
    assert [(each["host"], each["failures"]) for each in history["hosts"]] == [("node1", 1)]
