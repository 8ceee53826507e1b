"""A job that was started more than once, in text, in Markdown and redacted."""

from dataclasses import replace

from rankup.render.markdown import format_markdown
from rankup.render.redact import redact
from rankup.render.terminal import SUMMARY_LINES, format_report
from rankup.report import Attempt, Report
from tests.render.samples import CONTROLS, TRACEBACK, broken_job, has_control_characters

FAULT = Attempt(
    1,
    0.0,
    7500.0,
    cause="gpu-fault",
    summary="A GPU of hera has an uncorrectable error.",
    ranks=(9,),
    hosts=("hera",),
    lost_seconds=95.0,
    decision="Excluded hera; ares takes its place.",
    nodes=("zeus", "hera"),
)
RECOVERED = Report("run", "ok", attempts=(FAULT, Attempt(2, 7560.0, 40.0, nodes=("zeus", "ares"))))


def test_a_recovered_job_is_ok_and_shows_what_it_cost():
    assert format_report(RECOVERED).splitlines() == [
        "rankup: ok: the job finished, on attempt 2",
        "",
        "  Attempt  Cause                       Length     Time lost   Decision",
        "  1        gpu-fault (rank 9 on hera)  2 h 5 min  1 min 35 s  Excluded hera; ares takes its place.",
        "  2        healthy                     40 s",
    ]
    assert "| 1 | gpu-fault (rank 9 on hera) | 2 h 5 min | 1 min 35 s | Excl" in format_markdown(RECOVERED)


def test_a_single_attempt_is_not_listed():
    once = replace(RECOVERED, attempts=RECOVERED.attempts[1:])
    assert "ttempt" not in format_report(once) + format_markdown(once)


def test_of_many_attempts_the_latest_are_shown():
    report = replace(broken_job(), attempts=tuple(replace(FAULT, number=n) for n in range(1, 101)))
    text, markdown = format_report(report), format_markdown(report)
    assert len(text.splitlines()) - len(TRACEBACK.splitlines()) <= SUMMARY_LINES
    assert ("\n  100 " in text, "earlier)" in text, "\n  1 " in text) == (True, True, False)
    assert ("| 100 |" in markdown, "60 earlier" in markdown, "| 60 |" in markdown) == (True, True, False)


def test_a_decision_stays_text():
    report = replace(RECOVERED, attempts=(replace(FAULT, decision=CONTROLS), FAULT))
    assert not has_control_characters(format_report(report) + format_markdown(report))


def test_hosts_that_only_an_attempt_names_are_redacted():
    hidden = redact(RECOVERED)
    assert not [name for name in ("zeus", "hera", "ares") if name in str(hidden)]
    first, second = hidden.attempts
    assert first.decision == f"Excluded {first.hosts[0]}; {second.nodes[1]} takes its place."
    assert first.cause == "gpu-fault"
