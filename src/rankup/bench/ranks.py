"""Runs one backend's ranks on every node, until all are done, one fails, or none gets on."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from rankup import records
from rankup.bench.plan import Plan
from rankup.control.cluster import Cluster
from rankup.probe.messages import ProbeProgress, ProbeTask
from rankup.probe.runner import ProbeError, ProbeRunner

_LOG_TAIL = 64 * 1024
# Rare enough not to disturb the ranks that are being timed.
_POLL_SECONDS = 1.0
# Beyond the plan's timeout: for the ranks' own error, which says more than ours could, and for their start.
_GRACE_SECONDS, _START_SECONDS = 6.0, 60.0
_TALK_SECONDS = 90.0


@dataclass(frozen=True)
class SizeResult:
    """One rank's result at one size, or why the plan makes no sense here."""

    seconds: float = 0.0
    wrong: int = 0
    torch: str = ""
    refusal: str = ""
    backend_path: str = ""


@dataclass(frozen=True)
class RankOutput:
    """`log` is kept only for a rank that is not `done`."""

    rank: int
    lines: tuple[SizeResult, ...] = ()
    done: bool = False
    error: str = ""
    signal: int = 0
    log: str = ""


def run_ranks(
    plan: Plan, backend: str, cluster: Cluster, runner: ProbeRunner, on_size: Callable[[int], None]
) -> list[RankOutput]:
    """Call it on every node. All get every rank's output. `on_size` is told how many sizes are done."""
    task = _task(plan, backend, cluster, runner.store_port)
    patience = plan.timeout + _TALK_SECONDS
    try:
        runner.stop()
        runner.runtime(plan.timeout + _START_SECONDS)
    except ProbeError as error:
        broken = _lost(task, error)
    else:
        broken = []
    # No rank may start before those of the last backend are gone, and their store with them.
    if not (outputs := _everyones(cluster, broken, patience)):
        runner.start(task)
        _wait(plan, cluster, runner, on_size)
        outputs = _everyones(cluster, _outputs(task, runner), patience)
    return outputs


def _task(plan: Plan, backend: str, cluster: Cluster, store_port: int) -> ProbeTask:
    node = cluster.nodes[cluster.index]
    store = ("127.0.0.1", store_port) if cluster.is_node_0 else cluster.address
    threads = os.environ.get("OMP_NUM_THREADS", "1")
    return ProbeTask(
        number=plan.backends.index(backend),
        program=str(Path(__file__).with_name("worker.py")),
        argument=plan,
        backend=backend,
        ranks=tuple(node.ranks),
        world_size=sum(each.nproc for each in cluster.nodes),
        store=store,
        first_gpu=node.first_local_rank if plan.device == "cuda" else None,
        env={"MASTER_ADDR": store[0], "OMP_NUM_THREADS": threads, **cluster.relay_env()},
    )


def _wait(plan: Plan, cluster: Cluster, runner: ProbeRunner, on_size: Callable[[int], None]) -> None:
    last: list[ProbeProgress] = []
    deadline = time.monotonic() + plan.timeout + _START_SECONDS
    while True:
        try:
            own = runner.poll(_POLL_SECONDS)
        except ProbeError:  # `_outputs` meets it again
            own = ProbeProgress("store", failed=True)
        on_size(min(len(rank.results) for rank in runner.ranks()))
        # The clocks differ, so a node that gives up tells the others.
        own = replace(own, failed=own.failed or time.monotonic() > deadline)
        nodes = records.decode(list[ProbeProgress], cluster.all_gather(own, _TALK_SECONDS))
        if any(node.failed for node in nodes) or all(node.stage == "done" for node in nodes):
            return
        if nodes != last:
            is_starting = any(node.stage in ("store", "device", "init") for node in nodes)
            last = nodes
            deadline = time.monotonic() + plan.timeout + (_START_SECONDS if is_starting else _GRACE_SECONDS)


def _outputs(task: ProbeTask, runner: ProbeRunner) -> list[RankOutput]:
    try:
        runner.poll(0)
    except ProbeError as error:
        return _lost(task, error)
    outputs = []
    for rank in runner.ranks():
        lines, log = records.decode(tuple[SizeResult, ...], rank.results), runner.output(rank.rank)
        if rank.stage == "done":
            sys.stderr.write(log)  # What NCCL_DEBUG or RANKUP_DEBUG asked for.
            outputs.append(RankOutput(rank.rank, lines, done=True))
        else:
            outputs.append(
                RankOutput(rank.rank, lines, error=rank.error, signal=rank.signal, log=log[-_LOG_TAIL:])
            )
    return outputs


def _lost(task: ProbeTask, error: ProbeError) -> list[RankOutput]:
    return [RankOutput(rank, error=str(error), log=f"{error}\n") for rank in task.ranks]


def _everyones(cluster: Cluster, own: list[RankOutput], timeout: float) -> list[RankOutput]:
    nodes = records.decode(list[list[RankOutput]], cluster.all_gather(own, timeout))
    return [output for node in nodes for output in node]
