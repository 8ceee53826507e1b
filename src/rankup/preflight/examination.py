"""Whether one backend works on the job's nodes, and the cheapest way to make it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from rankup.preflight import candidates, host_checks, network
from rankup.preflight.candidates import Repair
from rankup.preflight.changes import Changes
from rankup.preflight.crew import Crew, NotCheckedError
from rankup.preflight.job import Job, in_units, names
from rankup.preflight.network import TITLES, Network
from rankup.preflight.orders import Backend
from rankup.preflight.review import Review
from rankup.preflight.search import Repairs, Search
from rankup.preflight.trial import Outcome, Trials
from rankup.report import Check, Finding

# How long to wait for a hang that the network test has foretold. Linux may find its own way around an MTU
# black hole, if it is set to, after a few lost packets.
_FORETOLD_PATIENCE: dict[Backend, float] = {"gloo": 3.0, "nccl": 20.0, "rankup": 30.0}
_MTU_PATIENCE = 10.0
_HAS_DIAGNOSTICS = (2, 31)
# No setting mends these, and another backend would meet them too.
_BEYOND_REPAIR = ("gpu-oom", "gpu-fault", "invalid-device")


@dataclass
class Result:
    """`problems` are why the backend fails as it is, each with the repair that cures it, if one does.

    `swap` means that only our backend passes. `proven` means that the job cannot work without a repair.
    """

    backend: Backend
    network: Network
    problems: list[tuple[Finding, Repair | None]] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    repairs: Repairs = ()
    swap: bool = False
    proven: bool = False
    passed: Outcome | None = None
    failed: Outcome | None = None

    @property
    def curable(self) -> bool:
        return bool(self.repairs or self.swap)


class Examination:
    def __init__(self, crew: Crew, job: Job, backend: Backend, found: Network, review: Review) -> None:
        self._crew, self._job, self._backend, self._review = crew, job, backend, review
        self._title = TITLES[backend]
        self._result = Result(backend, found)
        has_gpus = all(member.survey.visible_gpus and member.runtime.cuda for member in job.members)
        self._trials = Trials(crew, job, on_gpus=backend == "nccl" or (backend == "rankup" and has_gpus))

    def without_trial(self, why: str) -> Result:
        """Go by the network test alone. It proves a detour, but not that the job needs one."""
        result = self._result = Result(self._backend, self._result.network)
        result.checks.append(Check(f"all-reduce on {self._title}", "not checked", why))
        result.repairs = self._detour()
        result.problems = [(finding, next(iter(result.repairs), None)) for finding in result.network.findings]
        return result

    def with_trial(self) -> Result:
        try:
            self._examine()
        except NotCheckedError as why:
            return self.without_trial(str(why))
        return self._result

    def _examine(self) -> None:
        result = self._result
        if self._backend == "nccl" and (
            lacking := [each for each in self._job.members if not each.runtime.nccl]
        ):
            summary = f"On {names(lacking)}, torch {lacking[0].runtime.torch} was built without NCCL."
            finding = self._job.finding("launch-config", "certain", summary, lacking, variant="no-backend")
            result.checks.append(Check("all-reduce on NCCL", "failed", "torch has no NCCL", finding.hosts))
            result.problems, result.proven = [(finding, None)], True
            return None
        first = self._first_trial()
        if first.passed:
            return self._pass(first)
        starved = any(host_checks.short_of_descriptors(member, self._job) for member in self._job.members)
        if first.stage == "store" and not starved:
            raise NotCheckedError(f"the probe cannot reach its own store ({first.error or 'it hangs'})")
        if not result.network.findings:
            self._crew.say(f"{self._title} {first}; looking for a repair")
            first = self._gather_evidence(first)
        result.failed = first
        result.checks.append(Check(f"all-reduce on {self._title}", "failed", f"it {first}"))
        result.proven = bool(result.network.findings or not first.hung)

        beyond_repair = first.stage == "device" or (first.found and first.found.cause in _BEYOND_REPAIR)
        if not beyond_repair and (self._search(first) or self._try_our_backend()):
            return None
        result.problems = [
            (finding, None) for finding in result.network.findings or [self._explain(first, None)]
        ]
        return None

    def _first_trial(self) -> Outcome:
        found = self._result.network
        if found.severed and self._backend != "rankup":
            return Outcome("init", hung=True)
        return self._attempt(())

    def _attempt(self, repairs: Repairs) -> Outcome:
        found = self._result.network
        self._crew.show(" ".join(repair.summary for repair in repairs) or f"all-reduce on {self._title}")
        changes = candidates.combine(self._job, repairs)
        if not found.findings or (found.detour and repairs):
            return self._trials.run(self._backend, changes)
        stalls = any(finding.cause == "mtu-blackhole" for finding in found.findings)
        patience = max(_FORETOLD_PATIENCE[self._backend], _MTU_PATIENCE * stalls)
        return self._trials.run(self._backend, changes, patience=patience, relay=self._backend == "rankup")

    def _gather_evidence(self, failure: Outcome) -> Outcome:
        result, job = self._result, self._job
        if result.network.sampled and not failure.found:
            # One bad link can hide from the sample. Now that something is wrong, every pair is worth a call.
            result.network = network.inspect(self._crew, job, self._backend, exhaustive=True)
        if (
            self._backend == "nccl"
            and job.members[0].nccl_release >= _HAS_DIAGNOSTICS
            and failure.stage == "all-reduce"
        ):
            own = self._trials.run("nccl", candidates.combine(job, []), diagnose=True)
            lines = tuple(line for line in own.evidence if "NCCL DIAG" in line.text)
            failure = replace(failure, evidence=lines + failure.evidence, leads=own.leads + failure.leads)
        return failure

    def _search(self, first: Outcome) -> bool:
        result = self._result
        found = result.network
        if found.findings and not found.detour:
            return False  # no setting opens a firewall
        search = Search(candidates.for_backend(self._job, self._backend, bool(found.detour)), self._attempt)
        if found.findings or first.found:
            search.know((), first)  # otherwise the search makes sure that the failure repeats
        suspects = {each.finding.cause for each in self._review.suspicions}
        given = self._detour()
        repairs = search.find(first, given, suspects)
        if repairs is None and search.outcome(()).passed:
            repairs = ()
        if search.trials > 1:
            result.checks.append(
                Check(
                    f"search for {self._title}",
                    "failed" if repairs is None else "ok",
                    f"{search.trials} sets of settings tried",
                )
            )
        if repairs is None:
            return False
        if not repairs:
            result.checks, result.failed, result.proven = [], None, False
            self._pass(search.outcome(()), f"; an earlier trial {first}")
            return True
        result.repairs, result.passed, result.proven = repairs, search.outcome(repairs), True
        for repair in repairs:
            if repair in given:
                result.problems += [(finding, repair) for finding in found.findings]
            else:
                without = tuple(each for each in repairs if each is not repair)
                result.problems.append(
                    (self._explain(search.outcome(without) if without else first, repair), repair)
                )
        self._note_bandwidth(f"{self._title} with the repair")
        return True

    def _try_our_backend(self) -> bool:
        result, job = self._result, self._job
        if self._backend == "rankup":
            return False
        self._crew.show("all-reduce on rankup's backend")
        raised = tuple(candidates.raise_limits(job, "rankup"))
        outcome = self._trials.run("rankup", candidates.combine(job, raised), relay=True)
        if not outcome.passed:
            result.checks.append(
                Check("all-reduce on rankup", "failed", f"it {outcome}. {outcome.error}".strip())
            )
            return False
        result.swap, result.passed, result.proven = True, outcome, True
        assert result.failed
        result.problems = [
            (each, None) for each in result.network.findings or [self._explain(result.failed, None)]
        ]
        self._note_bandwidth("rankup")
        return True

    def _pass(self, outcome: Outcome, remark: str = "") -> None:
        result, job = self._result, self._job
        result.passed = outcome
        result.warnings += result.network.findings
        self._note_bandwidth(self._title, remark)
        has_rdma = all(any(port.active for port in each.survey.rdma_ports) for each in job.members)
        if has_rdma and job.spans_hosts and any(link.transport == "NET/Socket" for link in outcome.links):
            summary = "NCCL uses TCP between the hosts, although each has an active RDMA port."
            result.warnings.append(job.finding("slow-transport", "certain", summary, backend="nccl"))

    def _note_bandwidth(self, on: str, remark: str = "") -> None:
        measured = self._result.passed.measurement if self._result.passed else None
        speed = f", {measured.busbw:.3g} GB/s bus bandwidth at {in_units(measured.size)}" if measured else ""
        self._result.checks.append(Check(f"all-reduce on {on}", "ok", f"values correct{speed}{remark}"))

    def _detour(self) -> Repairs:
        detour = self._result.network.detour
        return (candidates.pin_interface(self._job, self._backend, detour),) if detour else ()

    def _explain(self, failure: Outcome, cure: Repair | None) -> Finding:
        """Name the cause by the logs; else by what cured it; else admit to not knowing."""
        job, summary = self._job, f"{self._title} {failure}."
        if failure.found and (cure is None or failure.found.cause in cure.causes):
            cause, sure = failure.found.cause, failure.found.confidence == "certain" or cure is not None
        elif cure:
            hinted = [each for each in cure.causes if each in failure.leads or self._review.about(each)]
            cause, sure = (hinted or cure.causes)[0], False
        else:
            cause, sure = self._suspect(failure), False
        suspicions = self._review.about(cause)
        evidence = failure.evidence
        if failure.found and failure.found.cause == cause:
            summary += f" {failure.found.summary}"
            evidence = tuple(replace(line, line=0) for line in failure.found.evidence) or evidence
        if cause == "insufficient-evidence":
            summary += f" The log does not say why. {self._try_alone(failure)}".rstrip()
        blamed = {host for each in suspicions for host in each.hosts}
        members = [member for member in job.members if member.name in blamed]
        members = members or [
            member for member in job.members if any(rank in member.ranks for rank in failure.ranks)
        ]
        finding = job.finding(
            cause,
            "certain" if sure else "possible" if cause == "insufficient-evidence" else "likely",
            " ".join([summary, *(each.summary for each in suspicions)]),
            members,
            evidence,
            backend=self._backend,
            variant=cure.variant if cure else "",
        )
        remedies = suspicions[0].remedies if suspicions and not (cure and cure.variant) else finding.remedies
        return replace(finding, ranks=finding.ranks if blamed else failure.ranks, remedies=remedies)

    def _suspect(self, failure: Outcome) -> str:
        """Only a warning that fits the stage at which the trial failed may stand in for a diagnosis."""
        fitting = {
            "store": ("fd-limit",),
            "device": ("invalid-device", "driver-mismatch", "gpu-fault", "fabric-manager"),
            "init": ("fd-limit", "library-mismatch", "driver-mismatch", "fabric-manager"),
        }.get(failure.stage, ())
        warned = {each.finding.cause for each in self._review.suspicions if not each.hint}
        return next((cause for cause in fitting if cause in warned), "insufficient-evidence")

    def _try_alone(self, failure: Outcome) -> str:
        if self._job.world_size < 2 or failure.stage == "device":
            return ""
        alone = self._trials.run(self._backend, [Changes()] * len(self._job.members), alone=True)
        if alone.passed:
            return "Each rank works alone, so the fault lies between them."
        where = names({each.name: each for each in map(self._job.member_of, alone.ranks)}.values())
        on = f" on {where}" if where else ""
        return f"It fails even with one rank{on}, which rules out the network and P2P."
