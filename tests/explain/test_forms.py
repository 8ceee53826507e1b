"""However a log was copied, wrapped or packed, it gets the summary of the clean one."""

import bz2
import gzip
import io
import json
import lzma
import sys
import tarfile
import textwrap
import zipfile

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from rankup.errors import UsageError
from rankup.ingest import blocks, reader
from rankup.postmortem import explain
from tests.explain.samples import (
    CLOSED,
    OOM,
    STEPS,
    SYSTEM_ERROR,
    bootstrap,
    raised,
    start_up,
    timed_out,
    torchrun_summary,
    warning,
)

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)

LOGS = {
    "healthy": start_up() + STEPS,
    "p2p-hang": start_up(),
    "gpu-oom": start_up() + STEPS + raised(CLOSED, 0) + raised(OOM, 1) + torchrun_summary(1),
    "user-exception": STEPS + raised("IndexError: no such label", 1) + raised(CLOSED, 0),
    "peer-exited": STEPS + raised(CLOSED, 0) + torchrun_summary(1, 0),
    "collective-timeout": STEPS + timed_out(0, 9) + timed_out(1, 9) + torchrun_summary(-6),
    "peer-unreachable": bootstrap(0)
    + warning(0, "Net : Connect to 10.4.0.2<40113> failed : Connection timed out")
    + raised(SYSTEM_ERROR),
    "invalid-device": bootstrap(0)
    + warning(0, "Cuda failure 'invalid device ordinal'")
    + raised(SYSTEM_ERROR),
}


def each_line(change):
    return lambda text: "".join(f"{change(line)}\n" for line in text.splitlines())


def prefixed(prefix):
    return each_line(lambda line: prefix + line)


def cut_at(width):
    return each_line(lambda line: "\n".join(line[at : at + width] for at in range(0, len(line) or 1, width)))


def wrapped_at(width):
    return each_line(lambda line: textwrap.fill(line, width, break_long_words=False, break_on_hyphens=False))


def in_a_post(text):
    before = "Hi all, my job fails.\nI wondered about Duplicate GPU detected, or Too many open files."
    return f"{before}\n\n```text\n{text}```\n\nAny ideas? Thanks!\n"


def tarred(data):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        member = tarfile.TarInfo("logs/job.log")
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def zipped(data):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("logs/job.log", data)
    return packed.getvalue()


# These keep every line on its own number.
DECORATIONS = {
    "mpirun": prefixed("[1,1]<stderr>:"),
    "sagemaker": prefixed("[1,mpirank:1,algo-1]<stderr>:"),
    "torchx": prefixed("pre-train/0 "),
    "an actor with its rank": prefixed("(PolicyWorker[rank=1] pid=31) "),
    "buildkite": prefixed("\x1b_bk;t=1778140952737\a"),
    "srun": prefixed(" 3: "),
    "pdsh": prefixed("gpu1: "),
    "ray": prefixed("\x1b[36m(RayTrainWorker pid=31, ip=10.4.0.1)\x1b[0m "),
    "torchrun": prefixed("[default0]:"),
    "kubectl": prefixed("[pod/trainer-0/pytorch] "),
    "ci": prefixed("2025-03-01T10:00:00.1234567Z "),
    "journal": prefixed("Mar 01 10:00:00 gpu1 python[31]: "),
    "colour": each_line(lambda line: f"\x1b[1;31m{line[:30]}\x1b[0m{line[30:]}"),
    "typography": lambda text: text.replace("->", "→").replace("'", "’").replace('"', "”"),
}
CONTAINERS = {
    "plain": lambda text: text,
    "docker": each_line(lambda line: json.dumps({"log": f"{line}\n", "stream": "stderr"})),
    "containerd": prefixed("2025-03-01T10:00:00.123456789Z stderr F "),
    "quoted": prefixed("> "),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "progress bars": prefixed("\r  0%|          | 0/9 [00:00<?, ?it/s]\r"),
}
ENCODINGS = {
    name: lambda text, name=name: text.encode(name)
    for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
} | {"invalid bytes": lambda text: text.encode() + b"\xff\xfe\xc3(\n" + b"\0" * 64}
PACKINGS = [
    gzip.compress,
    bz2.compress,
    lambda data: lzma.compress(data, preset=0),
    zstandard.compress,
    tarred,
    zipped,
]


def summary(data):
    report = explain(io.BytesIO(data))
    return report.cause, [each.evidence[0].line for each in report.findings]


