"""Files, directories and saved reports; bad input; and the command."""

import gzip
import io
import json
import lzma
import os
import subprocess
import sys
import tracemalloc

import pytest
import zstandard

from rankup.cli.main import main
from rankup.errors import UsageError
from rankup.ingest import sources
from rankup.postmortem import explain
from rankup.report import Finding, Report, Stack
from tests.explain.samples import CLOSED, OOM, STEPS, raised

SAVED = Report(
    "run",
    "failed",
    (Finding("rank-stalled", "certain", "Rank 1 sleeps.", (1,)),),
    stacks=(Stack((1,), ("main",)),),
)


def write(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


def test_a_directory_is_read_without_its_code_and_checkpoints(tmp_path):
    files = {
        "logs/rank-0.log": raised(CLOSED),
        "logs/rank-11.log.gz": gzip.compress(raised(OOM).encode()),
        "train.py": "# Duplicate GPU detected",
        "core.81": bytes(range(256)) * 9,
        "empty.err": "",
    }
    write(tmp_path, files)
    (tmp_path / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    report = explain(tmp_path, tmp_path / "logs")
    (finding,) = report.findings
    assert (finding.cause, finding.ranks) == ("gpu-oom", (11,))
    assert finding.evidence[0].source == str(tmp_path / "logs/rank-11.log.gz")
    assert report.facts["not read"] == f"{tmp_path / 'core.81'}: binary data, not a text log"


def test_a_run_directory_or_its_report_opens_whole(tmp_path):
    write(tmp_path, {"report.json": json.dumps(SAVED.to_dict()), "rank-0.log": raised(OOM)})
    assert explain(tmp_path) == explain(tmp_path / "report.json") == SAVED


def test_a_run_directory_whose_report_was_cut_short_falls_back_on_its_logs(tmp_path):
    write(tmp_path, {"report.json": json.dumps(SAVED.to_dict())[:150], "rank-0.log": raised(OOM)})
    assert explain(tmp_path).cause == "gpu-oom"


def test_another_nodes_log_answers_a_saved_echo(tmp_path):
    echo = Report("run", "failed", (Finding("peer-exited", "likely", "A peer left."),))
    write(tmp_path, {"a/report.json": json.dumps(echo.to_dict()), "b/job.log": raised(OOM)})
    assert [each.cause for each in explain(tmp_path).findings] == ["gpu-oom"]


def test_an_archive_that_was_cut_short_is_read_up_to_the_cut():
    text = raised(OOM) + "".join(f"reading shard {number}\n" for number in range(20_000))
    report = explain(io.BytesIO(gzip.compress(text.encode())[:-2000]))
    assert report.cause == "gpu-oom"
    assert "cut short" in report.facts["not read"]


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress])
def test_a_small_archive_without_its_last_bytes_still_has_its_error(compress):
    assert explain(io.BytesIO(compress((STEPS + raised(OOM)).encode())[:-6])).cause == "gpu-oom"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("start", ["█ 1/9\n", "\0" * 64])
def test_a_log_without_a_byte_order_mark_may_begin_with_anything(start, encoding):
    assert explain(io.BytesIO((start + STEPS + raised(OOM)).encode(encoding))).cause == "gpu-oom"


def test_entities_are_read_as_their_characters():
    report = explain(io.BytesIO(raised("KeyError: &#39;a&#39; &rarr; /get?x=1&copy=2").encode()))
    assert report.findings[0].evidence[0].text == "KeyError: 'a' → /get?x=1&copy=2"


def test_a_directory_that_is_too_deep_or_too_wide_is_refused(tmp_path, monkeypatch):
    write(
        tmp_path, {"deep/" + "d/" * 101 + "job.log": STEPS, **{f"wide/{n}/job.log": STEPS for n in range(6)}}
    )
    with pytest.raises(UsageError, match="nested more than 100 deep"):
        explain(tmp_path / "deep")
    assert explain(tmp_path / "deep/d").status == "ok"
    monkeypatch.setattr(sources, "MAX_DIRECTORY_ENTRIES", 11)
    with pytest.raises(UsageError, match="more than 11 entries"):
        explain(tmp_path / "wide")


