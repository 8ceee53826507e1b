"""Libraries that drive the network themselves. NCCL's settings mean nothing to them."""

from __future__ import annotations

import dataclasses
import re

from rankup.causes.advice import Facts
from rankup.report import Remedy

# What a line of each shows, most often its source file.
_MARKS = {
    "NVSHMEM": r"nvshmem|ibgda|\b(?:ibrc|ibdevx)\.cpp|building transport map|Unable to create ah\.",
    "UCX": r"\bUCX\s+(?:ERROR|WARN|DIAG)",
    "Mooncake": r"mooncake|\b(?:rdma_\w+|worker_pool|topology)\.cpp",
    "Gloo": r"gloo/transport/ibverbs",
}
# Their own for NCCL's settings: the name, and the value unless that is the same.
_SETTINGS = {
    "UCX": {
        "NCCL_IB_HCA": ("UCX_NET_DEVICES", ""),
        "NCCL_SOCKET_IFNAME": ("UCX_NET_DEVICES", ""),
        "NCCL_IB_GID_INDEX": ("UCX_IB_GID_INDEX", ""),
        "NCCL_IB_DISABLE": ("UCX_TLS", "^ib"),
        "NCCL_P2P_DISABLE": ("UCX_TLS", "^cuda_ipc"),
        "NCCL_NET_GDR_LEVEL": ("UCX_IB_GPU_DIRECT_RDMA", "no"),
    },
    "Mooncake": {
        "NCCL_IB_HCA": ("MC_TE_FILTERS", ""),
        "NCCL_IB_GID_INDEX": ("MC_GID_INDEX", ""),
        "NCCL_IB_DISABLE": ("MC_FORCE_TCP", "1"),
    },
}


def transport_of(facts: Facts) -> str:
    """The library that printed the decisive line, if it is one of these and not working for NCCL."""
    line = facts.said.partition("\n")[0]
    found = next((name for name, mark in _MARKS.items() if re.search(mark, line, re.IGNORECASE)), "")
    # Only UCX also works under NCCL, as its plugin.
    return "" if "NCCL" in (facts.said if found == "UCX" else line) else found


def for_transport(remedies: list[Remedy], facts: Facts) -> list[Remedy]:
    """With that library's settings for NCCL's, and without the remedies that it has none for."""
    if not (transport := transport_of(facts)):
        return remedies
    own, fitted = _SETTINGS.get(transport, {}), []
    for remedy in remedies:
        env = {name: value for name, value in remedy.env.items() if not name.startswith("NCCL_")}
        env |= {own[name][0]: own[name][1] or value for name, value in remedy.env.items() if name in own}
        if env or not remedy.env:
            fitted.append(dataclasses.replace(remedy, env=env))
    return fitted
