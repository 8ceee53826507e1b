from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    automatic = facts.nccl_since(2, 21, 5)
    gid = "leave NCCL_IB_GID_INDEX unset, as NCCL now picks it" if automatic else "set its RoCE v2 GID index"
    yield fix(
        f"List only adapters that are up, of one link type and on one fabric. For RoCE, {gid}.",
        NCCL_IB_HCA="<adapters>",
        **({} if automatic else {"NCCL_IB_GID_INDEX": "<index, often 3>"}),
    )
    if facts.variant == "gpudirect":
        yield workaround(
            "Turn GPUDirect RDMA off.", NCCL_NET_GDR_LEVEL="0", cost="a copy through host memory"
        )
        yield fix("Load the peer memory module.", command="sudo modprobe nvidia-peermem")
    yield workaround(
        "Use sockets in place of RDMA.", NCCL_IB_DISABLE="1", cost="far less bandwidth between nodes"
    )
    device = f" {facts.word('device', '')}" if facts.device else ""
    yield confirm("Compare ports, link layers and GIDs between nodes.", command=f"ibstat{device}; show_gids")


CAUSE = Cause(
    id="ib-config",
    title="InfiniBand or RoCE is set up wrongly",
    about="NCCL could not open or connect its RDMA queues: the GID index is wrong or empty, the adapters are "
    "on different fabrics, or InfiniBand and RoCE ports are mixed.",
    advise=_advise,
)
