"""When a hang is put down to peer-to-peer transfers: in a live job, a log or a trial."""

from __future__ import annotations

from collections.abc import Collection

from rankup.report import Confidence

# PCIe gets a few channels, NVLink a dozen or more. It is over PCIe that ACS and the IOMMU break P2P.
_MOST_PCIE_CHANNELS = 8


def p2p_hang(
    transports: Collection[str], *, in_first_collective: bool, one_host: bool, channels: int = 0
) -> Confidence | None:
    """How surely a hang of NCCL, with every rank present, is a `p2p-hang`. None if it is not.

    `transports` are NCCL's names for the job's links, and are empty where these are not known.
    """
    if not in_first_collective:
        return None  # links that have moved data are not blocked
    if not transports:
        return "possible" if one_host else None
    if not any(each.startswith("P2P") for each in transports):
        return None
    over_nvlink = channels > _MOST_PCIE_CHANNELS or any(each.endswith("/read") for each in transports)
    over_network = any(each.startswith("NET") for each in transports)
    return "possible" if over_nvlink or over_network else "likely"
