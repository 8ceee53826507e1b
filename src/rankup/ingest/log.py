"""The logs of one job, read in one pass that feeds every parser."""

from __future__ import annotations

import io
import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from rankup.causes.model import Milestone
from rankup.ingest.kinds import is_launch
from rankup.ingest.lines import Line, LineKind
from rankup.ingest.parsers.backtraces import Backtraces
from rankup.ingest.parsers.endings import MILESTONES, WORK, Ending
from rankup.ingest.parsers.engines import LISTINGS, EngineOptions
from rankup.ingest.parsers.exits import Exit, parse_exit
from rankup.ingest.parsers.launchers import LaunchDetails
from rankup.ingest.parsers.nccl import MOST_ITEMS, NcclParser, note_address
from rankup.ingest.parsers.numerics import Numerics
from rankup.ingest.parsers.rules import Observation, RuleMatcher, wanted
from rankup.ingest.parsers.tracebacks import raises
from rankup.ingest.parsers.watchdog import WatchdogParser
from rankup.ingest.quotes import Quoter
from rankup.ingest.reader import Reader
from rankup.ingest.skim import Wanted
from rankup.ingest.sources import Source
from rankup.job.collectives import MOST_RANKS
from rankup.job.failures import EXIT_PREFIX, Excerpt
from rankup.job.hosts import HostFacts
from rankup.job.snapshots import RankSnapshot
from rankup.job.state import JobState

# What to look for in a log that is too large to read whole. Without every such line, absence proves nothing.
_START_UP_PHRASES = ("Init START", "Init COMPLETE")
_TIMEOUT_PHRASES = ("WorkNCCL(", "last enqueued", "] Operation timed out after ")
_PER_PROCESS = (*_START_UP_PHRASES, *_TIMEOUT_PHRASES, EXIT_PREFIX)
_LINKS = ("INFO Channel 00", "INFO Ring 00", "INFO Trees [0]")
_PER_HOST = (
    *("Bootstrap : Using", "Bootstrap: Using", "Using network", "NET/Socket : Using", "cudaDriverVersion"),
    *(
        "NCCL version",
        "RCCL version",
        "using nccl==",
        "aws-ofi-nccl 1",
        "set by environment to",
        "(local_rank: ",
        " nNodes ",
        "export NCCL_",
    ),
)
_KINDS_OF_JOB = ("GLOBAL_RANK: ", "local Ray instance", "to Ray cluster", *LISTINGS)
_WANTED = Wanted(
    notices=(*_KINDS_OF_JOB, *MILESTONES),
    per_process=_PER_PROCESS,
    per_host=_PER_HOST,
    links=_LINKS,
    begun_and_done=_START_UP_PHRASES,
    work=WORK,
)
_BENCHMARK_RANK = re.compile(
    r"(?:# )?Rank (\d{1,7}) (?:Group \d+ )?Pid (\d{1,8}) on (\S+) device \d+ \[\S+\] ?(.{0,60})"
)
# As programs print them. Prose and source code about a job have the same words.
_OF_A_JOB = re.compile(
    r"CCL version \d|^\[Gloo\]|\[c10d\]|\[TC\]\[rank="
    r"|torch.distributed.\S{1,60}(?:\.py:\d+\]|: \[|:\w)"
    r"|\[(?:launch|comm)\.py:|^rankup INFO|^\W{0,3}(?i:world.size|rank)\W{0,2}\d|\d(?:it/s|s/it)[],]"
    r"|(?i:\d (?:tok(?:en)?s?|samples|images)/s|(?:tok(?:en)?s?|samples|images)/s(?:ec)?\)?: \d)"
    r"|(?i:world.size ?[=:] ?\d)|^:::MLL|local Ray instance|to Ray cluster"
    r"|JAX distributed (?:service|initialized)|_launcher: Shard ready|\[TensorRT-LLM\]\["
    r"|^# OSU (?:MPI|NCCL)|entering MPI_Finalize|Started HTTPService|Execution plan of Dataset"
    r"|(?:samples|tokens)_per_second\W{1,3}\d"
    r"|found [1-9]\d* (?:CUDA|ROCm) devices|\d tokens per second|vLLM API server version"
    r"|buckets have been rebuilt|Distributed training: True"
    r"|Using MirroredStrategy with|Executing DAG|\| (?:pp|tg)\d+[^|]{0,20} \| \d"  # the last is llama-bench
)
# A script's own lines, with a job's words and a measured figure. A list of packages has only versions.
_MEASURES_A_JOB = re.compile(
    r"(?i)^(?=.*(?<![=\w.-])\d+\.\d+(?![.\d]))"
    r".*(?:\b[nr]ccl\b|all.?(?:reduce|gather|to.all)|reduce.scatter|cuda:\d|\brank\W{0,2}\d)"
)
_MEASURES_THAT_SHOW_A_JOB = 4


