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
            "Host is unreachable",
        ),
        pattern=r"Call to (?:recv|send)|Net : Connect|socket(?:Start|Poll)Connect|OsSocket\w{0,8}Connect|"
        r"Connect to \S+<\d+>|Call to connect|connect returned",
        unless="retrying",
        weight=Weight.SYMPTOM,
        confidence="likely",
        example="gpu2:71:88 [0] misc/socket.cc:456 NCCL WARN socketStartConnect: Connect to "
        "10.4.0.1<40113> failed : No route to host",
        near_miss="gpu2:71:88 [0] NCCL INFO Call to connect returned Connection timed out, retrying",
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
            "Call to connect timeout",
            "socketStartConnect",
            "Net : Connect to",
        ),
        pattern=r"Net : Connect|socket(?:Start|Poll)Connect|OsSocket\w{0,8}Connect|Connect to \S+<\d+>|"
        "Call to connect|connect returned",
        unless=rf"{NOT_FATAL}|retrying|timed out|No route|unreachable|connection abort|"
        r"exceeded timeouts|-> \d",
        weight=Weight.SYMPTOM,
        confidence="possible",
        example="gpu2:71:88 [0] include/socket.h:403 NCCL WARN Connect to 10.4.0.1<40113> failed : "
        "Connection refused",
        near_miss="gpu2:71:88 [0] NCCL INFO Call to connect returned Connection refused, retrying",
    ),
    Rule(
        "nccl-retrying",
        "NCCL keeps failing to connect to a peer.",
        phrases=("retrying",),
        pattern=r"Call to connect returned|connect (?:to \S+ )?returned",
        weight=Weight.HINT,
        confidence="likely",
        survived_by=Milestone.READY,
        example="gpu2:71:88 [0] NCCL INFO Call to connect returned Connection timed out, retrying",
        near_miss="Download failed, retrying in 5 s",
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
            "]: Connection timed out",
            "]: No route to host",
        ),
        pattern=r"gloo|pair\.(?:cc|h)|willRetry",
        unless="closed by|reset by|Broken pipe|wait timeout|Socket Timeout|Failed to recv|ss_family|"
        "Unable to find|Too many open",
        weight=Weight.SYMPTOM,
        confidence="likely",
        example="RuntimeError: Gloo connectFullMesh failed with [gloo/transport/tcp/pair.cc:144] no error",
        near_miss="RuntimeError: Gloo connectFullMesh failed with [gloo/transport/tcp/pair.cc:534] "
        "Connection closed by peer [10.4.0.1]:3319",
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
        example="WARNING: Open MPI failed to TCP connect to a peer MPI process.",
        near_miss="[gpu1:311] btl: tcp: attempting to connect() to address 10.4.0.2 on port 1024",
    ),
    Rule(
        "backend-connect",
        "Two ranks cannot connect to each other in either direction.",
        phrases=("cannot connect to each other in either direction",),
        weight=Weight.SYMPTOM,
        example="rankup.backend.errors.UnreachableError: rankup: rank 0 (gpu1) and rank 1 (gpu2) cannot "
        "connect to each other in either direction; rank 0 tried 10.4.0.2:40123 (no answer)",
        near_miss="rankup INFO rank 0 and rank 1 connect to each other by TCP",
    ),
    Rule(
        "connect-trace",
        "NCCL failed while it was connecting to a peer; the line with the reason is missing.",
        phrases=("(Operation now in progress)", "(Connection timed out)", "(No route to host)"),
        pattern=r"socket\.(?:cc|h):\d+ (?:\(\w+\) )?-> [26]",
        weight=Weight.HINT,
        confidence="possible",
        survived_by=Milestone.READY,
        example="gpu1:20:44 [0] NCCL INFO misc/socket.cc:504 -> 2 (Operation now in progress)",
        near_miss="gpu1:20:44 [0] NCCL INFO misc/socket.cc:47 -> 3",
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.said and (facts.one_host or (facts.on_loopback and not facts.several_hosts)):
        yield from _on_one_host(facts)
        return
    where = "NetworkPolicy" if facts.platform == "kubernetes" else "cloud security group"
    yield fix(
        "Allow TCP on all ports, in both directions, between the nodes' private addresses: in the "
        f"{where} and in each host's firewall (iptables, nftables, ufw, firewalld). Every rank listens "
        "on random ports, so opening the master port is not enough."
        + (" Containers need --network=host." if facts.platform == "docker" else "")
    )
    if facts.said:  # a log, unlike a probe, cannot rule the interface out
        instead = f", in place of {facts.interface}" if facts.interface else ""
        yield workaround(
            f"If the nodes have several interfaces, name the one that joins them{instead}.",
            cost="none",
            **facts.interface_settings(),
        )
    if facts.shows(r"Open MPI|btl_tcp"):
        yield workaround(
            "Name it for MPI too.",
            command="mpirun --mca btl_tcp_if_include <interface> --mca oob_tcp_if_include <interface> ...",
            cost="none",
        )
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
    yield confirm("Look for leftovers, and for rules on this host.", command="ss -ltnp; sudo iptables -S")


CAUSE = Cause(
    id=CauseId.PEER_UNREACHABLE,
    title="A rank cannot connect to its peer",
    about="The ranks met at the store, but a direct connection between two of them timed out or had no "
    "route. NCCL and Gloo listen on ports that the kernel picks, which a firewall or security group that "
    "opens only the master port drops.",
    advise=_advise,
    rules=_RULES,
    blames_reporter=False,
)
