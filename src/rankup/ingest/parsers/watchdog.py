"""What the ranks said when PyTorch's NCCL watchdog fired."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from rankup.ingest.flight import label
from rankup.ingest.lines import Line
from rankup.ingest.quotes import Quote, Quoter
from rankup.job.collectives import DEFAULT_GROUP, MOST_RANKS, Collective, Group

_WORK = re.compile(r"WorkNCCL\((?:SeqNum=(\d{1,12}), ?)?OpType=(\w+)(?:, ?NumelIn=(\d{1,20}))?")
_ENQUEUED = re.compile(
    r"[Ll]ast enqueued (?:NCCL )?work: (\d{1,12}), last completed (?:NCCL )?work: (-?\d{1,12})"
)
_FAILED_AT = re.compile(r"at (?:NCCL )?work(?: sequence id)?: (\d{1,12})")
# The id counts a process's own groups. The GUID is the group's name, and the rank counts within the group.
_PREFIX = re.compile(
    r"\[(?:PG (?:ID )?(?P<id>\d+)"
    r"(?: PG GUID (?P<name>\w{1,80})(?:\((?P<about>[^)\]]{0,80})\))?)?[^\]]{0,80}? )?"
    r"Rank (?P<rank>\d{1,6})\]"
)
# The backend of torch 2.15 and later names neither the operation nor its number.
_NCCL2 = re.compile(r"\[rank=(?P<rank>\d{1,6})\]\[name=(?P<name>\w{1,80})\] Operation timed out")
_KINDS = {
    "ALLREDUCE": "all_reduce",
    "ALLGATHER": "all_gather",
    "REDUCE_SCATTER": "reduce_scatter",
    "ALLTOALL": "all_to_all",
    **{name.upper(): name for name in ("broadcast", "reduce", "gather", "scatter")},
}
_UNEVEN = ("all_to_all", "gather", "scatter")
_MOST_RANKS = 1 << 18


@dataclass(slots=True)
class WatchdogTimeout:
    """The operation that a rank timed out in. `group` is empty until a line names it."""

    number: int
    operation: str
    elements: int
    rank_in_group: int
    quote: Quote
    group: str = ""


class WatchdogParser:
    def __init__(self, quoter: Quoter) -> None:
        self._quoter = quoter
        # By global rank: those that timed out, and the last collective of those with nothing unfinished.
        self.timeouts: dict[int, WatchdogTimeout] = {}
        self.idle: dict[int, tuple[Collective, Quote]] = {}
        self.overflowed = False
        self._labels: dict[str, str] = {}
        self._has_subgroups = False

    def observe(self, line: Line) -> None:
        """Learn from a line that is not NCCL's."""
        body = line.body
        if "WorkNCCL" not in body and "enqueued" not in body and "Operation timed out" not in body:
            return
        if not (prefix := _PREFIX.search(body) or _NCCL2.search(body)):
            return
        fields, in_group = prefix.groupdict(), int(prefix["rank"])
        rank = in_group if line.rank is None else line.rank
        group = fields["name"] or (DEFAULT_GROUP if fields.get("id") == "0" else "")
        in_subgroup = group != DEFAULT_GROUP and bool(group or fields.get("id") or rank != in_group)
        self._has_subgroups |= in_subgroup
        if in_subgroup and line.rank is None:
            return
        if rank >= MOST_RANKS or len(self.timeouts) + len(self.idle) >= _MOST_RANKS:
            self.overflowed = True
            return
        if about := fields.get("about"):
            self._labels[group] = label(about)

        if timeout := self.timeouts.get(rank):
            if not timeout.group and (failed := _FAILED_AT.search(body)) and int(failed[1]) == timeout.number:
                timeout.group = group
        elif work := _WORK.search(body):
            number, elements = int(work[1] or 0), int(work[3] or 0)
            self.timeouts[rank] = WatchdogTimeout(
                number, work[2], elements, in_group, self._quoter.quote(), group
            )
        elif prefix.re is _NCCL2:
            self.timeouts[rank] = WatchdogTimeout(0, "", 0, in_group, self._quoter.quote(), group)
        elif (group or not in_subgroup) and (counts := _ENQUEUED.search(body)) and counts[1] == counts[2]:
            last = Collective(group or DEFAULT_GROUP, int(counts[1]), "collective", "nccl", "completed")
            self.idle.setdefault(rank, (last, self._quoter.quote()))

    def quote(self, rank: int) -> Quote | None:
        if rank in self.timeouts:
            return self.timeouts[rank].quote
        return self.idle[rank][1] if rank in self.idle else None

    def records(self) -> dict[int, tuple[Collective, Mapping[str, Group]]]:
        """For each rank that spoke, its last collective, and that one's group unless it is the default."""
        calls = {rank: last for rank, (last, _) in self.idle.items()}
        collective = functools.cache(_collective)  # nearly all ranks wait in the same one
        places: defaultdict[str, dict[int, int]] = defaultdict(dict)
        for rank, timeout in self.timeouts.items():
            # A group that no line names may be any, and is compared with none.
            group = timeout.group or (f"of rank {rank}" if self._has_subgroups else DEFAULT_GROUP)
            calls[rank] = collective(timeout.operation, timeout.number, timeout.elements, group)
            places[group][timeout.rank_in_group] = rank
        groups = {
            name: {name: Group.of(_evenly_spaced(ranks), self._labels.get(name, ""))}
            for name, ranks in places.items()
            if name != DEFAULT_GROUP
        }
        return {rank: (call, groups.get(call.group, {})) for rank, call in calls.items()}


def _collective(operation: str, number: int, elements: int, group: str) -> Collective:
    name = operation.strip("_").removesuffix("_BASE")
    # A batch of sends and receives is COALESCED too.
    if name in ("SEND", "RECV", "RECVANYSOURCE", "COALESCED"):
        return Collective(group, 0, name.lower(), "nccl", point_to_point=True)
    kind = _KINDS.get(name, "")
    tensors = f"{elements} elements" if elements and kind and kind not in _UNEVEN else ""
    return Collective(
        group, number, kind or name.lower() or "a collective", "nccl", kind=kind, tensors=tensors
    )


def _evenly_spaced(ranks: dict[int, int]) -> range:
    """From global ranks by their place in a group, the members up to the last, if one between is missing."""
    first, last = min(ranks), max(ranks)
    if last == first or len(ranks) == last + 1:
        return range(0)
    step = (ranks[last] - ranks[first]) // (last - first)
    start = ranks[first] - first * step
    if step <= 0 or start < 0 or any(rank != start + place * step for place, rank in ranks.items()):
        return range(0)
    return range(start, ranks[last] + 1, step)
