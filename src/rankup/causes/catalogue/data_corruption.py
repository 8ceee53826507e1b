from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Cure, Rule
from rankup.report import Remedy

_RULES = (
    Rule(
        "wrong-values",
        "A collective completed, but returned wrong values.",
        phrases=("Out of bounds values",),
        pattern="values : [1-9]",
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    has_plugin = facts.network not in ("", "Socket", "IB")
    if has_plugin or facts.several_hosts:
        yield workaround(
            "Test again over plain sockets. If the values are then right, update the network plugin, "
            "libfabric or the adapters' firmware, or turn GPUDirect RDMA off (NCCL_NET_GDR_LEVEL=0).",
            NCCL_NET="Socket",
            cost="far less bandwidth between nodes",
        )
    yield workaround(
        "Turn peer-to-peer transfers off, and test again.",
        NCCL_P2P_DISABLE="1",
        cost="traffic goes through host memory",
    )
    yield fix(
        "Disable ACS and the IOMMU, and update the driver. If one GPU is always involved, replace it. "
        "Distrust checkpoints that were made here."
    )
    yield confirm("Run an all-reduce whose values are checked.", command="rankup check --nproc-per-node gpu")


CAUSE = Cause(
    id=CauseId.DATA_CORRUPTION,
    title="A collective returns wrong values",
    about="Transfers complete, but the result is wrong. Broken PCIe peer-to-peer, a driver fault or failing "
    "hardware can do this, and training then diverges without an error.",
    advise=_advise,
    rules=_RULES,
    examples=("# Out of bounds values : 12 FAILED",),
    cure=Cure.NODE,
    blames_reporter=False,
)
