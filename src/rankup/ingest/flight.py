"""Flight Recorder dumps, live or from files, as the operations that one rank issued.

The recorders differ, and only this module knows how:

`nccl`, torch's ProcessGroupNCCL (to 2.14)
    A batch of sends and receives, a coalesced call and an uneven gather have an entry for each part, which
    never finishes, and a closing entry for the whole. A batch closes under the previous collective's number;
    on torch 2.5 it takes a number of its own, so that the members' numbers drift apart. An entry is
    `completed` when its CUDA event says so, which it also does before the kernel has been launched.
    With TORCH_NCCL_BLOCKING_WAIT nothing is retired, and old entries show the events of newer ones.
`gloo` (to 2.15)
    An entry stays `scheduled`, and is retired when it ends, even by a timeout. Sends are not recorded.
Any backend through torch's hook (from 2.15), such as `nccl2`
    One entry for each call, and for each part of a batch. One whose call raised stays unfinished.
    On 2.15 the parts of a batch are `completed` at once.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rankup.job.collectives import (
    DEFAULT_GROUP,
    MOST_RANKS,
    ON_GPU,
    PENDING,
    Collective,
    CollectiveState,
    Group,
)
from rankup.job.stacks import Frame, hidden_in, users_frame
from rankup.job.state import ANY_BACKEND

_MALFORMED = (AttributeError, LookupError, OverflowError, TypeError, ValueError)
_TRANSFER = re.compile(r"(send|recv)(?: \d+(?:->|<-)(\d{1,7}))?$")
_KINDS = {
    "all_reduce": ("all_reduce", "allreduce_coalesced", "all_reduce_coalesced"),
    "all_gather": ("all_gather", "all_gather_into_tensor", "all_gather_into_tensor_coalesced"),
    "reduce_scatter": ("reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_tensor_coalesced"),
    "all_to_all": ("all_to_all", "all_to_all_single"),
    **{name: (name,) for name in ("barrier", "broadcast", "reduce", "gather", "scatter")},
}
_KIND_OF = {operation: kind for kind, operations in _KINDS.items() for operation in operations}
# For the others, the members may pass tensors of different sizes.
_SAME_INPUT = {"all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce"}
_PUBLIC_NAMES = {
    "all_reduce_barrier": "barrier",
    "_all_gather_base": "all_gather_into_tensor",
    "_reduce_scatter_base": "reduce_scatter_tensor",
    "ALLGATHER_coalesced": "all_gather",
    "REDUCE_SCATTER_coalesced": "reduce_scatter",
}
_CLOSING = re.compile(r"([A-Z_]+_)?coalesced$")
_OLDEST_UNFINISHED = 16


@dataclass(frozen=True)
class Record:
    """What one rank's dumps say, in the terms of `RankSnapshot`."""

    collectives: tuple[Collective, ...] = ()
    groups: Mapping[str, Group] = field(default_factory=dict)
    unrecorded: tuple[str, ...] = ()
    world_size: int = 0
    # When the oldest unfinished collective was issued, in nanoseconds by the rank's clock.
    pending_since: int | None = None
    # When the first unfinished GPU operation times out, by the same clock. A CPU backend ends its own waits.
    times_out_at: int | None = None


@dataclass
class _Entry:
    raw: dict[str, Any]
    group: str
    backend: str
    name: str
    number: int
    state: CollectiveState
    retired: bool
    point_to_point: bool
    created: int
    # Those that it stands for, if it is a batch.
    parts: list[_Entry] = field(default_factory=list)


def read_record(
    dumps: Iterable[Any], members: Mapping[str, Sequence[int]] | None = None, finished_kept: int = 32
) -> Record:
    """Read one rank's dumps, one for each recorder. `members` lists groups better than the dumps do."""
    entries: list[_Entry] = []
    listed: dict[str, Sequence[int]] = {}
    understood = True
    for dump in dumps:
        read, whole = _read_entries(dump)
        understood &= whole
        entries += _settle(_fold(read), dump) if read else []
        listed |= _listed_members(dump)
    world_size = max((max(ranks) + 1 for ranks in listed.values()), default=0)
    listed |= members or {}
    entries.sort(key=lambda entry: entry.created)
    drifting = _drifting(entries)

    collectives, groups = [], {}
    for entry in _window(entries, finished_kept):
        try:
            collective = _collective(entry, listed.get(entry.group, ()))
            if entry.group != DEFAULT_GROUP and entry.group not in groups:
                groups[entry.group] = Group.of(
                    listed.get(entry.group, ()), label(entry.raw["process_group"][-1])
                )
        except _MALFORMED:
            understood = False
        else:
            collectives.append(
                replace(collective, number=0) if collective.sequencer in drifting else collective
            )
    since = next(
        (each.created for each in entries if each.state in PENDING and not each.point_to_point), None
    )
    times_out_at = min(filter(None, map(_timeout, entries)), default=None)
    unrecorded = () if understood else (ANY_BACKEND,)
    return Record(tuple(collectives), groups, unrecorded, world_size, since, times_out_at)


