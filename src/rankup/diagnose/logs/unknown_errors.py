"""Errors in words that no rule knows, which no exception carries: a shell's, a compiler's, a C program's."""

from __future__ import annotations

import re
from dataclasses import replace

from rankup import causes
from rankup.cause_id import CauseId
from rankup.causes import Facts, exceptions, vocabulary
from rankup.diagnose.logs.conclusions import Conclusion
from rankup.ingest.log import JobLog
from rankup.ingest.parsers.rules import Observation
from rankup.ingest.parsers.tracebacks import raises
from rankup.ingest.quotes import Quote

# A traceback that was flattened or escaped, or pydantic's account of a ValueError.
_HOLDS_AN_EXCEPTION = re.compile(r", line \d.*[a-z](?:Error|Exception)\b|^Value error, ")
_LINES_OF_A_PASTE = 20
_FAILED_REQUESTS = 3  # in a row, for a server that has answered others


def before_the_exit(root: Conclusion, failed: list[Observation], log: JobLog) -> Conclusion:
    """Where a launcher says only that a process failed, an error just before that is most often why."""
    if root.facts.variant not in ("launcher", "abort") or any(each.is_exit for each in failed):
        return root
    first = next((each.first for each in failed if not each.ever_survived), root.quotes[0])
    errors = log.endings[first.line.source].errors_before(first.position)
    if root.facts.variant == "abort":  # as after a failed assertion in C
        return replace(root, quotes=[*errors[:1], *root.quotes])
    if _HOLDS_AN_EXCEPTION.search(first.line.body):
        return _own([first], root.ranks)
    return _own([*errors[:3], root.quotes[0]], root.ranks) if errors else root


def at_the_end(log: JobLog) -> Conclusion | None:
    """A log that ends in an error is not healthy just because no rule knows its words."""
    for here in log.endings.values():
        enough = len(here.failed_requests) >= (_FAILED_REQUESTS if here.trained else 1)
        if enough and here.worked_at < here.failed_requests[-1].position:
            quotes = [*here.errors_before(here.failed_requests[-1].position)[:3], here.failed_requests[-1]]
            summary = "The server is up, but its last requests all failed."
            return Conclusion(
                CauseId.INSUFFICIENT_EVIDENCE, "possible", summary, quotes, facts=Facts(variant="requests")
            )
    has_worked = any(each.trained or each.finished for each in log.endings.values())
    complaints = (each.complaint for each in log.endings.values() if each.gave_up or not has_worked)
    quotes = list(filter(None, complaints))[:1]
    if has_worked and not quotes:
        return None
    if log.recognised and not (quotes or any(each.worked_at for each in log.endings.values())):
        quotes = [it for each in log.endings.values() for it in each.errors_before(each.ended_at + 1)][:1]
    # Where nothing else shows a job, someone has pasted the error alone.
    alone = [] if log.recognised else [quote for each in log.endings.values() for quote in each.errors]
    for quote in (*quotes, *alone):
        body = quote.line.body
        if raises(body) or _HOLDS_AN_EXCEPTION.search(body) or exceptions.cures(Facts(message=body)):
            return _own([quote], set())
    if not (quotes := quotes or _pasted(log)[:1]):
        return None
    summary = "The log ends in an error that is new to rankup."
    return Conclusion(
        CauseId.INSUFFICIENT_EVIDENCE, "possible", summary, quotes, facts=Facts(variant="unknown-error")
    )


def _pasted(log: JobLog) -> list[Quote]:
    """The unknown errors of a text that is too short to show a job."""
    short = (each for each in log.endings.values() if each.spoke_at < _LINES_OF_A_PASTE)
    return [] if log.recognised else [quote for each in short for quote in each.errors]


def by_its_words(root: Conclusion, log: JobLog) -> Conclusion:
    """An error that ended the job, and that no rule knows, may still name its kind in the field's words."""
    if root.cause == CauseId.USER_EXCEPTION:
        candidates = root.quotes[:1]
    elif root.cause == CauseId.INSUFFICIENT_EVIDENCE or root.facts.variant in ("abort", "check"):
        candidates = [*root.quotes[:1], *_said_before(root, log)]
    else:
        return root
    for quote in candidates:
        if cause := vocabulary.cause_in(quote.line.body):
            summary = f"{causes.of(cause).title}, by the words of an error that is new to rankup."
            quotes = [quote, *(each for each in root.quotes if each is not quote)]
            return replace(
                root,
                cause=cause,
                confidence="possible",
                summary=summary,
                quotes=quotes,
                facts=Facts(variant="words"),
            )
    return root


def _said_before(root: Conclusion, log: JobLog) -> list[Quote]:
    """The unknown errors just before the end, or all of a text that is only a pasted error."""
    if not log.recognised:
        return _pasted(log)
    first = root.quotes[0] if root.quotes and root.facts.variant != "hang" else None
    return log.endings[first.line.source].errors_before(first.position) if first else []


def _own(quotes: list[Quote], ranks: set[int]) -> Conclusion:
    summary = f"A program of the job printed an error and ended: {quotes[0].line.body[:200]}"
    return Conclusion(CauseId.USER_EXCEPTION, "possible", summary, quotes, ranks)
