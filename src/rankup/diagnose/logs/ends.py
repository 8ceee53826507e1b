"""Names both ends of a transfer that failed. The side that reports it is only the one that got no answer."""

from __future__ import annotations

from dataclasses import replace

from rankup.diagnose.logs.conclusions import Conclusion
from rankup.diagnose.pairs import common_end
from rankup.ingest.log import JobLog
from rankup.ingest.parsers.rules import Observation
from rankup.phrases import name_some

_MOST_PAIRS_NAMED = 3


def name_ends(root: Conclusion, failed: list[Observation], log: JobLog) -> Conclusion:
    """`root` with its pairs of hosts, and with the end that is at fault if anything tells."""
    alike = [each for each in failed if each.cause == root.cause]
    transfers = [each for each in alike if each.peers]
    # Flushes follow on every queue of a failed adapter, also on those to sound peers.
    transfers = [each for each in transfers if each.rule.confidence == "certain"] or transfers
    reported = {
        (log.aliases.get(host, host) or log.rank_hosts.get(-1 if rank is None else rank, ""), address)
        for each in transfers
        for host, rank, address in each.peers
    }
    reported = {(host, address) for host, address in reported if host}
    if not reported:
        return root
    linked = ((host, log.address_hosts.get(address) or address) for host, address in reported)
    pairs = sorted({(min(pair), max(pair)) for pair in linked})
    unplaced = {address for _, address in reported if not log.address_hosts.get(address)}
    ends = {end for pair in pairs for end in pair}
    faults = [
        each for each in alike if _is_the_hosts_own(each) and (each.hosts if unplaced else each.hosts & ends)
    ]
    down = {host for each in faults for host in each.hosts if unplaced or host in ends}

    quotes, facts, summary = root.quotes, root.facts, f"{root.summary} {_between(pairs)}"
    if len(down) == 1:
        hosts, why = down, f"The adapter or port of {min(down)} reported a fault."
        facts = replace(facts, variant=faults[0].rule.variant)
        quotes = [*quotes[:3], *(each.first for each in faults[:1] if each.first not in quotes[:3])]
    elif common := common_end(pairs):
        hosts, why = {common}, f"Only {common} is in every pair."
    else:
        hosts, why = ends, "Either end, or the path between, may be at fault."
    if nameless := sorted(unplaced & hosts):
        why += f" The logs do not say which host has {name_some(nameless)}."
    ranks = set() if nameless else log.ranks_on(hosts)
    return replace(
        root, summary=f"{summary} {why}", quotes=quotes, ranks=ranks, hosts=hosts, facts=facts, pairs=pairs
    )


def _is_the_hosts_own(match: Observation) -> bool:
    return not match.rule.relayed and (
        match.rule.variant == "port-down" or match.rule.confidence == "certain"
    )


def _between(pairs: list[tuple[str, str]]) -> str:
    links = [" and ".join(pair) for pair in pairs]
    more = f", and between {len(links) - _MOST_PAIRS_NAMED} more pairs" if links[_MOST_PAIRS_NAMED:] else ""
    return f"It failed between {', between '.join(links[:_MOST_PAIRS_NAMED])}{more}."