def _is_of_a_job(line: Line) -> bool:
    is_an_actors = "pid=" in line.tag and "INFO" in line.text
    is_a_ranks = "[rank" in line.text[:40] or "<std" in line.text[:40]
    return is_an_actors or is_a_ranks or bool(_OF_A_JOB.search(line.body))


class JobLog:
    """What the logs that were read so far say. It draws no conclusion.

    `state` gives the ranks, `hosts` their hosts, and `matches` the lines that meet the catalogue's rules.
    """

    def __init__(self) -> None:
        self.is_excerpt = False  # so that the absence of a line shows nothing
        self.recognised = False  # as the log of a job at all
        self.rank_hosts: dict[int, str] = {}  # every rank that was heard from
        self.host_facts: defaultdict[str, dict[str, str]] = defaultdict(dict)  # as the report shows them
        self.speakers: Counter[str] = Counter()  # what stood before lines as a host, and how often
        self.aliases: dict[str, str] = {}  # the launcher's names for hosts that NCCL calls otherwise
        self.endings: defaultdict[str, Ending] = defaultdict(Ending)  # by source
        self.address_hosts: dict[str, str] = {}  # the host that has each address
        self._quoter = Quoter()
        self._exits = self._measures = 0
        self._reader = Reader(wanted(_WANTED))
        self._matcher = RuleMatcher(self._quoter)
        self.nccl = NcclParser(self._quoter, self.rank_hosts, self.host_facts, self.address_hosts)
        self.launch = LaunchDetails(self._quoter)
        self.engine_options = EngineOptions()
        self.watchdog = WatchdogParser(self._quoter)
        self.numerics = Numerics(self._quoter)
        self.backtraces = Backtraces(self._quoter)

    def read(self, source: Source) -> bool:
        """Returns whether the source held any text."""
        return self._follow(self._reader.read(source))

    def read_excerpt(self, excerpt: Excerpt) -> None:
        """Part of a log of a live job, whose agent knows better than the lines who wrote them."""

        def placed(line: Line) -> Line:
            line.number += excerpt.first_line - 1
            line.host, line.rank = excerpt.host or line.host, excerpt.rank if line.rank is None else line.rank
            return line

        self.is_excerpt = True
        source = Source(excerpt.source, io.BytesIO(excerpt.text.encode(errors="replace")).read)
        self._follow(map(placed, self._reader.read(source)))

    def add_host(self, name: str, ranks: Iterable[int], addresses: Iterable[str]) -> None:
        """What a live job knows of a node."""
        self.rank_hosts.update(dict.fromkeys(ranks, name))
        for address in addresses:
            note_address(self.address_hosts, address, name)

    def _follow(self, lines: Iterable[Line]) -> bool:
        line = None
        self._matcher.begin_source()
        for line in lines:
            self._quoter.advance(line)
            if line.body.startswith(EXIT_PREFIX) and (ended := parse_exit(line.body)):
                self._observe_exit(ended)
                continue
            # A large job's log is mostly these, and no rule is about them.
            is_start_up = (
                line.pid and line.body.endswith(_START_UP_PHRASES) and line.body.startswith(line.host)
            )
            ordinary = bool(is_start_up) or self._matcher.observe(line)
            if milestone := self._observe(line, ordinary=ordinary):
                self._matcher.reach(milestone, line)
                if milestone >= Milestone.PROGRESS:
                    self.endings[line.source].worked_at = self._quoter.position
        # A traceback that was pasted without its heading and its exception.
        if line and raises(line.body) and not self.matches and self._matcher.is_in_a_traceback(line):
            self.endings[line.source].complaint = self._quoter.quote()
        return line is not None

    @property
    def matches(self) -> list[Observation]:
        """In the order of their first lines."""
        return self._matcher.matches()

    @property
    def progressed(self) -> bool:
        """Whether any source shows steps or results."""
        return any(ending.progress for ending in self.endings.values())

    @property
    def has_every_start_up(self) -> bool:
        """False if some processes, or some lines about their start-up, were left out."""
        return not (self.is_excerpt or self.nccl.overflowed) and self._reader.dropped.isdisjoint(
            _START_UP_PHRASES
        )

    @property
    def has_every_timeout(self) -> bool:
        """False if some processes, or some of the watchdog's lines, were left out."""
        overflowed = self.is_excerpt or self.nccl.overflowed or self.watchdog.overflowed
        return not overflowed and self._reader.dropped.isdisjoint(_TIMEOUT_PHRASES)

    def ranks_of(self, match: Observation) -> set[int]:
        """The ranks that are known to have printed it."""
        processes = (self.nccl.processes[key] for key in match.processes if key in self.nccl.processes)
        return match.ranks | {process.rank for process in processes if process.rank is not None}

    def ranks_on(self, hosts: set[str]) -> set[int]:
        """The ranks that are known to run on these hosts."""
        return {rank for rank, host in self.rank_hosts.items() if host in hosts}

    def state(self) -> JobState:
        """Every rank that was heard from. Only those whose watchdog spoke have a collective on record."""
        stages, records = self.nccl.stages(), self.watchdog.records()
        snapshots = []
        for rank in self.rank_hosts.keys() | records.keys():
            if rank < MOST_RANKS:
                call, groups = records.get(rank, (None, {}))
                snapshots.append(
                    RankSnapshot(
                        rank,
                        self.rank_hosts.get(rank, ""),
                        world_size=min(self.nccl.size, MOST_RANKS),
                        collectives=(call,) if call else (),
                        groups=groups,
                        nccl_stage=stages.get(rank),
                    )
                )
        return JobState.of(snapshots)

    def hosts(self) -> list[HostFacts]:
        """The hosts whose NCCL said anything about them."""
        hosts = []
        for name in filter(None, dict.fromkeys([*self.host_facts, *self.nccl.networks])):
            facts = self.host_facts.get(name, {})
            hosts.append(
                HostFacts(
                    name,
                    nccl=facts.get("NCCL", "").partition("+")[0],
                    network=self.nccl.networks[name][0] if name in self.nccl.networks else "",
                    settings={key: value for key, value in facts.items() if key[1:5] == "CCL_"},
                )
            )
        return hosts

    def _observe(self, line: Line, *, ordinary: bool) -> Milestone | None:
        """Returns the milestone that the line shows, if any."""
        body, ending = line.body, self.endings[line.source]
        self.nccl.has_info = self.nccl.has_info or "NCCL INFO" in body
        if line.after_gap:
            self.numerics.skip(line.source)
            ending.skip()
        if line.kind is LineKind.COMMAND:
            self.launch.observe(line)
            if is_launch(body):
                ending.relaunch()
        if line.kind is not LineKind.OUTPUT:
            return None
        self._observe_speaker(line)
        if "CCL version" in body or "using nccl==" in body:
            self.nccl.observe_version(line)
        if line.pid is not None or body.startswith("NCCL INFO"):  # people cut off the host's name
            return self._observe_nccl(line, ending, ordinary=ordinary)
        self.launch.observe(line)
        self.watchdog.observe(line)
        self.backtraces.observe(line)
        if not self.recognised:
            self._measures += bool(_MEASURES_A_JOB.match(body))
            self.recognised = self._measures >= _MEASURES_THAT_SHOW_A_JOB or _is_of_a_job(line)
        if lists_options := any(map(body.__contains__, LISTINGS)):
            self.recognised = True
            self.engine_options.listings.append(self._quoter.quote())
        if (lists_options and ordinary) or "Setting OMP_NUM_THREADS env" in body:
            ending.began_at = self._quoter.position
        return self._observe_output(line, ending) if ordinary else None

    def _observe_exit(self, ended: Exit) -> None:
        self.recognised = True
        if self._exits < MOST_ITEMS:
            self._exits += 1
            self._matcher.note_exit(ended)
            if ended.rank is not None:
                self.rank_hosts[ended.rank] = ended.host

    def _observe_speaker(self, line: Line) -> None:
        if line.rank is not None and len(self.rank_hosts) < MOST_ITEMS:
            self.rank_hosts[line.rank] = line.host or self.rank_hosts.get(line.rank, "")
        if line.prefix_host and len(self.speakers) < MOST_ITEMS:
            self.speakers[line.prefix_host] += 1
            if line.prefix_host != line.host:
                self.aliases[line.prefix_host] = line.host

    def _observe_nccl(self, line: Line, ending: Ending, *, ordinary: bool) -> Milestone | None:
        self.recognised = True
        milestone = None
        if ordinary or "COMPLETE" in line.body:
            if (line.host, line.pid or 0) not in self.nccl.processes:
                self.launch.observe_host(line.host)
            milestone = self.nccl.observe(line, ending)
        return (ending.run_on(line.body) if line.run_on else None) or milestone

    def _observe_output(self, line: Line, ending: Ending) -> Milestone | None:
        """Learn from a line that is neither NCCL's nor an error."""
        self.numerics.observe(line)
        if "Pid" in line.body and (listed := _BENCHMARK_RANK.match(line.body)):
            if len(self.rank_hosts) < MOST_ITEMS and len(self.host_facts) < MOST_ITEMS:
                self.rank_hosts[int(listed[1])] = listed[3]
                self.host_facts[listed[3]]["GPUs"] = listed[4]
            self.recognised = True
            ending.begin_benchmark(self._quoter.quote())
            return None
        milestone = ending.output(line.body, self._quoter)
        self.recognised |= ending.trained or bool(ending.benchmark or ending.last_step)
        self.recognised |= milestone is Milestone.FINISHED and bool(self.launch.frameworks)
        return milestone
