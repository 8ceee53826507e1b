from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Milestone, Rule, Weight
from rankup.causes.nccl_patterns import NOT_FATAL
from rankup.report import Remedy

_RULES = (
    Rule(
        "nccl-connect",
        "NCCL could not connect to {peer}: the attempt timed out or had no route. A firewall is the "
        "usual reason.",
        phrases=(
            "Connection timed out",
            "No route to",
            "Network is unreachable",
            "Software caused connection abort",
            "exceeded timeouts",
        ),
        pattern=r"Call to (?:recv|send)|Net : Connect|socket(?:Start|Poll)Connect|OsSocket\w{0,8}Connect|"
        r"Connect to \S+<\d+>|Call to connect|connect returned",
        unless="retrying",
        weight=Weight.SYMPTOM,
        confidence="likely",
    ),
    Rule(
        "nccl-connect-refused",
        "NCCL's connection to {peer} was refused: a firewall rejects it, the address leads elsewhere, or "
        "that rank had died.",
        phrases=(
            "Connection refused",
            "exceeded retries",
            "exceeded error retry count",
            "socketPollConnect",
            "socketStartConnect",
            "Net : Connect to",
        ),
        pattern=r"Net : Connect|socket(?:Start|Poll)Connect|OsSocket\w{0,8}Connect|Connect to \S+<\d+>|"
        "Call to connect|connect returned|Call to (?:recv|send).*refused",
        unless=rf"{NOT_FATAL}|retrying|timed out|No route|unreachable|connection abort|"
        r"exceeded timeouts|-> \d",
        weight=Weight.SYMPTOM,
        confidence="possible",
    ),
    Rule(
        "nccl-retrying",
        "NCCL keeps failing to connect to a peer.",
        phrases=("retrying",),
        pattern=r"Call to connect returned|connect (?:to \S+ )?returned",
        weight=Weight.HINT,
        confidence="likely",
        survived_by=Milestone.READY,
    ),
    Rule(
        "gloo-connect",
        "Gloo could not connect to {peer}. A firewall is the usual reason.",
        phrases=(
            "Connect timeout",
            "timed out connecting",
            "connectFullMesh failed",
            "failed to connect, willRetry=0",
            "] connect [",
        ),
        pattern=r"gloo|pair\.(?:cc|h)|willRetry",
        unless="closed by|reset by|Broken pipe|wait timeout|Socket Timeout|Failed to recv|ss_family|"
        "Unable to find|Too many open",
        weight=Weight.SYMPTOM,
        confidence="likely",
    ),
    Rule(
        "mpi-connect",
        "MPI could not open a connection between two nodes.",
        phrases=(
            "failed to TCP connect to a peer",
            "unable to complete a TCP connection",
            "mca_btl_tcp_endpoint_complete_connect",
            "does not know how to route a message",
            "unable to connect from",
            "are unable to reach each other",
        ),
        weight=Weight.SYMPTOM,
        confidence="likely",
    ),
    Rule(
        "ucx-no-transport",
        "UCX has no transport that reaches a peer.",
        phrases=("Destination is unreachable", "no active messages transport"),
        pattern=r"UCX\s+ERROR",
        weight=Weight.HINT,
        confidence="likely",
        survived_by=Milestone.READY,
    ),
    Rule(
        "backend-connect",
        "Two ranks cannot connect to each other in either direction.",
        phrases=("cannot connect to each other in either direction",),
        weight=Weight.SYMPTOM,
    ),
    Rule(
        "connect-trace",
        "NCCL failed while it was connecting to a peer; the line with the reason is missing.",
        phrases=("(Operation now in progress)", "(Connection timed out)", "(No route to host)"),
        pattern=r"socket\.(?:cc|h):\d+ (?:\(\w+\) )?-> [26]",
        weight=Weight.HINT,
        confidence="possible",
        survived_by=Milestone.READY,
    ),
)
# A firewall drops or rejects. These are of an address that leads nowhere, such as Docker's or a link's own.
_NO_PATH = r"Network is unreachable|connection abort|\b(?:172\.17\.0|169\.254|192\.168\.122)\.|fe80:"


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.says("UCX.*no active messages"):
        yield fix("Unset UCX_TLS and UCX_NET_DEVICES, or add tcp and an interface that joins the nodes.")
    if facts.said and (facts.one_host or (facts.on_loopback and not facts.several_hosts)):
        yield from _on_one_host(facts)
        return
    where = "NetworkPolicy" if facts.platform == "kubernetes" else "cloud security group"
    firewall = fix(
        "Allow TCP on all ports, in both directions, between the nodes' private addresses: in the "
        f"{where} and in each host's firewall (iptables, nftables, ufw, firewalld). Every rank listens "
        "on random ports, so opening the master port is not enough."
        + (" Containers need --network=host." if facts.platform == "docker" else "")
    )
    instead = f", in place of {facts.interface}" if facts.interface else ""
    interface = workaround(
        f"If the nodes have several interfaces, name the one that joins them{instead}.",
        cost="none",
        **facts.interface_settings(),
    )
    peer = workaround(
        "If it is always one peer, its rank has died or its node is at fault. Read its log, and run without "
        "that node.",
        cost="that node",
    )
    if not facts.said:  # a probe, unlike a log, rules the interface out
        yield firewall
    elif facts.progressed:  # so the path was open
        yield from (peer, firewall, interface)
    elif facts.says("refused"):  # something answered, which a firewall seldom lets it
        yield from (peer, interface, firewall) if facts.interface else (interface, peer, firewall)
    elif facts.says(_NO_PATH) and not facts.interface:
        yield from (interface, firewall)
    else:
        yield from (firewall, interface)
    if facts.shows(r"Open MPI|btl_tcp"):
        yield workaround(
            "Give MPI the same interface.",
            command="mpirun --mca btl_tcp_if_include <interface> --mca oob_tcp_if_include <interface> ...",
            cost="none",
        )
    if not facts.serves:
        yield workaround(
            "Start the job with rankup, which can carry all traffic through the master port.",
            command="rankup run <torchrun's flags> <script>",
            cost="much less bandwidth than NCCL",
        )
    target = facts.word("address", "peer")
    yield confirm(
        "With the job stopped, listen on a spare port on the peer (nc -l 45000) and connect from this node.",
        command=f"nc -vz -w 5 {target} 45000",
    )


