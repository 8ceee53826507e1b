from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Milestone, Rule, Weight
from rankup.report import Remedy

_RULES = (
    Rule(
        "store-connect-timeout",
        "The connection to {store} timed out.",
        phrases=(
            "client socket has timed out",
            "failed to connect to any network address",
            "connect() timed out",
            "TCP client failed to connect",
        ),
        weight=Weight.SYMPTOM,
    ),
    Rule(
        "store-connect-failed",
        "The connection to {store} failed.",
        phrases=(
            "client socket has failed to connect",
            "server socket on",
            "UNAVAILABLE: failed to connect to all addresses",
            "Failed to connect to GCS",
            "Unable to connect to GCS",
            "Could not find any running Ray instance",
            "Failed to connect to Ray at",
        ),
        unless=r"10049|errno: (?:97|99|22)\b|has started|has accepted|failed to bind",
        weight=Weight.SYMPTOM,
        confidence="likely",
        survived_by=Milestone.NETWORK,
    ),
    Rule(
        "jax-coordinator",
        "The connection to JAX's coordinator, in process 0, failed.",
        phrases=("Failed to connect to distributed JAX controller",),
        pattern="Deadline Exceeded|UNAVAILABLE",
        unless="waited too long|Barrier",
        weight=Weight.SYMPTOM,
        confidence="likely",
    ),
    Rule(
        "store-socket-error",
        "The connection to the rendezvous store failed.",
        phrases=(
            "Connection refused",
            "Connection timed out",
            "No route to host",
            "Network is unreachable",
            "Cannot assign requested address",
            "actively refused",
        ),
        pattern="(?:Runtime|DistNetwork|DistStore|Timeout|Value)Error",
        unless=r"gloo|nccl|pair\.|urllib|http",
        during=r"TCPStore|_create_c10d_store|_rendezvous_handler|rendezvous\.py|init_process_group|"
        "DistNetworkError",
        weight=Weight.SYMPTOM,
        confidence="likely",
    ),
    Rule(
        "store-silent",
        "The node that should hold the rendezvous store does not answer.",
        phrases=("Socket Timeout", "wait timeout after"),
        during="c10d_rendezvous_backend",
        weight=Weight.SYMPTOM,
        confidence="likely",
    ),
    Rule(
        "rendezvous-failed",
        "torchrun could not connect to its rendezvous store.",
        phrases=(
            "RendezvousConnectionError",
            "connection to the C10d store has failed",
            "connection to etcd has failed",
        ),
        weight=Weight.VAGUE,
        confidence="likely",
    ),
    Rule(
        "master-address-not-local",
        "The master address is not one of this machine's, so the rendezvous store could not start on it.",
        phrases=("server socket has failed to listen",),
        pattern="errno: 99|EADDRNOTAVAIL|10049",
        weight=Weight.SYMPTOM,
        confidence="likely",
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    port = facts.port or "<port>"
    if facts.says("to GCS|running Ray instance|to Ray at"):
        yield fix(
            "Ray's head does not answer. Start it, give every node its address, and open its port. If it is "
            "gone, clear what points to it: RAY_ADDRESS, and the last cluster's state.",
            command="ray stop --force; ray start --head",
        )
    elif facts.on_loopback:
        yield fix(
            f"{facts.address} is this machine, so the network is not at fault: nothing listened there. On "
            "one node, see whether rank 0 started at all. On several, give every node the real address of "
            "node 0."
        )
    else:
        yield fix(
            "Start node 0 too, give every node an address of node 0 that it can reach (not localhost, nor a "
            f"public address behind NAT), and allow TCP to port {port} in the cloud's and the host's "
            f"firewall." + (" Containers need --network=host." if facts.platform == "docker" else "")
        )
    if facts.engine == "vllm" and not facts.on_loopback:
        yield fix(
            "vLLM guesses each node's address. Give it the right one; on a single node, 127.0.0.1.",
            VLLM_HOST_IP="<address>",
        )
    if facts.says("UNAVAILABLE|DEADLINE_EXCEEDED|to GCS"):
        yield fix("gRPC obeys http_proxy and https_proxy. Unset them, or put that address in no_proxy.")
    if facts.port == 29400 or facts.shows("c10d_rendezvous|C10d store"):
        yield fix(
            "With a c10d rendezvous, a node opens the store only if the endpoint is its own host name or "
            "address. Make them agree in /etc/hosts, or tell node 0 so.",
            command="torchrun --rdzv-conf is_host=1 ...",
        )
    if facts.takes_torchruns_flags and not facts.several_hosts:
        yield workaround(
            "On a single machine, use loopback: --standalone, or --master-addr 127.0.0.1.",
            command="torchrun --standalone ...",
            cost="one node only",
        )
    yield confirm(
        "While node 0 waits, try its port from this node. 'Refused' means that nothing listens, so read "
        "node 0's log; silence means a firewall or a wrong address.",
        command=f"nc -vz -w 5 {facts.word('address', 'master')} {port}",
    )


CAUSE = Cause(
    id=CauseId.MASTER_UNREACHABLE,
    title="The rendezvous store cannot be reached",
    about="Every rank begins by connecting to MASTER_ADDR:MASTER_PORT. That connection was refused, timed "
    "out or had no route: node 0 is not running, the address is wrong, or a firewall is in the way.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "torch.distributed.DistNetworkError: The client socket has timed out after 60000ms while trying to "
        "connect to (10.4.0.1, 29500).",
        "[W socket.cpp:663] [c10d] The client socket has failed to connect to [gpu1]:29500 (errno: 113 - No "
        "route to host).",
        "Failed to connect to distributed JAX controller: DEADLINE_EXCEEDED: Deadline Exceeded",
    ),
    explains=(CauseId.RANK_MISSING,),
    blames_reporter=False,
)
