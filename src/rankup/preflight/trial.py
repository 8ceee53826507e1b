"""A trial: real collectives on the job's nodes, as node 0 conducts them, and what their outcome shows."""

from __future__ import annotations

import itertools
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rankup import causes
from rankup.cause_id import CauseId
from rankup.diagnose.p2p import p2p_hang
from rankup.preflight.changes import Changes
from rankup.preflight.deadline import NEVER, Deadline, OutOfTimeError
from rankup.preflight.inventory import Inventory
from rankup.preflight.messages import Backend, RankResult, Trial
from rankup.preflight.rpc import PreflightRpc
from rankup.probe.messages import STAGES, ProbeProgress, Stage
from rankup.report import Evidence, Finding, Link, Measurement

# How long all ranks may be silent before a stage counts as hung. A healthy job must never get there: CUDA
# may load its kernels from a slow disk, and a name server may keep the store waiting.
PATIENCE: dict[Stage, float] = {"store": 60.0, "device": 180.0, "init": 90.0, "collective": 30.0}
_WARM_PATIENCE = 45.0
# The other backends have no kernels to load.
_CPU_PATIENCE = 30.0
# All of these grow by as much again for every so many ranks.
_RANKS_PER_PATIENCE = 128
# Once one trial has passed, the others get a multiple of its time.
_LEAST_PATIENCE = 10.0
# After a transfer has failed. NCCL can be set to go on over another port.
_FAILOVER_PATIENCE = 2.0
_LONGEST_SILENCE, _LONGEST_TRIAL = 300.0, 600.0
ALL_REDUCE = "all-reduce"
_DIAG_P2P = re.compile(r"NCCL DIAG .*p2p: only \d+/\d+")
_MILESTONE = re.compile(r"NCCL WARN .{0,30}| via \w+/[A-Za-z]+|Init (START|COMPLETE)")
_MOST_LOGS, _MOST_EVIDENCE = 8, 6
_OPERATIONS = (ALL_REDUCE, "all-gather", "reduce-scatter", "send and receive")
_numbers = itertools.count()


@dataclass(frozen=True)
class TrialOutcome:
    """`stage` is how far the trial got. `found` is what its logs prove, `leads` what they merely suggest."""

    stage: Stage
    hung: bool = False
    operation: str = ALL_REDUCE
    error: str = ""
    ranks: tuple[int, ...] = ()
    found: Finding | None = None
    leads: tuple[str, ...] = ()
    evidence: tuple[Evidence, ...] = ()
    links: tuple[Link, ...] = ()
    measurement: Measurement | None = None

    @property
    def passed(self) -> bool:
        return self.stage == "done"

    @property
    def symptom(self) -> tuple[object, ...]:
        return self.stage, self.operation, self.hung, self.found.cause if self.found else ""

    def __str__(self) -> str:
        place = {"store": "at the store", "device": "on opening the GPU", "init": "in set-up"}
        where = place.get(self.stage, f"in the first {self.operation}")
        return "passes" if self.passed else f"hangs {where}" if self.hung else f"fails {where}"


# The indexes of some of the job's nodes.
Nodes = tuple[int, ...]


@dataclass
class _Progress:
    """Of the nodes that run together. `passed` is None until they have passed, failed or hung."""

    changed_at: float
    nodes: list[ProbeProgress]
    passed: bool | None = None


def next_number() -> int:
    return next(_numbers)


def runs_on_gpus(inventory: Inventory, backend: Backend) -> bool:
    has_gpus = all(
        each.survey.visible_gpus and (each.runtime.cuda or each.runtime.nccl) for each in inventory.members
    )
    return backend == "nccl" or (backend == "rankup" and has_gpus)


