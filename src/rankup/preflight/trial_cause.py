"""Names the cause of a failed trial: by its logs; else by what cured it; else it admits to not knowing."""

from __future__ import annotations

from dataclasses import replace

from rankup import causes
from rankup.cause_id import CauseId
from rankup.preflight.inventory import Inventory, SurveyedNode, names
from rankup.preflight.messages import Backend
from rankup.preflight.network import TITLES
from rankup.preflight.repair import Repair
from rankup.preflight.static_checks import StaticChecks
from rankup.preflight.trial import Nodes, TrialOutcome
from rankup.probe.messages import Stage
from rankup.report import Confidence, Finding

_OF_RDMA = (CauseId.IB_CONFIG, CauseId.IB_LINK_ERROR, CauseId.NET_PLUGIN)
# A warning of the host checks stands in for a diagnosis only if it fits the stage that failed.
_FITTING: dict[Stage, tuple[str, ...]] = {
    "store": (CauseId.FD_LIMIT,),
    "device": (CauseId.INVALID_DEVICE, CauseId.DRIVER_MISMATCH, CauseId.GPU_FAULT, CauseId.FABRIC_MANAGER),
    "init": (CauseId.LIBRARY_MISMATCH, CauseId.DRIVER_MISMATCH, CauseId.FABRIC_MANAGER),
}


def explain(
    inventory: Inventory,
    static: StaticChecks,
    backend: Backend,
    failure: TrialOutcome,
    cure: Repair | None,
    at_fault: Nodes = (),
) -> Finding:
    """`at_fault` are the nodes that trials have singled out, which counts for more than any log."""
    cause, confidence = _name(static, failure, cure)
    sentences, evidence = [f"{TITLES[backend]} {failure}."], failure.evidence
    if failure.found and failure.found.cause == cause:
        sentences.append(failure.found.summary)
        evidence = failure.found.evidence or evidence
    suspicions = static.about(cause)
    sentences += [each.summary for each in suspicions]

    ranks = _at_fault(inventory, cause, suspicions, failure)
    members = [inventory.members[node] for node in at_fault]
    if not members and cause in _OF_RDMA and (members := _without_rdma(inventory)):
        sentences.append(f"No RDMA port of {names(members)} is active.")
    elif members:
        sentences.append(f"The fault is on {names(members)}.")
    if members and not (ranks and set(inventory.members_of(ranks)) <= set(members)):
        ranks = tuple(rank for member in members for rank in member.ranks)
    variant = cure.variant if cure else ""
    finding = inventory.finding(
        cause,
        confidence,
        " ".join(sentences),
        inventory.members_of(ranks),
        evidence,
        backend=backend,
        variant=variant,
    )
    fitted = suspicions[0].remedies if suspicions and not variant else finding.remedies
    return replace(finding, ranks=ranks, remedies=fitted)


def with_single_ranks(inventory: Inventory, finding: Finding, alone: TrialOutcome) -> Finding:
    """Add what a trial has shown in which each rank was a world of its own."""
    if alone.passed:
        summary = f"{finding.summary} Each rank works alone, so the fault lies between them."
        return replace(finding, summary=summary)
    members = inventory.members_of(alone.ranks) or inventory.members
    return replace(
        finding,
        summary=f"{finding.summary} On {names(members)} it fails even with one rank, "
        "which rules out the network and P2P.",
        ranks=alone.ranks or tuple(range(inventory.world_size)),
        hosts=tuple(member.name for member in members),
    )


def _without_rdma(inventory: Inventory) -> list[SurveyedNode]:
    """Unless that is all of them."""
    down = [each for each in inventory.members if not any(port.active for port in each.survey.rdma_ports)]
    return down if len(down) < len(inventory.members) else []


def _at_fault(
    inventory: Inventory, cause: str, suspicions: list[Finding], failure: TrialOutcome
) -> tuple[int, ...]:
    """Recovery excludes their nodes, so a rank that may only have suffered is not among them."""
    named = failure.found.ranks if failure.found and failure.found.cause == cause else ()
    if suspicions:
        # A check of the hosts knows best. One that found two equal sides names nobody.
        suspects = tuple(rank for each in suspicions for rank in each.ranks)
        shown = {rank for member in inventory.members_of(named) for rank in member.ranks}
        return tuple(sorted(shown.intersection(suspects) or set(suspects)))
    # In a hang, `failure.ranks` are those that stayed behind. Before `init`, a rank needs no other.
    on_their_own = failure.hung or failure.stage in ("store", "device") or causes.of(cause).reporter_at_fault
    return named or (failure.ranks if on_their_own else ())


def _name(static: StaticChecks, failure: TrialOutcome, cure: Repair | None) -> tuple[str, Confidence]:
    found = failure.found
    if cure and found and found.cause in cure.causes:
        return found.cause, "certain"
    if cure:
        hinted = (cause for cause in cure.causes if cause in failure.leads or static.about(cause))
        return next(hinted, cure.causes[0]), "likely"
    if found:
        return found.cause, found.confidence
    warned = {each.finding.cause for each in static.suspicions if not each.hint}
    for cause in _FITTING.get(failure.stage, ()):
        if cause in warned:
            return cause, "likely"
    return CauseId.INSUFFICIENT_EVIDENCE, "possible"
