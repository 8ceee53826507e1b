"""Errors in words that no rule knows, which no exception carries: a shell's, a compiler's, a C program's."""

from __future__ import annotations

import re

from rankup.cause_id import CauseId
from rankup.causes import Facts, exceptions
from rankup.diagnose.logs.conclusions import Conclusion
from rankup.ingest.log import JobLog
from rankup.ingest.parsers.rules import Observation
from rankup.ingest.quotes import Quote

# A traceback that was flattened or escaped, or pydantic's account of a ValueError.
_HOLDS_AN_EXCEPTION = re.compile(r", line \d.*[a-z](?:Error|Exception)\b|^Value error, ")


def before_the_exit(root: Conclusion, failed: list[Observation], log: JobLog) -> Conclusion:
    """Where a launcher says only that a process failed, an error just before that is most often why."""
    if root.facts.variant != "launcher" or any(each.is_exit for each in failed):
        return root
    first = next((each.first for each in failed if not each.ever_survived), root.quotes[0])
    if _HOLDS_AN_EXCEPTION.search(first.line.body):
        return _own([first], root.ranks)
    errors = log.endings[first.line.source].errors_before(first.position)
    return _own([*errors[:3], root.quotes[0]], root.ranks) if errors else root


def at_the_end(log: JobLog) -> Conclusion | None:
    """A log that ends in an error is not healthy just because no rule knows its words."""
    if any(each.trained or each.finished for each in log.endings.values()):
        return None
    quotes = [each.complaint for each in log.endings.values() if each.complaint][:1]
    # Where nothing else shows a job, someone has pasted the error alone.
    alone = [] if log.recognised else [quote for each in log.endings.values() for quote in each.errors]
    for quote in (*quotes, *alone):
        if _HOLDS_AN_EXCEPTION.search(quote.line.body) or exceptions.cures(Facts(message=quote.line.body)):
            return _own([quote], set())
    if not quotes:
        return None
    summary = "The log ends in an error that is new to rankup, before the job had made a step."
    return Conclusion(
        CauseId.INSUFFICIENT_EVIDENCE, "possible", summary, quotes, facts=Facts(variant="launcher")
    )


def _own(quotes: list[Quote], ranks: set[int]) -> Conclusion:
    summary = f"A program of the job printed an error and ended: {quotes[0].line.body[:200]}"
    return Conclusion(CauseId.USER_EXCEPTION, "possible", summary, quotes, ranks)
