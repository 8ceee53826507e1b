"""A node's side of a trial: the program that its test ranks run, and what it tells node 0 of them."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from rankup.preflight.messages import RankResult
from rankup.probe.messages import STAGES, ProbeStatus
from rankup.probe.runner import ProbeRunner
from rankup.report import Link

PROGRAM = str(Path(__file__).with_name("collectives.py"))
TIMED_PROGRAM = str(Path(__file__).with_name("workloads.py"))
# For the first order to timed ranks, which also waits for their set-up, and for each later one.
SET_UP_TIMEOUT, ORDER_TIMEOUT = 180.0, 60.0
# A first import from a network file system can take minutes.
IMPORT_TIMEOUT = 240.0
_LOGGED_RANKS, _LOG_LINES, _LINE_LENGTH = 2, 60, 400
_EDGE = re.compile(r"(\d{1,7})\[\w+\] -> (\d{1,7})\[\w+\] (?:\[send\] )?via (\w+/[A-Za-z]+)")
_TELLING = re.compile(r"NCCL (WARN|DIAG|ATTN)|NCCL version|Using|Init (START|COMPLETE)|Channel 00.* via ")


def stop(runner: ProbeRunner, *, with_logs: bool) -> list[RankResult]:
    """End the trial. The ranks that failed come first, then those that stayed behind."""
    ranks = [
        rank if rank.stage == "done" else replace(rank, error=rank.error or runner.failed_transfer(rank.rank))
        for rank in runner.ranks()
    ]
    ranks.sort(key=lambda rank: (not rank.error, STAGES.index(rank.stage)))
    runner.stop()
    return [
        _result(runner, rank, with_log=with_logs and place < _LOGGED_RANKS)
        for place, rank in enumerate(ranks)
    ]


def _result(runner: ProbeRunner, status: ProbeStatus, *, with_log: bool) -> RankResult:
    nccl = _lines(runner.nccl_log(status.rank))
    edges = filter(None, map(_EDGE.search, nccl))
    links = tuple(dict.fromkeys(Link(int(edge[1]), int(edge[2]), edge[3]) for edge in edges))
    latest = {name: value for each in status.results for name, value in each.items()}
    result = RankResult(status.rank, status.stage, status.error, links=links, **latest)
    if not with_log:
        return result
    # Retries can fill a log, so keep how it began, how it ended and what torch made of it.
    telling = [line for line in nccl[:-10] if _TELLING.search(line)][: _LOG_LINES // 2]
    return replace(result, log=(*telling, *nccl[-10:], *_lines(runner.output(status.rank))[-20:]))


def _lines(text: str) -> list[str]:
    return [line[:_LINE_LENGTH] for line in text.splitlines() if line.strip()]
