from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant == "cumem" or (facts.nccl_version and facts.nccl_since(2, 19)):
        yield workaround("Share buffers by CUDA IPC in place of cuMem.", NCCL_CUMEM_ENABLE="0", cost="little")
    also = {"NCCL_IB_DISABLE": "1"} if facts.variant == "geforce" else {}
    yield workaround(
        "Turn peer-to-peer transfers off.",
        NCCL_P2P_DISABLE="1",
        cost="traffic goes through host memory",
        **also,
    )
    yield fix(
        "Update the driver, and keep a host's ranks in one container (or share its PID and IPC namespaces) "
        "with all its GPUs visible. GeForce cards since the RTX 40 series have no P2P: leave it off there."
    )
    yield confirm("See which pairs the driver allows.", command="nvidia-smi topo -p2p r")


CAUSE = Cause(
    id="p2p-unsupported",
    title="The GPUs cannot map each other's memory",
    about="NCCL chose P2P for a pair of GPUs, and CUDA refused peer access or the import of the other "
    "process's buffer. NCCL does not fall back to another transport.",
    advise=_advise,
)
