"""NCCL's RAS service (from 2.24), which counts the collectives that every rank of the job has launched.

From 2.28.7 it answers in JSON, which becomes part of the snapshots. Older answers are prose, which is quoted,
and from 2.26 gives the counts where they differ.
"""

from __future__ import annotations

import contextlib
import ipaddress
import re
import socket
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import msgspec
import psutil

from rankup.attach.jobs import LocalJob, RankProcess
from rankup.inprocess.protocol import RUN_ID_VARIABLE
from rankup.job.collectives import DEFAULT_GROUP, MOST_RANKS, Collective, CollectiveState, Group
from rankup.job.snapshots import RankSnapshot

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
_MISMATCH = re.compile(r"#\d+-\d+ \(\w+\) MISMATCH")
_OPERATION = re.compile(rf"Communicator ranks have different ({'|'.join(_OPERATIONS)}) operation counts")
# Several ranks or one, with their count; and a rank of the last several. Only a minority is listed.
_COUNT = re.compile(
    r"(?:(\d+) ranks have|Rank (\d+) has) (?:launched up to operation (\d+)|not launched any)"
)
_LISTED = re.compile(r"Rank (\d+) -- ")
_PROCESS = re.compile(r"managed by process (\d+) on node (\S+)")


class Unavailable(Exception):
    """RAS exists, but cannot be asked. The message says why."""


class RasRank(msgspec.Struct):
    rank: int
    # Empty and 0 where an answer in prose does not name the process.
    host: str
    pid: int
    collective_counts: dict[str, int] = {}

    @property
    def process(self) -> tuple[str, int]:
        return (self.host, self.pid) if self.pid else ("", self.rank)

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


@dataclass(frozen=True)
class JobCounts:
    # Of each rank that is counted, only its groups and its last collectives.
    ranks: tuple[RankSnapshot, ...] = ()
    # By communicator and rank in it.
    launched: Mapping[tuple[str, int], int] = field(default_factory=dict)
    problems: tuple[str, ...] = ()


def of_running_job(pids: Mapping[int, int], world_size: int) -> JobCounts | None:
    """For `rankup run`, which has the rank of each process on its node. None if the job has no RAS."""
    try:
        processes = {rank: psutil.Process(pid) for pid, rank in pids.items()}
        job = LocalJob(
            tuple(RankProcess(each, each.environ(), rank, world_size) for rank, each in processes.items())
        )
        if not (job.ranks and (where := address(job))):
            return None
        answer = ask(where)
    except psutil.Error:
        return None
    except Unavailable as reason:
        return JobCounts(problems=(f"not read: {reason}",))
    launched = {(comm.hash, each.rank): each.launched for comm in answer.communicators for each in comm.ranks}
    # A member may be missing because it has finished, and `run` sees by itself which ranks have stopped.
    whole = RasAnswer(tuple(each for each in answer.communicators if each.is_whole))
    known = {each.rank: RankSnapshot(each.rank, world_size=world_size) for each in job.ranks}
    counted = (each for each in add_counts(known, job, whole, whole, 0.0).values() if each.groups)
    return JobCounts(tuple(counted), launched, answer.problems)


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
    family.update(each.pid for each in listeners if each.pid and _is_of_the_same_run(each.pid, job))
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


def _is_of_the_same_run(pid: int, job: LocalJob) -> bool:
    """Under srun or mpirun, each of a host's ranks has a rankup of its own."""
    with contextlib.suppress(psutil.Error):
        run_id = job.ranks[0].env.get(RUN_ID_VARIABLE)
        return bool(run_id) and psutil.Process(pid).environ().get(RUN_ID_VARIABLE) == run_id
    return False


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
    problems = tuple(line for line in lines if line.strip("=") and line != "Warnings")
    sections = re.split(r"^(?=#\d)", "\n".join(problems), flags=re.MULTILINE)
    uneven = [_read_counts(each) for each in sections if _MISMATCH.match(each) and _OPERATION.search(each)]
    # Prose does not say who is in a subgroup, where a rank that seems to lag may only be waiting.
    summary = re.search(r"\(total\) +\(total\)\n(?: +\S+){4} +(\d+)\n", text)
    are_clear = summary and all(each and each.size == int(summary[1]) for each in uneven)
    return RasAnswer(tuple(filter(None, uneven)) if are_clear else (), problems)


def _read_counts(section: str) -> RasCommunicator | None:
    """One communicator's warning in prose. None unless every member's count follows from it."""
    heading, *operations = _OPERATION.split(section)
    members: dict[int, RasRank] = {}
    for operation, text in zip(operations[::2], operations[1::2], strict=True):
        sizes: dict[int, int] = {}
        listed: dict[int, int] = {}
        for line in text.splitlines():
            if counted := _COUNT.match(line):
                sizes[launched := int(counted[3] or 0)] = int(counted[1] or 1)
            if sizes and (number := counted[2] if counted else (named := _LISTED.match(line)) and named[1]):
                listed[int(number)] = launched
                pid, host = found.groups() if (found := _PROCESS.search(line)) else (0, "")
                members.setdefault(int(number), RasRank(int(number), "", 0))
                members[int(number)].host, members[int(number)].pid = host, int(pid)
        unlisted, size = sizes.keys() - listed.values(), sum(sizes.values())
        strays = size > MOST_RANKS or max(listed, default=0) >= size
        if len(unlisted) > 1 or strays or (not unlisted and len(listed) < size):
            return None
        for rank in range(size):
            member = members.setdefault(rank, RasRank(rank, "", 0))
            member.collective_counts[operation] = listed[rank] if rank in listed else min(unlisted)
    name = heading.partition("(")[2].partition(")")[0]
    return RasCommunicator(name, len(members), sorted(members.values(), key=lambda each: each.rank))


def add_counts(
    snapshots: Mapping[int, RankSnapshot], job: LocalJob, before: RasAnswer, now: RasAnswer, seconds: float
) -> dict[int, RankSnapshot]:
    """Give each rank its collectives, on any host. Those whose counts have grown since `before` move."""
    world_size = max(max(each.world_size for each in snapshots.values()), len(snapshots))
    world = _world(now, job, world_size)
    ranks = {each.process: each.rank for each in world.ranks} if world else _local_ranks(now, job)
    silent = sorted(set(range(world_size)) - set(ranks.values())) if world else []
    calls: defaultdict[int, list[Collective]] = defaultdict(list)
    groups: defaultdict[int, dict[str, Group]] = defaultdict(dict)
    for communicator in now.communicators:
        members = [ranks[each.process] for each in communicator.ranks if each.process in ranks]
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
            totals[each.process] += each.launched
    return dict(totals)


def _world(answer: RasAnswer, job: LocalJob, world_size: int) -> RasCommunicator | None:
    """RAS knows processes. A communicator of the whole job numbers them, if it agrees with our own ranks."""
    ours = {each.rank: each.process.pid for each in job.ranks}
    for communicator in answer.communicators:
        fits = communicator.size == world_size and all(
            0 <= each.rank < world_size for each in communicator.ranks
        )
        agrees = [each.pid in (0, ours[each.rank]) for each in communicator.ranks if each.rank in ours]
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
