"""A job whose trials end as a function says, on a clock of its own. All of node 0's side is the real one."""

import contextlib
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest import mock

from rankup.host.gpus import Gpu, Gpus
from rankup.host.libnccl import Library
from rankup.host.limits import SharedMemory
from rankup.host.rdma import Gid, Port
from rankup.host.settings import CommSettings, Setting
from rankup.host.survey import Survey
from rankup.preflight import deadline, trial
from rankup.preflight.backend_check import BackendCheck
from rankup.preflight.cache import LastRepair
from rankup.preflight.decision import DecisionBuilder
from rankup.preflight.handler import PreflightOptions
from rankup.preflight.inventory import Inventory, SurveyedNode
from rankup.preflight.messages import RankResult
from rankup.preflight.network import Network
from rankup.preflight.static_checks import StaticChecks
from rankup.probe.messages import ProbeProgress, Runtime
from rankup.report import Finding, Link

MIB = 1 << 20
POLL = 2.0
OPTIONS = PreflightOptions(
    backend="nccl", fix=True, min_busbw=None, use_cache=False, probe_torch=True, python=""
)


@dataclass(frozen=True)
class Failure:
    """A hang, unless it has an `error`. `cause` is what its log would show, of the `ranks`."""

    error: str = ""
    cause: str = ""
    stage: str = "collective"
    operation: str = "all-reduce"
    ranks: tuple = ()
    transport: str = ""


HANGS, FAILS = Failure(), Failure("error 2", stage="init")
STATUS_12 = Failure("status 12", "ib-link-error")


def inventory(hosts=1, gpus=4, link="PIX", nccl="2.27.7", torch="2.9.0", cards=0, env=(), domain=""):
    devices = tuple(
        Gpu(f"GPU-{n}", distances=tuple("" if n == m else link for m in range(gpus)), nvlink_domain=domain)
        for n in range(gpus)
    )
    survey = Survey(
        nvml=Gpus("570", 12080, devices),
        visible_gpus=tuple(gpu.uuid for gpu in devices),
        shm=SharedMemory(64 * MIB, 64 * MIB),
        config=CommSettings({name: Setting(value) for name, value in dict(env).items()}),
        rdma_ports=tuple(Port(f"mlx5_{n}", 1, True, "Ethernet", (Gid(3, True, True),)) for n in range(cards)),
    )
    runtime = Runtime(torch=torch, cuda="12.8", nccl=Library(version=nccl))
    return Inventory(
        tuple(
            SurveyedNode(
                n,
                f"node{n}",
                range(gpus * n, gpus * (n + 1)),
                replace(survey, network_id=str(n), hostname=f"node{n}"),
                runtime=runtime,
            )
            for n in range(hosts)
        )
    )


def with_survey(job, node, **changes):
    members = list(job.members)
    members[node] = replace(members[node], survey=replace(members[node].survey, **changes))
    return replace(job, members=tuple(members))


class Job:
    """`fault(run)` gives a Failure or None, for a trial. `run.env` has the changes of each node in it."""

    def __init__(self, machines, fault, seconds=POLL):
        self.machines, self._fault, self._seconds = machines, fault, seconds
        self.now, self.runs, self._number = 0.0, [], -1

    def check(self, last=None, network=None, **options):
        clock = SimpleNamespace(monotonic=lambda: self.now, sleep=self._sleep)
        options, static = replace(OPTIONS, **options), StaticChecks()
        with contextlib.ExitStack() as patches:
            for module in (trial, deadline):
                patches.enter_context(mock.patch.object(module, "time", clock))
            patches.enter_context(mock.patch.object(trial, "read_logs", self._read_logs))
            check = BackendCheck(self, self.machines, "nccl", network or Network(), static, options)
            self.result = check.with_trial(last or LastRepair())
        self.searched_for = self.now - check.deadline.began if self.result.failed else 0
        self.decision = DecisionBuilder(self.machines, options, static, [self.result]).build(())
        self.report = self.decision.report
        self.changes = [dict(each.env) for each in self.decision.changes]
        return self

    def say(self, text):
        pass

    show = say

    def tell(self, step, parts):
        self._began, self._outcomes, worlds = self.now, {}, {}
        self._number += 1
        for node, part in enumerate(parts):
            if part.world != ():
                worlds.setdefault(node if part.alone else part.world, []).append(node)
        for nodes in worlds.values():
            run = SimpleNamespace(
                number=self._number,
                began=self.now,
                backend=parts[0].backend,
                alone=parts[0].alone,
                env={node: dict(parts[node].changes.env) for node in nodes},
                bundled=any(parts[node].changes.bundled_nccl for node in nodes),
            )
            run.failure = None if parts[0].diagnose else self._fault(run)
            self.runs += [] if parts[0].diagnose else [run]
            self._outcomes |= dict.fromkeys(nodes, run)

    def ask(self, step, kind, parts=()):
        nodes = range(len(self.machines.members))
        if step == "poll":
            self.now += POLL
            return [self._progress(node) for node in nodes]
        return [self._results(node) for node in nodes] if step == "stop" else [True]

    def _progress(self, node):
        if node not in self._outcomes:
            return ProbeProgress("done")
        if self.now - self._began < self._seconds:
            return ProbeProgress("init", activity=int(self.now))
        failure = self._outcomes[node].failure
        return ProbeProgress(failure.stage, failed=bool(failure.error)) if failure else ProbeProgress("done")

    def _results(self, node):
        if not (run := self._outcomes.get(node)):
            return []
        members, failure = self.machines.members, run.failure
        links = ()
        if run.backend == "nccl" and len(run.env) > 1:
            on_rdma = members[node].survey.rdma_ports and "NCCL_IB_DISABLE" not in run.env[node]
            transport = (failure and failure.transport) or ("NET/IB" if on_rdma else "NET/Socket")
            links = (Link(members[node].ranks[0], members[node - 1].ranks[0], transport),)
        if not failure:
            return [
                RankResult(rank, "done", size=MIB, seconds=1e-3, links=links) for rank in members[node].ranks
            ]
        self._last_failure = failure
        return [
            RankResult(
                rank,
                failure.stage,
                failure.error if rank in failure.ranks or not failure.ranks else "",
                failure.operation,
                links=links,
            )
            for rank in members[node].ranks
        ]

    def _read_logs(self, logs):
        failure = self._last_failure
        return Finding(failure.cause, "certain", "", failure.ranks[-1:]) if failure.cause else None

    def _sleep(self, seconds):
        self.now += seconds


def needs(variable, failure=HANGS, on=None):
    """NCCL fails unless the variable is changed on the nodes `on`, or by default on all."""

    def fault(run):
        unrepaired = [
            node for node, env in run.env.items() if variable not in env and (on is None or node in on)
        ]
        return failure if unrepaired and run.backend == "nccl" and not run.alone else None

    return fault


def dead_cards(dead):
    """`dead` has pairs of a node and a port, which is active and loses its traffic."""

    def fault(run):
        if run.backend != "nccl" or run.alone or all("NCCL_IB_DISABLE" in env for env in run.env.values()):
            return None
        used = (port in run.env[node].get("NCCL_IB_HCA", port) for node, port in dead if node in run.env)
        return STATUS_12 if any(used) else None

    return fault


def always(failure):
    return lambda run: failure if run.backend == "nccl" else None
