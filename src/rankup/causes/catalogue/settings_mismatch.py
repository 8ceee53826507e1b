from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Cure
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    name = facts.variable or "every NCCL_ variable"
    yield fix(f"Give {name} one value on all nodes. Look in /etc/nccl.conf and ~/.nccl.conf too.")
    yield workaround(f"Unset {name} everywhere.", cost="NCCL's defaults may be slower")
    yield confirm(
        "Compare this between nodes.", command="env | grep ^NCCL_ | sort; cat /etc/nccl.conf ~/.nccl.conf"
    )


CAUSE = Cause(
    id=CauseId.SETTINGS_MISMATCH,
    title="NCCL's settings differ between ranks",
    about="Settings such as the algorithm, the protocol and the buffer size must be equal on all ranks. NCCL "
    "does not compare most of them, and hangs or fails when they differ.",
    advise=_advise,
    cure=Cure.NONE,
)
