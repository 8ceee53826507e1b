"""Node 0's preflight from start to end: which backends to check, and how much of that is needed."""

from __future__ import annotations

from dataclasses import replace

from rankup.cause_id import CauseId
from rankup.control.cluster import Cluster
from rankup.host.libnccl import Library
from rankup.host.storage import Directory
from rankup.preflight import (
    cache,
    candidates,
    cross_checks,
    health_checks,
    host_checks,
    network,
    single_rank,
    trial,
)
from rankup.preflight.backend_check import BackendCheck
from rankup.preflight.backend_result import BackendResult
from rankup.preflight.deadline import NEVER
from rankup.preflight.decision import DecisionBuilder, WeakParts
from rankup.preflight.handler import PreflightOptions
from rankup.preflight.inventory import Inventory
from rankup.preflight.messages import Backend, PreflightDecision, SurveyReply
from rankup.preflight.network import TITLES, Network
from rankup.preflight.repair import Repair
from rankup.preflight.rpc import NotCheckedError, PreflightRpc
from rankup.preflight.static_checks import StaticChecks
from rankup.probe.messages import Runtime
from rankup.report import Check, Finding

# Gloo connects every pair of ranks, which is too much to spend on a backend that the job may not use.
_MOST_RANKS_BESIDE = 256


