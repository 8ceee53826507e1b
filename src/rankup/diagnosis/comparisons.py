"""What shows only when ranks are compared: another interface, version, network or collective.

Each comparison gets the conclusion so far, if there is one, and may offer a better one.
"""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict

from rankup.causes import Facts
from rankup.diagnosis.conclusions import Conclusion, odd_ones
from rankup.diagnosis.interfaces import wrong_interface
from rankup.diagnosis.job import Job
from rankup.phrases import name_numbers

# Ranks that differ in one of these lay out their buffers or messages differently.
_MUST_AGREE = ("NCCL_ALGO", "NCCL_PROTO", "NCCL_BUFFSIZE", "NCCL_NSOCKS_PERTHREAD", "NCCL_SOCKET_NTHREADS")
_UNEXPLAINED = ("insufficient-evidence", "peer-exited", "peer-unreachable", "collective-timeout")
# Ranks rightly differ in these, or in how much they pass to them.
_ONE_SIDED = re.compile("SEND|RECV|COALESCED")
_UNEVEN = re.compile("ALLTOALL|^GATHER|^SCATTER")


def refine(root: Conclusion, job: Job) -> Conclusion:
    """A more specific conclusion than `root`, or `root` itself."""
    if root.cause not in _UNEXPLAINED or root.facts.variant in ("launcher", "no-log"):
        return root
    better = None
    if not job.progressed:
        better = (
            _versions(root, job) or wrong_interface(root, job) or _networks(root, job) or _settings(root, job)
        )
    if root.cause == "collective-timeout":
        better = better or _collectives(root, job) or _laggards(root, job)
    return better or root


def _versions(root: Conclusion, job: Job) -> Conclusion | None:
    versions = job.banners if len(job.banners) > 1 else job.quoted_versions
    if len(versions) < 2:
        return None
    known = {host: facts["NCCL"] for host, facts in job.facts.items() if host and "NCCL" in facts}
    hosts = odd_ones(known) if known else set()
    summary = (
        f"The ranks loaded different versions of NCCL ({', '.join(versions)}), which cannot work together."
    )
    quotes = [*versions.values(), *root.quotes[:1]]
    return Conclusion("library-mismatch", "likely", summary, quotes, job.ranks_on(hosts), hosts)


def _networks(root: Conclusion, job: Job) -> Conclusion | None:
    quotes = dict(job.networks.values())
    # A plugin's InfiniBand can talk to NCCL's own.
    if len({name[:2] for name in quotes}) < 2:
        return None
    hosts = odd_ones({host: name for host, (name, _) in job.networks.items()})
    summary = f"The hosts chose different networks ({', '.join(quotes)}), which cannot talk to each other."
    return Conclusion(
        "net-plugin", "likely", summary, [*quotes.values(), *root.quotes[:1]], job.ranks_on(hosts), hosts
    )


def _settings(root: Conclusion, job: Job) -> Conclusion | None:
    for name in _MUST_AGREE:
        values = {host: facts[name] for host, facts in job.facts.items() if name in facts}
        if len(set(values.values())) > 1:
            hosts = odd_ones(values)
            summary = (
                f"{name} differs between hosts ({', '.join(sorted(set(values.values()))[:4])}), and must not."
            )
            return Conclusion(
                "settings-mismatch",
                "likely",
                summary,
                root.quotes,
                job.ranks_on(hosts),
                hosts,
                Facts(variable=name),
            )
    return None


def _collectives(root: Conclusion, job: Job) -> Conclusion | None:
    waits = job.watchdog.waits
    numbers = {wait.sequence for wait in waits.values()} - {None}
    if (
        not job.watchdog.one_group
        or not numbers
        or any(_ONE_SIDED.search(each.operation) for each in waits.values())
    ):
        return None
    number = min(each for each in numbers if each is not None)
    calls = {
        rank: wait.operation
        + (f" of {wait.elements} elements" if wait.elements and not _UNEVEN.search(wait.operation) else "")
        for rank, wait in waits.items()
        if wait.sequence == number
    }
    callers: defaultdict[str, list[int]] = defaultdict(list)
    for rank, call in calls.items():
        callers[call].append(rank)
    if len(callers) < 2:
        return None
    groups = sorted(callers.items(), key=lambda group: len(group[1]))[:4]
    told = "; ".join(f"{name_numbers('rank', ranks)} called {call}" for call, ranks in groups)
    quotes = [waits[ranks[0]].quote for _, ranks in groups]
    summary = f"The ranks disagree about collective {number}: {told}."
    return Conclusion("collective-mismatch", "likely", summary, quotes, odd_ones(calls), facts=root.facts)


def _laggards(root: Conclusion, job: Job) -> Conclusion | None:
    """The cause stays a timeout, since the log does not say why the rank is behind."""
    waits, idle = job.watchdog.waits, job.watchdog.idle
    numbers = {rank: wait.sequence for rank, wait in waits.items() if wait.sequence is not None}
    if not job.watchdog.one_group or not numbers:
        return None
    latest = max(numbers.values())
    quotes = root.quotes[:1]
    if behind := {rank for rank, (number, _) in idle.items() if number < latest and rank not in waits}:
        told = f"never began it, having stopped after collective {idle[min(behind)][0]}"
        quotes.append(idle[min(behind)][1])
    elif behind := {rank for rank, number in numbers.items() if number < latest}:
        told = f"lagged behind, in collective {numbers[min(behind)]}"
        quotes.append(waits[min(behind)].quote)
    else:
        behind = set(range(job.size or max(waits) + 1)) - set(waits)
        told = "reported no timeout, and so probably never got there"
        if not behind or len(behind) > len(waits) / 3 or len(waits) < 3:
            behind = behind if job.size == 2 else set()
    if not behind:
        return None
    waiting = name_numbers("rank", set(waits) - behind)
    summary = f"Collective {latest} timed out on {waiting}; {name_numbers('rank', behind)} {told}."
    hosts = {job.rank_hosts.get(rank, "") for rank in behind} - {""}
    return dataclasses.replace(root, summary=summary, quotes=quotes, ranks=behind, hosts=hosts)
