"""Whether one backend works on the job's nodes, and the cheapest way to make it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from rankup.phrases import bandwidth, byte_size
from rankup.preflight import cache, candidates, network, remedies, trial_cause
from rankup.preflight.candidates import Repair
from rankup.preflight.inventory import Inventory, names
from rankup.preflight.messages import Backend
from rankup.preflight.network import TITLES, Network
from rankup.preflight.rpc import NotCheckedError, PreflightRpc
from rankup.preflight.search import Repairs, Search
from rankup.preflight.static_checks import StaticChecks
from rankup.preflight.trial import TrialOutcome, Trials
from rankup.report import Check, Finding, Measurement

# How long to wait for a hang that the network test has foretold.
_FORETOLD_PATIENCE: dict[Backend, float] = {"gloo": 3.0, "nccl": 15.0, "rankup": 30.0}
# Linux finds its own way around an MTU black hole, where it is set to, after a few lost packets.
_MTU_PATIENCE = 10.0
_HAS_DIAGNOSTICS = (2, 31)
# No setting fixes these, and another backend would meet them too.
_BEYOND_REPAIR = ("gpu-oom", "gpu-fault", "invalid-device")
# What torch's store needs beside one descriptor for each rank.
_STORE_DESCRIPTORS = 32


@dataclass
class BackendResult:
    """`problems` are why the backend fails as it is, each with the repair that cures it, if one does.

    `swap` means that only our backend passes. `proven` means that the backend cannot work without a repair.
    """

    backend: Backend
    network: Network
    problems: list[tuple[Finding, Repair | None]] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    repairs: Repairs = ()
    swap: bool = False
    proven: bool = False
    passed: TrialOutcome | None = None
    failed: TrialOutcome | None = None

    @property
    def curable(self) -> bool:
        return self.swap or all(repair for _, repair in self.problems)

    @property
    def measurement(self) -> Measurement | None:
        return self.passed.measurement if self.passed else None

    def as_last_repair(self) -> cache.LastRepair:
        return cache.LastRepair(tuple(cache.digest(each.changes) for each in self.repairs), self.swap)


class BackendCheck:
    def __init__(
        self,
        rpc: PreflightRpc,
        inventory: Inventory,
        backend: Backend,
        found: Network,
        static: StaticChecks,
        *,
        warm: bool = False,
    ) -> None:
        self._rpc, self._inventory, self._backend, self._static = rpc, inventory, backend, static
        self._title = TITLES[backend]
        self._result = BackendResult(backend, found)
        self._useless: set[str] = set()
        has_gpus = all(
            each.survey.visible_gpus and (each.runtime.cuda or each.runtime.nccl)
            for each in inventory.members
        )
        on_gpus = backend == "nccl" or (backend == "rankup" and has_gpus)
        self._trials = Trials(rpc, inventory, on_gpus=on_gpus, warm=warm)

    def without_trial(self, why: str) -> BackendResult:
        """Go by the network test alone. It proves a detour, but not that the job needs one."""
        found, detour = self._result.network, self._detour()
        return BackendResult(
            self._backend,
            found,
            problems=[(finding, detour[0] if detour else None) for finding in found.findings],
            checks=[Check(f"all-reduce on {self._title}", "not checked", why)],
            repairs=detour,
        )

    def with_trial(self, last: cache.LastRepair) -> BackendResult:
        """`last` is what cured this backend on these nodes before."""
        lacking = [member for member in self._inventory.members if not member.runtime.nccl]
        if self._backend == "nccl" and lacking:
            summary = f"On {names(lacking)}, torch {lacking[0].runtime.torch} was built without NCCL."
            finding = self._inventory.finding(
                "launch-config", "certain", summary, lacking, variant="no-backend"
            )
            check = Check("all-reduce on NCCL", "failed", "torch has no NCCL", finding.hosts)
            return BackendResult("nccl", self._result.network, [(finding, None)], checks=[check], proven=True)
        try:
            search = Search((), self._attempt)
            known = _find_again(last, self._candidates())
            # Once a trial has passed, the one that shows the repair to be needed still has a short deadline.
            holds = bool(known) and search.outcome(known).passed
            first = self._first_trial()
            if first.passed:
                self._accept(first)
            elif holds:
                self._result.failed = first
                self._adopt(known, search, first)
            else:
                self._look_for_repair(first, swap_first=last.swap)
        except NotCheckedError as why:
            return self._cut_short(str(why))
        return self._result

    def _cut_short(self, why: str) -> BackendResult:
        """A hang can wedge a GPU, and the probe with it. The failure that was seen is still worth telling."""
        result = self._result
        if result.failed is None:
            return self.without_trial(why)
        findings = result.network.findings or (self._explain(result.failed, None),)
        checks = [*result.checks, Check(f"repairs for {self._title}", "not checked", why)]
        problems: list[tuple[Finding, Repair | None]] = [(finding, None) for finding in findings]
        return BackendResult(self._backend, result.network, problems, checks=checks, failed=result.failed)

    def _first_trial(self) -> TrialOutcome:
        result, name = self._result, f"all-reduce on {self._title}"
        if self._backend == "gloo" and result.network.severed:
            # Gloo joins every pair of ranks, so a trial could only wait for its deadline.
            result.checks.append(Check(name, "not checked", "it needs the connections that fail"))
            return TrialOutcome("init", hung=True)
        first = self._attempt(())
        least = min(member.survey.nofile.soft for member in self._inventory.members)
        if first.stage == "store" and least >= _STORE_DESCRIPTORS + self._inventory.world_size:
            raise NotCheckedError(f"the probe cannot reach its own store ({first.error or 'it hangs'})")
        if not first.passed:
            result.checks.append(Check(name, "failed", f"it {first}"))
        return first

    def _attempt(self, repairs: Repairs) -> TrialOutcome:
        found = self._result.network
        self._rpc.show(" ".join(repair.summary for repair in repairs) or f"all-reduce on {self._title}")
        changes = candidates.combine(self._inventory, repairs)
        if not found.findings or (found.detour and repairs):
            return self._trials.run(self._backend, changes)
        stalls = any(finding.cause == "mtu-blackhole" for finding in found.findings)
        patience = _FORETOLD_PATIENCE[self._backend]
        if stalls:
            patience = max(patience, _MTU_PATIENCE)
        return self._trials.run(self._backend, changes, patience=patience, relay=self._backend == "rankup")

    def _accept(self, outcome: TrialOutcome, remark: str = "") -> None:
        result, inventory = self._result, self._inventory
        result.warnings += result.network.findings
        self._record_pass(outcome, self._title, remark)
        has_rdma = all(any(port.active for port in each.survey.rdma_ports) for each in inventory.members)
        if (
            has_rdma
            and inventory.spans_hosts
            and any(link.transport == "NET/Socket" for link in outcome.links)
        ):
            summary = "NCCL uses TCP between the hosts, although each has an active RDMA port."
            result.warnings.append(inventory.finding("slow-transport", "certain", summary, backend="nccl"))

    def _look_for_repair(self, first: TrialOutcome, *, swap_first: bool) -> None:
        result = self._result
        result.failed = first
        hopeless = first.stage == "device" or (first.found and first.found.cause in _BEYOND_REPAIR)
        if swap_first and not hopeless and self._has_evidence(first) and self._swap():
            result.proven, result.problems = True, [(self._explain_uncured(first), None)]
            return
        if not (hopeless or result.network.findings):
            self._rpc.say(f"{self._title} {first}; looking for a repair")
            first = result.failed = self._with_more_evidence(first)
        if not hopeless and self._search(first):
            return
        result.proven = bool(result.network.findings or not first.hung)
        if not hopeless and self._has_evidence(first):
            result.proven |= self._swap()
        findings = result.network.findings or (self._explain_uncured(first),)
        if not (hopeless or self._has_evidence(first)):
            findings = tuple(map(self._offer_our_backend, findings))
        result.problems = [(finding, None) for finding in findings]

    def _has_evidence(self, failure: TrialOutcome) -> bool:
        """A silent hang may be only a very slow start, or one that the script's own settings avoid."""
        return bool(self._result.network.findings or failure.found or not failure.hung)

    def _with_more_evidence(self, failure: TrialOutcome) -> TrialOutcome:
        result, inventory = self._result, self._inventory
        if result.network.sampled and not failure.found:
            # One bad link can hide from the sample. Now that something is wrong, every pair is worth a call.
            result.network = network.inspect(self._rpc, inventory, self._backend, exhaustive=True)
        has_diagnostics = self._backend == "nccl" and inventory.members[0].nccl_release >= _HAS_DIAGNOSTICS
        if not (has_diagnostics and failure.stage == "collective"):
            return failure
        own = self._trials.run("nccl", candidates.combine(inventory, ()), diagnose=True)
        lines = tuple(line for line in own.evidence if "NCCL DIAG" in line.text)
        return replace(failure, evidence=lines + failure.evidence, leads=own.leads + failure.leads)

    def _search(self, first: TrialOutcome) -> bool:
        result, found, given = self._result, self._result.network, self._detour()
        if found.findings and not given:
            return False  # no setting opens a firewall
        options = self._candidates()
        search = Search(options, self._attempt)
        if found.findings or first.found:
            search.know((), first)  # otherwise the search makes sure that the failure repeats
        repairs = search.find(first, given, {each.finding.cause for each in self._static.suspicions})
        if repairs is None:
            if options:
                result.checks.append(
                    Check(f"settings for {self._title}", "failed", f"none helps; tried {len(options)}")
                )
            self._useless = {
                name for each in candidates.combine(self._inventory, options) for name in each.env
            }
            return False
        if not repairs:
            result.checks, result.failed = [], None
            self._accept(search.outcome(()), f"; an earlier trial {first}")
            return True
        self._adopt(repairs, search, first, given)
        return True

    def _adopt(self, repairs: Repairs, search: Search, first: TrialOutcome, given: Repairs = ()) -> None:
        result, found = self._result, self._result.network
        result.repairs, result.proven = repairs, True
        for repair in repairs:
            rest = tuple(each for each in repairs if each is not repair)
            without = search.outcome(rest) if rest else first
            findings = found.findings if repair in given else (self._explain(without, repair),)
            result.problems += [(finding, repair) for finding in findings]
        self._record_pass(search.outcome(repairs), f"{self._title} with the repair")

    def _swap(self) -> bool:
        if outcome := self._try_our_backend():
            self._record_pass(outcome, "rankup")
            self._result.swap = True
        return self._result.swap

    def _offer_our_backend(self, finding: Finding) -> Finding:
        if not (outcome := self._try_our_backend()):
            return finding
        offer = remedies.for_swap(self._inventory, self._title, outcome.measurement, applied=False)
        return replace(finding, remedies=(*finding.remedies, offer))

    def _try_our_backend(self) -> TrialOutcome | None:
        if self._backend == "rankup":
            return None
        self._rpc.show("all-reduce on rankup's backend")
        raised = candidates.combine(self._inventory, candidates.raise_limits(self._inventory, "rankup"))
        outcome = self._trials.run("rankup", raised, relay=True)
        if not outcome.passed:
            detail = f"it {outcome}: {outcome.error}" if outcome.error else f"it {outcome}"
        elif all(self._rpc.ask("can_swap", bool)):
            return outcome
        else:
            detail = "it passes, but rankup cannot replace the script's backend in the job's interpreter"
        self._result.checks.append(Check("all-reduce on rankup", "failed", detail))
        return None

    def _record_pass(self, outcome: TrialOutcome, on: str, remark: str = "") -> None:
        self._result.passed, measured = outcome, outcome.measurement
        speed = (
            f", {bandwidth(measured.busbw)} bus bandwidth at {byte_size(measured.size)}" if measured else ""
        )
        self._result.checks.append(Check(f"all-reduce on {on}", "ok", f"values correct{speed}{remark}"))

    def _candidates(self) -> list[Repair]:
        return candidates.for_backend(
            self._inventory, self._backend, pinned=bool(self._result.network.detour)
        )

    def _detour(self) -> Repairs:
        detour = self._result.network.detour
        return (candidates.pin_interface(self._inventory, self._backend, detour),) if detour else ()

    def _explain(self, failure: TrialOutcome, cure: Repair | None) -> Finding:
        return trial_cause.explain(self._inventory, self._static, self._backend, failure, cure)

    def _explain_uncured(self, failure: TrialOutcome) -> Finding:
        """Where nothing names the cause, at least find out whether a rank works on its own."""
        finding, inventory = self._explain(failure, None), self._inventory
        # The catalogue must not advise what the search has just tried in vain.
        untried = (each for each in finding.remedies if self._useless.isdisjoint(each.env))
        finding = replace(finding, remedies=tuple(untried))
        if finding.cause != trial_cause.UNKNOWN:
            return finding
        summary = f"{finding.summary} Its log does not say why."
        if inventory.world_size == 1 or failure.stage == "device":
            return replace(finding, summary=summary)
        alone = self._trials.run(self._backend, candidates.combine(inventory, ()), alone=True)
        if alone.passed:
            return replace(
                finding, summary=f"{summary} Each rank works alone, so the fault lies between them."
            )
        members = inventory.members_of(alone.ranks) or inventory.members
        summary += f" On {names(members)} it fails even with one rank, which rules out the network and P2P."
        hosts = tuple(member.name for member in members)
        return replace(
            finding, summary=summary, ranks=alone.ranks or tuple(range(inventory.world_size)), hosts=hosts
        )


def _find_again(last: cache.LastRepair, options: list[Repair]) -> Repairs:
    """The candidates that `last` names. None of them, unless all are still candidates."""
    by_digest = {cache.digest(form.changes): form for each in options for form in (each, *each.milder)}
    return tuple(by_digest[each] for each in last.repairs) if by_digest.keys() >= set(last.repairs) else ()