def nested(depth):
    return gzip.compress(nested(depth - 1)) if depth else b"step 1"


BAD = {
    "empty": (b"", "empty"),
    "blank": (b" \n\n", "empty"),
    "zeros": (bytes(5000), "binary data"),
    "binary": (bytes(range(256)) * 40, "binary data"),
    "damaged zip": (b"PK\3\4" + bytes(200), "damaged"),
    "damaged gzip": (b"\x1f\x8b" + bytes(200), "damaged"),
    "nested": (nested(6), "nested more than 4 deep"),
    "endless line": (zstandard.compress(b"x" * (20 << 20)), "a line of over 16 MiB"),
    "future report": (b'{"schema": 99, "findings": []}', "upgrade rankup"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_is_named(name, tmp_path, capsys):
    content, message = BAD[name]
    write(tmp_path, {"input": content})
    assert main(["explain", str(tmp_path / "input")]) == 2
    error = capsys.readouterr().err
    assert message in error
    assert str(tmp_path / "input") in error


def test_missing_input_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"cannot read .*absent\.log: No such file"):
        explain(tmp_path / "absent.log")
    with pytest.raises(UsageError, match="there is no log in"):
        explain(tmp_path)
    with pytest.raises(TypeError, match="a path or a binary stream"):
        explain(["job.log"])


def test_an_archive_that_expands_without_measure_is_refused(monkeypatch):
    monkeypatch.setattr(sources, "FREE_EXPANSION", 1 << 20)
    with pytest.raises(UsageError, match="expands to over 500 times"):
        explain(io.BytesIO(zstandard.compress(b"reading a shard\n" * 500_000)))


class Endless(io.RawIOBase):
    def __init__(self, block, times):
        self.block, self.left = block, times

    def read(self, size=-1):
        self.left -= 1
        return self.block if self.left >= 0 else b""


def test_memory_does_not_grow_when_every_line_is_an_error():
    block = "".join(f"[rank{rank % 8}]: {CLOSED}\n" for rank in range(10_000)).encode()

    def peak(times):
        tracemalloc.start()
        try:
            assert explain(Endless(block, times)).cause == "peer-exited"
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    explain(Endless(block, 2))  # imports and caches
    assert peak(60) < peak(10) + (8 << 20)


def test_progress_counts_up_to_the_total(tmp_path):
    write(tmp_path, {"a.log": STEPS, "b.log": STEPS})
    updates = []
    explain(tmp_path, progress=lambda done, total, name: updates.append((done, total)))
    assert updates[-1] == (2 * len(STEPS), 2 * len(STEPS))


def test_the_command_reads_standard_input_without_torch():
    program = "import sys; sys.modules['torch'] = None; from rankup.cli.main import main; sys.exit(main())"

    def run(text):
        command = [sys.executable, "-c", program, "explain", "-", "--json"]
        done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
        return done.returncode, json.loads(done.stdout)["cause"]

    assert run(raised(OOM)) == (1, "gpu-oom")
    assert run(STEPS) == (0, "healthy")


def test_escape_sequences_and_markup_stay_text(tmp_path, capsys):
    write(
        tmp_path,
        {"job.log": raised("ValueError: \x1b]52;c;aGk=\a \x1bc \x9b2J <script>go()</script> {peer}")},
    )
    assert main(["explain", str(tmp_path / "job.log"), "--report", str(tmp_path / "out.html")]) == 1
    shown = capsys.readouterr().out
    assert "<script>go()</script> {peer}" in shown
    assert not {"\x1b", "\x9b", "\a"} & set(shown)
    assert "<script>go()" not in (tmp_path / "out.html").read_text()