class Trials:
    """Runs the trials of one backend."""

    def __init__(self, rpc: PreflightRpc, inventory: Inventory, *, on_gpus: bool, warm: bool) -> None:
        """`warm`: the hosts have used their GPUs already, so the kernels need not come from a disk."""
        self._limits = PATIENCE | {"device": min(PATIENCE["device"], _WARM_PATIENCE)} if warm else PATIENCE
        self._rpc, self._inventory, self._on_gpus = rpc, inventory, on_gpus
        # By the number of ranks: how long the last trial took that passed.
        self._usual: dict[int, float] = {}

    def run(
        self,
        backend: Backend,
        changes: Sequence[Changes],
        deadline: Deadline = NEVER,
        *,
        groups: Sequence[Nodes] = (),
        patience: float = _LONGEST_TRIAL,
        relay: bool = False,
        alone: bool = False,
        diagnose: bool = False,
    ) -> list[TrialOutcome]:
        """An outcome for each of the `groups`, which run side by side. By default all nodes are one group.

        `patience` shortens the wait for a hang, where one is expected. Raises OutOfTimeError at `deadline`.
        """
        deadline.check()
        members, number = self._inventory.members, next_number()
        worlds = {group: tuple(rank for node in group for rank in members[node].ranks) for group in groups}
        world_of = {node: world for group, world in worlds.items() for node in group}
        parts = [
            Trial(
                number,
                backend,
                own,
                member.first_gpu if self._on_gpus else None,
                relay=relay,
                alone=alone,
                world=world_of.get(member.index, ()) if groups else None,
                store_port=self._inventory.store_port,
                diagnose=diagnose,
            )
            for member, own in zip(members, changes, strict=True)
        ]
        groups = groups or [tuple(range(len(members)))]
        self._rpc.tell("start", parts)
        patience = min(patience, _LONGEST_TRIAL if backend == "nccl" else _CPU_PATIENCE)
        verdicts = self._wait(
            groups, patience, deadline, typical=not (alone or diagnose or backend == "rankup")
        )
        replies = self._rpc.ask("stop", list[RankResult], [diagnose or not all(verdicts)])
        if None in verdicts:
            raise OutOfTimeError
        outcomes = []
        for group, passed in zip(groups, verdicts, strict=True):
            ranks = [rank for node in group for rank in replies[node]]
            links = tuple(dict.fromkeys(link for rank in ranks for link in rank.links))
            if passed:
                outcome = TrialOutcome("done", measurement=_measure(backend, ranks))
                outcome = _with_diagnostics(outcome, ranks) if diagnose else outcome
            else:
                outcome = self._failure(ranks, links)
            outcomes.append(replace(outcome, links=links))
        return outcomes

    def _wait(
        self, groups: Sequence[Nodes], patience: float, deadline: Deadline, *, typical: bool
    ) -> list[bool | None]:
        """A `typical` trial that passes shows how long the next may take."""
        started = time.monotonic()
        progress = {group: _Progress(started, []) for group in groups}
        while (
            running := [group for group in groups if progress[group].passed is None]
        ) and deadline.left > 0:
            polled, now = self._rpc.ask("poll", ProbeProgress), time.monotonic()
            for group in running:
                own, nodes = progress[group], [polled[node] for node in group]
                size = sum(len(self._inventory.members[node].ranks) for node in group)
                stage = min((node.stage for node in nodes), key=STAGES.index)
                if nodes != own.nodes:
                    own.nodes, own.changed_at = nodes, now
                if any(node.failed for node in nodes):
                    own.passed = False
                elif stage == "done":
                    own.passed = True
                    if typical:
                        self._usual[size] = now - started
                else:
                    is_failing = any(node.transfer_failed for node in nodes)
                    limit = self._longest_silence(stage, size, _FAILOVER_PATIENCE if is_failing else patience)
                    if now - own.changed_at > limit or now - started > _LONGEST_TRIAL:
                        own.passed = False
        return [progress[group].passed for group in groups]

    def _longest_silence(self, stage: Stage, size: int, patience: float) -> float:
        scale = 1 + size / _RANKS_PER_PATIENCE
        limit = self._limits[stage] * scale
        if stage not in ("store", "device"):
            limit = min(limit, patience * scale)
            if size in self._usual:
                limit = min(limit, max(_LEAST_PATIENCE * scale, 3 * self._usual[size]))
        return min(limit, _LONGEST_SILENCE)

    def _failure(self, ranks: Sequence[RankResult], links: Sequence[Link]) -> TrialOutcome:
        failed = [rank for rank in ranks if rank.error]
        stage = min((rank.stage for rank in failed or ranks), key=STAGES.index)
        culprits = failed or [rank for rank in ranks if rank.stage == stage]
        logged = sorted((rank for rank in ranks if rank.log or rank.error), key=lambda rank: not rank.error)
        logs = {
            _source(rank): [line for line in (*rank.log, rank.error) if line and not _is_harmless(line)]
            for rank in logged[:_MOST_LOGS]
        }
        logs = {source: lines for source, lines in logs.items() if lines}
        outcome = TrialOutcome(
            stage,
            hung=not failed,
            operation=min((rank.operation for rank in culprits), key=_OPERATIONS.index),
            error=failed[0].error if failed else "",
            ranks=tuple(rank.rank for rank in culprits) if len(culprits) < len(ranks) or failed else (),
            evidence=last_words(logs) if failed else _how_far(logs) or last_words(logs),
        )
        if any(rank.wrong for rank in failed):
            corrupt = self._inventory.finding(CauseId.DATA_CORRUPTION, "certain", "It returns wrong values.")
            return replace(outcome, found=corrupt)
        leads: list[str] = []
        if any(link.transport == "P2P/MNNVL" for link in links) and not failed:
            leads.append(CauseId.FABRIC_MANAGER)
        used, one_host = {link.transport for link in links}, not self._inventory.spans_hosts
        if not failed and p2p_hang(used, in_first_collective=stage == "collective", one_host=one_host):
            leads.append(CauseId.P2P_HANG)
        if any(link.transport.startswith("NET/IB") for link in links) and not failed:
            leads.append(CauseId.IB_CONFIG)
        found = read_logs(logs)
        if found and (found.confidence == "possible" or not (failed or _has_warning(logs))):
            # With no error to go by, this is an inference. The search can do better, and test it.
            leads.append(found.cause)
            found = None
        return _with_diagnostics(replace(outcome, found=found, leads=tuple(leads)), ranks)


