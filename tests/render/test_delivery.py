import argparse
import io
import json
import os
import stat
import sys

import pytest

from rankup.cli.reporting import add_report_options, deliver
from rankup.report import Report
from tests.render.samples import CONTROLS, broken_job, has_control_characters, with_text


@pytest.fixture(autouse=True)
def in_a_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def options(line, **settings):
    parser = argparse.ArgumentParser()
    add_report_options(parser, **settings)
    return parser.parse_args(line.split())


@pytest.mark.parametrize(("status", "code"), [("ok", 0), ("repaired", 0), ("failed", 1)])
def test_every_file_is_written_whatever_the_outcome(tmp_path, capsys, status, code):
    assert deliver(Report("check", status), options("--report r.json --report r.md --report r.HTML")) == code
    assert capsys.readouterr().out.startswith(f"rankup: {status}")
    assert sorted(os.listdir()) == ["r.HTML", "r.json", "r.md"]
    assert json.loads((tmp_path / "r.json").read_text())["status"] == status
    assert (tmp_path / "r.md").read_text().startswith("## rankup check")
    assert (tmp_path / "r.HTML").read_bytes().startswith(b"<!doctype html>")


def test_json_is_all_that_is_printed_and_loses_nothing(capsys):
    report = with_text(broken_job(), CONTROLS)
    deliver(report, options("--json"))
    printed = capsys.readouterr().out
    assert not has_control_characters(printed)
    assert Report.from_dict(json.loads(printed)) == report


def test_the_stream_can_be_chosen_or_left_out(capsys):
    stream = io.StringIO()
    deliver(broken_job(), options("", json=False), stream=stream)
    deliver(broken_job(), options("--report r.json"), show=False)
    assert "peer-unreachable" in stream.getvalue()
    assert capsys.readouterr() == ("", "")
    assert os.listdir() == ["r.json"]


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ("report.txt", "must end in .json, .md or .html"),
        ("missing/report.md", "No such file or directory"),
        ("directory.html", "is a directory"),
        ("file/report.md", "Not a directory"),
        ("x" * 300 + ".md", "File name too long"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_target_is_refused_before_any_work(tmp_path, capsys, target, reason):
    (tmp_path / "directory.html").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match="2"):
        options(f"--report {target}")
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize(
    ("report", "code"), [(broken_job(), 1), (Report("check", "ok"), 2), (Report("run", "ok"), 0)]
)
def test_a_failed_write_loses_neither_the_summary_nor_the_other_files(tmp_path, capsys, report, code):
    (tmp_path / "gone").mkdir()
    args = options("--report gone/r.html --report r.json")
    (tmp_path / "gone").rmdir()
    assert deliver(report, args) == code
    out, err = capsys.readouterr()
    assert f"rankup: {report.status}" in out
    assert err == "rankup: could not write the report gone/r.html: No such file or directory\n"
    assert os.listdir() == ["r.json"]


def test_a_write_that_fails_halfway_keeps_the_earlier_report(tmp_path, start):
    (tmp_path / "r.html").write_text("earlier")
    script = """
import argparse, pathlib, resource
from rankup.cli.reporting import deliver
from rankup.report import Report
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
deliver(Report("check", "ok"), argparse.Namespace(redact=False, report=[pathlib.Path("r.html")]))
"""
    process = start(sys.executable, "-B", "-c", script)
    process.wait()
    assert process.stderr == "rankup: could not write the report r.html: File too large\n"
    assert os.listdir() == ["r.html"]
    assert (tmp_path / "r.html").read_text() == "earlier"


def test_files_are_written_when_the_reader_of_the_pipe_has_left():
    reading, writing = os.pipe()
    os.close(reading)
    with io.TextIOWrapper(io.FileIO(writing, "w")) as pipe, pytest.raises(BrokenPipeError):
        deliver(broken_job(), options("--report r.json"), stream=pipe)
    assert os.listdir() == ["r.json"]


def test_a_link_a_pipe_and_a_mode_are_kept(tmp_path):
    private = tmp_path / "private"
    private.touch(mode=0o600)
    (tmp_path / "link.json").symlink_to(private)
    os.mkfifo("pipe.json")
    with open(os.open("pipe.json", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        deliver(Report("check", "ok"), options("--report link.json --report pipe.json"))
        assert json.load(pipe) == json.loads(private.read_text())
    assert stat.S_IMODE(private.stat().st_mode) == 0o600


def test_redact_covers_the_screen_and_every_file(tmp_path, capsys):
    deliver(broken_job(), options("--redact --report r.json --report r.md --report r.html"))
    for text in (capsys.readouterr().out, *(path.read_text(encoding="utf-8") for path in tmp_path.iterdir())):
        assert "Nothing can connect to host-2" in text
        assert not any(private in text for private in ("gpu-00", "someone", "project/", "10.3.0"))
