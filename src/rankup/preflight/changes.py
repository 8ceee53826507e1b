"""All that one node can make another change. Nothing here is a command, a path or a free choice of name."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from rankup.host import limits

LimitName = Literal["nofile", "memlock"]

# Tuning that breaks a job when it is wrong or differs between nodes. It may be unset, and never set.
TUNING = (
    "NCCL_ALGO",
    "NCCL_BUFFSIZE",
    "NCCL_MAX_NCHANNELS",
    "NCCL_MIN_NCHANNELS",
    "NCCL_NTHREADS",
    "NCCL_PROTO",
)
_INTERFACE_PREFIX = {"GLOO_SOCKET_IFNAME": "", "NCCL_SOCKET_IFNAME": "="}
_RDMA_PORT = r"\w[\w.-]{0,63}:\d{1,3}"
_VALUES = {
    "NCCL_CUMEM_ENABLE": "0",
    "NCCL_CUMEM_HOST_ENABLE": "0",
    "NCCL_HOSTID": "rankup-[0-9a-f]{16}",
    "NCCL_IB_DISABLE": "1",
    "NCCL_IB_GID_INDEX": r"-1|\d{1,3}",
    "NCCL_IB_HCA": f"={_RDMA_PORT}(,{_RDMA_PORT}){{0,31}}",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NET_GDR_LEVEL": "LOC",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_P2P_LEVEL": "NVL|PIX|PXB|PHB",
    "NCCL_SHM_DISABLE": "1",
}
# Some programs close every possible descriptor in a loop, so the hard limit, often a billion, is too many.
_ENOUGH_DESCRIPTORS = 1 << 17


class RefusedChangeError(ValueError):
    """A peer asked for something that is not on the list."""


@dataclass(frozen=True)
class Changes:
    """What one node changes for its ranks. None unsets a variable; `limits` are soft limits to raise.

    With `bundled_nccl` the job loads the libnccl that came with torch. The node finds that by itself.
    """

    env: Mapping[str, str | None] = field(default_factory=dict)
    limits: tuple[LimitName, ...] = ()
    bundled_nccl: bool = False

    def __or__(self, other: Changes) -> Changes:
        raised = tuple(dict.fromkeys(self.limits + other.limits))
        return Changes({**self.env, **other.env}, raised, self.bundled_nccl or other.bundled_nccl)

    def __bool__(self) -> bool:
        return bool(self.env or self.limits or self.bundled_nccl)

    def validate(self, own_interfaces: Collection[str]) -> None:
        for name, value in self.env.items():
            if value is None:
                allowed = name in TUNING or name in _INTERFACE_PREFIX
            elif name in _INTERFACE_PREFIX:
                allowed = value in [_INTERFACE_PREFIX[name] + interface for interface in own_interfaces]
            else:
                allowed = name in _VALUES and re.fullmatch(_VALUES[name], value, re.ASCII) is not None
            if not allowed:
                raise RefusedChangeError(f"refused to change {name!r:.60} to {value!r:.60}")


def raised(name: LimitName, limit: limits.Limit) -> int:
    """The soft limit after a raise."""
    return max(limit.soft, min(limit.hard, _ENOUGH_DESCRIPTORS) if name == "nofile" else limit.hard)
