from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    adapter = facts.device or "the adapter"
    yield fix(
        f"If the job had been running, check the cable and switch port of {adapter}, and that the peer was "
        "alive. If it never passes traffic, check the GID index, NCCL_IB_HCA, the MTU and RoCE flow control."
    )
    yield workaround("Ride out short outages.", NCCL_IB_TIMEOUT="22", cost="a dead link is noticed later")
    yield workaround(
        "Use sockets in place of RDMA.", NCCL_IB_DISABLE="1", cost="far less bandwidth between nodes"
    )
    yield confirm(
        "Test the link without NCCL; run the same on the peer without an address.",
        command=f"ib_write_bw -d {facts.word('device', 'adapter')} {facts.word('address', 'peer')}",
    )


CAUSE = Cause(
    id="ib-link-error",
    title="An InfiniBand or RoCE transfer failed",
    about="The adapter gave up on a transfer (status 12 is 'retry exceeded'), or a port went down. Flush "
    "errors (status 5) on other queues follow from the first.",
    advise=_advise,
)
