from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, for_platform, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    yield from for_platform(
        facts,
        docker=fix(
            "Lift the container's limit on locked memory.", command="docker run --ulimit memlock=-1 ..."
        ),
        kubernetes=fix(
            "In Kubernetes, add the IPC_LOCK capability, or set LimitMEMLOCK=infinity for containerd."
        ),
        slurm=fix(
            "On a host, put '* - memlock unlimited' in /etc/security/limits.conf. Under Slurm, also set "
            "LimitMEMLOCK=infinity for slurmd and PropagateResourceLimitsExcept=MEMLOCK."
        ),
    )
    yield workaround(
        "Use sockets in place of RDMA.", NCCL_IB_DISABLE="1", cost="far less bandwidth between nodes"
    )
    yield confirm("Inside the job, this should print 'unlimited'.", command="ulimit -l")


CAUSE = Cause(
    id="memlock-limit",
    title="RDMA cannot pin memory",
    about="InfiniBand and RoCE lock their queues and buffers in RAM. The limit on locked memory is often "
    "64 KB or 8 MB in containers and batch jobs.",
    advise=_advise,
)
