"""From the timings to the fewest parts that explain them: rows for the report, warnings and the map."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from rankup.cause_id import CauseId
from rankup.phrases import count, listing, name_numbers, part_speed
from rankup.preflight import trial
from rankup.preflight.comparison import Tally
from rankup.preflight.decision import WeakParts
from rankup.preflight.inventory import Inventory
from rankup.preflight.parts import End, Part
from rankup.preflight.static_checks import StaticChecks
from rankup.preflight.timing import Timings
from rankup.report import Check, Speed

# Every node gets the report, so its size must not grow with a very large job.
_MOST_SPEEDS, _MOST_PAIRS = 2048, 64
# A host with one of these is reason enough for a slow link, and its partner is not named.
_EXPLAIN_A_LINK = (CauseId.CPU_LIMITED, CauseId.GPU_DEGRADED, CauseId.SLOW_LINK)


def find(inventory: Inventory, timings: Timings, static: StaticChecks) -> WeakParts:
    if timings.tallies:
        named = {host for cause in _EXPLAIN_A_LINK for each in static.about(cause) for host in each.hosts}
        weak = _Finder(inventory, timings, named).find()
    else:
        weak = WeakParts([Check("speed against peers", "not checked", timings.problem)])
    if timings.failed_on is not None:
        found = trial.read_logs({"probe": [timings.problem]})
        if found and (found.cause, found.confidence) == (CauseId.GPU_FAULT, "certain"):
            at_fault = [inventory.members[timings.failed_on]]
            weak.failures.append(
                inventory.finding(found.cause, "certain", found.summary, at_fault, found.evidence)
            )
    return weak


class _Finder:
    def __init__(self, inventory: Inventory, timings: Timings, named: Collection[str]) -> None:
        self._inventory, self._tallies, self._named = (
            inventory,
            _one_for_each_cpu(timings.tallies),
            set(named),
        )
        self._result = WeakParts()

    def find(self) -> WeakParts:
        rows: dict[tuple[str, bool], list[Part]] = defaultdict(list)
        for part in self._tallies:
            rows[part.kind, part.spans_hosts].append(part)
        for key, name, judge in (
            (("cpu", False), "CPU speed", self._cpus),
            (("gpu", False), "GPU speed", self._gpus),
            (("link", False), "links between GPUs", self._gpu_links),
            (("link", True), "links between hosts", self._host_links),
        ):
            if parts := rows[key]:
                judge(parts)
                self._add_row(name, parts)
        speeds = sorted(map(self._speed, self._tallies), key=lambda each: (not each.slow, each.share))
        return replace(self._result, speeds=tuple(speeds[:_MOST_SPEEDS]))

    def _cpus(self, parts: Sequence[Part]) -> None:
        for part in self._slow(parts):
            summary = (
                f"A core of {part.ends[0].host.name} multiplies matrices at {self._against_peers([part])}."
            )
            if part.with_waits:
                summary += " Other processes keep it waiting."
            self._warn(CauseId.SLOW_NODE, summary, part.ends, "cpu")

    def _gpus(self, parts: Sequence[Part]) -> None:
        for part in self._slow(parts):
            self._warn_of_gpu(part.ends[0], f"multiplies matrices at {self._against_peers([part])}", "speed")

    def _gpu_links(self, parts: Sequence[Part]) -> None:
        """One slow pair is no fault: in a mesh of NVLinks, some pairs have half the links of others."""
        for end, links in self._slow_ends(parts).items():
            what = f"moves data to {len(links)} of its host's other GPUs at {self._against_peers(links)}"
            self._warn_of_gpu(end, what, "link")

    def _host_links(self, parts: Sequence[Part]) -> None:
        slow_ends, by_host = self._slow_ends(parts), defaultdict(list)
        for end in slow_ends:
            by_host[end.host].append(end)
        for host, ends in by_host.items():
            links = [link for end in ends for link in slow_ends[end]]
            partners = {end.host for link in links for end in link.ends} - {host}
            gpus = [end.number for end in ends if end.number is not None]
            source = f"From {name_numbers('GPU', gpus)}, {host.name}" if gpus else host.name
            summary = (
                f"{source} moves data at {self._against_peers(links)}. It is slow with {len(partners)} "
                "different hosts, so look at its card, its cable and its port on the switch."
            )
            self._warn(CauseId.SLOW_NODE, summary, ends, "network")
        left = [
            part
            for part in parts
            if not any(end in slow_ends or end.host.name in self._named for end in part.ends)
        ]
        slow = self._slow(left)
        alike, slow_alike = Counter(part.like for part in left), Counter(part.like for part in slow)
        # Where many are slow, that is how the network is built.
        if links := [part for part in slow if slow_alike[part.like] <= max(alike[part.like] // 4, 1)]:
            self._warn_of_links(links)

    def _slow_ends(self, links: Sequence[Part]) -> dict[End, list[Part]]:
        """Those that are slow with two thirds of their partners, unless half of their like are so too."""
        of_end: dict[End, list[Part]] = defaultdict(list)
        for link in links:
            for end in link.ends:
                of_end[end].append(link)
        slow = {end: self._slow(own) for end, own in of_end.items()}
        found = [end for end, own in of_end.items() if 3 * len(slow[end]) >= max(2 * len(own), 6)]

        def circle(end: End) -> Hashable:
            return end.place if of_end[end][0].spans_hosts else end.host

        sizes, slow_sizes = Counter(map(circle, of_end)), Counter(map(circle, found))
        return {end: slow[end] for end in found if 2 * slow_sizes[circle(end)] < sizes[circle(end)]}

    def _warn_of_gpu(self, end: End, what: str, variant: str) -> None:
        summary = f"GPU {end.number} of {end.host.name} {what}."
        if any(gpu.processes and gpu.uuid == end.gpu.uuid != "" for gpu in end.host.health.gpus):
            self._warn(CauseId.SLOW_NODE, f"{summary} Another process is using it.", [end], "shared")
        else:
            self._warn(CauseId.GPU_DEGRADED, summary, [end], variant)

    def _warn_of_links(self, links: Sequence[Part]) -> None:
        pairs = list(dict.fromkeys((link.ends[0].host.name, link.ends[1].host.name) for link in links))
        between = listing(f"between {one} and {other}" for one, other in pairs)
        summary = f"Data moves {between} at {self._against_peers(links)}. Each is faster with other hosts."
        ends = [end for link in links[:_MOST_PAIRS] for end in link.ends]
        self._warn(CauseId.SLOW_LINK, summary, ends, "", pairs[:_MOST_PAIRS])

    def _warn(
        self,
        cause: str,
        summary: str,
        ends: Sequence[End],
        variant: str,
        pairs: Iterable[tuple[str, str]] = (),
    ) -> None:
        hosts = list(dict.fromkeys(end.host for end in ends))
        finding = self._inventory.finding(cause, "likely", summary, hosts, variant=variant)
        on_gpus = tuple(sorted({end.rank for end in ends if end.model and variant != "cpu"}))
        self._result.warnings.append(replace(finding, ranks=on_gpus or finding.ranks, pairs=tuple(pairs)))

    def _add_row(self, name: str, parts: Sequence[Part]) -> None:
        figure, slow = partial(part_speed, parts[0].kind), self._slow(parts)
        speeds = [self._tallies[part].speed for part in parts]
        detail = figure(statistics.median(speeds))
        if len(parts) > 1:
            detail = f"{detail} is the median of {len(parts):,}; the lowest is {figure(min(speeds))}"
        if alone := sum(not self._tallies[part].peers for part in parts):
            detail += f"; {f'{alone} without a peer' if alone < len(parts) else 'no peer to compare with'}"
        if slow:
            detail += f"; {count(len(slow), 'part')} far behind in two measurements"
        self._result.checks.append(Check(name, "warning" if slow else "ok", detail))

    def _slow(self, parts: Iterable[Part]) -> list[Part]:
        return [part for part in parts if self._tallies[part].slow]

    def _against_peers(self, parts: Sequence[Part]) -> str:
        own = statistics.median(self._tallies[part].speed for part in parts)
        peers = statistics.median(self._tallies[part].peers_speed or 0 for part in parts)
        figure = partial(part_speed, parts[0].kind)
        return f"{figure(own)}, {own / peers:.0%} of its peers' {figure(peers)}"

    def _speed(self, part: Part) -> Speed:
        tally, hosts = self._tallies[part], tuple(dict.fromkeys(end.host.name for end in part.ends))
        gpus = tuple(end.number for end in part.ends if end.number is not None and part.kind != "cpu")
        return Speed(part.kind, hosts, tally.speed, tally.peers_speed, tally.slow, gpus)


def _one_for_each_cpu(tallies: Mapping[Part, Tally]) -> dict[Part, Tally]:
    """The figure without the waits for a core, unless it is they that make it slow."""
    chosen: dict[Hashable, Part] = {}
    for part in sorted(tallies, key=lambda part: (not tallies[part].slow, part.with_waits)):
        chosen.setdefault(part.ends if part.kind == "cpu" else part, part)
    kept = set(chosen.values())
    return {part: tally for part, tally in tallies.items() if part in kept}
