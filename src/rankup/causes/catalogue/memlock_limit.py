from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, for_platform, without_rdma, workaround
from rankup.causes.model import Cause, Cure, Milestone, Rule, Weight
from rankup.causes.nccl_patterns import NOT_FATAL
from rankup.report import Remedy

_REFUSED = "Bad address|Invalid argument|not supported|error 524"  # the last is the kernel's own ENOTSUPP

_RULES = (
    Rule(
        "pin-failed",
        "RDMA could not pin memory. The limit on locked memory is the usual reason.",
        phrases=("ibv_reg_mr", "ibv_create_cq", "ibv_create_qp", "reg_dmabuf_mr", "ibv_create_srq"),
        pattern="fail",
        unless=f"{NOT_FATAL}|{_REFUSED}|dlv?sym",
        confidence="likely",
    ),
    Rule(
        "register-refused",
        "The adapter refused to pin a buffer: the limit on locked memory is low, or GPUDirect RDMA does "
        "not work.",
        phrases=("ibv_reg_mr", "reg_dmabuf_mr"),
        pattern=_REFUSED,
        confidence="possible",
        variant="gpudirect",
        unless=NOT_FATAL,
    ),
    Rule(
        "mooncake-register",
        "The adapter refused to pin a buffer: the limit on locked memory is low, or GPUDirect RDMA does "
        "not work.",
        phrases=("] Failed to register memory 0x",),
        confidence="possible",
        variant="gpudirect",
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "limit-warning",
        "The limit on locked memory is too low for RDMA.",
        phrases=(
            "RLIMIT_MEMLOCK is",
            "memlock limit",
            "allocate some locked memory",
            "set max locked memory",
        ),
        unless="unlimited(?!')",
        weight=Weight.HINT,
        confidence="likely",
        survived_by=Milestone.READY,
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant == "gpudirect" and not facts.says("Cannot allocate memory"):
        if facts.says("mlx5dv_reg_dmabuf"):
            yield workaround(
                "Leave out the adapter's direct path to the GPU.", NCCL_IB_DATA_DIRECT="0", cost="bandwidth"
            )
        elif facts.says("ibv_reg_dmabuf"):
            yield workaround(
                "Register the GPU's memory through the peer memory module.",
                NCCL_DMABUF_ENABLE="0",
                cost="none",
            )
        yield workaround(
            "Turn GPUDirect RDMA off.", NCCL_NET_GDR_LEVEL="0", cost="a copy through host memory"
        )
        if not facts.on_amd:
            yield fix("Load the peer memory module.", command="sudo modprobe nvidia-peermem")
    yield for_platform(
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
    yield without_rdma()
    yield confirm("Inside the job, this should print 'unlimited'.", command="ulimit -l")


CAUSE = Cause(
    id=CauseId.MEMLOCK_LIMIT,
    title="RDMA cannot pin memory",
    about="InfiniBand and RoCE lock their queues and buffers in RAM. The limit on locked memory is often "
    "64 KB or 8 MB in containers and batch jobs.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "gpu1:20:44 [0] misc/ibvwrap.cc:100 NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate "
        "memory",
        "gpu1:20:44 [0] misc/ibvwrap.cc:100 NCCL WARN Call to ibv_reg_mr_iova2 failed with error Bad address",
        "libibverbs: Warning: RLIMIT_MEMLOCK is 65536 bytes.",
    ),
    explains=(CauseId.IB_CONFIG, CauseId.HOST_OOM, CauseId.PROCESS_CRASHED),
    cure=Cure.NODE,
)
