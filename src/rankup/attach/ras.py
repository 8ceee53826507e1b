"""NCCL's RAS service (from 2.24), which counts the collectives that every rank of the job has launched.

From 2.28.7 it answers in JSON, which becomes part of the snapshots. Older answers are prose, and are quoted.
"""

from __future__ import annotations

import contextlib
import ipaddress
import re
import socket
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import msgspec
import psutil

from rankup.attach.jobs import LocalJob
from rankup.job.collectives import DEFAULT_GROUP, Collective, CollectiveState, Group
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

    @property
    def launched(self) -> int:
        return sum(self.collective_counts.values())


class RasCommunicator(msgspec.Struct):
    hash: str
    size: int
    ranks: list[RasRank]

    @property
    def is_whole(self) -> bool:
        """Whether every member answered. RAS's own list of the others can be empty or nameless."""
        return len(self.ranks) == self.size


class _Document(msgspec.Struct):
    communicators: list[RasCommunicator]


@dataclass(frozen=True)
class RasAnswer:
    communicators: tuple[RasCommunicator, ...] = ()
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
        # NCCL 2.28 forgets a comma in each missing rank.
        document = re.sub(r'("nvml_dev": -?\d+)\n', r"\1,\n", text[start:])
        try:
            return RasAnswer(tuple(msgspec.json.decode(document, type=_Document).communicators))
        except msgspec.DecodeError as error:
            raise Unavailable(f"its answer has a shape that rankup does not know ({error})") from None
    lines = (line.strip() for line in text.partition("\nErrors\n")[2].splitlines())
    return RasAnswer(problems=tuple(line for line in lines if line.strip("=") and line != "Warnings"))


def add_counts(
    snapshots: Mapping[int, RankSnapshot], job: LocalJob, before: RasAnswer, now: RasAnswer, seconds: float
) -> dict[int, RankSnapshot]:
    """Give each rank its collectives, on any host. Those whose counts have grown since `before` move."""
    world_size = max(max(each.world_size for each in snapshots.values()), len(snapshots))
    world = _world(now, job, world_size)
    ranks = {(each.host, each.pid): each.rank for each in world.ranks} if world else _local_ranks(now, job)
    silent = sorted(set(range(world_size)) - set(ranks.values())) if world else []
    calls: defaultdict[int, list[Collective]] = defaultdict(list)
    groups: defaultdict[int, dict[str, Group]] = defaultdict(dict)
    for communicator in now.communicators:
        members = [ranks[key] for each in communicator.ranks if (key := (each.host, each.pid)) in ranks]
        everyone = members if communicator.is_whole else members + silent
        if not members or len(members) < len(communicator.ranks) or len(everyone) != communicator.size:
            continue
        name = DEFAULT_GROUP if communicator is world else communicator.hash.removeprefix("0x")
        group = Group.of(everyone)
        for rank, call in zip(members, _latest_calls(communicator, name), strict=False):
            groups[rank][name] = group
            calls[rank] += [call] if call.number else []

    added = {rank: RankSnapshot(rank, world_size=world_size, answered=False) for rank in silent} | dict(
        snapshots
    )
    earlier, latest = _totals(before), _totals(now)
    for process, rank in ranks.items():
        if rank not in groups:
            continue
        snapshot = snapshots.get(rank) or RankSnapshot(rank, process[0], world_size=world_size)
        if earlier.get(process, latest[process]) != latest[process]:
            snapshot = replace(snapshot, waited=0.0)
        elif rank not in snapshots and any(each.pending for each in calls[rank]):
            snapshot = replace(snapshot, waited=seconds)
        added[rank] = replace(
            snapshot, collectives=tuple(calls[rank]), groups=groups[rank], unrecorded=("gloo",)
        )
    return added


def _totals(answer: RasAnswer) -> dict[tuple[str, int], int]:
    totals: defaultdict[tuple[str, int], int] = defaultdict(int)
    for communicator in answer.communicators:
        for each in communicator.ranks:
            totals[each.host, each.pid] += each.launched
    return dict(totals)


def _world(answer: RasAnswer, job: LocalJob, world_size: int) -> RasCommunicator | None:
    """RAS knows processes. A communicator of the whole job numbers them, if it agrees with our own ranks."""
    ours = {each.rank: each.process.pid for each in job.ranks}
    for communicator in answer.communicators:
        fits = communicator.size == world_size and all(
            0 <= each.rank < world_size for each in communicator.ranks
        )
        agrees = [ours[each.rank] == each.pid for each in communicator.ranks if each.rank in ours]
        if fits and agrees and all(agrees):
            return communicator
    return None


def _local_ranks(answer: RasAnswer, job: LocalJob) -> dict[tuple[str, int], int]:
    """This host's address is the one that has all our processes."""
    pids_on = defaultdict(set)
    for host, pid in _totals(answer):
        pids_on[host].add(pid)
    hosts = [host for host, pids in pids_on.items() if pids >= job.pids]
    return {(hosts[0], each.process.pid): each.rank for each in job.ranks} if len(hosts) == 1 else {}


def _latest_calls(communicator: RasCommunicator, group: str) -> Iterator[Collective]:
    """For each member that answered. What it has launched beyond the slowest one cannot have finished."""
    slowest = min(communicator.ranks, key=lambda each: each.launched)
    for member in communicator.ranks:
        counts = member.collective_counts
        ahead = [name for name, number in counts.items() if number > slowest.collective_counts.get(name, 0)]
        operation = _OPERATIONS.get(ahead[0], "collective") if len(ahead) == 1 else "collective"
        if member.launched > slowest.launched:
            yield Collective(group, slowest.launched + 1, operation, "nccl", "scheduled")
        else:
            state: CollectiveState = "completed" if communicator.is_whole else "scheduled"
            yield Collective(group, member.launched, operation, "nccl", state)
