"""Rebuilds a job from its log: hosts, processes, communicators, links, and how far each got."""

from __future__ import annotations

import enum
import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from rankup.causes.model import Milestone
from rankup.diagnosis.endings import Ending
from rankup.diagnosis.launchers import Launch
from rankup.diagnosis.numerics import Numerics
from rankup.diagnosis.quotes import Quote, Quoter
from rankup.diagnosis.watchdog import Watchdog
from rankup.ingest.kinds import is_launch
from rankup.ingest.lines import Kind, Line

# What to look for in a log that is too large to read whole. Without every such line, absence proves nothing.
START_UP_PHRASES = ("Init COMPLETE", "Init START")
TIMEOUT_PHRASES = ("WorkNCCL(", "last enqueued", "] Operation timed out after ")
ROLL = (*START_UP_PHRASES, *TIMEOUT_PHRASES, "INFO Channel 00", "INFO Ring 00", "INFO Trees [0]")
DETAILS = (
    *("Bootstrap : Using", "Bootstrap: Using", "Using network", "NET/Socket : Using", "cudaDriverVersion"),
    *("NCCL version", "RCCL version", "set by environment to", "(local_rank: ", " nNodes ", "export NCCL_"),
)
_MOST = 1 << 18  # processes, links and the like; no log can make the job grow beyond it


class Stage(enum.IntEnum):
    """How far a process got through NCCL's start-up."""

    STARTED = enum.auto()
    CHOSE_NETWORK = enum.auto()
    MEETING_PEERS = enum.auto()
    CONNECTING = enum.auto()
    READY = enum.auto()
    CLOSED = enum.auto()


@dataclass(slots=True)
class Process:
    """One process that printed NCCL's lines."""

    host: str
    stage: Stage = Stage.STARTED
    rank: int | None = None
    size: int = 0  # of its largest communicator, which is taken for the world
    in_world: bool = True  # whether its latest lines are about that one


@dataclass(frozen=True, slots=True)
class Interface:
    """The interface that a host's NCCL chose."""

    name: str
    address: str
    quote: Quote


_COMM = re.compile(r"\brank (\d{1,7}) n[rR]anks (\d{1,7})")
_NODES = re.compile(r" nNodes (\d{1,6})")
_LINK = re.compile(
    r"(\d{1,7})(?:\[\w+\])? ?-> ?(\d{1,7})(?:\[\w+\])?"
    r" (?:\[(\w+)\] )?via (direct shared|P2P/direct pointer|\S+)"
)
_RING = re.compile(r"(?:Channel|Ring) 00(?:/(\d{1,3}))? : ([\d ]+)$")
_TREE = re.compile(r"Trees \[0\] [-\d/]+->(\d{1,7})->(-?\d{1,7})")
_INTERFACE = re.compile(
    r"(?:\[\d+\]|Using (?:interface )?|OOB )([\w.@-]{1,32}):([\da-fA-F.:]{2,45})(?:%[\w.-]+)?<"
)
_SETTING = re.compile(r"([NR]CCL_\w{1,60}) set by environment to (\S{1,200}?)\.?(?: |$)")
_VERSION = re.compile(r"([NR])CCL version:? ?:? (\d{1,2}\.\d{1,3}\.\d{1,3})(\+[\w.]+)?")
_BENCHMARK_RANK = re.compile(
    r"(?:# )?Rank (\d{1,7}) (?:Group \d+ )?Pid (\d{1,8}) on (\S+) device \d+ \[\S+\] ?(.{0,60})"
)
# As programs print them. Prose and source code about a job have the same words.
_OF_A_JOB = re.compile(
    r"CCL version \d|^\[Gloo\]|\[c10d\]|\[TC\]\[rank="
    r"|torch.distributed.\S{1,60}(?:\.py:\d+\]|: \[|:\w)"
    r"|\[(?:launch|comm)\.py:|^rankup INFO|^\W{0,3}(?i:world.size|rank)\W{0,2}\d|\d(?:it/s|s/it)[],]"
    r"|\d (?:tokens|samples|images)/s"
)


