"""--metrics-file: the job's state as a Prometheus text file, for node_exporter's textfile collector."""

from __future__ import annotations

import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args

from prometheus_client import CollectorRegistry, write_to_textfile
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from rankup.errors import UsageError
from rankup.host.background import HANGS
from rankup.job.nodes import Contact, Role
from rankup.job.state import JobState
from rankup.live.overview import run_state, waiting_shares
from rankup.live.status import RunIdentity, RunState
from rankup.phrases import inert

Ending = Literal["finished", "failed"]
_STATES = (*get_args(RunState), *get_args(Ending))
_LAST_WRITE_TIME = 2.0


def check_target(path: Path) -> Path:
    """The file is replaced by a rename, so it must be no device, and nothing that the user would miss."""
    target = Path(os.path.realpath(path))
    try:
        if target.exists() and not target.is_file():
            raise UsageError(f"{path} is no regular file")
        if target.exists() and target.suffix != ".prom":
            with target.open("rb") as file:
                if file.read(6) not in (b"", b"# HELP"):
                    raise UsageError(f"{path} exists, and holds no metrics")
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    return target


def interval(state: JobState) -> float:
    """Seconds between two writes. It grows with a large job, so that node 0's work does not."""
    return max(2.0, len(state.attempt.completed) / 128)


class Metrics:
    """One moment's values, as a collector."""

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self._families: list[Metric] = []

    def add(self, name: str, text: str, values: Mapping[Any, float], *labels: str) -> None:
        """`values` is by a tuple of the values of `labels`."""
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"rankup_{name}", text, labels=("run", *labels))
        for key, value in values.items():
            family.add_metric([self._run_id, *map(inert, key)], float(value))
        self._families.append(family)

    def collect(self) -> Iterable[Metric]:
        return self._families


def measure(run: RunIdentity, state: JobState | None, now: float, ending: Ending | None = None) -> Metrics:
    """`state` is None if the nodes never met."""
    current, metrics = ending or (run_state(state) if state else "starting"), Metrics(run.id)
    metrics.add(
        "job_info", "The job, and the host of node 0.", {(run.program, run.host): 1}, "program", "host"
    )
    states = {(each,): each == current for each in _STATES}
    metrics.add("job_state", "1 for the state that the job is in.", states, "state")
    metrics.add("last_update_timestamp_seconds", "When this file was written.", {(): time.time()})
    if state:
        _add_job(metrics, state, now)
    # The ranks of several worlds have the same numbers.
    if state and state.is_running and len(state.attempt.worlds) < 2:
        _add_ranks(metrics, state)
    return metrics


def _add_job(metrics: Metrics, state: JobState, now: float) -> None:
    add, attempt = metrics.add, state.attempt
    add("attempt", "The number of the attempt, from 1.", {(): attempt.number})
    add("restarts_total", "Restarts after a failure.", {(): state.restarts})
    progress = time.time() - (now - attempt.progress_at)
    add(
        "last_progress_timestamp_seconds",
        "When a collective last began or ended, or a server was last idle.",
        {(): progress},
    )
    add("job_idle", "1 while a server waits for requests.", {(): state.is_running and attempt.is_idle})
    roles = {(role.value,): sum(each.role is role for each in state.nodes.values()) for role in Role}
    add("nodes", "Nodes by their role.", roles, "role")
    unheard = sum(state.nodes[node].contact in (Contact.SILENT, Contact.HUNG_UP) for node in state.active)
    add("unreachable_nodes", "Active nodes whose rankup is out of reach.", {(): unheard})


def _add_ranks(metrics: Metrics, state: JobState) -> None:
    attempt = state.attempt
    hosts = {rank: state.hostname(node) for node in state.members for rank in state.nodes[node].node.ranks}
    hosts |= attempt.ray_hosts
    # A script that spawns its own ranks has more than its node has declared.
    only_host = state.hostname(state.members[0]) if len(state.members) == 1 else ""

    def add(name: str, text: str, values: Mapping[int, float]) -> None:
        labelled = {(hosts.get(rank, only_host), str(rank)): values[rank] for rank in sorted(values)}
        metrics.add(f"rank_{name}", text, labelled, "host", "rank")

    add("collectives_total", "Operations that the rank has finished in this attempt.", attempt.completed)
    add("waiting_ratio", "The share of its time that the rank has waited of late.", waiting_shares(state))
    costs = {rank: each.cost for rank, each in attempt.slow.announced.items()}
    add("slow_cost_ratio", "For each slow rank, the share of the job's time that it costs.", costs)
    add(
        "idle",
        "1 for each rank that waits for requests.",
        dict.fromkeys(attempt.completed if attempt.is_idle else (), 1),
    )
    blamed = attempt.stall.hang.finding.ranks if attempt.stall else ()
    add("stalled", "1 for each rank that holds up the job.", dict.fromkeys(blamed, 1))


class MetricsFile:
    """Writes from a thread, since a file system can hang. Only the latest values wait for it."""

    def __init__(self, path: Path, say: Callable[[str], None]) -> None:
        self._path, self._say = path, say
        self._latest: Metrics | None = None
        self._changed = threading.Condition()
        self._closed = self._has_complained = False
        self._thread = threading.Thread(target=self._work, name="rankup-metrics", daemon=True)
        self._thread.start()

    def update(self, metrics: Metrics) -> None:
        with self._changed:
            self._latest = metrics
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join(_LAST_WRITE_TIME)
        if self._thread.is_alive():
            self._say(f"{self._path} lacks the last metrics: {HANGS}.")

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._latest or self._closed)
                metrics, self._latest = self._latest, None
            if metrics is None:
                return
            registry = CollectorRegistry()
            registry.register(metrics)
            try:
                write_to_textfile(str(self._path), registry)
            except OSError as error:
                if not self._has_complained:
                    self._has_complained = True
                    self._say(f"cannot write {self._path}: {error.strerror}. It is tried again, in silence.")
