"""What is known of a host, whether the preflight surveyed it or a log shows it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class HostFacts:
    """A version or a network is empty where it is not known."""

    name: str
    torch: str = ""
    nccl: str = ""
    driver: str = ""
    # The one that NCCL chose, such as `IB` or `Socket`.
    network: str = ""
    settings: Mapping[str, str] = field(default_factory=dict)
    # Whether a variable that `settings` lacks is known to be unset. A log shows only some.
    has_every_setting: bool = False
