"""What an exception's own words say about its cure."""

from __future__ import annotations

import re

from rankup.causes.advice import Facts, fix, workaround
from rankup.causes.exception_kinds import BROAD_KINDS, KINDS
from rankup.report import Remedy

_REQUEST = re.compile(
    r"\b(?:[Pp]lease|[Yy]ou (?:can|must|should|need to|have to|may need)|[Mm]ake sure|[Dd]id you mean"
    r"|requires setting|(?:must|should|needs to) be (?:set|enabled|disabled|installed))\b"
    r"|(?:^|[,;] |^(?i:hint): )"
    r"(?i:try|consider|either|set|use|pass|install|increase|decrease|reduce|disable|enable"
    r"|(?:up|down)grade|specify|remove|add|run|call(?! to )|change|ensure|choose|pick|select|unset|provide"
    r"|lower|raise(?! \w+Error)|adjust|configure|update|rebuild|reinstall|restart)"
    r" (?!(?:\w+ )?(?:has|is|was|failed)\b)"
)
# These ask only for more evidence.
_NO_CURE = re.compile(
    r"(?i)report|an issue|a bug|\blogs?\b|details|information|debug|stack ?trace|contact|refer to|\bsee\b"
    r"|try again|inspect|\btrack\b|\bcheck (?:the|your) (?:doc|output|error)"
)
_LONGEST_REQUEST = 300
_SETTING = re.compile(r"\b[Ss]et ((?:[NR]CCL|NVSHMEM)_(?!\w*DEBUG)[A-Z\d_]{2,40})=(\w{1,20})")


def cures(facts: Facts) -> list[Remedy]:
    """What cures its kind, and what its authors say in it."""
    known, said = _of_its_kind(KINDS, facts), own_request(facts)
    return [*known, *said] if known else [*said, *_of_its_kind(BROAD_KINDS, facts)]


def own_request(facts: Facts) -> list[Remedy]:
    """The first sentence of an error that says what to do."""
    sentences = re.split(
        r"(?<=[.!?])(?:',)? +|\n", re.sub(r"(?m)^\S*(?:Error|Exception): |^.*NCCL WARN ", "", facts.message)
    )
    asked = [each for each in sentences if _REQUEST.search(each) and not _NO_CURE.search(each)]
    return [fix(f"The error itself says: {each[:_LONGEST_REQUEST]}") for each in asked[:1]]


def asked_for(remedies: list[Remedy], facts: Facts) -> list[Remedy]:
    """What the error says to do, where that is better than its cause's usual remedies."""
    if facts.variant == "words":  # then the cause is only a guess
        return [*_of_its_kind(KINDS, facts), *own_request(facts)]
    named = _SETTING.search(facts.message.partition("\n")[0])
    if not named or any(named[1] in each.env or named[1] in each.summary for each in remedies):
        return []
    return [workaround("The error itself offers this setting.", cost="unknown", **{named[1]: named[2]})]


def _of_its_kind(kinds: tuple[tuple[str, str], ...], facts: Facts) -> list[Remedy]:
    for pattern, advice in kinds:
        if found := re.search(pattern, facts.message, re.IGNORECASE):
            return [fix(found.expand(advice))]
    return []
