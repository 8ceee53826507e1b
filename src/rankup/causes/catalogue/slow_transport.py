from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    yield workaround("If RDMA was turned off and now works, turn it on.", NCCL_IB_DISABLE="0", cost="none")
    yield fix("Install rdma-core and any vendor plugin, and pass /dev/infiniband into the container.")
    yield confirm("Inside the job's container, a port should be active.", command="ibv_devinfo")


CAUSE = Cause(
    id=CauseId.SLOW_TRANSPORT,
    title="The job uses sockets although RDMA is present",
    about="NCCL could not use the RDMA adapters, or was told not to, and fell back to TCP without an error. "
    "The job runs, but slowly. This is a warning, not a failure.",
    advise=_advise,
)
