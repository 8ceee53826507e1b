"""Whether one backend works on the job's nodes, and the cheapest way to make it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace

from rankup import causes
from rankup.cause_id import CauseId
from rankup.phrases import bandwidth, byte_size, listing
from rankup.preflight import cache, candidates, network, remedies, transports, trial_cause
from rankup.preflight.backend_result import BackendResult
from rankup.preflight.deadline import NEVER, Deadline, OutOfTimeError
from rankup.preflight.handler import PreflightOptions
from rankup.preflight.inventory import Inventory, names
from rankup.preflight.locate import Location, locate
from rankup.preflight.messages import Backend
from rankup.preflight.network import TITLES, Network
from rankup.preflight.repair import Repair, Repairs, combine
from rankup.preflight.rpc import NotCheckedError, PreflightRpc
from rankup.preflight.search import Search
from rankup.preflight.static_checks import StaticChecks
from rankup.preflight.trial import Nodes, TrialOutcome, Trials, runs_on_gpus
from rankup.report import Check, Finding

# Seconds for all trials that follow the first failure.
SEARCH_TIME = 600.0
# Of the time that is left. After a pair of hosts comes the whole job, and after the settings our backend.
_SAMPLE_SHARE, _SETTINGS_SHARE, _SINGLE_RANKS_SHARE = 0.7, 0.85, 0.3
# How long to wait for a hang that the network test has foretold.
_FORETOLD_PATIENCE: dict[Backend, float] = {"gloo": 3.0, "nccl": 15.0, "rankup": 30.0}
# Linux finds its own way around an MTU black hole, where it is set to, after a few lost packets.
_MTU_PATIENCE = 10.0
_HAS_DIAGNOSTICS = (2, 31)
# What torch's store needs beside one descriptor for each rank.
_STORE_DESCRIPTORS = 32


class BackendCheck:
    def __init__(
        self,
        rpc: PreflightRpc,
        inventory: Inventory,
        backend: Backend,
        found: Network,
        static: StaticChecks,
        options: PreflightOptions,
        deadline: Deadline = NEVER,
    ) -> None:
        """`deadline` is that of an earlier backend's search, which this one then shares."""
        self._rpc, self._inventory, self._backend, self._static = rpc, inventory, backend, static
        self._options, self.deadline = options, deadline
        self._title = TITLES[backend]
        self._result = BackendResult(backend, found)
        self._useless: set[str] = set()
        on_gpus = runs_on_gpus(inventory, backend)
        self._trials = Trials(rpc, inventory, on_gpus=on_gpus, warm=options.nccl_worked)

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
                CauseId.LAUNCH_CONFIG, "certain", summary, lacking, variant="no-backend"
            )
            check = Check("all-reduce on NCCL", "failed", "torch has no NCCL", finding.hosts)
            return BackendResult("nccl", self._result.network, [(finding, None)], checks=[check], proven=True)
        try:
            known = _find_again(last, self._candidates())
            # Once a trial has passed, those that show the repair to be needed still have a short deadline.
            with_known = self._attempt(known, self.deadline) if known else None
            first = self._first_trial()
            if first.passed:
                self._accept(first)
                return self._result
            self._result.failed = first
            if self.deadline is NEVER:
                self.deadline = Deadline.after(SEARCH_TIME)
            search = Search(self._attempt, self.deadline.share(_SETTINGS_SHARE))
            if with_known:
                search.know(known, with_known)
            (search.know_to_fail if self._result.network.findings else search.know)((), first)
            self._repair(search, first, known if with_known and with_known.passed else (), last.swap)
        except NotCheckedError as why:
            return self._cut_short(str(why))
        except OutOfTimeError:
            return self._cut_short(f"the search's {SEARCH_TIME:.0f} s are over")
        return self._result

    def _cut_short(self, why: str) -> BackendResult:
        """A hang can wedge a GPU, and the probe with it. The failure that was seen is still worth telling."""
        result = self._result
        if result.failed is None:
            return self.without_trial(why)
        findings = result.network.findings or (self._explain(result.failed, None),)
        checks = [*result.checks, Check(f"repairs for {self._title}", "not checked", why)]
        problems: list[tuple[Finding, Repair | None]] = [(finding, None) for finding in findings]
        return BackendResult(
            self._backend,
            result.network,
            problems,
            checks=checks,
            failed=result.failed,
            at_fault=result.at_fault,
        )

    def _first_trial(self) -> TrialOutcome:
        result, name = self._result, f"all-reduce on {self._title}"
        if self._backend == "gloo" and result.network.severed:
            # Gloo joins every pair of ranks, so a trial could only wait for its deadline.
            result.checks.append(Check(name, "not checked", "it needs the connections that fail"))
            return TrialOutcome("init", hung=True)
        first = self._attempt((), self.deadline)
        least = min(member.survey.nofile.soft for member in self._inventory.members)
        if first.stage == "store" and least >= _STORE_DESCRIPTORS + self._inventory.world_size:
            raise NotCheckedError(f"the probe cannot reach its own store ({first.error or 'it hangs'})")
        if not first.passed:
            result.checks.append(Check(name, "failed", f"it {first}"))
        return first

    def _attempt(self, repairs: Repairs, deadline: Deadline, nodes: Nodes = ()) -> TrialOutcome:
        """On `nodes`, or else on all."""
        found, backend = self._result.network, self._backend
        self._rpc.show(" ".join(repair.summary for repair in repairs) or f"all-reduce on {self._title}")
        changes = combine(self._inventory, repairs)
        if not found.findings or (found.detour and repairs):
            return self._trials.run(backend, changes, deadline, groups=[nodes] if nodes else [])[0]
        stalls = any(finding.cause == CauseId.MTU_BLACKHOLE for finding in found.findings)
        patience = max(_FORETOLD_PATIENCE[backend], _MTU_PATIENCE if stalls else 0)
        return self._trials.run(backend, changes, deadline, patience=patience, relay=backend == "rankup")[0]

    def _repair(self, search: Search, first: TrialOutcome, known: Repairs, swap_first: bool) -> None:
        result = self._result
        # An error is quick to see again, unlike a hang.
        if not first.hung and not search.keeps_failing(()):
            return self._forgive(search.outcome(()))
        hopeless = first.stage == "device" or bool(first.found and causes.of(first.found.cause).beyond_repair)
        if known:
            return self._adopt(search, search.find((), known, ()) or ())
        if not hopeless and not (swap_first and self._may_swap(first)):
            repairs = None
            with contextlib.suppress(OutOfTimeError):
                repairs = self._search(search, first)
            if repairs is not None:
                return self._adopt(search, repairs)
        assert result.failed
        finding = self._explain_uncured(result.failed)
        result.proven = result.fails_any_job and bool(result.network.findings or not first.hung)
        if not hopeless and self._may_swap(first) and (ours := self._try_our_backend()):
            # The network test is proof enough against Gloo, which is no faster than ours.
            unchanged = first
            if self._backend == "nccl" or not result.network.findings:
                unchanged = self._attempt((), self.deadline)
            if unchanged.passed:
                return self._forgive(unchanged)
            result.swap = result.proven = True
            self._record_pass(ours, "rankup")
        elif not (hopeless or self._has_evidence(first)):
            finding = self._offer_our_backend(finding)
        result.problems = [(each, None) for each in result.network.findings or (finding,)]
        return None

    def _search(self, search: Search, first: TrialOutcome) -> Repairs | None:
        result, inventory = self._result, self._inventory
        if not result.network.findings:
            self._rpc.say(f"{self._title} {first}; looking for a repair")
            if result.network.sampled and not first.found:
                # One bad link can hide from the sample. Now every pair is worth a call.
                result.network = network.inspect(self._rpc, inventory, self._backend, exhaustive=True)
        where = Location()
        if not result.network.findings:
            where = locate(inventory.hosts, self._attempt_in_groups)
            result.at_fault, result.healthy = where.at_fault, where.healthy
            first = result.failed = self._with_diagnostics(first, where.sample)
            search.know_more((), first)
        elif not result.network.detour:
            return None  # no setting opens a firewall
        options = self._candidates()
        suspects = {each.finding.cause for each in self._static.suspicions}
        given: Repairs | None = self._detour()
        if where.failure:
            on_sample = functools.partial(self._attempt, nodes=where.sample)
            sample = Search(on_sample, self.deadline.share(_SAMPLE_SHARE))
            sample.know((), replace(where.failure, leads=first.leads))
            given = sample.find(options, (), suspects)
        repairs = None if given is None else where.search_whole_job(search, options, given, suspects)
        if repairs is None:
            if options:
                result.checks.append(
                    Check(f"settings for {self._title}", "failed", "none that was tried helps")
                )
            self._useless = {name for each in options for name in each.variables}
            return None
        return search.narrow(repairs, inventory.hosts if len(inventory.hosts) == 2 else [where.at_fault])

    def _attempt_in_groups(self, groups: Sequence[Nodes]) -> list[TrialOutcome]:
        self._rpc.show("trying the hosts in pairs")
        unchanged = combine(self._inventory, ())
        return self._trials.run(self._backend, unchanged, self.deadline, groups=groups)

    def _with_diagnostics(self, failure: TrialOutcome, nodes: Nodes) -> TrialOutcome:
        inventory = self._inventory
        has_diagnostics = self._backend == "nccl" and inventory.members[0].nccl_release >= _HAS_DIAGNOSTICS
        if not (has_diagnostics and failure.stage == "collective") or failure.found:
            return failure
        groups = [nodes] if nodes else []
        (own,) = self._trials.run("nccl", combine(inventory, ()), self.deadline, groups=groups, diagnose=True)
        lines = tuple(line for line in own.evidence if "NCCL DIAG" in line.text)
        return replace(failure, evidence=lines + failure.evidence, leads=own.leads + failure.leads)

    def _adopt(self, search: Search, repairs: Repairs) -> None:
        result, found = self._result, self._result.network
        if not (repairs := search.outlast(repairs)):
            return self._forgive(search.outcome(()))
        assert result.failed
        result.repairs, result.proven = repairs, True
        costly = [each for each in repairs if each.is_costly]
        if costly and all(each.only_on for each in costly):
            result.at_fault = tuple(sorted({node for each in costly for node in each.only_on}))
        for repair in repairs:
            rest = tuple(each for each in repairs if each != repair)
            if repair in self._detour():
                result.problems += [(finding, repair) for finding in found.findings]
            else:
                without = search.failure(rest) if rest else None
                result.problems.append((self._explain(without or result.failed, repair), repair))
        return self._record_pass(search.outcome(repairs), f"{self._title} with the repair")

    def _accept(self, outcome: TrialOutcome, remark: str = "") -> None:
        self._result.warnings += self._result.network.findings
        self._record_pass(outcome, self._title, remark)

    def _forgive(self, outcome: TrialOutcome) -> None:
        """The fault has gone by itself."""
        failure, self._result = self._result.failed, BackendResult(self._backend, self._result.network)
        self._accept(outcome, f"; an earlier trial {failure}")

    def _has_evidence(self, failure: TrialOutcome) -> bool:
        """A silent hang may be only a very slow start."""
        return bool(self._result.network.findings or failure.found or not failure.hung)

    def _may_swap(self, failure: TrialOutcome) -> bool:
        result, options = self._result, self._options
        if self._backend == "nccl" and (options.nccl_worked or candidates.no_fallback(self._inventory)):
            return False
        gets_replaced = bool(result.at_fault) and options.replaceable.issuperset(result.at_fault)
        return result.fails_any_job and self._has_evidence(failure) and not gets_replaced

    def _offer_our_backend(self, finding: Finding) -> Finding:
        with contextlib.suppress(OutOfTimeError):
            if ours := self._try_our_backend():
                offer = remedies.for_swap(self._inventory, self._title, ours.measurement, applied=False)
                return replace(finding, remedies=(*finding.remedies, offer))
        return finding

    def _try_our_backend(self) -> TrialOutcome | None:
        if self._backend == "rankup":
            return None
        self._rpc.show("all-reduce on rankup's backend")
        raised = combine(self._inventory, candidates.raise_limits(self._inventory, "rankup"))
        (outcome,) = self._trials.run("rankup", raised, self.deadline, relay=True)
        if not outcome.passed:
            detail = f"it {outcome}: {outcome.error}" if outcome.error else f"it {outcome}"
        elif all(self._rpc.ask("can_swap", bool)):
            return outcome
        else:
            detail = "it passes, but rankup cannot replace the script's backend in the job's interpreter"
        self._result.checks.append(Check("all-reduce on rankup", "failed", detail))
        return None

    def _record_pass(self, outcome: TrialOutcome, on: str, remark: str = "") -> None:
        result, measured = self._result, outcome.measurement
        result.passed, result.over_rdma = outcome, transports.uses_rdma(outcome.links)
        speed = (
            f", {bandwidth(measured.busbw)} bus bandwidth at {byte_size(measured.size)}" if measured else ""
        )
        result.checks.append(Check(f"all-reduce on {on}", "ok", f"values correct{speed}{remark}"))
        if transports.uses_tcp_beside_rdma(self._inventory, outcome.links):
            summary = "NCCL uses TCP between the hosts, although each has an active RDMA port."
            result.warnings.append(
                self._inventory.finding(CauseId.SLOW_TRANSPORT, "certain", summary, backend="nccl")
            )

    def _candidates(self) -> list[Repair]:
        failed, pinned = self._result.failed, bool(self._result.network.detour)
        said = " ".join(each.text for each in failed.evidence) if failed else ""
        return candidates.for_backend(self._inventory, self._backend, pinned, said)

    def _detour(self) -> Repairs:
        detour = self._result.network.detour
        return (candidates.pin_interface(self._inventory, self._backend, detour),) if detour else ()

    def _explain(self, failure: TrialOutcome, cure: Repair | None) -> Finding:
        finding = trial_cause.explain(
            self._inventory, self._static, self._backend, failure, cure, self._result.at_fault
        )
        return self._note_at_fault(finding)

    def _note_at_fault(self, finding: Finding) -> Finding:
        """Where no trial of pairs has told, the hosts that the evidence is against."""
        named = self._inventory.named(finding.hosts)
        if not self._result.at_fault and len(named) < len(self._inventory.members):
            self._result.at_fault = tuple(member.index for member in named)
        return finding

    def _explain_uncured(self, failure: TrialOutcome) -> Finding:
        """Where nothing names the cause, at least find out whether a rank works on its own."""
        finding, inventory = self._explain(failure, None), self._inventory
        # The catalogue must not advise what the search has just tried in vain, or the user has forbidden.
        forbidding = candidates.no_fallback(inventory) if self._backend == "nccl" else {}
        useless = self._useless.union(*forbidding.values())
        untried = (each for each in finding.remedies if useless.isdisjoint(each.env))
        finding = replace(finding, remedies=tuple(untried))
        if forbidding:
            self._result.forbidden = True
            note = f"You have set {listing(forbidding)}, so rankup does not fall back to a slower way."
            finding = replace(finding, summary=f"{finding.summary} {note}")
        if finding.cause != CauseId.INSUFFICIENT_EVIDENCE or self._result.network.findings:
            return finding
        finding = replace(finding, summary=f"{finding.summary} Its log does not say why.")
        if inventory.world_size == 1 or failure.stage == "device":
            return finding
        try:
            deadline = self.deadline.share(_SINGLE_RANKS_SHARE)
            (alone,) = self._trials.run(self._backend, combine(inventory, ()), deadline, alone=True)
        except OutOfTimeError:
            return finding
        return self._note_at_fault(trial_cause.with_single_ranks(inventory, finding, alone))


def _find_again(last: cache.LastRepair, options: list[Repair]) -> Repairs:
    """The candidates that `last` names. None of them, unless all are still candidates."""
    by_digest = {cache.digest(form.changes): form for each in options for form in (each, *each.milder)}
    if not by_digest.keys() >= last.repairs.keys():
        return ()
    return tuple(replace(by_digest[each], milder=(), only_on=nodes) for each, nodes in last.repairs.items())
