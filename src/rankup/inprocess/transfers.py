"""Whom this rank sends to and receives from. That tells the stages of a pipeline from replicas."""

from __future__ import annotations

import re
from typing import Any

from . import recorders

_PEER = re.compile(r"(?:->|<-)(\d+)$")


def identity(backend: str, name: str) -> tuple[str, int]:
    """A key for a group that is the same on all its members, and its size."""
    members = _members().get(name, [])
    return f"{backend}/{name}/{min(members, default=0)}", len(members)


def read(dumps: dict[str, Any], numbers: dict[str, dict[str, int]]) -> tuple[bool, set[int]]:
    """Whether any group carries sends and receives, and ranks that they link this one to."""
    carriers, partners, members = set(), set(), _members()
    for dump in dumps.values():
        for entry in dump["entries"]:
            if entry.get("is_p2p"):
                carriers.add(name := entry["process_group"][0])
                if name == "0" and (peer := _PEER.search(entry["profiling_name"])):
                    partners.add(int(peer[1]))
    if "gloo" in dumps:
        carriers |= _unrecorded(dumps["gloo"], numbers["gloo"])
    # A group of fewer than all the ranks is taken for one pipeline.
    whole = len(members.get("0", ()))
    partners.update(min(members[name]) for name in carriers if 0 < len(members.get(name, ())) < whole)
    return bool(carriers), partners


def _members() -> dict[str, list[int]]:
    return {name: group["ranks"] for name, group in recorders.groups().items()}


def _unrecorded(dump: Any, numbers: dict[str, int]) -> set[str]:
    """Gloo counts its sends and receives, and records only its collectives."""
    recorded = {entry["process_group"][0]: entry["collective_seq_id"] for entry in dump["entries"]}
    return {name for name, number in numbers.items() if number - recorded.get(name, 0) > 2 + number // 20}
