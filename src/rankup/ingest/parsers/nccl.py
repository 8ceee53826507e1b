"""What NCCL's INFO lines say: its processes, communicators, interfaces and links, and how far each got."""

from __future__ import annotations

import enum
import re
from collections import defaultdict
from dataclasses import dataclass

from rankup.causes.model import Milestone
from rankup.ingest.lines import Line
from rankup.ingest.parsers.endings import Ending
from rankup.ingest.quotes import Quote, Quoter
from rankup.job.snapshots import NcclStage

MOST_ITEMS = 1 << 18  # processes, links and the like, so that memory does not grow with a log


class LazyStage(enum.IntEnum):
    """From 2.22 NCCL connects after `Init COMPLETE`, whenever a collective first needs a link."""

    NOT_CONNECTED = enum.auto()
    CONNECTING = enum.auto()  # for its first collective
    CONNECTED = enum.auto()
    PAST_FIRST_COLLECTIVE = enum.auto()  # it has connected again, for another


@dataclass(slots=True)
class NcclProcess:
    """One process that printed NCCL's lines."""

    host: str
    stage: NcclStage = NcclStage.STARTED
    rank: int | None = None
    size: int = 0  # of its largest communicator, which is taken for the world
    in_world: bool = True  # whether its latest lines are about that one
    lazy: LazyStage = LazyStage.NOT_CONNECTED


@dataclass(frozen=True, slots=True)
class ChosenInterface:
    """The interface that a host's NCCL chose."""

    name: str
    address: str
    quote: Quote


_COMM = re.compile(r"rank(?<!\wrank) (\d{1,7}) n[rR]anks (\d{1,7})")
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
_VERSION = re.compile(r"(?:([NR])CCL version:? ?:? |using nccl==)(\d{1,2}\.\d{1,3}\.\d{1,3})(\+[\w.]+)?")
_OFI_VERSION = re.compile(r"NET/OFI (?:Initializing|Using) aws-ofi-nccl (\d\.\d{1,3}\.\d{1,3})")


def _lazy_stage(said: str, before: LazyStage) -> LazyStage:
    if said.startswith("Connected ") and before is LazyStage.CONNECTING:
        return LazyStage.CONNECTED
    if " via " in said and before is LazyStage.CONNECTED:
        return LazyStage.PAST_FIRST_COLLECTIVE
    # The links of send and receive have the index 1, and no line says that they are complete.
    return max(before, LazyStage.CONNECTING) if "/0 :" in said and " via " in said else before


def note_address(hosts: dict[str, str], address: str, host: str) -> None:
    """An address that several hosts have, as a bridge's, belongs to none."""
    hosts[address] = host if hosts.get(address, host) == host else ""