def _timeout(entry: _Entry) -> int | None:
    allowed = (
        entry.raw.get("timeout_ms") if entry.state in PENDING and entry.backend.startswith(ON_GPU) else None
    )
    return entry.created + allowed * 10**6 if isinstance(allowed, int) and allowed > 0 else None


def _read_entries(dump: Any) -> tuple[list[_Entry], bool]:
    """The entries, and whether all of the dump was understood."""
    if not isinstance(dump, dict) or not str(dump.get("version", "2.")).startswith(("1.", "2.")):
        return [], False
    if "entries" not in dump:
        # As JSON, an empty list is left out. But a dump can also be made without its entries.
        return [], all(enqueued == completed for enqueued, completed in _statuses(dump).values())
    if not isinstance(dump["entries"], (list, tuple)):
        return [], False
    entries, understood = [], True
    for raw in dump["entries"]:
        try:
            entries.append(_read_entry(raw))
        except _MALFORMED:
            understood = False
    # A group that was destroyed leaves its name to a later one.
    current = {(each.group, each.backend): each.raw.get("pg_id") for each in entries}
    return [
        each for each in entries if each.raw.get("pg_id") == current[each.group, each.backend]
    ], understood


def _read_entry(raw: dict[str, Any]) -> _Entry:
    backend, _, name = raw["profiling_name"].rpartition(":")
    retired = bool(raw.get("retired"))
    state: Any = raw.get("state") or ("completed" if raw["retired"] else "scheduled")
    if state not in ("scheduled", "started", "completed") or isinstance(raw["process_group"], str):
        raise ValueError("an entry of another shape")
    # ProcessGroupNCCL retires an unfinished entry only when it has timed out.
    if retired and backend != "nccl":
        state = "completed"
    # Before torch 2.4 one counter served collectives, sends and receives.
    number = int(raw["collective_seq_id"] if "collective_seq_id" in raw else raw["seq_id"])
    point_to_point = bool(raw.get("is_p2p")) or name.startswith(("send", "recv"))
    created = int(raw.get("time_created_ns", 0))
    return _Entry(
        raw, str(raw["process_group"][0]), backend, name, number, state, retired, point_to_point, created
    )


def _fold(entries: list[_Entry]) -> list[_Entry]:
    """One entry for each batch, in place of its parts."""
    folded: list[_Entry] = []
    numbers: dict[str, int] = {}
    for entry in entries:
        if entry.backend == "nccl" and _CLOSING.match(entry.name):
            while folded and _is_part(folded[-1], entry):
                entry.parts.insert(0, folded.pop())
            entry.point_to_point = any(part.point_to_point for part in entry.parts)
            if entry.name == "coalesced" and not entry.parts:
                # They were never recorded, or have been overwritten. Only a new number shows a collective.
                entry.point_to_point = entry.number == numbers.get(entry.group, entry.number)
        elif folded and _run_together(folded[-1], entry):
            before = folded.pop()
            entry.parts = [*(before.parts or [before]), replace(entry)]
        folded.append(entry)
        numbers[entry.group] = entry.number
    return folded


def _is_part(entry: _Entry, closing: _Entry) -> bool:
    if (entry.group, entry.number) != (closing.group, closing.number) or _CLOSING.match(entry.name):
        return False
    if entry.retired or entry.state != "scheduled":
        return False
    # A batch of sends shares its number with the collective before it, and that of no other send.
    if closing.parts and closing.parts[0].point_to_point != entry.point_to_point:
        return False
    return bool(entry.raw.get("p2p_seq_id") == closing.raw.get("p2p_seq_id"))


def _run_together(before: _Entry, entry: _Entry) -> bool:
    """Whether two sends or receives are under way at once. On a stream, only those of a batch are."""
    if not (before.point_to_point and entry.point_to_point and entry.backend != "nccl"):
        return False
    if (before.group, before.backend, before.state) != (entry.group, entry.backend, entry.state):
        return False
    if entry.state == "completed":
        return _in_batch(before) and _in_batch(entry) and len(before.parts) < _OLDEST_UNFINISHED
    return not entry.backend.startswith("nccl") or (_in_batch(before) and _in_batch(entry))


def _in_batch(entry: _Entry) -> bool:
    """A dump without frames cannot tell."""
    frames = entry.raw.get("frames")
    if not (frames and isinstance(frames, (list, tuple))):
        return entry.state != "completed"
    return any(isinstance(each, dict) and each.get("name") == "batch_isend_irecv" for each in frames[:8])


def _settle(entries: list[_Entry], dump: dict[str, Any]) -> list[_Entry]:
    """Withdraw the states that do not mean what they say."""
    statuses, newest = _statuses(dump), entries[-1]
    overtaken = set()
    for entry in reversed(entries):
        enqueued, _ = statuses.get(str(entry.raw.get("pg_id")), (None, None))
        sequencer = entry.group, entry.backend
        if entry.state in PENDING:
            blocking_wait = entry.backend == "nccl" and enqueued == -1 and entry is not newest
            # One that raised is never finished, though later collectives are.
            if blocking_wait or (sequencer in overtaken and not entry.point_to_point):
                entry.state = "unknown"
        elif not entry.point_to_point and entry.retired:
            overtaken.add(sequencer)
    if newest.state == "completed":
        if newest.backend == "nccl":
            # The event of an uneven gather is on another stream than its kernels.
            premature = not newest.retired or (bool(newest.parts) and newest.name != "coalesced")
        else:
            # A live rank adds its release of torch to the dump.
            premature = bool(newest.parts) and str(dump.get("torch")).startswith("2.15.")
        if premature:
            newest.state = "unknown"
    return entries


