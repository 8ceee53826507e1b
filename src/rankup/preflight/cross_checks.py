"""The checks that compare the nodes. In each, the minority is at fault."""

from __future__ import annotations

from collections.abc import Callable

from rankup.preflight.job import Job, Member, names
from rankup.preflight.review import JobCheck, Note, hint, not_checked, ok, warning

# These describe one machine, or only what is logged, and so may differ.
_OWN_TO_A_NODE = (
    "GLOO_SOCKET_IFNAME",
    "NCCL_CONF_FILE",
    "NCCL_DEBUG",
    "NCCL_GRAPH_DUMP_FILE",
    "NCCL_HOME",
    "NCCL_HOSTID",
    "NCCL_IB_GID_INDEX",
    "NCCL_IB_HCA",
    "NCCL_OOB_NET_IFNAME",
    "NCCL_RAS_ADDR",
    "NCCL_SOCKET_IFNAME",
    "NCCL_TOPO",
    "NCCL_VERSION",
    "TORCH_NCCL_",
)
# Of torch's own, these decide how the ranks meet.
_SHARED_BY_ALL = ("TORCH_NCCL_BCAST_UNIQUEID", "TORCH_NCCL_RANKS_PER_ROOT")


def differing_settings(job: Job) -> list[str]:
    every = [member.settings for member in job.members]
    return [
        name
        for name in sorted(set().union(*every))
        if (name in _SHARED_BY_ALL or not name.startswith(_OWN_TO_A_NODE))
        and len({settings.get(name) for settings in every}) > 1
    ]


def mistaken_for_one_host(job: Job) -> list[Member]:
    """Nodes that NCCL takes for one host, although they cannot see each other's GPUs."""

    def identity(member: Member) -> str:
        return member.settings.get("NCCL_HOSTID") or member.survey.hostname + member.survey.boot_id

    return [
        member
        for members in job.group(identity).values()
        if len({frozenset(gpu.uuid for gpu in member.survey.devices) for member in members}) > 1
        for member in members
    ]


def _compare(job: Job, value: Callable[[Member], str]) -> tuple[str, list[Member]]:
    """Who has which value, and the nodes outside the largest group."""
    groups = job.group(value)
    text = "; ".join(f"{each} on {names(members)}" for each, members in list(groups.items())[:4])
    return text, [member for members in list(groups.values())[1:] for member in members]


def _same_version(what: str, version: Callable[[Member], str], *, matters: bool) -> JobCheck:
    def check(job: Job) -> Note | None:
        if len(job.members) < 2:
            return None
        if not all(map(version, job.members)):
            return not_checked("unknown on some nodes")
        text, odd = _compare(job, version)
        if not odd:
            return ok(version(job.members[0]))
        return (warning if matters else hint)(
            "library-mismatch", f"The version of {what} is {text}", about=odd
        )

    return check


def _same_settings(job: Job) -> Note | None:
    if len(job.members) < 2:
        return None
    if not (differing := differing_settings(job)):
        return ok("")
    first, *others = differing
    text, odd = _compare(job, lambda member: member.settings.get(first, "unset"))
    also = f". Other settings differ too: {', '.join(others)}" if others else ""
    return warning("settings-mismatch", f"{first} is {text}{also}", about=odd, variable=first)


def _host_identities(job: Job) -> Note | None:
    if len(job.members) < 2:
        return None
    if not (confused := mistaken_for_one_host(job)):
        return ok("")
    detail = f"NCCL takes {names(confused)} for one host, but they see different GPUs"
    # Slurm's --gpus-per-task makes this routine, and newer releases look up only their own GPU.
    fatal = (2, 18, 3) <= confused[0].nccl_release < (2, 22, 3)
    return (warning if fatal else hint)("gpu-visibility", detail, about=confused, variant="hidden-peer")


def _host_names(job: Job) -> Note | None:
    if not job.spans_hosts:
        return None
    if slow := [member for member in job.members if member.survey.resolved is None]:
        return not_checked(f"the name server gives {names(slow)} no answer")
    bad = [
        member
        for member in job.members
        if all(address == "::1" or address.startswith("127.") for address in member.survey.resolved or ())
    ]
    if not bad:
        return ok("each resolves to an address other than loopback")
    return Note("warning", f"On {names(bad)}, the hostname resolves to loopback or not at all", about=bad)


EVERY_JOB: dict[str, JobCheck] = {"hostnames": _host_names}
TORCH_JOB: dict[str, JobCheck] = {
    "same torch": _same_version("torch", lambda member: member.runtime.torch, matters=True),
}
NCCL_JOB: dict[str, JobCheck] = {
    "same NCCL": _same_version(
        "NCCL", lambda member: member.runtime.nccl.version if member.runtime.nccl else "", matters=True
    ),
    "same driver": _same_version(
        "the driver", lambda member: member.survey.nvml.driver if member.survey.nvml else "", matters=False
    ),
    "same settings": _same_settings,
    "host identities": _host_identities,
}
