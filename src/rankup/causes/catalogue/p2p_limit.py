from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Rule
from rankup.report import Remedy

_RULES = (
    Rule(
        "too-many-peers",
        "A GPU has no peer mappings left: CUDA allows eight for each, over all processes.",
        phrases=("peer mapping resources exhausted", "cudaErrorTooManyPeers", "CUDA_ERROR_TOO_MANY_PEERS"),
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    yield workaround(
        "Turn peer-to-peer transfers off.", NCCL_P2P_DISABLE="1", cost="traffic goes through host memory"
    )
    yield workaround(
        "Or keep P2P only between GPUs on one PCIe switch (NCCL_P2P_LEVEL=0 turns it all off).",
        NCCL_P2P_LEVEL="PIX" if facts.nccl_since(2, 6) else "1",
        cost="the other pairs go through host memory",
    )
    yield fix("Use at most eight GPUs in a job, and stop whatever else holds peer mappings, such as Xorg.")
    yield confirm("Look for other processes on the GPUs.", command=facts.gpu_tools.users)


CAUSE = Cause(
    id=CauseId.P2P_LIMIT,
    title="A GPU has run out of peer mappings",
    about="Without NVSwitch, CUDA allows each GPU eight peers, counted over all processes on the machine. "
    "Jobs on nine or more GPUs can exceed that.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "gpu1:20:44 [0] transport/p2p.cc:100 NCCL WARN failed to peer with device 0(=1a000): 711 peer "
        "mapping resources exhausted",
    ),
    explains=(CauseId.P2P_UNSUPPORTED,),
)
