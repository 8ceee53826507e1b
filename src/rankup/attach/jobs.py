"""The jobs of this host, from the variables that launchers give their ranks."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from rankup.attach import environ, pyspy
from rankup.errors import UsageError
from rankup.job.collectives import MOST_RANKS
from rankup.phrases import clip, count

# A rank and the size of its job. What torch reads comes first, since MPI or Slurm may only start torchrun.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_IDENTITY = ("LOCAL_RANK", *(name for pair in _RANK_VARIABLES for name in pair))
# Set by torchrun and by DeepSpeed's launcher, which a scheduler may have given a rank's variables.
_FROM_A_LAUNCHER = {"TORCHELASTIC_RUN_ID", "CROSS_RANK"}
# As in VLLM::Worker_DP0_PP1_TP3 and sglang::scheduler_TP3.
_ENGINES_WORKER = re.compile(r"(?:VLLM::Worker|sglang::scheduler)((?:_\w+)?)")


@dataclass(frozen=True)
class RankProcess:
    process: psutil.Process
    env: Mapping[str, str]
    rank: int
    # 0 for a spawned rank or an engine's, whose `rank` may only be its place on this host.
    world_size: int
    # For an engine's worker: its replica and its stage, in which `rank` counts.
    part: tuple[int, ...] = ()


@dataclass(frozen=True)
class LocalJob:
    """The part of a job that runs on this host."""

    ranks: tuple[RankProcess, ...]

    @property
    def pids(self) -> set[int]:
        return {each.process.pid for each in self.ranks}

    @property
    def shares_our_network(self) -> bool:
        """False in a container with a network of its own, which is another host to the job."""
        return _network(self.ranks[0].process.pid) == _network(os.getpid())

    @property
    def command(self) -> str:
        with contextlib.suppress(psutil.Error):
            return shlex.join(self.ranks[0].process.cmdline())
        return ""

    def __str__(self) -> str:
        size = count(len(self.ranks), "rank") + ("" if self.shares_our_network else " in a container")
        return f"{self.ranks[0].process.pid}: {size}, {clip(self.command, 120)}"


def choose(pid: int | None) -> LocalJob:
    """The job that this process has started, is a rank of or works for. With none, the user's only job."""
    if pid is None:
        uid = os.getuid() or int(os.environ.get("SUDO_UID", 0))
        found = find(uid)
        chosen = [job for job in found if job.shares_our_network]
        nothing = "you have no distributed job on this host"
    else:
        chosen = found = _around(pid)
        nothing = f"process {pid} is no rank of a distributed job, and has started none"
    if len(chosen) == 1:
        return chosen[0]
    problem = f"there are {len(chosen)} jobs" if chosen else nothing
    listing = "".join(f"\n  {job}" for job in found)
    raise UsageError(problem + (f"; give the process id of one of these:{listing}" if found else ""))


def _around(pid: int) -> list[LocalJob]:
    try:
        process = psutil.Process(pid)
        process.environ()
        uid, above = process.uids().real, {pid, *(each.pid for each in process.parents())}
        below = {each.pid for each in process.children(recursive=True)}
    except psutil.AccessDenied:
        raise pyspy.refusal(pid) from None
    except (psutil.NoSuchProcess, ValueError, OverflowError):
        raise UsageError(f"there is no process {pid}") from None
    jobs = find(uid, spawners=above | below)
    return [job for job in jobs if job.pids & above] or [job for job in jobs if job.pids & below]


def find(uid: int, spawners: Collection[int] | None = None) -> list[LocalJob]:
    """A user's jobs. Spawned ranks must be read to be known, which `spawners` limits to their own."""
    jobs: defaultdict[object, list[RankProcess]] = defaultdict(list)
    for rank in _without_helpers(_candidates(uid, spawners)):
        with contextlib.suppress(psutil.Error):
            jobs[_job_key(rank)].append(rank)
    ordered = (sorted(ranks, key=lambda each: (each.part, each.rank)) for ranks in jobs.values())
    return [LocalJob(tuple(_across_parts(_as_lightning_counts(ranks)))) for ranks in ordered]


def _candidates(uid: int, spawners: Collection[int] | None) -> dict[int, RankProcess]:
    found = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.uids().real != uid or process.pid == os.getpid():
                continue
            if "python" not in os.path.basename(process.exe()):
                continue
            title, may_read = "".join(process.cmdline()[:1]), spawners is None or process.ppid() in spawners
            is_rays = title.startswith("ray::")
            if is_rays and not (may_read and _has_joined(process)):
                continue
            env = _variables_now(process) if is_rays else process.environ()
            rank = _of_an_engine(process, env, title)
            if not (rank or is_rays) and may_read and "LOCAL_RANK" not in env:
                rank = _spawned(process, env)
            if rank := rank or _from_variables(process, env):
                found[process.pid] = rank
    return found


