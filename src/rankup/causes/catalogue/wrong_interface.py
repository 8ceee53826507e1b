from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Milestone, Rule
from rankup.report import Remedy

_RULES = (
    Rule(
        "nccl-no-interface",
        "No network interface matches NCCL_SOCKET_IFNAME, or none is up.",
        phrases=(
            "no socket interface found",
            "NET/Socket : no interface found",
            "No usable listening interface",
            "No interface found in the same subnet",
            "No IP interface found",
            "no device found matching",
            "no device found after excluding",
        ),
    ),
    Rule(
        "gloo-no-interface",
        "GLOO_SOCKET_IFNAME names an interface that this machine does not have, or that has no address.",
        phrases=("Unable to find address for", "Unable to find interface for", "makeDeviceForInterface()"),
        unless=r"address for:? (?:[\w-]+\.[a-z][\w.-]+|localhost)|rp != nullptr",
    ),
    Rule(
        "engine-address",
        "The engine tried to listen on an address that is not one of this machine's.",
        phrases=("ZMQError: Cannot assign requested address", "ZMQError: No such device"),
        confidence="likely",
        variant="serving",
    ),
    Rule(
        "mixed-families",
        "Some ranks chose an IPv4 address and others an IPv6 one.",
        phrases=("ss_family ==", "address family mismatch"),
        confidence="likely",
    ),
    Rule(
        "launcher-no-interface",
        "The launcher found no interface on which all nodes reach each other.",
        phrases=(
            "Unable to find a set of common task-to-task",
            "was unable to connect to",
            "received unexpected process identifier",
            "invalid value was given for btl_tcp_if",
            "did not find interface matching",
        ),
        pattern="task-to-task|horovod|process identifier|btl_tcp_if|interface matching",
        confidence="likely",
        survived_by=Milestone.READY,
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant == "serving":
        yield fix(
            "On each node, give the engine that node's own IP address, not node 0's and no name: in "
            "VLLM_HOST_IP or SGLANG_HOST_IP, and for NIXL in VLLM_NIXL_SIDE_CHANNEL_HOST."
        )
    instead = f", in place of {facts.interface}" if facts.interface else ""
    yield workaround(
        f"On each node, name the interface that reaches the other nodes{instead}. Write it without spaces "
        "or quotes; Gloo needs the exact name.",
        cost="none",
        **facts.interface_settings(),
    )
    if facts.launcher == "mpirun":
        yield workaround(
            "Give MPI the same interface.",
            command="mpirun --mca btl_tcp_if_include <interface> ...",
            cost="none",
        )
    yield fix("Keep the setting in the job's environment, or NCCL's in /etc/nccl.conf on each node.")
    yield confirm(
        "List the interfaces, and see which one leads to another node.",
        command="ip -br addr; ip route get <another node's address>",
    )


CAUSE = Cause(
    id=CauseId.WRONG_INTERFACE,
    title="The wrong network interface was chosen",
    about="NCCL takes the first interface that matches, without testing it. A container bridge, loopback, a "
    "link-local address or another subnet leads nowhere, and a name that does not exist matches nothing.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "gpu1:20:44 [0] bootstrap.cc:100 NCCL WARN Bootstrap : no socket interface found",
        "RuntimeError: [enforce fail at gloo/transport/tcp/device.cc:83] ifa != nullptr. Unable to find "
        "address for: ens5",
        "RuntimeError: [enforce fail at gloo/transport/tcp/device.cc:276] ss1.ss_family == ss2.ss_family. 2 "
        "vs 10",
    ),
    explains=(CauseId.PEER_UNREACHABLE, CauseId.MASTER_UNREACHABLE, CauseId.NET_PLUGIN),
)
