"""Puts a proven repair into words: the lines to export on each node, its cost, and what it overrides."""

from __future__ import annotations

import os
import shlex
from dataclasses import replace

from rankup.cause_id import CauseId
from rankup.host.limits import UNLIMITED
from rankup.phrases import bandwidth, listing
from rankup.preflight import changes, transports
from rankup.preflight.backend_result import BackendResult
from rankup.preflight.inventory import Inventory, SurveyedNode, names
from rankup.preflight.repair import Repair
from rankup.report import Finding, Measurement, Remedy


def for_repair(
    inventory: Inventory, repair: Repair, result: BackendResult | None, *, applied: bool
) -> list[Remedy]:
    """One remedy for each group of nodes that change alike. `result` has the trials with it and without."""
    cost = _true_cost(repair, result) if result else repair.cost
    groups = inventory.group(lambda member: _lines(member, repair.on(member.index)))
    remedies = []
    for (env, command), members in groups.items():
        if env or command:
            where = "" if len(groups) == 1 else f" This is for {names(members)}."
            summary = repair.summary + where + _overrides(members, repair)
            remedies.append(Remedy(summary, dict(env), bool(result), applied, command=command, cost=cost))
    return remedies


def for_swap(inventory: Inventory, title: str, measured: Measurement | None, *, applied: bool) -> Remedy:
    through = (
        ", through the master port where the nodes cannot reach each other" if inventory.spans_hosts else ""
    )
    return Remedy(
        f"Use rankup's own backend in place of {title}{through}.",
        verified=True,
        applied=applied,
        command="" if applied else "rankup run --backend rankup <torchrun's flags> <script>",
        cost=_with_speed("less bandwidth than on a working network", measured),
    )


def is_applied_swap(remedy: Remedy) -> bool:
    """Every other repair is a variable or a command."""
    return remedy.applied and not (remedy.env or remedy.command)


def lead_with(finding: Finding, proven: list[Remedy]) -> Finding:
    """A proven repair makes the catalogue's guesses needless. Its permanent fixes stay."""
    if not proven:
        return finding
    return replace(finding, remedies=(*proven, *(each for each in finding.remedies if each.kind == "fix")))


def unapplied(finding: Finding) -> Finding:
    return replace(finding, remedies=tuple(replace(remedy, applied=False) for remedy in finding.remedies))


def announce(remedy: Remedy) -> str:
    lines = [f"{name}={value}" for name, value in remedy.env.items()] + remedy.command.splitlines()
    how = f" [{'; '.join(lines)}]" if lines else ""
    return remedy.summary + how + (f" Cost: {remedy.cost}." if remedy.cost else "")


def _lines(member: SurveyedNode, own: changes.Changes) -> tuple[tuple[tuple[str, str], ...], str]:
    commands = [f"unset {name}" for name, value in own.env.items() if value is None]
    if own.bundled_nccl:
        directory = shlex.quote(os.path.dirname(member.bundled_nccl.path))
        commands.append(f"export LD_LIBRARY_PATH={directory}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}")
        commands.append("# and take any libnccl out of LD_PRELOAD")
    for name in own.limits:
        soft = changes.raised(name, getattr(member.survey, name))
        flag, number = ("-n", soft) if name == "nofile" else ("-l", soft // 1024)
        commands.append(f"ulimit -S {flag} {'unlimited' if soft == UNLIMITED else number}")
    return tuple((name, value) for name, value in own.env.items() if value is not None), "\n".join(commands)


def _overrides(members: list[SurveyedNode], repair: Repair) -> str:
    theirs = dict.fromkeys(
        f"{name}={setting.value} from {setting.source}"
        for member in members
        for name, setting in member.survey.config.known.items()
        if name in repair.on(member.index).env
    )
    return f" It overrides your {listing(theirs)}." if theirs else ""


def _true_cost(repair: Repair, result: BackendResult) -> str:
    if not (result.passed and (measured := result.passed.measurement)):
        return repair.cost
    facts = [f"{bandwidth(measured.busbw)} bus bandwidth"]
    if repair.is_costly and result.healthy:
        facts.append(f"two hosts that need no repair reach {bandwidth(result.healthy.busbw)}")
    if change := transports.compare(result.failed.links if result.failed else (), result.passed.links):
        facts.append(change)
    falls_to_tcp = any(each.cause == CauseId.SLOW_TRANSPORT for each in result.warnings)
    cost = "NCCL uses TCP between the hosts" if falls_to_tcp and not repair.is_costly else repair.cost
    return f"{cost} (measured: {'; '.join(facts)})"


def _with_speed(cost: str, measured: Measurement | None) -> str:
    return f"{cost} (measured: {bandwidth(measured.busbw)} bus bandwidth)" if measured else cost