def _variables_now(process: psutil.Process) -> Mapping[str, str]:
    """Ray's workers are told their ranks after they have started."""
    try:
        return environ.read(process.pid)
    except PermissionError:
        raise pyspy.refusal(process.pid) from None


def _of_an_engine(process: psutil.Process, env: Mapping[str, str], title: str) -> RankProcess | None:
    if not (match := _ENGINES_WORKER.match(title)):
        return None
    places = {name: int(number) for name, number in re.findall(r"_([A-Z]+)(\d{1,5})", match[1])}
    return RankProcess(process, env, places.get("TP", 0), 0, (places.get("DP", 0), places.get("PP", 0)))


def _spawned(process: psutil.Process, env: Mapping[str, str]) -> RankProcess | None:
    """multiprocessing sets no variable. `mp.spawn` passes the number as `i`, and a script as `rank`."""
    if "--multiprocessing-fork" not in process.cmdline() or not has_loaded(process, b"/libtorch"):
        return None
    for thread in pyspy.dump(process.pid):
        for frame, integers in zip(thread.frames, thread.integers, strict=True):
            if frame.file.endswith("/torch/multiprocessing/spawn.py"):
                number = integers.get("i", -1)
            else:
                number = integers.get("rank", -1) if frame.is_users and _has_joined(process) else -1
            if 0 <= number < MOST_RANKS:
                return RankProcess(process, env, number, 0)
    return None


def _has_joined(process: psutil.Process) -> bool:
    """Whether it has the threads of a process group."""
    for name in Path(f"/proc/{process.pid}/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            if name.read_bytes().startswith((b"pt_gloo", b"pt_nccl", b"gloo_tcp")):
                return True
    return False


def _from_variables(process: psutil.Process, env: Mapping[str, str]) -> RankProcess | None:
    pairs = (("LOCAL_RANK", "WORLD_SIZE"),) if _is_of_lightning(env) else _RANK_VARIABLES
    for rank, size in ((env.get(one, ""), env.get(other, "")) for one, other in pairs):
        if rank.isdecimal() and size.isdecimal() and int(rank) < int(size) <= MOST_RANKS:
            return RankProcess(process, env, int(rank), int(size))
    return None


def _without_helpers(candidates: Mapping[int, RankProcess]) -> list[RankProcess]:
    """A rank's workers have its variables, and so has a launcher that a scheduler has started."""
    others = set()
    for pid, rank in candidates.items():
        with contextlib.suppress(psutil.Error):
            above = next(
                (candidates[each.pid] for each in rank.process.parents() if each.pid in candidates), None
            )
            # An engine that a rank has started is a job of its own.
            if above and not rank.part:
                spawned = above.world_size and not rank.world_size
                launched = spawned or _FROM_A_LAUNCHER & (rank.env.keys() - above.env.keys())
                others.add(above.process.pid if launched else pid)
    return [rank for pid, rank in candidates.items() if pid not in others]


def _job_key(rank: RankProcess) -> object:
    """What the ranks of one job have in common: their store, or else the process that started them."""
    env = rank.env
    if rank.world_size and "RANK" in env and "MASTER_PORT" in env:
        store = (env.get(name) for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"))
        return *store, _network(rank.process.pid)
    for parent in rank.process.parents():
        with contextlib.suppress(psutil.AccessDenied):
            theirs = parent.environ()
            if rank.world_size and all(theirs.get(name) == env.get(name) for name in _IDENTITY):
                continue  # A shell script around this rank alone.
        return parent.pid
    return None


def _is_of_lightning(env: Mapping[str, str]) -> bool:
    return "RANK" not in env and "LOCAL_RANK" in env and env.get("NODE_RANK", "").isdecimal()


def _as_lightning_counts(ranks: list[RankProcess]) -> list[RankProcess]:
    """Lightning sets no RANK. Its first rank on a node starts the others, and has no variables of its own."""
    some = ranks[0]
    if not _is_of_lightning(some.env):
        return ranks
    if some.rank and (parent := some.process.parent()):
        ranks = [replace(some, process=parent, rank=0), *ranks]
    first = int(some.env["NODE_RANK"]) * len(ranks)
    if first + ranks[-1].rank >= some.world_size:
        return ranks
    return [replace(each, rank=first + each.rank) for each in ranks]


def _across_parts(ranks: list[RankProcess]) -> list[RankProcess]:
    if len({each.part for each in ranks}) < 2:
        return ranks
    return [replace(each, rank=place) for place, each in enumerate(ranks)]


def has_loaded(process: psutil.Process, *libraries: bytes) -> bool:
    with contextlib.suppress(OSError):
        maps = Path(f"/proc/{process.pid}/maps").read_bytes()
        return any(library in maps for library in libraries)
    return False


def _network(pid: int) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/net")
    return ""
