"""A job from start to end on one node: rendezvous, preflight, launch, verdict."""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import resource
import signal
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn

from rankup import records
from rankup.agent import blame, messages, patching, secrets
from rankup.agent.directory import RunDirectory
from rankup.agent.judge import Patience
from rankup.agent.messages import Casualty, Start
from rankup.agent.supervisor import ENDING_SIGNALS, USER_SIGNALS, Supervisor
from rankup.agent.tree import allow_many_descriptors
from rankup.control.cluster import Cluster, ClusterError
from rankup.control.port import free_port
from rankup.control.rendezvous import assemble
from rankup.errors import UsageError
from rankup.host import settings
from rankup.inprocess import distributed, streams, swap
from rankup.inprocess.rank import LAUNCHER_VARIABLE
from rankup.launchers.launcher import Command, Launcher, Placement
from rankup.preflight import Preflight, preflight
from rankup.report import Evidence, Finding, Report

_START_TIMEOUT = 60.0
_UNCHECKED = Preflight(Report("check", "ok"))


@dataclass(frozen=True)
class Options:
    patience: Patience = field(default_factory=Patience)
    fix: bool = True
    check: bool = True
    backend: str | None = None
    min_busbw: float | None = None
    run_dir: Path | None = None


class _Signalled(BaseException):
    """rankup was told to stop before the job had started."""

    def finding(self) -> Finding:
        return blame.describe(Casualty("signalled", socket.gethostname(), None, -self.args[0]))