class NcclParser:
    """It adds to `rank_hosts`, `host_facts` and `address_hosts`, which other lines fill too."""

    def __init__(
        self,
        quoter: Quoter,
        rank_hosts: dict[int, str],
        host_facts: defaultdict[str, dict[str, str]],
        address_hosts: dict[str, str],
    ) -> None:
        self._quoter, self._rank_hosts, self._host_facts = quoter, rank_hosts, host_facts
        self._address_hosts = address_hosts
        self.overflowed = False  # some processes were left out
        self.processes: dict[tuple[str, int], NcclProcess] = {}
        self.size = 0
        self.communicators: set[int] = set()  # their sizes
        self.links: dict[tuple[int, int], str] = {}
        self.first_p2p: Quote | None = None
        self.nodes = 0  # as NCCL counted them
        self.has_info = False  # NCCL_DEBUG was INFO
        self.channels = 0
        self.ring = ""
        self.tree: dict[int, int] = {}  # each rank's parent
        self.interfaces: dict[str, ChosenInterface] = {}  # by host
        self._sockets: dict[str, list[ChosenInterface]] = {}  # by host: all that NCCL may use, in its order
        # By host and name: the interfaces that carry a link, each with the line that shows it.
        self.carriers: dict[tuple[str, str], tuple[ChosenInterface, Quote]] = {}
        self.addresses: dict[str, str] = {}  # the interface of every address that NCCL listed
        self.networks: dict[str, tuple[str, Quote]] = {}  # by host
        self.banners: dict[str, Quote] = {}  # by the version that NCCL itself printed
        self.quoted_versions: dict[str, Quote] = {}  # those in PyTorch's errors, and in an engine's log
        self.build = ""  # what it was built for, as in cuda12.4 or hip6.2
        self.ofi_version = ""  # of aws-ofi-nccl

    @property
    def version(self) -> str:
        """NCCL's own word comes first: PyTorch may name the version that it was built with."""
        return next(iter(self.banners or self.quoted_versions), "")

    def stages(self) -> dict[int, NcclStage]:
        """How far each rank got, of those whose number is known."""
        stages: dict[int, NcclStage] = {}
        for process in self.processes.values():
            if process.rank is not None:
                stages[process.rank] = max(process.stage, stages.get(process.rank, process.stage))
        return stages

    def observe(self, line: Line, ending: Ending) -> Milestone | None:
        """Learn from one of NCCL's lines. Returns the milestone that it shows, if any."""
        process = self._process(line.host, line.pid or 0)
        if not process:
            return None
        if line.rank is not None:
            process.rank = line.rank
        said = line.body.partition("INFO ")[2]
        stage = self._stage(said, line, process)
        if process.rank is not None and len(self._rank_hosts) < MOST_ITEMS:
            self._rank_hosts[process.rank] = line.host
        if " opCount " in said and not re.search(r"opCount [0-7] ", said):
            ending.progress = ending.trained = True
            return Milestone.PROGRESS
        if not stage:
            return None
        if stage != NcclStage.CLOSED or process.stage == NcclStage.READY:
            process.stage = max(process.stage, stage)
        if stage == NcclStage.CLOSED:
            return None
        ending.start_up(self._quoter.quote(), in_nccl=True)
        if stage == NcclStage.READY:
            return Milestone.READY
        return Milestone.NETWORK if stage > NcclStage.STARTED else None

    def _stage(self, said: str, line: Line, process: NcclProcess) -> NcclStage | None:
        """Learn from the text of an INFO line, and return the stage that it belongs to."""
        if said.startswith(("Channel", "Ring", "Trees", "Connected ")) or " via " in said:
            if process.stage is NcclStage.READY:
                process.lazy = _lazy_stage(said, process.lazy)
            self._graph(said, process)
            return NcclStage.CONNECTING
        if comm := _COMM.search(said):
            if "Destroy" in said or "Abort" in said:
                return NcclStage.CLOSED
            self._communicator(int(comm[1]), int(comm[2]), process)
            if nodes := _NODES.search(said):
                self.nodes = max(self.nodes, int(nodes[1]))
            return NcclStage.READY if "COMPLETE" in said else NcclStage.MEETING_PEERS
        if said.startswith(("Launch mode", "Init timings")):
            return NcclStage.READY
        if said.startswith("Using network "):
            self.networks.setdefault(
                line.host, (said.removeprefix("Using network ")[:40], self._quoter.quote())
            )
            return NcclStage.CHOSE_NETWORK
        if "Using" in said and (listed := _INTERFACE.findall(said)):
            if len(self.addresses) < MOST_ITEMS:
                self.addresses.update((address, name) for name, address in listed)
                for _, address in listed:
                    note_address(self._address_hosts, address, line.host)
            if not said.startswith("NET/IB") and len(listed) > len(self._sockets.get(line.host, ())):
                self._sockets[line.host] = [
                    ChosenInterface(name, address, self._quoter.quote()) for name, address in listed[:16]
                ]
            if line.host not in self.interfaces:
                self.interfaces[line.host] = ChosenInterface(listed[0][0], listed[0][1], self._quoter.quote())
            return NcclStage.STARTED if said.startswith("Bootstrap") else NcclStage.CHOSE_NETWORK
        if (setting := _SETTING.match(said)) and len(self._host_facts[line.host]) < 100:
            self._host_facts[line.host][setting[1]] = setting[2]
        elif plugin := _OFI_VERSION.match(said):
            self.ofi_version = plugin[1]
        elif driver := re.match(r"cudaDriverVersion (\d\d?)0(\d\d?)0", said):
            self._host_facts[line.host]["driver"] = f"CUDA {driver[1]}.{driver[2]}"
        return None

    def _process(self, host: str, pid: int) -> NcclProcess | None:
        if not (process := self.processes.get((host, pid))):
            if len(self.processes) >= MOST_ITEMS:
                self.overflowed = True
                return None
            process = self.processes[host, pid] = NcclProcess(host)
        return process

    def _communicator(self, rank: int, size: int, process: NcclProcess) -> None:
        if size > process.size:
            process.rank, process.size = rank, size
        process.in_world = size == process.size
        self.size = max(self.size, size)
        if len(self.communicators) < 100:
            self.communicators.add(size)
        if process.in_world and len(self._rank_hosts) < MOST_ITEMS:
            self._rank_hosts[rank] = process.host  # one process may drive several GPUs

    def _graph(self, said: str, process: NcclProcess) -> None:
        """Rings, trees and links. Those of smaller communicators number the ranks in their own way."""
        if not process.in_world or len(self.links) >= MOST_ITEMS:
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
        elif (tree := _TREE.match(said)) and len(self.tree) < MOST_ITEMS:
            own = int(tree[1])
            self.tree.setdefault(own, int(tree[2]))
        elif (ring := _RING.match(said)) and not self.ring:
            self.channels, self.ring = int(ring[1] or 0), ring[2]
        if process.rank is None:
            process.rank = own

    def observe_version(self, line: Line) -> None:
        """Learn from a line that names a version of NCCL, whoever printed it."""
        if not (found := _VERSION.search(line.body)):
            return
        version = found[2]
        if misread := re.fullmatch(r"2(\d)\.(\d)\.(\d+)", version):  # PyTorch 1.10 prints 21003 as 21.0.3
            version = f"2.{misread[1]}{misread[2]}.{misread[3]}"
        if not found[3] and "rror" not in line.body and found[1] == "N":
            return  # from a listing of the environment, which may be about another copy
        is_quoted = not found[1] or ("rror" in line.body and not found[3])
        versions = self.quoted_versions if is_quoted else self.banners
        self.build = self.build or (found[3] or "")[1:] or ("hip" if found[1] == "R" else "")
        if version not in versions and len(versions) < 20:
            versions[version] = self._quoter.quote()
        if found[1] and found[3] and len(self._host_facts) < MOST_ITEMS:
            self._host_facts[line.host][f"{found[1]}CCL"] = version + found[3]
