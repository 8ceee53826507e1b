"""NCCL's RAS service (from 2.24), which counts the collectives that every rank of the job has launched.

From 2.28.7 it answers in JSON, which becomes part of the snapshots. Older answers are prose, and are quoted.
"""

from __future__ import annotations

import contextlib
import ipaddress
import socket
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import msgspec
import psutil

from rankup.attach.jobs import LocalJob
from rankup.job.collectives import DEFAULT_GROUP, Collective, Group
from rankup.job.state import RankSnapshot

_DEFAULT_PORT = 28028
_REQUEST = b"TIMEOUT 1\nSET FORMAT json\nVERBOSE STATUS\n"
_PATIENCE = 2.5
_LONGEST_ANSWER = 64 << 20
_OPERATIONS = {
    "Broadcast": "broadcast",
    "Reduce": "reduce",
    "AllGather": "all_gather",
    "ReduceScatter": "reduce_scatter",
    "AllReduce": "all_reduce",
}


class Unavailable(Exception):
    """RAS exists, but cannot be asked. The message says why."""


class RasRank(msgspec.Struct):
    rank: int
    host: str
    pid: int
    collective_counts: dict[str, int] = {}


class Communicator(msgspec.Struct):
    hash: str
    size: int
    ranks: list[RasRank]
    missing_ranks: list[RasRank] = []


class _Document(msgspec.Struct):
    communicators: list[Communicator]


@dataclass(frozen=True)
class RasAnswer:
    communicators: tuple[Communicator, ...] = ()
    # The errors and warnings of an answer in prose.
    problems: tuple[str, ...] = ()


def address(job: LocalJob) -> tuple[str, int] | None:
    """Where the job's own ranks listen on loopback. None if they do not, as before NCCL 2.24."""
    if not job.shares_our_network:
        return None
    setting = job.ranks[0].env.get("NCCL_RAS_ADDR", "").rpartition(":")[2]
    port = int(setting) if setting.isdecimal() else _DEFAULT_PORT
    family = set(job.pids)  # A forked worker holds its rank's sockets too.
    for each in job.ranks:
        with contextlib.suppress(psutil.Error):
            family.update(child.pid for child in each.process.children(recursive=True))
    listeners = [
        each
        for each in psutil.net_connections("tcp")
        if each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == port
    ]
    ours = [ipaddress.ip_address(each.laddr.ip) for each in listeners if each.laddr and each.pid in family]
    if not ours:
        return None
    # NCCL shares the port with SO_REUSEPORT, so the kernel could hand the call to any listener.
    if len(ours) < len(listeners):
        raise Unavailable(f"another job shares its port {port}; give each its own NCCL_RAS_ADDR")
    if ours[0].is_unspecified:
        return "::1" if ours[0].version == 6 else "127.0.0.1", port
    if not ours[0].is_loopback:
        raise Unavailable("it does not listen on loopback")
    return str(ours[0]), port


def ask(where: tuple[str, int]) -> RasAnswer:
    deadline, answer = time.monotonic() + _PATIENCE, bytearray()
    try:
        with socket.create_connection(where, _PATIENCE) as connection:
            connection.sendall(_REQUEST)
            while more := connection.recv(1 << 20):
                answer += more
                if len(answer) > _LONGEST_ANSWER or time.monotonic() > deadline:
                    raise Unavailable("its answer does not end")
    except OSError as error:
        raise Unavailable(f"it does not answer ({error.strerror or error})") from None
    return parse(answer.decode(errors="replace"))


def parse(text: str) -> RasAnswer:
    if (start := text.find("\n{")) >= 0:
        try:
            return RasAnswer(tuple(msgspec.json.decode(text[start:], type=_Document).communicators))
        except msgspec.DecodeError as error:
            raise Unavailable(f"its answer has a shape that rankup does not know ({error})") from None
    lines = (line.strip() for line in text.partition("\nErrors\n")[2].splitlines())
    return RasAnswer(problems=tuple(line for line in lines if line.strip("=") and line != "Warnings"))