class Job:
    def __init__(
        self,
        launcher: Launcher,
        options: Options,
        say: Callable[[str], None],
        publish: Callable[[Report, Path | None, bool], None],
    ) -> None:
        """`publish` gets the report, the run folder and whether to print: once, whatever the outcome."""
        self._launcher, self._options, self._publish = launcher, options, publish
        # Where a thousand tasks write to one file, the first speaks for them, as long as it can.
        self._speaks = not (launcher.shares_output and launcher.spec.node_rank)
        self._say = say if self._speaks else lambda _: None
        self._folder = RunDirectory(options.run_dir)
        self._preflight = _UNCHECKED
        self._repairs: tuple[Finding, ...] = ()
        self._published = threading.Lock()

    def run(self) -> int:
        """Returns the exit status."""
        if self._folder.problem:
            self._say(f"no logs are kept: {self._folder.problem}")
        _interrupt_on_signals()
        try:
            with self._meet() as cluster:
                try:
                    return self._run_with(cluster)
                except _Signalled as caught:
                    cluster.abort(caught.finding())
                    raise
        except ClusterError as error:
            finding, status = error.finding, 1
            self._speaks |= 0 in finding.ranks and self._launcher.spec.node_rank == 1
        except _Signalled as caught:
            finding, status = caught.finding(), 128 + caught.args[0]
        self._conclude(Report("run", "failed", (finding,)))
        return status

    def _meet(self) -> Cluster:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        allow_many_descriptors()
        cluster = assemble(self._launcher.spec, self._say, self._options.fix)
        # The preflight must see the limit that the job will have, unless the cluster itself needs more.
        if not cluster.leads or cluster.size * 4 < limit[0]:
            resource.setrlimit(resource.RLIMIT_NOFILE, limit)
        self._descriptors = limit[0]
        self._repairs = cluster.findings
        for finding in cluster.findings:
            self._say(f"repaired: {finding.summary} {finding.remedies[0].summary}")
        return cluster

    def _run_with(self, cluster: Cluster) -> int:
        options = self._options
        if options.check and not cluster.late:
            self._preflight = self._check(cluster)
        if self._preflight.report.status == "failed":
            self._conclude(Report("run", "failed"))
            return 1
        allow_many_descriptors()
        start, placement = self._settle_port(cluster)
        command = self._launcher.command(placement)
        supervisor = Supervisor(cluster, self._launcher, self._folder, options.patience, start, self._say)
        limits = {resource.RLIMIT_NOFILE: self._descriptors, **self._preflight.limits}
        supervisor.launch(command.argv, self._environment(cluster, command, start, placement), limits)
        verdict = supervisor.await_verdict()
        self._speaks |= cluster.index == 1 and not supervisor.heard_from_leader

        def announce() -> None:
            try:
                self._conclude(verdict.report, supervisor.blind_spots())
            except UsageError:
                raise
            except Exception as error:  # the job's exit status must still get out
                self._say(f"the report could not be made: {error!r}")

        return supervisor.stop(verdict, announce)

    def _check(self, cluster: Cluster) -> Preflight:
        options, launcher = self._options, self._launcher
        with _visible_gpus(launcher.gpus):
            return preflight(
                cluster,
                backend=options.backend and patching.backend_to_probe(options.backend),
                fix=options.fix,
                min_busbw=options.min_busbw,
                use_cache=True,
                probe_torch=launcher.uses_torch,
                say=self._say,
                python=launcher.python,
                can_swap=functools.cache(lambda: patching.can_swap(launcher)),
            )

    def _settle_port(self, cluster: Cluster) -> tuple[Start, Placement]:
        """The leader hands its port to the store, unless it must go on listening there."""
        checked, store_port = self._preflight, cluster.address[1]
        if cluster.leads:
            replaces = () if self._options.backend else checked.replaces
            # With no preflight to say whether our backend needs the relay, it must have one.
            one_port = checked.one_port or (
                not self._options.check and self._options.backend == "rankup" and cluster.size > 1
            )
            start = Start(one_port, checked.backend or self._options.backend, replaces)
            if (cluster.size > 1 and one_port) or self._launcher.spec.extra_nodes:
                store_port = free_port()
                cluster.route_store(store_port)
            else:
                cluster.release_port()
            cluster.send(messages.START, start, to=range(1, cluster.size))
        else:
            start = _await_start(cluster)
            if not (start.one_port or self._launcher.spec.extra_nodes):
                cluster.release_port()
        return start, Placement(cluster.index, store_port, start.one_port)

    def _environment(
        self, cluster: Cluster, command: Command, start: Start, placement: Placement
    ) -> dict[str, str]:
        env: dict[str, str | None] = {**os.environ, **command.env, **self._preflight.env}
        env["PYTHONPATH"] = patching.python_path(env.get("PYTHONPATH"))
        env[LAUNCHER_VARIABLE] = "1" if self._launcher.is_agent else None
        if settings.read().known.keys().isdisjoint(streams.NCCL_LOG_SETTINGS):
            env.update(self._folder.nccl_env())
        if start.backend:
            env[swap.BACKEND_VARIABLE] = start.backend
            env[swap.REPLACES_VARIABLE] = ",".join(start.replaces)
        if start.one_port:
            env.update(cluster.relay_env())
        if placement.store_port != (asked := self._launcher.spec.master_port):
            env[distributed.MOVED_PORT_VARIABLE] = f"{asked}:{placement.store_port}"
        return {name: value for name, value in env.items() if value is not None}

    def _conclude(self, outcome: Report, blind_spots: Collection[str] = ()) -> None:
        """Join what the rendezvous, the preflight and the watch found."""
        if not self._published.acquire(blocking=False):
            return
        checked = self._preflight.report
        # The preflight's findings include the rendezvous's.
        before = patching.without_failed_repairs(
            checked.findings or self._repairs, blind_spots, self._launcher
        )
        repairs = tuple(each for each in before if any(remedy.applied for remedy in each.remedies))
        failures = outcome.findings + tuple(each for each in before if each not in repairs)
        failed = outcome.status == "failed"
        foreseen = [each for each in checked.warnings if outcome.findings and each.cause == outcome.cause]
        if foreseen:
            # A warning that has come true is evidence, and no second finding.
            evidence = (*failures[0].evidence, *(Evidence("preflight", 0, each.summary) for each in foreseen))
            failures = (replace(failures[0], evidence=evidence), *failures[1:])
        warnings = outcome.warnings + tuple(each for each in checked.warnings if each not in foreseen)
        report = replace(
            checked,
            command="run",
            status="failed" if failed else "repaired" if repairs else "ok",
            findings=failures + repairs if failed else repairs,
            warnings=warnings + (() if failed else failures),
            facts={
                **checked.facts,
                **outcome.facts,
                **({"run folder": str(self._folder.path)} if self._folder.path else {}),
            },
            hosts=checked.hosts or outcome.hosts,
            ranks=outcome.ranks,
            stacks=outcome.stacks,
        )
        self._publish(
            records.decode(Report, secrets.scrub(records.encode(report))), self._folder.path, self._speaks
        )


@contextlib.contextmanager
def _visible_gpus(gpus: str) -> Iterator[None]:
    """The probes must see the GPUs that the launcher will give its ranks."""
    name, before = "CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES")
    if gpus:
        os.environ[name] = gpus
    try:
        yield
    finally:
        os.environ.pop(name, None)
        if before is not None:
            os.environ[name] = before


def _await_start(cluster: Cluster) -> Start:
    deadline = time.monotonic() + _START_TIMEOUT
    while time.monotonic() < deadline and not (cluster.is_gone(0) and cluster.inbox.empty()):
        with contextlib.suppress(queue.Empty, records.RecordError):
            _, kind, body = cluster.inbox.get(timeout=0.5)
            if kind == messages.START:
                return records.decode(Start, body)
    raise ClusterError(cluster.failure or cluster.blame("peer-exited", [0], "left before the job started."))


def _interrupt_on_signals() -> None:
    def interrupt(number: int, _: object) -> NoReturn:
        raise _Signalled(number)

    for number in ENDING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)
    # There is no rank yet to write a checkpoint.
    for number in USER_SIGNALS:
        signal.signal(number, lambda *_: None)
