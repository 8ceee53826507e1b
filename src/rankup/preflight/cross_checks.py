"""The checks that compare the nodes."""

from __future__ import annotations

from rankup.cause_id import CauseId
from rankup.diagnose.hosts import Software, compare_settings, compare_versions
from rankup.phrases import listing
from rankup.preflight.inventory import Inventory, SurveyedNode, names
from rankup.preflight.static_checks import CheckResult, JobCheck, hint, not_checked, ok, warning

_MOST_KINDS = 4


def mistaken_for_one_host(inventory: Inventory) -> list[SurveyedNode]:
    """Nodes that NCCL takes for one host, although they cannot see each other's GPUs."""

    def identity(member: SurveyedNode) -> str:
        return member.settings.get("NCCL_HOSTID") or member.survey.hostname + member.survey.boot_id

    return [
        member
        for members in inventory.group(identity).values()
        if len({frozenset(gpu.uuid for gpu in member.survey.devices) for member in members}) > 1
        for member in members
    ]


def _same_version(software: Software, *, matters: bool) -> JobCheck:
    def check(inventory: Inventory) -> CheckResult | None:
        if len(inventory.members) < 2:
            return None
        versions = [getattr(host, software) for host in inventory.host_facts]
        if not all(versions):
            return not_checked("unknown on some nodes")
        if not (difference := compare_versions(inventory.host_facts, software)):
            return ok(versions[0])
        seen = warning if matters else hint
        return seen(difference.cause, difference.summary, about=inventory.named(difference.at_fault))

    return check


def _same_settings(inventory: Inventory) -> CheckResult | None:
    if len(inventory.members) < 2:
        return None
    if not (differences := compare_settings(inventory.host_facts)):
        return ok("")
    first, *others = differences
    detail = first.summary
    if others:
        detail += f". Other settings differ too: {', '.join(each.variable for each in others)}"
    return warning(first.cause, detail, about=inventory.named(first.at_fault), variable=first.variable)


def _host_identities(inventory: Inventory) -> CheckResult | None:
    if len(inventory.members) < 2:
        return None
    if not (confused := mistaken_for_one_host(inventory)):
        return ok("")
    detail = f"NCCL takes {names(confused)} for one host, but they see different GPUs"
    # Slurm's --gpus-per-task makes this routine, and newer releases look up only their own GPU.
    fatal = (2, 18, 3) <= confused[0].nccl_release < (2, 22, 3)
    return (warning if fatal else hint)(CauseId.GPU_VISIBILITY, detail, about=confused, variant="hidden-peer")


def _host_names(inventory: Inventory) -> CheckResult | None:
    if not inventory.spans_hosts:
        return None
    if slow := [member for member in inventory.members if member.survey.resolved is None]:
        return not_checked(f"the name server gives {names(slow)} no answer")
    bad = [
        member
        for member in inventory.members
        if all(address == "::1" or address.startswith("127.") for address in member.survey.resolved or ())
    ]
    if not bad:
        return ok("each resolves to an address other than loopback")
    return CheckResult(
        "warning", f"On {names(bad)}, the hostname resolves to loopback or not at all", about=bad
    )


def _same_hardware(inventory: Inventory) -> CheckResult | None:
    """A difference is no fault."""
    kinds = inventory.group(lambda member: member.hardware)
    if len(kinds) < 2:
        return None

    def facts(member: SurveyedNode) -> list[str]:
        models, gpus = member.hardware
        cards = f"network cards {listing(models.cards) or 'unknown'}"
        return [models.product, f"{models.cpus} x {models.cpu}", listing(sorted(gpus)), cards]

    shared = set.intersection(*(set(facts(members[0])) for members in kinds.values()))
    described = (
        f"{names(members)}: {', '.join(each for each in facts(members[0]) if each and each not in shared)}"
        for members in list(kinds.values())[:_MOST_KINDS]
    )
    return ok(f"{len(kinds)} kinds, each compared only with its like. {'; '.join(described)}")


EVERY_JOB: dict[str, JobCheck] = {"hostnames": _host_names, "hardware": _same_hardware}
TORCH_JOB: dict[str, JobCheck] = {"same torch": _same_version("torch", matters=True)}
NCCL_JOB: dict[str, JobCheck] = {
    "same NCCL": _same_version("nccl", matters=True),
    "same driver": _same_version("driver", matters=False),
    "same settings": _same_settings,
    "host identities": _host_identities,
}
