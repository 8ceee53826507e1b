"""For a job without torch: collects what a bare NCCL error leaves out, by starting one rank on each node."""

from __future__ import annotations

from dataclasses import replace

from rankup.cause_id import CauseId
from rankup.host.libnccl import SoloInit
from rankup.preflight import trial
from rankup.preflight.inventory import Inventory, SurveyedNode, names
from rankup.preflight.rpc import NotCheckedError, PreflightRpc
from rankup.probe.messages import Runtime
from rankup.report import Check, Finding, Outcome

_NAME = "NCCL with one rank"


def check(rpc: PreflightRpc, inventory: Inventory) -> tuple[Inventory, list[Check], list[Finding]]:
    """The job with each node's libnccl filled in, the rows for the report, and the failures."""
    rpc.show(_NAME)
    try:
        inits = rpc.ask("init_alone", SoloInit)
    except NotCheckedError as why:
        return inventory, [Check(_NAME, "not checked", str(why))], []
    inventory = inventory.with_runtimes([Runtime(nccl=init.library) for init in inits])
    checks, findings = [], []
    for init, members in inventory.group(lambda member: replace(inits[member.index], log=())).items():
        outcome: Outcome = "not checked" if init.library is None else "failed" if init.error else "ok"
        checks.append(Check(_NAME, outcome, init.error, tuple(member.name for member in members)))
        if outcome == "failed":
            findings.append(_explain(inventory, members, inits[members[0].index]))
    return inventory, checks, findings


def _explain(inventory: Inventory, members: list[SurveyedNode], init: SoloInit) -> Finding:
    assert init.library
    summary = (
        f"On {names(members)}, NCCL {init.library.version} from {init.library.path} fails even with one rank "
        f"({init.error}), which rules out the network and P2P."
    )
    logs = {f"probe on {members[0].name}": list(init.log)} if init.log else {}
    if found := trial.read_logs(logs):
        return inventory.finding(
            found.cause, found.confidence, f"{summary} {found.summary}", members, found.evidence
        )
    return inventory.finding(
        CauseId.INSUFFICIENT_EVIDENCE, "possible", summary, members, trial.last_words(logs)
    )
