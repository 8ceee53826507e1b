from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from rankup.render.markdown import LONGEST, format_markdown
from rankup.report import Evidence, Finding, Report
from tests.render.samples import CONTROLS, MARKUP, broken_job, has_control_characters, with_text


def parse(report):
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(format_markdown(report))
    return [each for token in tokens for each in (token, *(token.children or ()))]


def structure(report):
    textual = ("text", "code_inline", "hardbreak")
    return [token.type for token in parse(report) if token.type not in textual]


def test_it_holds_what_maintainers_ask_for():
    text = format_markdown(broken_job(4, 8))
    for expected in (
        "| NCCL | 2.27.3 | gpu-000, gpu-001, gpu-003 |",
        "| NCCL | 2.21.5 | gpu-002 |",
        "| NCCL_IB_DISABLE | 1 | all |",
        "GPU0  X     NV4",
        "| gpu-002 | ranks 16-23 |",
        "| NET/Socket | 4 | rank 15 to 16 |",
        "NCCL INFO Using network Socket\n> gpu-000:71:90 [0] misc/socket.cc:480 NCCL WARN",
        "```sh\nexport NCCL_SOCKET_IFNAME==eth1\n```",
    ):
        assert expected in text


def test_empty_sections_are_left_out():
    assert "###" not in format_markdown(Report("explain", "ok"))


def test_a_huge_report_can_still_be_pasted():
    report = broken_job(1024)
    evidence = tuple(Evidence("job.log", n, "x" * 9000, ("y" * 9000,) * 3) for n in range(9, 500))
    text = format_markdown(replace(report, findings=(replace(report.findings[0], evidence=evidence),) * 50))
    assert len(text) <= LONGEST
    assert "more are in the JSON report" in text
    assert "| NCCL | 2.21.5 | gpu-512 |" in text


def test_no_field_changes_the_structure():
    hostile, plain = with_text(broken_job(), MARKUP + CONTROLS), with_text(broken_job(), "a\nb")
    assert structure(hostile) == structure(plain)
    assert not has_control_characters(format_markdown(hostile))
    outside_code = "".join(token.content for token in parse(hostile) if token.type == "text")
    assert not any(live in outside_code for live in ("@i", "#1", "http://", "$h$"))


@pytest.mark.parametrize(
    "summary",
    [
        "- a",
        "+ a",
        "1. a",
        "2) a",
        "# a",
        "> a",
        "---",
        "[a]: b",
        "<b>",
        "a_b _c_ *d*",
        "a\\",
        "``",
        "&lt;",
        "`a`b`",
    ],
)
def test_a_sentence_reads_as_written(summary):
    tokens = parse(Report("explain", "failed", (Finding("unknown", "possible", summary),)))
    paragraph = tokens[[token.type for token in tokens].index("paragraph_open") + 1]
    assert "".join(child.content for child in paragraph.children) == summary