def add_counts(
    snapshots: Mapping[int, RankSnapshot], job: LocalJob, before: RasAnswer, now: RasAnswer, seconds: float
) -> dict[int, RankSnapshot]:
    """Give each rank its collectives, on any host. Those whose counts have grown since `before` move."""
    world_size = max(max(each.world_size for each in snapshots.values()), len(snapshots))
    ranks = _global_ranks(now, job, world_size)
    earlier, latest = _totals(before), _totals(now)
    calls: defaultdict[int, list[Collective]] = defaultdict(list)
    groups: defaultdict[int, dict[str, Group]] = defaultdict(dict)
    for communicator in now.communicators:
        members = [
            ranks.get((each.host, each.pid)) for each in communicator.ranks + communicator.missing_ranks
        ]
        known = [rank for rank in members if rank is not None]
        if not communicator.ranks or len(known) < communicator.size:
            continue
        group = Group.of(known)
        whole = communicator.size == world_size and DEFAULT_GROUP not in groups[known[0]]
        name = DEFAULT_GROUP if whole else communicator.hash.removeprefix("0x")
        slowest = min(
            (each.collective_counts for each in communicator.ranks), key=lambda each: sum(each.values())
        )
        for member in communicator.ranks:
            rank = ranks[member.host, member.pid]
            groups[rank][name] = group
            calls[rank] += _collectives(name, member.collective_counts, slowest)

    added = dict(snapshots)
    for (host, pid), rank in ranks.items():
        if rank in groups and (host, pid) in latest:
            snapshot = snapshots.get(rank) or RankSnapshot(rank, host, world_size=world_size)
            waits = (
                snapshot.waited is None and not snapshot.frames and any(each.pending for each in calls[rank])
            )
            moves = earlier.get((host, pid), latest[host, pid]) != latest[host, pid]
            added[rank] = replace(
                snapshot,
                collectives=tuple(calls[rank]),
                groups=groups[rank],
                unrecorded=("gloo",),
                waited=0.0 if moves else seconds if waits else snapshot.waited,
            )
    return added


def _totals(answer: RasAnswer) -> dict[tuple[str, int], int]:
    totals: defaultdict[tuple[str, int], int] = defaultdict(int)
    for communicator in answer.communicators:
        for each in communicator.ranks:
            totals[each.host, each.pid] += sum(each.collective_counts.values())
    return dict(totals)


def _global_ranks(answer: RasAnswer, job: LocalJob, world_size: int) -> dict[tuple[str, int], int]:
    """RAS knows processes. A communicator of the whole job numbers them, if it agrees with our own ranks."""
    ours = {(each.process.pid, each.rank) for each in job.ranks}
    for communicator in answer.communicators:
        members = communicator.ranks + communicator.missing_ranks
        whole = communicator.size == world_size and all(0 <= each.rank < world_size for each in members)
        if whole and ours <= {(each.pid, each.rank) for each in members}:
            return {(each.host, each.pid): each.rank for each in members}
    # Only this host's processes can be named. Its address is the one that has them all.
    pids_on = defaultdict(set)
    for host, pid in _totals(answer):
        pids_on[host].add(pid)
    hosts = [host for host, pids in pids_on.items() if pids >= job.pids]
    return {(hosts[0], pid): rank for pid, rank in ours} if len(hosts) == 1 else {}


def _collectives(group: str, counts: Mapping[str, int], slowest: Mapping[str, int]) -> list[Collective]:
    """What a member has launched beyond the slowest one cannot have finished."""
    common = sum(slowest.values())
    if sum(counts.values()) == common:
        return [Collective(group, common, "collective", "nccl", "completed")] if common else []
    ahead = [name for name, number in counts.items() if number > slowest.get(name, 0)]
    operation = _OPERATIONS.get(ahead[0], "collective") if len(ahead) == 1 else "collective"
    return [Collective(group, common + 1, operation, "nccl", "scheduled")]
