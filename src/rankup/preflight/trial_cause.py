"""Names the cause of a failed trial: by its logs; else by what cured it; else it admits to not knowing."""

from __future__ import annotations

from dataclasses import replace

from rankup import causes
from rankup.preflight.candidates import Repair
from rankup.preflight.inventory import Inventory
from rankup.preflight.messages import Backend
from rankup.preflight.network import TITLES
from rankup.preflight.static_checks import StaticChecks
from rankup.preflight.trial import TrialOutcome
from rankup.probe.messages import Stage
from rankup.report import Confidence, Finding

UNKNOWN = "insufficient-evidence"

# A warning of the host checks stands in for a diagnosis only if it fits the stage that failed.
_FITTING: dict[Stage, tuple[str, ...]] = {
    "store": ("fd-limit",),
    "device": ("invalid-device", "driver-mismatch", "gpu-fault", "fabric-manager"),
    "init": ("library-mismatch", "driver-mismatch", "fabric-manager"),
}


def explain(
    inventory: Inventory, static: StaticChecks, backend: Backend, failure: TrialOutcome, cure: Repair | None
) -> Finding:
    cause, confidence = _name(static, failure, cure)
    sentences, evidence = [f"{TITLES[backend]} {failure}."], failure.evidence
    if failure.found and failure.found.cause == cause:
        sentences.append(failure.found.summary)
        evidence = failure.found.evidence or evidence
    suspicions = static.about(cause)
    sentences += [each.summary for each in suspicions]

    ranks = _at_fault(inventory, cause, suspicions, failure)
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
    on_their_own = failure.hung or failure.stage in ("store", "device") or causes.blames_reporter(cause)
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
    return UNKNOWN, "possible"
