"""A large job's checks, routes, measurements, facts and ranks, gathered into a few rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rankup.diagnose.minority import minority
from rankup.phrases import bandwidth, byte_size, duration, name_some
from rankup.render.wording import culprits
from rankup.report import Attempt, Check, Measurement, Outcome, Rank, Report, Route, Speed

SEVERITY: dict[Outcome, int] = {"ok": 0, "not checked": 1, "warning": 2, "failed": 3}


def merge_checks(checks: Sequence[Check]) -> list[Check]:
    """Join the checks that say the same about different hosts."""
    hosts: dict[Check, list[str]] = {}
    for check in checks:
        hosts.setdefault(replace(check, hosts=()), []).extend(check.hosts)
    return [replace(check, hosts=tuple(dict.fromkeys(names))) for check, names in hosts.items()]


def worst_first(checks: Sequence[Check]) -> list[Check]:
    return sorted(merge_checks(checks), key=lambda check: -SEVERITY[check.outcome])


def bad_routes(routes: Sequence[Route]) -> list[Route]:
    """The routes that failed or drew a warning. One closed host makes one row, not one for each peer."""
    bad = [route for route in routes if route.outcome in ("failed", "warning")]
    sources: dict[tuple[str, Outcome, str], list[str]] = {}
    for route in bad:
        sources.setdefault((route.target, route.outcome, route.detail), []).append(route.source)
    targets: dict[tuple[tuple[str, ...], Outcome, str], list[str]] = {}
    for (target, outcome, detail), names in sources.items():
        targets.setdefault((tuple(names), outcome, detail), []).append(target)
    rows = [
        Route(name_some(starts, 3), name_some(ends, 3), outcome, detail)
        for (starts, outcome, detail), ends in targets.items()
    ]
    return sorted(rows, key=lambda route: -SEVERITY[route.outcome])


def slowest_first(speeds: Sequence[Speed]) -> list[Speed]:
    """A slow CPU or GPU comes before the links, of which one slow host has many."""
    return sorted(speeds, key=lambda each: (not each.slow, each.slow and each.kind == "link", each.share))


@dataclass(frozen=True)
class Sweep:
    """One collective on one dtype. `series` maps each backend to its measurements by size."""

    collective: str
    dtype: str
    series: dict[str, dict[int, Measurement]]

    @property
    def sizes(self) -> list[int]:
        return sorted({size for points in self.series.values() for size in points})

    def row(self, size: int) -> list[Measurement | None]:
        return [points.get(size) for points in self.series.values()]

    def average(self, backend: str) -> float:
        """The mean bus bandwidth, with which nccl-tests ends its table."""
        points = self.series[backend].values()
        return sum(point.busbw for point in points) / len(points)

    def peak(self, backend: str) -> str:
        best = max(self.series[backend].values(), key=lambda point: point.busbw)
        return f"{bandwidth(best.busbw)} at {byte_size(best.size)}"


def sweeps(measurements: Sequence[Measurement]) -> list[Sweep]:
    found: dict[tuple[str, str], Sweep] = {}
    for point in measurements:
        key = (point.collective, point.dtype)
        found.setdefault(key, Sweep(*key, {})).series.setdefault(point.backend, {})[point.size] = point
    return list(found.values())


def attempt_table(attempts: Sequence[Attempt]) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
    """The headings and the rows. A job that started only once has no rows."""
    counts = any(each.resumed_step is not None for each in attempts)
    rows: list[tuple[str, ...]] = []
    for each in attempts if len(attempts) > 1 else ():
        cause = f"{each.cause} ({at_fault})" if (at_fault := culprits(each)) else each.cause
        lost = duration(each.lost_seconds) if each.lost_seconds else ""
        steps = ["" if n is None else str(n) for n in (each.resumed_step, each.steps_lost) if counts]
        rows.append((str(each.number), cause, duration(each.seconds), *steps, lost, each.decision))
    steps = ["From step", "Steps lost"] if counts else []
    return ("Attempt", "Cause", "Length", *steps, "Time lost", "Decision"), rows


MEASURES = (("time", "(us)"), ("algbw", "(GB/s)"), ("busbw", "(GB/s)"), ("#wrong", ""))


def measures(point: Measurement | None) -> list[str]:
    """The cells under `MEASURES`."""
    if point is None:
        return ["-"] * len(MEASURES)
    time = f"{point.time_us:.{0 if point.time_us >= 10_000 else 1 if point.time_us >= 100 else 2}f}"
    wrong = "N/A" if point.wrong is None else str(point.wrong)
    return [time, f"{point.algbw:.2f}", f"{point.busbw:.2f}", wrong]


def sweep_rows(sweep: Sweep) -> list[list[str]]:
    """For each size: bytes, elements, dtype, then `MEASURES` for each backend."""
    rows = []
    for size in sweep.sizes:
        points = sweep.row(size)
        elements = next(point.count for point in points if point)
        rows.append([str(size), str(elements), sweep.dtype, *(c for p in points for c in measures(p))])
    return rows


def sweep_lines(sweep: Sweep) -> list[str]:
    """The table of nccl-tests, with backends side by side. All but the figures start with `#`."""
    header = [("size", "(B)"), ("count", "(elements)"), ("type", ""), *MEASURES * len(sweep.series)]
    rows = [*map(list, zip(*header, strict=True)), *sweep_rows(sweep)]
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    banner = f" {sweep.collective}".ljust(sum(widths[:3]))
    for index, backend in enumerate(sweep.series):
        start = 3 + index * len(MEASURES)
        widths[start] += 1
        banner += "   " + f" {backend} ".center(sum(widths[start : start + len(MEASURES)]) - 3, "-")
    names, units, *figures = ("".join(map(str.rjust, row, widths)).rstrip() for row in rows)
    averages = ", ".join(f"{backend} {bandwidth(sweep.average(backend))}" for backend in sweep.series)
    return [
        *(f"#{line}" for line in (banner, names, units)),
        *(f" {line}" for line in figures),
        f"# Avg bus bandwidth: {averages}",
    ]


@dataclass(frozen=True)
class Fact:
    """One fact of the environment. `values` maps each value to its hosts, the most common first."""

    name: str
    values: dict[str, list[str]]

    @property
    def differs(self) -> bool:
        return len(self.values) > 1

    @property
    def has_outliers(self) -> bool:
        """Whether most hosts agree and some do not. Addresses, which all differ, have none."""
        return bool(minority({host: value for value, hosts in self.values.items() for host in hosts}))


def environment(report: Report) -> list[Fact]:
    """The facts of the job, then those of its hosts, each said once however many hosts share it."""
    facts = [Fact(name, {value: []}) for name, value in report.facts.items()]
    for name in dict.fromkeys(name for host in report.hosts for name in host.facts):
        values: dict[str, list[str]] = {}
        for host in report.hosts:
            values.setdefault(host.facts.get(name, "(not recorded)"), []).append(host.name)
        if list(values) != [report.facts.get(name)]:
            facts.append(Fact(name, dict(sorted(values.items(), key=lambda item: -len(item[1])))))
    return facts


@dataclass(frozen=True)
class RanksAtPlace:
    """The ranks that got equally far."""

    step: int
    phase: str
    ranks: list[int]


def stages(ranks: Sequence[Rank]) -> list[RanksAtPlace]:
    """From the ranks that lag most to those that got furthest."""
    found: dict[tuple[int, str], RanksAtPlace] = {}
    for rank in ranks:
        key = (rank.step, rank.phase or "not known")
        found.setdefault(key, RanksAtPlace(*key, [])).ranks.append(rank.rank)
    return [found[key] for key in sorted(found)]
