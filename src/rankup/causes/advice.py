"""What advice is fitted to, and the pieces that it is built from."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass

from rankup.report import Remedy


@dataclass(frozen=True)
class Facts:
    """What is known about a failure. Everything is optional; advice shows `<placeholders>` for the rest."""

    variant: str = ""  # which form of the cause, where its advice has several
    platform: str = ""  # docker, kubernetes, slurm, ray, wsl or windows
    launcher: str = ""  # torchrun, accelerate, deepspeed, mpirun or ray
    backend: str = ""  # nccl, gloo or rankup
    nccl_version: str = ""  # as in 2.21.5
    address: str = ""  # the name or address that could not be reached or resolved
    port: int | None = None
    owner: str = ""  # the process that holds the port
    interface: str = ""  # the interface that was chosen or asked for
    good_interface: str = ""  # one that would work
    device: str = ""  # an RDMA device, or a GPU's bus id
    variable: str = ""  # the environment variable at fault
    path: str = ""
    size: int | None = None  # bytes asked for or needed
    world_size: int | None = None
    gpus: int | None = None  # on one host
    timeout_s: int | None = None
    said: str = ""  # the evidence, with its neighbours and its traceback

    def shows(self, pattern: str) -> bool:
        """Whether a regular expression is found in the evidence, whatever the case."""
        return bool(re.search(pattern, self.said, re.IGNORECASE))

    def nccl_since(self, *release: int) -> bool:
        """Whether NCCL is at least this release. An unknown one counts as recent."""
        numbers = tuple(int(number) for number in re.findall(r"\d{1,4}", self.nccl_version)[:3])
        return not numbers or numbers >= release

    def word(self, field: str, placeholder: str) -> str:
        """A fact as one shell word, since it may come from a log; or `<placeholder>`."""
        value = getattr(self, field)
        return shlex.quote(str(value)) if value else f"<{placeholder}>"

    def interface_settings(self) -> dict[str, str]:
        """The variables that pin the job's backend to a good interface."""
        name = self.good_interface or "<interface>"
        variables = {"nccl": ["NCCL"], "gloo": ["GLOO"]}.get(self.backend, ["NCCL", "GLOO"])
        return {f"{prefix}_SOCKET_IFNAME": name for prefix in variables}


def workaround(summary: str, *, cost: str, command: str = "", **env: str) -> Remedy:
    """Gets the job running now, at a price."""
    return Remedy(summary, env, kind="workaround", command=command, cost=cost)


def fix(summary: str, *, command: str = "", **env: str) -> Remedy:
    """Removes the cause."""
    return Remedy(summary, env, kind="fix", command=command)


def confirm(summary: str, *, command: str = "", **env: str) -> Remedy:
    """Shows whether this is the cause."""
    return Remedy(summary, env, kind="confirm", command=command)


def for_platform(facts: Facts, **remedies: Remedy) -> list[Remedy]:
    """The remedy for the job's platform, or all of them when that is unknown or has none."""
    return [remedies[facts.platform]] if facts.platform in remedies else list(remedies.values())