@seeded
@given(
    cause=st.sampled_from(sorted(LOGS)),
    decorations=st.lists(st.sampled_from(sorted(DECORATIONS)), max_size=2, unique=True),
    container=st.sampled_from(sorted(CONTAINERS)),
    encoding=st.sampled_from(sorted(ENCODINGS)),
    packings=st.lists(st.sampled_from(PACKINGS), max_size=2),
)
def test_prefixes_encodings_and_archives_change_neither_cause_nor_line(
    cause, decorations, container, encoding, packings
):
    text = LOGS[cause]
    for name in decorations:
        text = DECORATIONS[name](text)
    data = ENCODINGS[encoding](CONTAINERS[container](text))
    for pack in packings:
        data = pack(data)
    assert summary(data) == (cause, summary(LOGS[cause].encode())[1])


@pytest.mark.parametrize("cause", sorted(LOGS))
def test_wraps_and_lost_newlines_do_not_change_the_cause(cause):
    log = LOGS[cause]
    reflowed = [wrap(width)(log) for wrap in (cut_at, wrapped_at) for width in range(60, 161)]
    for text in (*reflowed, log.replace("\n", " ") + "\n", " ".join(log.split()) + "\n"):
        assert summary(text.encode())[0] == summary(in_a_post(text).encode())[0] == cause, text


def test_lines_that_only_happen_to_be_long_are_quoted_as_they_are():
    lines = [
        "loading the second shard of the data set",
        "Duplicate GPU detected : rank 1 and rank 0",
        "step 5 of 9",
    ]
    evidence = explain(io.BytesIO("\n".join(lines).encode())).findings[0].evidence[0]
    assert (evidence.line, evidence.text) == (2, lines[1])


def test_an_error_glued_to_a_progress_bar_or_another_rank_is_found():
    bar = " 45%|████▌     | 723/1602 [2:12:45<2:59:53, 12.28s/it]"
    assert summary(f"{bar}{raised('KeyError: 7')}".encode())[0] == "user-exception"
    report = explain(io.BytesIO(f"[rank0]: {CLOSED}[rank3]: {OOM}\n".encode()))
    assert (report.cause, report.findings[0].ranks) == ("gpu-oom", (3,))


@pytest.mark.parametrize("cause", sorted(set(LOGS) - {"p2p-hang"}))
def test_skimming_finds_what_close_reading_does_wherever_blocks_end(cause, monkeypatch):
    data = ("reading shard 7\n" * 300 + LOGS[cause]).encode()
    closely = explain(io.BytesIO(data))
    monkeypatch.setattr(reader, "CLOSE_READING", 0)
    for size in (97, 1 << 20):
        monkeypatch.setattr(blocks, "BLOCK", size)
        skimmed = explain(io.BytesIO(data))
        assert (skimmed.findings, skimmed.links, skimmed.ranks) == (
            closely.findings,
            closely.links,
            closely.ranks,
        )


def test_only_a_large_log_needs_hyperscan_and_its_absence_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "hyperscan", None)
    assert explain(io.BytesIO(raised(OOM).encode())).cause == "gpu-oom"
    with pytest.raises(UsageError, match="needs the package hyperscan"):
        explain(io.BytesIO(b"reading shard 7\n" * 100_000))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_a_large_log_in_utf_16_is_skimmed_too(encoding):
    filler = "reading shard 7\n" * 80_000
    (finding,) = explain(io.BytesIO((filler + raised(OOM) + filler).encode(encoding))).findings
    assert (finding.cause, finding.evidence[0].line) == ("gpu-oom", 80_004)


def test_one_fault_is_found_in_a_flood_of_echoes():
    echoes = "".join(f"[rank{rank % 1024}]: {CLOSED}\n" for rank in range(60_000))
    report = explain(io.BytesIO((echoes + raised("IndexError: no such label", 517) + echoes).encode()))
    (finding,) = report.findings
    assert (finding.cause, finding.ranks, finding.evidence[0].line) == ("user-exception", (517,), 60_004)
    assert finding.traceback.startswith("Traceback")


@seeded
@given(
    st.lists(st.one_of(st.text(max_size=30), st.sampled_from("".join(LOGS.values()).split(" "))), max_size=60)
)
def test_any_mixture_of_words_gets_a_report_that_can_be_saved(words):
    report = explain(io.BytesIO(("some text " * 300 + "\n" + " ".join(words)).encode()))
    assert json.loads(json.dumps(report.to_dict()))["cause"] == report.cause


def test_two_messages_that_spell_a_third_stay_apart():
    text = "the number of adapters that this host has been given is 2\nOut of memory error on GPU 0.\n"
    assert explain(io.BytesIO(text.encode())).findings[0].evidence[0].line == 2