class PreflightPlan:
    def __init__(self, cluster: Cluster, rpc: PreflightRpc, options: PreflightOptions) -> None:
        self._cluster, self._rpc = cluster, rpc
        rpc.show("surveying the hosts")
        surveys = rpc.ask("survey", SurveyReply)
        # One node's --no-fix holds for all, since a repair on some nodes is no repair.
        self._options = replace(
            options,
            fix=all(each.fix for each in surveys),
            probe_torch=all(each.probe_torch for each in surveys),
        )
        self._inventory = Inventory.of(cluster.nodes, surveys, under_rankup=not options.check_only)
        self._fingerprint = self._take_fingerprint(surveys)
        self._remembered = cache.recall(cache.Pass, self._fingerprint) if self._fingerprint else None
        self._networks: dict[Backend, Network] = {}
        self._static = StaticChecks()
        self._library_failures: list[Finding] = []
        # Why torch loads only with its own libnccl, if that is so.
        self._import_repair: tuple[Finding, Repair] | None = None
        self._deadline = NEVER
        # Why there can be no trial, if there cannot.
        self._no_trial = "" if self._options.probe_torch else "torch is left out"

    def run(self) -> PreflightDecision:
        self._load_runtimes()
        backends = self._backends()
        self._check_hosts()
        # A job whose ranks have started is past stopping.
        may_stop = backends[0] == "nccl" and not self._options.started
        if may_stop and not self._options.check_only and health_checks.must_be_reset(self._inventory):
            self._no_trial = "a GPU must be reset first"
        results = [self._check_backend(backend) for backend in backends]
        for result in results:
            if self._import_repair:
                result.problems.insert(0, self._import_repair)
                result.repairs, result.proven = (self._import_repair[1], *result.repairs), True
            if result.backend == "nccl" and result.passed and not result.swap:
                self._static.note_pass("nccl")
                if result.over_rdma and not result.repairs:
                    self._static.note_pass("rdma")
        if self._fingerprint and not self._remembered and _is_clean(results[0]):
            trials = {str(each.backend): _as_passed(each) for each in results if _is_clean(each)}
            cache.remember(
                self._fingerprint, cache.Pass(tuple(each.runtime for each in self._inventory.members), trials)
            )
        weak = WeakParts()
        if self._options.check_only:
            weak = self._find_weak_parts(results[0])
        else:
            self._check_health()
        fatal = []
        if may_stop:
            fatal = health_checks.must_be_reset(self._inventory)
            # CUDA may number the GPUs without a lost one, and the job then runs on the others.
            fatal += [] if results[0].passed else health_checks.lost(self._inventory)
        builder = DecisionBuilder(self._inventory, self._options, self._static, results, weak)
        return builder.build(self._cluster.findings, fatal)

    def _check_health(self) -> None:
        self._static.check_hosts(self._inventory, health_checks.EVERY_JOB)
        if self._may_use_nccl():
            of_gpus = health_checks.of_gpu_job(self._inventory, thorough=self._options.check_only)
            self._static.check_hosts(self._inventory, of_gpus)

    def _find_weak_parts(self, main: BackendResult) -> WeakParts:
        from rankup.preflight import timing, weak_parts  # a job that is waiting needs neither

        timings = timing.Timings(problem="it needs an all-reduce that passes as it is")
        if _is_clean(main):
            timings = timing.measure(self._rpc, self._inventory, main.backend)
        # The file systems have had all this time to answer.
        directories = self._rpc.ask("directories", tuple[Directory, ...])
        self._inventory = self._inventory.with_health(directories, timings.under_load)
        self._check_health()
        return weak_parts.find(self._inventory, timings, self._static)

    def _take_fingerprint(self, surveys: list[SurveyReply]) -> str:
        options = self._options
        if not (options.use_cache and options.probe_torch and all(each.software for each in surveys)):
            return ""
        nodes = []
        for member, each in zip(self._inventory.members, surveys, strict=True):
            shm = each.survey.shm
            # Free space changes all the time. Whether there is plenty does not.
            steady = replace(
                each.survey, shm=shm and replace(shm, free=min(shm.free, shm.size // 2, 1 << 30))
            )
            nodes.append([steady, each.software, len(member.ranks)])
        return cache.digest([options.backend, nodes])

    def _load_runtimes(self) -> None:
        if self._remembered:
            self._inventory = self._inventory.with_runtimes(self._remembered.runtimes)
        elif self._options.probe_torch:
            try:
                self._rpc.tell("import")
                if "gloo" in self._backends():
                    self._network("gloo")  # while torch imports; NCCL's choice depends on its release
                self._rpc.show("importing torch")
                self._import_torch()
            except NotCheckedError as why:
                self._no_trial = str(why)
                self._repair_import(why)
        if self._no_trial and self._may_use_nccl():
            self._inventory, checks, failures = single_rank.check(self._rpc, self._inventory)
            self._static.checks += checks
            self._library_failures += failures

    def _import_torch(self) -> None:
        self._inventory = self._inventory.with_runtimes(self._rpc.ask("runtime", Runtime))
        self._find_bundled_nccl()

    def _find_bundled_nccl(self) -> None:
        self._inventory = self._inventory.with_bundled_nccl(self._rpc.ask("bundled_nccl", Library))

    def _repair_import(self, why: NotCheckedError) -> None:
        """torch may merely be absent. If the wrong libnccl keeps it from loading, that is a finding."""
        found = trial.read_logs({"probe": [str(why)]})
        if found and found.cause in (CauseId.LIBRARY_MISMATCH, CauseId.DRIVER_MISMATCH):
            at_fault = [self._inventory.members[why.node]] if why.node is not None else []
            summary = f"torch cannot be imported. {found.summary}"
            finding = self._inventory.finding(
                found.cause, found.confidence, summary, at_fault, found.evidence
            )
            try:
                self._find_bundled_nccl()
                repair = candidates.bundled_nccl(self._inventory)
                self._rpc.tell("use_bundled_nccl")
                self._import_torch()
            except NotCheckedError:
                self._library_failures.append(finding)
            else:
                self._no_trial, self._import_repair = "", (finding, repair)

    def _may_use_nccl(self) -> bool:
        if self._options.backend is not None:
            return self._options.backend == "nccl"
        members = self._inventory.members
        # A driver that NVML cannot use is worth a look too, unlike GPUs that the user has hidden.
        has_gpus = any(
            each.survey.visible_gpus or (each.survey.nvml and each.survey.nvml.error) for each in members
        )
        return has_gpus and not any(each.runtime.torch and not each.runtime.nccl for each in members)

    def _backends(self) -> list[Backend]:
        """Those that the script may use, the likeliest first."""
        asked = self._options.backend
        if asked is not None:
            return [next((backend for backend in TITLES if backend == asked), "other")]
        if not self._options.probe_torch:
            # Without GPUs either, all that is left to test is the way between the nodes.
            return ["nccl" if self._may_use_nccl() else "other"]
        # Most NCCL jobs open a Gloo group as well. More ranks than GPUs are a sign of a job for the CPU.
        fits = all(each.has_enough_gpus or not each.knows_its_gpus for each in self._inventory.members)
        return ["nccl", "gloo"] if self._may_use_nccl() and (fits or self._options.check_only) else ["gloo"]

    def _check_hosts(self) -> None:
        inventory, static, cluster = self._inventory, self._static, self._cluster
        if cluster.address[1]:
            taken = " ".join(finding.summary for finding in cluster.findings)
            static.checks.append(
                Check("master port", "failed" if taken else "ok", taken or f"{cluster.address[1]} is free")
            )
        static.check_hosts(inventory, host_checks.EVERY_JOB)
        static.check_job(inventory, cross_checks.EVERY_JOB)
        if self._options.probe_torch:
            static.check_job(inventory, cross_checks.TORCH_JOB)
        if self._may_use_nccl():
            static.check_hosts(inventory, host_checks.NCCL_JOB)
            static.check_job(inventory, cross_checks.NCCL_JOB)

    def _network(self, backend: Backend) -> Network:
        if backend not in self._networks:
            found = self._networks[backend] = network.inspect(self._rpc, self._inventory, backend)
            if found.findings and backend == "nccl":
                # What follows may take a while.
                self._rpc.say(f"found {found.findings[0].cause}: {found.findings[0].summary}")
        return self._networks[backend]

    def _check_backend(self, backend: Backend) -> BackendResult:
        found = self._network(backend)
        check = BackendCheck(
            self._rpc, self._inventory, backend, found, self._static, self._options, self._deadline
        )
        result = self._conclude(check, backend, found)
        self._deadline = check.deadline
        return result

    def _conclude(self, check: BackendCheck, backend: Backend, found: Network) -> BackendResult:
        if self._no_trial:
            result = check.without_trial(self._no_trial)
            if backend == self._backends()[0]:
                result.problems += [(finding, None) for finding in self._library_failures]
            return result
        if backend == "other":
            return check.without_trial(f"there is no probe for {self._options.backend}")
        if (
            backend == "gloo"
            and self._backends()[0] != "gloo"
            and self._inventory.world_size > _MOST_RANKS_BESIDE
        ):
            return check.without_trial("the job is too large to try a second backend")
        if self._remembered and backend in self._remembered.trials and not found.findings:
            earlier = self._remembered.trials[backend]
            checks = [replace(each, detail=f"{each.detail} (from an earlier run)") for each in earlier.checks]
            passed = trial.TrialOutcome("done", measurement=earlier.measurement)
            return BackendResult(
                backend,
                found,
                warnings=list(earlier.warnings),
                checks=checks,
                passed=passed,
                over_rdma=earlier.over_rdma,
            )
        if self._remembered:
            try:
                self._import_torch()  # a slow import must not count as a hang
            except NotCheckedError as why:
                return check.without_trial(str(why))
        # A remembered repair does not say whose fault it makes up for.
        if not self._fingerprint or found.findings or self._options.replaceable:
            return check.with_trial(cache.LastRepair())
        key = cache.digest([self._fingerprint, backend])
        last = cache.recall(cache.LastRepair, key) or cache.LastRepair()
        result = check.with_trial(last)
        # An entry that is not renewed expires, and the whole search is made again.
        if result.as_last_repair() != last:
            cache.remember(key, result.as_last_repair())
        return result


def _is_clean(result: BackendResult) -> bool:
    return result.passed is not None and not result.problems and not result.network.findings


def _as_passed(result: BackendResult) -> cache.PassedTrial:
    return cache.PassedTrial(
        tuple(result.checks), tuple(result.warnings), result.measurement, result.over_rdma
    )
