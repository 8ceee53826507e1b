"""A rank's stack and recorded operations, from the form in which it sends them to the job's model."""

from __future__ import annotations

from dataclasses import replace

from rankup.ingest.flight import Record, label, read_record
from rankup.inprocess import protocol
from rankup.job.collectives import DEFAULT_GROUP, Collective, Group
from rankup.job.stacks import Frame, hidden_in, users_frame


def finished_kept(world_size: int) -> int:
    """How many finished operations a snapshot shows. Node 0 reads them all, so a large job sends fewer."""
    return min(max(16_384 // max(world_size, 1), 2), 32)


def read_details(details: protocol.Details, world_size: int = 0) -> tuple[tuple[Frame, ...], Record]:
    """A rank's stack and record, from its snapshot or from its end."""
    frames = tuple(Frame(**frame) for frame in details.get("frames", ()))
    callers = [
        [{"filename": file, "line": line, "name": name} for file, line, name in caller]
        for caller in details.get("callers", ())
    ]
    dumps = [
        {**dump, "entries": [{**entry, "frames": callers[entry["frames"]]} for entry in dump["entries"]]}
        for dump in details.get("dumps", ())
    ]
    members = details.get("members", {})
    ranks = {name: group["ranks"] for name, group in members.items()}
    record = read_record(dumps, ranks, finished_kept(world_size))

    # What the rank is blocked in, but no recorder shows yet.
    blocked = [Collective(name, 1, "", "nccl", "connecting") for name in details.get("connecting", ())]
    recorded = any(each.pending and each.point_to_point for each in record.collectives)
    if (transfer := details.get("transfer")) and not recorded:
        call, peer = (
            Collective(transfer["group"], 0, transfer["operation"], point_to_point=True),
            transfer["peer"],
        )
        blocked.append(
            replace(call, sends_to=(peer,))
            if call.operation == "send"
            else replace(call, receives_from=(peer,))
        )
    place = frame.place if (frame := users_frame(frames)) else ""
    groups = dict(record.groups)
    for name in {each.group for each in blocked} - {DEFAULT_GROUP} & members.keys():
        groups[name] = Group.of(members[name]["ranks"], label(members[name]["description"]))
    return frames, replace(
        record,
        collectives=(
            *record.collectives,
            *(replace(each, place=place, hidden_in=hidden_in(frames)) for each in blocked),
        ),
        groups=groups,
        unrecorded=(*record.unrecorded, *details.get("unreadable", ())),
    )
