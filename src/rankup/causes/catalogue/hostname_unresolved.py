from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    name = facts.address or "each node's name"
    yield workaround(
        "Give the master as an IP address (--master-addr, and --local-addr for a c10d rendezvous), and "
        "name the interface so that no host name is looked up.",
        cost="none",
        **facts.interface_settings(),
    )
    if facts.platform == "kubernetes":
        yield fix(f"Make {name} resolve: a headless Service with publishNotReadyAddresses: true.")
    else:
        yield fix(
            f"Make {name} resolve to its real address on every node, in DNS or /etc/hosts. "
            "Remove any line there that puts it on 127.0.1.1."
        )
    word = facts.word("address", "name") if facts.address else '"$(hostname)"'
    yield confirm("On every node, this should print a routable address.", command=f"getent hosts {word}")


CAUSE = Cause(
    id="hostname-unresolved",
    title="A host name does not resolve to a usable address",
    about="torchrun and Gloo tell their peers to connect to this machine's host name, or to what it resolves "
    "to. If it does not resolve, or resolves to loopback as on stock Debian and Ubuntu, peers cannot connect.",
    advise=_advise,
)
