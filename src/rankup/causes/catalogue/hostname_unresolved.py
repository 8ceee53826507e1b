import re
from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Milestone, Rule, Weight
from rankup.report import Remedy

_RULES = (
    Rule(
        "store-lookup",
        "The name {name} does not resolve.",
        phrases=("network addresses of", "network addresses cannot be retrieved"),
        pattern="gai error|cannot be retrieved",
        weight=Weight.HINT,
        confidence="likely",
        survived_by=Milestone.NETWORK,
    ),
    Rule(
        "lookup-failed",
        "A host name that the job needs does not resolve.",
        phrases=(
            "Name or service not known",
            "Temporary failure in name resolution",
            "nodename nor servname",
            "host not found",
            "No address associated with hostname",
            "getaddrinfo failed",
            "gaierror",
            "Unknown host",
            "Could not resolve hostname",
            "error encountered when getting address info",
            "socket.herror",
            "makeDeviceForHostname()",
            "No such host is known",
            "DNS resolution failed for",
        ),
        unless=r"gai error: -?\d|http|urllib|huggingface|wandb|NewConnectionError|NameResolutionError|"
        "urlopen|sudo:|_HOST not found",
        during=r"^(?![\s\S]*(?:urllib|requests/|http))",
        survived_by=Milestone.NETWORK,
    ),
    Rule(
        "gloo-loopback-fallback",
        "This machine's name does not resolve, so Gloo listens on loopback, where no other host can "
        "reach it.",
        phrases=("Unable to resolve hostname to a (local) address",),
        weight=Weight.HINT,
        confidence="likely",
        variant="own-name",
        survived_by=Milestone.READY,
    ),
    Rule(
        "peer-on-loopback",
        "Gloo was told to find {peer}, which is loopback: a host name resolves to that.",
        phrases=("remote=[127.", "connect [127.", "remote=[::1]", "connect [::1]", "127.0.1.1"),
        pattern="refused|timed out|failed to connect|timeout",
        unless=r"closed by|reset by|NCCL|Read error|remote=\[127\.0\.0\.1\]:\d+\)",
        confidence="likely",
        variant="own-name",
        relayed=True,
    ),
    Rule(
        "gloo-own-name",
        "Gloo found no address for this machine's name.",
        phrases=("Unable to find address for",),
        pattern=r"address for:? (?:[\w-]+\.[a-z][\w.-]+|localhost)|rp != nullptr",
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    is_of_node_0 = bool(facts.address) and facts.variant != "own-name" and not facts.on_loopback
    name = facts.address if is_of_node_0 else "each node's name"
    if is_of_node_0 and re.search(r"[][/]|^[^:]+:\d+$", name):
        yield fix(f"Write the master address, {name}, without brackets, scheme or port.")
        is_of_node_0, name = False, "each node's name"
    if facts.says("Address family for hostname"):
        yield fix("The master address is of a family that this machine does not use. Give its IPv4 address.")
    yield workaround(
        "Give node 0 by its IP address (--master-addr, and --local-addr for a c10d rendezvous), and "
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
    word = facts.word("address", "name") if is_of_node_0 else '"$(hostname)"'
    yield confirm("On every node, this should print a routable address.", command=f"getent hosts {word}")


CAUSE = Cause(
    id=CauseId.HOSTNAME_UNRESOLVED,
    title="A host name does not resolve to a usable address",
    about="torchrun and Gloo tell their peers to connect to this machine's host name, or to what it resolves "
    "to. If it does not resolve, or resolves to loopback as on Debian and Ubuntu, peers cannot connect.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "[W socket.cpp:697] [c10d] The IPv6 network addresses of (trainer-0, 29500) cannot be retrieved (gai"
        " error: -2 - Name or service not known).",
        "ValueError: host not found: Name or service not known",
        "[W ProcessGroupGloo.cpp:751] Warning: Unable to resolve hostname to a (local) address. Using the "
        "loopback address as fallback.",
    ),
    explains=(CauseId.MASTER_UNREACHABLE, CauseId.PEER_UNREACHABLE, CauseId.RANK_MISSING),
)