class Job:
    """Everything but the failures."""

    def __init__(self, quoter: Quoter) -> None:
        self._quoter = quoter
        self.launch = Launch(quoter)
        self.watchdog = Watchdog(quoter)
        self.numerics = Numerics(quoter)
        self.recognised = False  # as the log of a job at all
        self.partial = False  # some processes, or some of the watchdog's lines, were left out
        self.start_up_partial = False  # some processes, or some lines about their start-up, were
        self.processes: dict[tuple[str, int], Process] = {}
        self.rank_hosts: dict[int, str] = {}  # every rank that was heard from
        self.speakers: Counter[str] = Counter()  # what stood before lines as a host, and how often
        self.aliases: dict[str, str] = {}  # the launcher's names for hosts that NCCL calls otherwise
        self.size = 0
        self.communicators: set[int] = set()  # their sizes
        self.links: dict[tuple[int, int], str] = {}
        self.first_p2p: Quote | None = None
        self.nodes = 0  # as NCCL counted them
        self.has_info = False  # NCCL_DEBUG was INFO
        self.channels = 0
        self.ring = ""
        self.tree: dict[int, int] = {}  # each rank's parent
        self.interfaces: dict[str, Interface] = {}  # by host
        self._sockets: dict[str, list[Interface]] = {}  # by host: all that NCCL may use, in its order
        self.carriers: dict[
            tuple[str, str], tuple[Interface, Quote]
        ] = {}  # by host and name, with a link on it
        self.addresses: dict[str, str] = {}  # the interface of every address that NCCL listed
        self.networks: dict[str, tuple[str, Quote]] = {}  # by host
        self.banners: dict[str, Quote] = {}  # by the version that NCCL itself printed
        self.quoted_versions: dict[str, Quote] = {}  # those in PyTorch's errors
        self.facts: defaultdict[str, dict[str, str]] = defaultdict(dict)  # by host
        self.endings: defaultdict[str, Ending] = defaultdict(Ending)  # by source

    @property
    def nccl_version(self) -> str:
        """NCCL's own word comes first: PyTorch may name the version that it was built with."""
        return next(iter(self.banners or self.quoted_versions), "")

    @property
    def progressed(self) -> bool:
        """Whether any source shows steps or results."""
        return any(ending.progress for ending in self.endings.values())

    def ranks_on(self, hosts: set[str]) -> set[int]:
        """The ranks that are known to run on these hosts."""
        return {rank for rank, host in self.rank_hosts.items() if host in hosts}

    def observe(self, line: Line, ordinary: bool) -> Milestone | None:
        """Learn from a line. Returns the milestone that it shows, if any."""
        body, ending = line.body, self.endings[line.source]
        self.has_info = self.has_info or "NCCL INFO" in body
        if line.after_gap:
            self.numerics.skip(line.source)
            ending.skip()
        if line.kind is Kind.COMMAND:
            self.launch.observe(line)
            if is_launch(body):
                ending.relaunch()
        if line.kind is not Kind.OUTPUT:
            return None
        if line.rank is not None and len(self.rank_hosts) < _MOST:
            self.rank_hosts[line.rank] = line.host or self.rank_hosts.get(line.rank, "")
        if len(self.speakers) < _MOST:
            self.speakers[line.prefix_host] += 1
            if line.prefix_host and line.prefix_host != line.host:
                self.aliases[line.prefix_host] = line.host
        if "CCL version" in body:
            self._version(line)
        if line.pid is not None or body.startswith("NCCL INFO"):  # people cut off the host's name
            self.recognised = True
            is_step = ordinary or "COMPLETE" in body
            milestone = self._nccl(line, line.pid or 0, ending) if is_step else None
            return (ending.run_on(body) if line.run_on else None) or milestone
        self.launch.observe(line)
        self.watchdog.observe(line)
        self.recognised = self.recognised or "[rank" in line.text[:40] or bool(_OF_A_JOB.search(body))
        if not ordinary:
            return None
        self.numerics.observe(line)
        if "Pid" in body and (listed := _BENCHMARK_RANK.match(body)):
            if len(self.rank_hosts) < _MOST and len(self.facts) < _MOST:
                self.rank_hosts[int(listed[1])] = listed[3]
                self.facts[listed[3]]["GPUs"] = listed[4]
            self.recognised = True
            ending.begin_benchmark(self._quoter.quote())
            return None
        milestone = ending.output(body, self._quoter.quote)
        self.recognised |= ending.trained or bool(ending.benchmark or ending.last_step)
        return milestone

    def _nccl(self, line: Line, pid: int, ending: Ending) -> Milestone | None:
        process = self._process(line.host, pid)
        if not process:
            return None
        if line.rank is not None:
            process.rank = line.rank
        said = line.body.partition("INFO ")[2]
        stage = self._stage(said, line, process)
        if process.rank is not None and len(self.rank_hosts) < _MOST:
            self.rank_hosts[process.rank] = line.host
        if " opCount " in said and not re.search(r"opCount [0-7] ", said):
            ending.progress = ending.trained = True
            return Milestone.PROGRESS
        if not stage:
            return None
        if stage != Stage.CLOSED or process.stage == Stage.READY:
            process.stage = max(process.stage, stage)
        if stage == Stage.CLOSED:
            return None
        ending.start_up(self._quoter.quote(), in_nccl=True)
        if stage == Stage.READY:
            return Milestone.READY
        return Milestone.NETWORK if stage > Stage.STARTED else None

    def _stage(self, said: str, line: Line, process: Process) -> Stage | None:
        """Learn from the text of an INFO line, and return the stage that it belongs to."""
        if said.startswith(("Channel", "Ring", "Trees", "Connected all")) or " via " in said:
            self._graph(said, process)
            return Stage.CONNECTING
        if comm := _COMM.search(said):
            if "Destroy" in said or "Abort" in said:
                return Stage.CLOSED
            self._communicator(int(comm[1]), int(comm[2]), process)
            if nodes := _NODES.search(said):
                self.nodes = max(self.nodes, int(nodes[1]))
            return Stage.READY if "COMPLETE" in said else Stage.MEETING_PEERS
        if said.startswith(("Launch mode", "Init timings")):
            return Stage.READY
        if said.startswith("Using network "):
            self.networks.setdefault(
                line.host, (said.removeprefix("Using network ")[:40], self._quoter.quote())
            )
            return Stage.CHOSE_NETWORK
        if "Using" in said and (listed := _INTERFACE.findall(said)):
            if len(self.addresses) < _MOST:
                self.addresses.update((address, name) for name, address in listed)
            if not said.startswith("NET/IB") and len(listed) > len(self._sockets.get(line.host, ())):
                self._sockets[line.host] = [
                    Interface(name, address, self._quoter.quote()) for name, address in listed[:16]
                ]
            if line.host not in self.interfaces:
                self.interfaces[line.host] = Interface(listed[0][0], listed[0][1], self._quoter.quote())
            return Stage.STARTED if said.startswith("Bootstrap") else Stage.CHOSE_NETWORK
        if (setting := _SETTING.match(said)) and len(self.facts[line.host]) < 100:
            self.facts[line.host][setting[1]] = setting[2]
        elif driver := re.match(r"cudaDriverVersion (\d\d?)0(\d\d?)0", said):
            self.facts[line.host]["driver"] = f"CUDA {driver[1]}.{driver[2]}"
        return None

    def _process(self, host: str, pid: int) -> Process | None:
        if (host, pid) not in self.processes:
            if len(self.processes) >= _MOST:
                self.partial = self.start_up_partial = True
                return None
            self.processes[host, pid] = Process(host)
            self.launch.observe_host(host)
        return self.processes[host, pid]

    def _communicator(self, rank: int, size: int, process: Process) -> None:
        if size > process.size:
            process.rank, process.size = rank, size
        process.in_world = size == process.size
        self.size = max(self.size, size)
        if len(self.communicators) < 100:
            self.communicators.add(size)
        if process.in_world and len(self.rank_hosts) < _MOST:
            self.rank_hosts[rank] = process.host  # one process may drive several GPUs

    def _graph(self, said: str, process: Process) -> None:
        """Rings, trees and links. Those of smaller communicators number the ranks in their own way."""
        if not process.in_world or len(self.links) >= _MOST:
            return
        own = None
        if link := _LINK.search(said):
            source, target = int(link[1]), int(link[2])
            own = target if link[3] == "receive" else source
            transport = link[4].replace("direct shared", "SHM")
            self.links.setdefault((source, target), transport)
            for index, interface in enumerate(
                self._sockets.get(process.host, ()) if link[3] == "send" else ()
            ):
                if transport == f"NET/Socket/{index}" and (process.host, interface.name) not in self.carriers:
                    self.carriers[process.host, interface.name] = interface, self._quoter.quote()
            if transport.startswith("P2P") and not self.first_p2p:
                self.first_p2p = self._quoter.quote()
        elif (tree := _TREE.match(said)) and len(self.tree) < _MOST:
            own = int(tree[1])
            self.tree.setdefault(own, int(tree[2]))
        elif (ring := _RING.match(said)) and not self.ring:
            self.channels, self.ring = int(ring[1] or 0), ring[2]
        if process.rank is None:
            process.rank = own

    def _version(self, line: Line) -> None:
        if not (found := _VERSION.search(line.body)):
            return
        version = found[2]
        if misread := re.fullmatch(r"2(\d)\.(\d)\.(\d+)", version):  # PyTorch 1.10 prints 21003 as 21.0.3
            version = f"2.{misread[1]}{misread[2]}.{misread[3]}"
        if not found[3] and "rror" not in line.body and found[1] != "R":
            return  # from a listing of the environment, which may be about another copy
        versions = self.quoted_versions if "rror" in line.body and not found[3] else self.banners
        if version not in versions and len(versions) < 20:
            versions[version] = self._quoter.quote()
        if found[3] and len(self.facts) < _MOST:
            self.facts[line.host][f"{found[1]}CCL"] = version + found[3]