def _drifting(entries: list[_Entry]) -> set[tuple[str, str]]:
    """The groups in which sends and receives have raised the number of the collectives."""
    numbers: dict[tuple[str, str], int] = {}
    drifting = set()
    for entry in entries:
        sequencer = entry.group, entry.backend
        counted_apart = entry.raw.get("p2p_seq_id")
        if (
            entry.backend == "nccl"
            and entry.point_to_point
            and (entry.parts or not _CLOSING.match(entry.name))
        ):
            raised = entry.parts and entry.number > numbers.get(sequencer, entry.number)
            if raised or not counted_apart:
                drifting.add(sequencer)
        numbers[sequencer] = entry.number
    return drifting


def _window(entries: list[_Entry], finished_kept: int) -> list[_Entry]:
    """A GPU's queue can run far ahead, so what is recent is counted from the first unfinished entry."""
    unfinished = [index for index, entry in enumerate(entries) if entry.state in PENDING]
    end = unfinished[0] if unfinished else len(entries)
    chosen = {*range(max(end - finished_kept, 0), end), *unfinished[:_OLDEST_UNFINISHED]}
    for indexes in (range(len(entries)), reversed(unfinished)):
        of_each_group = {(e.group, e.backend, e.point_to_point): i for i in indexes if (e := entries[i])}
        chosen.update(of_each_group.values())
    return [entries[index] for index in sorted(chosen)]


def _collective(entry: _Entry, members: Sequence[int]) -> Collective:
    raw_frames = entry.raw.get("frames") or ()
    frames = [
        Frame(str(each["filename"]), int(each["line"]), str(each["name"])) for each in reversed(raw_frames)
    ]
    caller = users_frame(frames)
    operation = _PUBLIC_NAMES.get(entry.name) or entry.name.strip("_")
    collective = Collective(
        entry.group,
        entry.number,
        operation,
        entry.backend,
        entry.state,
        place=caller.place if caller else "",
        hidden_in=hidden_in(frames),
    )
    if not entry.point_to_point:
        kind = _KIND_OF.get(operation, "")
        return replace(collective, kind=kind, tensors=_tensors(entry, kind))
    peers: dict[str, set[int]] = {"send": set(), "recv": set()}
    for part in entry.parts or [entry]:
        # The name has ranks within the group.
        if (
            (transfer := _TRANSFER.match(part.name))
            and transfer[2]
            and (members or entry.group == DEFAULT_GROUP)
        ):
            peers[transfer[1]].add(members[int(transfer[2])] if members else int(transfer[2]))
    return replace(
        collective,
        number=0,
        operation="batch_isend_irecv" if entry.parts else operation.partition(" ")[0],
        point_to_point=True,
        sends_to=tuple(sorted(peers["send"])),
        receives_from=tuple(sorted(peers["recv"])),
    )


def _tensors(entry: _Entry, kind: str) -> str:
    """The size and type that every member must pass, as in "1024 float"."""
    inputs = [math.prod(map(int, shape)) for shape in entry.raw.get("input_sizes") or ()]
    if kind not in _SAME_INPUT or not inputs:
        return ""
    if entry.name == "all_gather":
        outputs = {math.prod(map(int, shape)) for shape in entry.raw.get("output_sizes") or ()}
        # A list of tensors may be uneven, and our own backend does not record it.
        if (len(outputs) > 1 and len(inputs) == 1) or entry.backend == "rankup":
            return ""
    dtypes = entry.raw.get("input_dtypes") or [""]
    return f"{sum(inputs)} {dtypes[0].lower()}".strip()


def label(description: str) -> str:
    """What users call a group that torch describes so."""
    return "" if description in ("undefined", "default_pg") else description.removeprefix("mesh_")[:60]


def _statuses(dump: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """The last enqueued and the last completed number, by `pg_id`."""
    try:
        return {
            str(key): (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
            for key, status in dump["pg_status"].items()
        }
    except _MALFORMED:
        return {}


def _listed_members(dump: Any) -> dict[str, Sequence[int]]:
    """A dump gives them as a list or as the text of one. Gloo's are under no name, so they match no group."""
    config = dump.get("pg_config") if isinstance(dump, dict) else None
    groups: dict[str, Sequence[int]] = {}
    for name, group in config.items() if isinstance(config, dict) else ():
        listed = str(group.get("ranks", "")) if isinstance(group, dict) else ""
        ranks = [int(rank) for rank in re.findall(r"\d{1,7}", listed)]
        if ranks and max(ranks) < MOST_RANKS:
            groups[str(name)] = ranks
    return groups
