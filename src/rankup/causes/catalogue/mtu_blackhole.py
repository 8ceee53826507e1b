from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    yield workaround(
        "Lower the MTU on every node to what the path carries.",
        command=f"sudo ip link set {facts.word('interface', 'interface')} mtu {facts.size or 1500}",
        cost="a little bandwidth",
    )
    yield fix("Give every interface, switch and tunnel on the path the same MTU, and let ICMP through.")
    yield confirm(
        "Small pings pass, and large ones do not.",
        command=f"ping -c 3 -M do -s 8972 {facts.word('address', 'peer')}",
    )


CAUSE = Cause(
    id=CauseId.MTU_BLACKHOLE,
    title="Large packets are dropped between hosts",
    about="The hosts send larger packets than the path carries, and nothing tells them. Connections open and "
    "small messages pass; the first large transfer hangs.",
    advise=_advise,
)