def _on_one_host(facts: Facts) -> Iterator[Remedy]:
    yield fix(
        "The peer is on this machine, so it had most likely ended, or its address is stale. Look for its own "
        "error, and for ranks or a store left from an earlier run."
    )
    yield workaround(
        "Keep the traffic on loopback, clear of the host's firewall and any VPN.",
        cost="one node only",
        **dict.fromkeys(facts.interface_settings(), "lo"),
    )
    yield confirm(
        "Look for processes of an earlier run, and for firewall rules.", command="ss -ltnp; sudo iptables -S"
    )


CAUSE = Cause(
    id=CauseId.PEER_UNREACHABLE,
    title="A rank cannot connect to its peer",
    about="The ranks met at the store, but a direct connection between two of them timed out or had no "
    "route. NCCL and Gloo listen on ports that the kernel picks, which a firewall or security group that "
    "opens only the master port drops.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "gpu1:20:44 [0] misc/socket.cc:100 NCCL WARN socketStartConnect: Connect to 10.4.0.1<40113> failed :"
        " No route to host",
        "gpu1:20:44 [0] misc/socket.cc:100 NCCL WARN Net : Connect to 10.4.0.1<40113> failed : Connection "
        "refused",
        "gpu1:20:44 [0] NCCL INFO Call to connect returned Connection timed out, retrying",
    ),
    blames_reporter=False,
)
