from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import (
    Facts,
    confirm,
    fix,
    without_cumem,
    without_expandable_segments,
    workaround,
)
from rankup.causes.engines import without_custom_kernels
from rankup.causes.model import Cause, Cure, Milestone, Rule, Weight
from rankup.causes.nccl_patterns import NOT_FATAL, NOT_OF_THE_TRANSPORT
from rankup.report import Remedy

_RULES = (
    Rule(
        "no-peer-access",
        "CUDA refused peer access between two GPUs.",
        phrases=(
            "peer access is not supported",
            "PeerAccessUnsupported",
            "PEER_ACCESS_UNSUPPORTED",
            "failed to peer with device",
            "peer access has not been enabled",
        ),
        unless=f"{NOT_FATAL}|already enabled|out of memory",
    ),
    Rule(
        "ipc-refused",
        "CUDA refused to share a GPU buffer between two processes.",
        phrases=(
            "failed to open CUDA IPC handle",
            "failed to get CUDA IPC handle",
            "IpcGetMemHandle",
            "IpcOpenMemHandle",
            "cuMemImportFromShareableHandle",
            "pidfd_getfd",
            "mapping of buffer object failed",
        ),
        pattern="fail|error|not permitted",
        unless=f"{NOT_FATAL}|out of memory",
    ),
    Rule(
        "tensor-not-shared",
        "CUDA refused to share a tensor between two processes.",
        phrases=("CUDA error: invalid", "CUDA error: operation not", "HIP error: invalid"),
        during=r"(?:_new_shared_cuda|_share_cuda_)\([^\n]*\n[^\n]*$",
        confidence="likely",
        variant="tensor",
        explains=(CauseId.INVALID_DEVICE,),
    ),
    Rule(
        "p2p-call-failed",
        "A CUDA call failed while NCCL was mapping a peer's memory.",
        phrases=("p2p.cc:", "p2p.cu:", "p2p_tmp.cc:"),
        pattern="(?:Cuda|HIP) failure",
        unless=f"{NOT_FATAL}|{NOT_OF_THE_TRANSPORT}|NVLink|diagnostics/",
        confidence="likely",
        variant="cumem",
        explains=(CauseId.CUDA_ERROR,),
    ),
    Rule(
        "cumem-refused",
        "CUDA refused NCCL's shareable memory, as it does on some virtual GPUs and in sandboxes.",
        phrases=("'operation not supported'", "'operation not permitted'"),
        pattern="(?:Cuda|HIP) failure",
        unless=f"{NOT_FATAL}|nvls|multicast|capturing",
        weight=Weight.SYMPTOM,
        confidence="possible",
        variant="cumem",
    ),
    Rule(
        "cumem-unknown-error",
        "CUDA failed to make NCCL's shareable memory, as it does under WSL.",
        phrases=("'unknown error'",),
        pattern=r"alloc\.h:\d+ .{0,40}WARN Cuda failure",
        weight=Weight.SYMPTOM,
        confidence="possible",
        variant="cumem",
    ),
    Rule(
        "custom-all-reduce",
        "The inference engine's own all-reduce could not map its peers' memory.",
        phrases=("custom_all_reduce.cuh:",),
        pattern="Cuda error.{0,200}'(?:invalid argument|peer access|operation not|invalid resource)",
        confidence="likely",
        variant="serving",
    ),
    Rule(
        "symmetric-memory",
        "PyTorch could not map a peer's memory, as its symmetric memory needs.",
        phrases=("CUDA driver error: invalid device ordinal",),
        confidence="possible",
        variant="symmetric",
    ),
    Rule(
        "geforce",
        "These GeForce cards have no P2P, and the job refuses to start until it is turned off.",
        phrases=("doesn't support faster communication",),
        unless="warning|Ensuring",
        variant="geforce",
        survived_by=Milestone.READY,
    ),
    Rule(
        "nvlink-without-p2p",
        "Two GPUs are joined by NVLink, yet the driver has P2P off between them. NCCL suspects the hardware.",
        phrases=("P2P is disabled between NVLINK connected",),
        unless=NOT_FATAL,
        survived_by=Milestone.READY,
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant == "tensor":
        yield fix(
            "Keep both processes on one host, in one PID and IPC namespace, with the tensor's GPU visible "
            "under the same number, and the sender alive."
        )
        yield without_expandable_segments("other processes cannot always map such memory")
        yield workaround("Send the tensor through host memory, or by a collective.", cost="a copy")
        yield confirm("In both processes, see which GPUs are visible.", command=facts.gpu_tools.visible)
        return
    if facts.variant == "serving" or (facts.engine and not facts.says("[nr]ccl|pidfd_getfd|driver error")):
        yield from without_custom_kernels(facts)
    elif facts.variant == "symmetric":
        yield workaround(
            "Turn off what uses symmetric memory. In vLLM this setting does.",
            VLLM_ALLREDUCE_USE_SYMM_MEM="0",
            cost="a slower all-reduce",
        )
    if facts.variant == "serving" or facts.says("pidfd_getfd"):
        yield without_expandable_segments(
            "such memory is shared only through pidfd_getfd, which a container needs SYS_PTRACE for"
        )
    if facts.on_amd and facts.shows("IpcGetMemHandle|IpcOpenMemHandle"):
        yield workaround(
            "Have ROCm share buffers in its other way. Not every kernel driver has both.",
            HSA_ENABLE_IPC_MODE_LEGACY="1" if facts.in_force({"HSA_ENABLE_IPC_MODE_LEGACY": "0"}) else "0",
            cost="none",
        )
    in_shm = facts.says(r"shm\.cc")  # which does not heed NCCL_P2P_DISABLE
    may_be_cumem = in_shm or facts.variant == "cumem" or (facts.nccl_version and facts.variant != "geforce")
    cumem = without_cumem(facts) if may_be_cumem else []
    also = {"NCCL_IB_DISABLE": "1"} if facts.variant == "geforce" else {}
    without_p2p = workaround(
        "Turn peer-to-peer transfers off.",
        NCCL_P2P_DISABLE="1",
        cost="traffic goes through host memory",
        **also,
    )
    yield from (without_p2p, *cumem) if facts.says("peer.?access") and not in_shm else (*cumem, without_p2p)
    if in_shm or facts.platform == "wsl" or facts.in_force({"NCCL_P2P_DISABLE": "1"}):
        yield workaround("Keep NCCL out of shared memory too.", NCCL_SHM_DISABLE="1", cost="slower sockets")
    yield fix(
        "Update the driver, and keep a host's ranks in one container (or share its PID and IPC namespaces) "
        "with all its GPUs visible."
        + ("" if facts.on_amd else " GeForce cards since the RTX 40 series have no P2P: leave it off there.")
    )
    yield confirm("See which pairs the driver allows.", command=facts.gpu_tools.peers)


CAUSE = Cause(
    id=CauseId.P2P_UNSUPPORTED,
    title="The GPUs cannot map each other's memory",
    about="NCCL chose P2P for a pair of GPUs, and CUDA refused peer access or the import of the other "
    "process's buffer. NCCL does not fall back to another transport.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "gpu1:20:44 [0] transport/p2p.cc:100 NCCL WARN Cuda failure 217 'peer access is not supported "
        "between these two devices'",
        "gpu1:20:44 [0] transport/p2p.cc:100 NCCL WARN failed to open CUDA IPC handle : 1 invalid argument",
        "gpu1:20:44 [0] transport/p2p.cc:100 NCCL WARN Cuda failure 101 'invalid device ordinal'",
    ),
    cure=Cure.NODE,
)
