from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant == "efa":
        yield fix(
            "Install matching EFA, libfabric and aws-ofi-nccl releases on every node, pass the EFA devices "
            "into the container, and allow all traffic within the security group, outbound too."
        )
    else:
        yield fix(
            "Give every node the same network plugin, built for this NCCL, and the same devices. Set "
            "NCCL_NET only to a network that every node has."
        )
    settings = {"NCCL_NET_PLUGIN": "none", "NCCL_NET": "Socket"} if facts.nccl_since(2, 12) else {}
    yield workaround(
        "Use plain sockets on every node."
        + ("" if settings else " Take libnccl-net.so off the library path."),
        cost="far less bandwidth between nodes",
        **(settings or {"NCCL_IB_DISABLE": "1"}),
    )
    yield confirm(
        "Compare the 'Using network' lines of all ranks.", NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET"
    )


CAUSE = Cause(
    id="net-plugin",
    title="NCCL's network plugin failed, or ranks use different networks",
    about="A vendor plugin (EFA or Slingshot through OFI, SHARP, UCX, gIB) failed, or it loaded on some nodes "
    "only, so that one rank speaks RDMA to another that expects sockets.",
    advise=_advise,
)
