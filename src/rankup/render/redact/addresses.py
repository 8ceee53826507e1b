"""Addresses. Two aliases share exactly as many leading bits as the addresses did, so subnets survive."""

from __future__ import annotations

import ipaddress
import re

from rankup.render.redact.names import Aliases

_HEX = "[0-9A-Fa-f]"
_IPV4 = r"(?<!\d)(?<!\d\.)(?:\d{1,3}\.){3}\d{1,3}(?!\d|\.\d)(?:/\d{1,2}(?![\w/.]\w))?"
# Only ranges in use, since `c10d::` is a valid address too.
_IPV6 = (
    rf"(?<![A-Za-z0-9])(?:(?:[23]{_HEX}|[fF][c-eC-E]|00){_HEX}{{2}}|:)(?::{_HEX}{{0,4}}){{2,8}}(?!\w|\.\d)"
)
_MAC = rf"(?<![A-Za-z0-9]){_HEX}{{2}}(?::{_HEX}{{2}}){{5,19}}(?!\w)"
_GPU = rf"\bGPU-{_HEX}{{8}}(?:-{_HEX}{{4,12}}){{4}}"
PATTERN = "|".join((_GPU, _MAC, _IPV4, _IPV6))

_BEFORE_A_VERSION = re.compile(
    r"(?:version|\bv|==|\.so\.|cuda|cudnn|cublas|nccl|rccl|rocm|driver|firmware|ofed(?:_linux)?|torch|kernel)"
    r"[ :=_-]{0,3}$",
    re.IGNORECASE,
)
# Aliases lie in reserved ranges, so that none is somebody's real address.
_FIRST_IPV4_NETWORK = 240
_FIRST_IPV6_NETWORK = 0x3FFF_0000
_KEPT_BITS = 8  # The last byte identifies nobody, and tells a gateway or a broadcast from a host.


class Addresses:
    def __init__(self, aliases: Aliases) -> None:
        self._aliases = aliases
        self._networks: dict[int, dict[int, int]] = {4: {}, 6: {}}
        self._flips: dict[tuple[int, int, int], int] = {}

    def hide(self, text: str, before: str) -> str:
        """The alias of what `PATTERN` matched. `before` is the text that leads up to it."""
        if text.startswith("GPU-"):
            return "GPU-" + self._aliases("uuid", text)
        if re.fullmatch(_MAC, text):
            return self._aliases("mac", text.lower())
        if "." in text:
            return text if _BEFORE_A_VERSION.search(before) else self._ipv4(text)
        try:
            return self._ipv6(ipaddress.IPv6Address(text)) or text
        except ValueError:
            # A port, or the colon of a sentence, may follow without brackets.
            address, colon, rest = text.rpartition(":")
            return self.hide(address, before) + colon + rest if address.count(":") > 1 else text

    def _ipv4(self, text: str) -> str:
        try:
            interface = ipaddress.IPv4Interface(text)
        except ValueError:
            address, slash, rest = text.partition("/")
            return self._ipv4(address) + slash + rest if slash else text
        first = int(interface) >> 24
        if first in (0, 127) or first >= 224:  # Any address, loopback, multicast and masks.
            return text
        host = self._scramble(int(interface), 24)
        if interface.ip == interface.network.network_address:
            host &= int(interface.netmask)
        network = _FIRST_IPV4_NETWORK + self._number(4, first)
        return ".".join(map(str, (network, *host.to_bytes(3, "big")))) + "".join(text.partition("/")[1:])

    def _ipv6(self, address: ipaddress.IPv6Address) -> str | None:
        value = int(address)
        if address.ipv4_mapped:
            return "::ffff:" + self._ipv4(str(address.ipv4_mapped))
        if value >> 112 == 0 or (address.is_link_local and value % 2**64 == 0):
            return None
        network = value >> 96 if address.is_link_local else _FIRST_IPV6_NETWORK + self._number(6, value >> 96)
        return str(ipaddress.IPv6Address(network << 96 | self._scramble(value, 96)))

    def _number(self, version: int, network: int) -> int:
        return self._networks[version].setdefault(network, len(self._networks[version]))

    def _scramble(self, value: int, bits: int) -> int:
        """Flip each of the low `bits` by a choice that depends only on the bits above it.

        The first address to need a choice makes it so that its own bit comes out as 0.
        """
        alias = 0
        for shift in reversed(range(_KEPT_BITS, bits)):
            bit = value >> shift & 1
            flip = self._flips.setdefault((bits, shift, value >> shift + 1), bit)
            alias = alias << 1 | bit ^ flip
        return alias << _KEPT_BITS | value % (1 << _KEPT_BITS)
