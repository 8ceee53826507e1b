"""A machine's RDMA cards: what they are, and what Linux shows of them."""

import ipaddress
import struct
from dataclasses import dataclass

_GIDS = 8  # as in native/verbs/cards.cpp
_STATES = {True: ("4: ACTIVE", "5: LinkUp"), False: ("1: DOWN", "3: Disabled")}


@dataclass(frozen=True)
class Card:
    """A RoCE card with one port. The hosts reach each other through routers, so only RoCE v2 gets through.

    Each of `addresses` takes two places in the table of GIDs, for RoCE v1 and v2. It is "link-local",
    "routed", "stray" (an IPv4 address that no peer reaches) or "empty".
    """

    addresses: tuple = ("link-local", "routed")
    down: bool = False
    # The port is ACTIVE, but all its traffic is lost.
    silent: bool = False
    # The first queue pair that sends through it gets no answer.
    fails_once: bool = False
    # What sysfs says that the port has negotiated, in Gb/s.
    rate: int = 100


class InstalledCard:
    """Card `number` of a test host. Its condition is in a file of `directory`, and its port in sysfs."""

    def __init__(self, card, number, host, directory):
        self.name = f"mlx5_{number}"
        self.sysfs = directory / "sys/class/infiniband" / self.name
        self._link = directory / self.name
        self._link.write_bytes(struct.pack("4I", 0, card.silent, card.fails_once, 0))

        place = ipaddress.IPv4Address(host.address).packed[-1]
        guid = f"0200:00ff:fe00:{number:02x}{place:02x}"
        ipv4 = {"routed": f"198.18.{number}.{place}/24", "stray": f"10.{number}.0.{place}/32"}
        gids = {"link-local": f"fe80::{guid}", "empty": "::"}
        for kind, address in ipv4.items():
            gids[kind] = f"::ffff:{address.partition('/')[0]}"
            if kind in card.addresses:
                host.sh(f"ip address replace {address} dev eth0")

        files = {"node_guid": guid, "sys_image_guid": guid, "node_type": "1: CA"}
        files |= {"ports/1/link_layer": "Ethernet", "ports/1/rate": f"{card.rate} Gb/sec (4X EDR)"}
        kinds = [kind for kind in card.addresses for _ in range(2)]
        for index, kind in enumerate(kinds + ["empty"] * (_GIDS - len(kinds))):
            used, version = kind != "empty", "RoCE v2" if index % 2 else "IB/RoCE v1"
            files[f"ports/1/gids/{index}"] = _in_full(gids[kind])
            files[f"ports/1/gid_attrs/types/{index}"] = version if used else ""
            files[f"ports/1/gid_attrs/ndevs/{index}"] = "eth0" if used else ""
        for name, text in files.items():
            self._show(name, text)
        self.set_link(up=not card.down)

    def set_link(self, *, up):
        """Programs that have the card open get an event."""
        (changes,) = struct.unpack_from("I", self._link.read_bytes())
        changes += changes % 2 == up
        for name, text in zip(("state", "phys_state"), _STATES[up], strict=True):
            self._show(f"ports/1/{name}", text)
        self._show("ports/1/counters/link_downed", (changes + 1) // 2)
        self._set(0, changes)

    def set_silent(self, silent):
        self._set(1, silent)

    def fail_once(self):
        self._set(2, 1)

    def set_speed(self, megabytes_a_second):
        self._set(3, megabytes_a_second)

    def _set(self, field, value):
        """Writes a field of `Link` in native/verbs/verbs.h."""
        with self._link.open("r+b") as file:
            file.seek(4 * field)
            file.write(struct.pack("I", value))

    def _show(self, name, text):
        """A reader never finds the file half written."""
        path, draft = self.sysfs / name, self._link.with_suffix(".draft")
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(f"{text}\n" if text != "" else "")
        draft.replace(path)


def _in_full(address):
    return ipaddress.IPv6Address(address).packed.hex(":", 2)
