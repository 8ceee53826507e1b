"""A finding before it has its advice, and how matches become one."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace

from rankup import causes
from rankup.cause_id import CauseId
from rankup.causes import Facts
from rankup.causes.model import Weight
from rankup.diagnose.logs.root_cause import is_fatal
from rankup.ingest.log import JobLog
from rankup.ingest.parsers.exits import STOPPED
from rankup.ingest.parsers.rules import OWN_EXCEPTION, Observation
from rankup.ingest.parsers.tracebacks import lost_its_message
from rankup.ingest.quotes import Quote
from rankup.job.failures import EXIT_PREFIX
from rankup.report import Confidence

_CONFIDENCE_ORDER: tuple[Confidence, ...] = ("certain", "likely", "possible")
_MOST_QUOTES = 4
# With these, it matters where the job stood.
_IN_THE_JOBS_CODE = (
    CauseId.USER_EXCEPTION,
    CauseId.GPU_OOM,
    CauseId.CUDA_ERROR,
    CauseId.MODEL_MISMATCH,
    CauseId.LAUNCH_CONFIG,
    CauseId.DISK_FULL,
)

_IP = r"\d{1,3}(?:\.\d{1,3}){3}"
_ENDPOINTS = (
    r"remote=\[([\w.:%-]+)\]:(\d{1,5})",
    r"(?:to|peer|from) ([\w.:%-]{2,80})<(\d{1,5})>",
    r"\((\[?[\w.:/-]{1,253}\]?), ?(\d{1,5})\)",
    r"\[([\w.:%-]{2,253})\]:(\d{1,5})",
    rf"({_IP}):(\d{{1,5}})\b",
    r"()\bport\W{1,3}(\d{2,5})\b",
)
_DETAILS = {
    "interface": r"Unable to find address for:? ([\w.@^=,-]{1,40})",
    "device": r"\b(mlx\d_\w{1,12}|hfi1_\d|bnxt_re\d+)",
    "variable": r"(?:variable |KeyError: ')([A-Z_]{4,40})\b",
    "path": r"(?:device|exceeded): '(/[^']{1,200})/[^/']*'",
}


@dataclass
class Conclusion:
    """One problem. Its decisive line comes first in `quotes`."""

    cause: str
    confidence: Confidence
    summary: str
    quotes: list[Quote]
    ranks: set[int] = field(default_factory=set)
    hosts: set[str] = field(default_factory=set)
    facts: Facts = field(default_factory=Facts)
    traceback: str = ""
    pairs: list[tuple[str, str]] = field(default_factory=list)


def conclude(lead: Observation, matches: list[Observation], log: JobLog) -> Conclusion:
    """The conclusion that `lead` points to, supported by the other matches of its cause."""
    alike = [each for each in matches if each.cause == lead.cause and _same_exception(each, lead)]
    alike = [lead] if lead.is_exit else [each for each in alike if not each.is_exit]
    alike.sort(
        key=lambda each: (
            each.is_source_code or "RayTaskError(" in each.first.line.body,  # these only name the error
            -each.weight,
            _CONFIDENCE_ORDER.index(each.rule.confidence),
            each.first.line.source != lead.first.line.source,
            each.first.position,
        )
    )
    best = alike[0]
    alike = [each for each in alike if each.weight > Weight.EXIT or each.weight == best.weight]
    quotes = _distinct([*(each.first for each in alike), *best.quotes])
    if best.rule is OWN_EXCEPTION:
        quotes.sort(key=lambda quote: lost_its_message(quote.line.body) or quote not in best.quotes)
    ports = (_facts(each, [quote]).port for each in alike[:_MOST_QUOTES] for quote in each.quotes)
    facts = replace(_facts(best, quotes), ports_tried=frozenset(filter(None, ports)))
    ranks, hosts = _at_fault([each for each in alike if each.weight >= min(best.weight, Weight.SYMPTOM)], log)
    traceback = next((each.traceback.text for each in alike if each.traceback), "")
    if lead.cause not in _IN_THE_JOBS_CODE:
        # Where the error says little, the call that failed still guides the advice.
        facts = replace(facts, said=traceback if causes.of(lead.cause).is_vague else "")
        traceback = ""
    confidence = _confidence(best)
    fatal = [each for each in matches if is_fatal(each)]
    if confidence == "certain" and not fatal:
        confidence = "likely"  # jobs survive such a line, and no other says that this one did not
    if best.weight == Weight.HINT and {each.weight for each in fatal} == {Weight.EXIT}:
        confidence = "possible"  # the error that ended the process is missing, and may be any
    return Conclusion(
        lead.cause, confidence, _summary(best, quotes[0], facts), quotes, ranks, hosts, facts, traceback
    )


def _confidence(match: Observation) -> Confidence:
    if match.rule is not OWN_EXCEPTION or not match.traceback:
        return match.rule.confidence
    doubts = (match.traceback.may_be_a_librarys, not match.traceback.text)
    if match.weight != Weight.EXCEPTION or all(doubts) or match.traceback.is_about_the_machine:
        return "possible"
    return "likely" if any(doubts) else "certain"


def _same_exception(match: Observation, lead: Observation) -> bool:
    if lead.cause != CauseId.USER_EXCEPTION or not (match.traceback and lead.traceback):
        return True
    return match.traceback.kind == lead.traceback.kind or match.traceback.chained


def _distinct(quotes: list[Quote]) -> list[Quote]:
    """Without those that differ only in their numbers."""
    by_words: dict[str, Quote] = {}
    for quote in quotes:
        by_words.setdefault(re.sub(r"\d+", "", quote.line.body), quote)
    return list(by_words.values())[:_MOST_QUOTES]


def _at_fault(matches: list[Observation], log: JobLog) -> tuple[set[int], set[str]]:
    ranks = {rank for each in matches for rank in each.blamed}
    hosts: set[str] = set()
    if not ranks and causes.of(matches[0].cause).reporter_at_fault and not matches[0].rule.relayed:
        for each in (each for each in matches if not each.rule.two_ends):
            ranks |= log.ranks_of(each)
            hosts |= each.hosts
        if not ranks and (blamed := log.launch.first_failed.get(matches[0].first.line.source)):
            ranks, hosts = {blamed[0]}, hosts | {blamed[1]}
        if not ranks and log.launch.launcher in ("", "mpirun"):  # then each of srun's tasks is one rank
            ranks = {task for each in matches for task in each.tasks}
    named = dict(log.launch.first_failed.values())
    hosts |= {log.rank_hosts.get(rank) or named.get(rank, "") for rank in ranks}
    return ranks, {log.aliases.get(host, host) for host in hosts} - {""}


def _first(pattern: str, quotes: list[Quote]) -> re.Match[str] | None:
    return next(filter(None, (re.search(pattern, quote.line.body) for quote in quotes)), None)


def _facts(best: Observation, quotes: list[Quote]) -> Facts:
    """What the evidence names, for the advice to use."""
    endpoint = next(filter(None, (_first(each, [quote]) for quote in quotes for each in _ENDPOINTS)), None)
    details = {
        name: found[1] if (found := _first(pattern, quotes)) else "" for name, pattern in _DETAILS.items()
    }
    size = _first(r"(?:to|size) (\d{4,15})(?: bytes|\))", quotes)
    timeout = _first(
        r"(?:Timeout\(ms\)=|waiting |\] Operation timed out after )(\d{1,9})\d{3}(?:\b|ms)", quotes
    )
    world = _first(r"(?:world_size=|\d/(?=\d+ clients))(\d{1,7})", quotes)
    return Facts(
        variant=best.rule.variant,
        backend="gloo" if _first(r"[Gg]loo", quotes) else "rankup" if _first("rankup: ", quotes) else "",
        address=endpoint[1].removeprefix("::ffff:") if endpoint else "",
        port=int(endpoint[2]) if endpoint and int(endpoint[2]) < 65536 else None,
        size=int(size[1]) if size else None,
        timeout_s=int(timeout[1]) if timeout else None,
        world_size=int(world[1]) if world else None,
        interface=details["interface"],
        device=details["device"],
        variable=details["variable"],
        path=details["path"],
    )


def _summary(match: Observation, decisive: Quote, facts: Facts) -> str:
    if match.rule is STOPPED:
        return "rankup stopped the job before any process had failed."
    if match.is_exit:
        return match.first.line.body.removeprefix(EXIT_PREFIX)
    if match.rule is OWN_EXCEPTION:
        return f"The job's own code raised {decisive.line.body[:200]}"
    at = f" at {facts.address}" if facts.address else ""
    return match.rule.says.format(
        port=f"port {facts.port}" if facts.port else "its port",
        peer=f"a peer{at}",
        store="the rendezvous store" + at + (f", port {facts.port}," if at and facts.port else ""),
        name=facts.address or "in MASTER_ADDR",
        variable=facts.variable or "A launcher's variable",
    ).replace(",.", ".")