def _measure(backend: Backend, ranks: Sequence[RankResult]) -> Measurement | None:
    world, size, seconds = len(ranks), ranks[0].size, max(rank.seconds for rank in ranks)
    if world < 2 or seconds <= 0:
        return None
    algbw = size / seconds / 1e9
    busbw = algbw * 2 * (world - 1) / world
    return Measurement(backend, "all_reduce", size, seconds * 1e6, algbw, busbw, size // 4, wrong=0)


def read_logs(logs: dict[str, list[str]]) -> Finding | None:
    try:
        from rankup.postmortem import explain_text

        report = explain_text({source: "\n".join(lines) + "\n" for source, lines in logs.items()})
    except Exception:  # the search finds its way without a diagnosis, only more slowly
        return None
    for finding in report.findings:
        # The probe has no code of the user's, so an exception that meets no rule says nothing either.
        if not causes.of(finding.cause).is_vague and finding.cause != CauseId.USER_EXCEPTION:
            # The lines are an excerpt of a file that is gone, so their numbers would mislead.
            return replace(finding, evidence=tuple(replace(line, line=0) for line in finding.evidence))
    return None


def _with_diagnostics(outcome: TrialOutcome, ranks: Sequence[RankResult]) -> TrialOutcome:
    """Add what NCCL's own diagnostics object to. Its lines are tagged [OK] or [INFO]."""
    lines = [
        Evidence(_source(rank), 0, line)
        for rank in ranks
        for line in rank.log
        if re.search(r"NCCL DIAG \[(?!OK)", line)
    ]
    leads = (CauseId.P2P_HANG,) if any(_DIAG_P2P.search(line.text) for line in lines) else ()
    return replace(outcome, evidence=(*lines[:3], *outcome.evidence), leads=leads + outcome.leads)


def last_words(logs: dict[str, list[str]]) -> tuple[Evidence, ...]:
    """The first log's warnings and its last line, with the lines before that as context."""
    for source, lines in logs.items():
        warnings = [Evidence(source, 0, line) for line in dict.fromkeys(lines[:-1]) if "NCCL WARN" in line]
        return (*warnings[: _MOST_EVIDENCE - 1], Evidence(source, 0, lines[-1], before=tuple(lines[:-1])))
    return ()


def _how_far(logs: dict[str, list[str]]) -> tuple[Evidence, ...]:
    """A hang has no last words. Its first log shows the warnings, the transports, and if set-up ended."""
    for source, lines in logs.items():
        telling: dict[str, str] = {}
        for line in lines:
            if milestone := _MILESTONE.search(line):
                telling.setdefault(milestone[0], line)
        return tuple(Evidence(source, 0, line) for line in telling.values())[:_MOST_EVIDENCE]
    return ()


def _is_harmless(line: str) -> bool:
    """Healthy jobs log warnings too, and those must not pass for evidence."""
    from rankup.postmortem import explain_text

    return "NCCL WARN" in line and bool(explain_text({"probe": line + "\n"}).noise)


def _has_warning(logs: dict[str, list[str]]) -> bool:
    return any("NCCL WARN" in line for lines in logs.values() for line in lines)


def _source(rank: RankResult) -> str:
    return f"probe rank {rank.rank}"
