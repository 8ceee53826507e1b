"""Advice for a warning of NCCL that no rule knows, by its words and by the part of NCCL that printed it."""

from __future__ import annotations

import re

from rankup.causes.advice import Facts, fix, without_rdma, workaround
from rankup.report import Remedy


def _without(part: str, cost: str, **env: str) -> Remedy:
    return workaround(f"It arose in {part}, so do without.", cost=cost, **env)


_INTERFACE = fix(
    "It arose in NCCL's sockets. Name an interface that is up and reaches every node, and its IPv4 address.",
    NCCL_SOCKET_IFNAME="<interface>",
    NCCL_SOCKET_FAMILY="AF_INET",
)
_NO_CUMEM = _without(
    "NCCL's sharing of memory through cuMem", "little", NCCL_CUMEM_HOST_ENABLE="0", NCCL_CUMEM_ENABLE="0"
)
_NO_NVLS = _without(
    "NVLink SHARP, which needs a sound fabric manager", "somewhat slower all-reduce", NCCL_NVLS_ENABLE="0"
)
_NO_MERGING = workaround(
    "Keep NCCL from merging an adapter's ports.", cost="a GPU may use only one port", NCCL_IB_MERGE_NICS="0"
)

# What a warning says, wherever it is printed. Most of these end in the system's own words for an errno.
_WORDS: tuple[tuple[str, tuple[Remedy, ...]], ...] = (
    (
        "pthread_create.*Resource temporarily|Thread creation failed",
        (fix("The job has reached a limit on threads. Raise ulimit -u, or the container's on processes."),),
    ),
    (
        "Failed to CUDA host alloc|Allocation failed",
        (fix("The host has too little memory for NCCL. Give the job more, or run fewer loader workers."),),
    ),
    (
        "sched_[gs]etaffinity",
        (fix("NCCL could not bind itself to the GPU's CPUs. Ask for the whole node, or turn binding off."),),
    ),
    (
        "Could not open XML|XML (?:Parse|Mismatch)|XML \\w+ has wrong version",
        (fix("Unset NCCL_TOPO_FILE and NCCL_GRAPH_FILE, or give every node and container a sound file."),),
    ),
    ("Cannot assign requested address|Address family not supported|wrong (?:magic|type)", (_INTERFACE,)),
    (
        "No algorithm/protocol available",
        (fix("Unset NCCL_ALGO and NCCL_PROTO, and any tuner plugin: they leave this call no way to run."),),
    ),
    (
        "Invali[dg] config|not initialized via NCCL_|compiled with too old",
        (
            fix(
                "The caller was built for another NCCL than the one that loaded. Keep only one, and take "
                "others out of LD_LIBRARY_PATH and LD_PRELOAD.",
                command="pip list | grep -i ccl",
            ),
        ),
    ),
    (
        "invalid resource handle|mismatchs with NCCL device",
        (fix("A stream or a tensor is of another GPU than the rank's. Call torch.cuda.set_device first."),),
    ),
    (
        "stream is capturing|[Gg]raph captur|during capture|Capture cuda graph",
        (
            workaround(
                "Run without CUDA graphs (in vLLM, --enforce-eager), or make each collective once before the "
                "capture, so that NCCL has connected.",
                cost="speed",
            ),
            workaround(
                "Keep NCCL from registering a graph's buffers.", cost="a copy more", NCCL_GRAPH_REGISTER="0"
            ),
        ),
    ),
    ("cannot be performed in the present state", (_NO_NVLS,)),
    (
        r"argcheck\.cc|: invalid (?:type|root|reduction)|to self without a matching|FP8 reduction",
        (fix("NCCL refused a call's arguments. Change what the warning names, or take a newer NCCL."),),
    ),
)
# NCCL's source files, or the words that a part begins its warnings with. PyTorch repeats only the words.
_PARTS: tuple[tuple[str, tuple[Remedy, ...]], ...] = (
    (r"nvls\.cc|\bNVLS\b", (_NO_NVLS,)),
    (r"mnnvl\.cc|\bMNNVL\b", (_without("multi-node NVLink", "the network is used", NCCL_MNNVL_ENABLE="0"),)),
    (
        r"coll_net\.|\bCollNet\b",
        (_without("reductions inside the switches", "slower all-reduce", NCCL_COLLNET_ENABLE="0"),),
    ),
    (r"\bras/|\bRAS\b", (_without("NCCL's monitoring", "ncclras does not answer", NCCL_RAS_ENABLE="0"),)),
    (r"gdrwrap\.|GDRCOPY", (_without("GDRCopy", "a little latency", NCCL_GDRCOPY_ENABLE="0"),)),
    (r"tuner\.cc", (_without("the tuner plugin", "NCCL's own tuning", NCCL_TUNER_PLUGIN="none"),)),
    (
        r"profiler\.cc",
        (_without("the profiler plugin", "its profile", NCCL_PROFILER_PLUGIN="none"),),
    ),
    (
        r"\bgin[/_.]|\bGIN\b",
        (_without("networking from inside kernels", "kernels that need it fail", NCCL_GIN_ENABLE="0"),),
    ),
    (
        r"dev_runtime|symmetric\w*\.cc|sym_kernels",
        (_without("symmetric memory", "slower small collectives", NCCL_WIN_ENABLE="0"),),
    ),
    (
        r"register\.cc|_reg\.cc",
        (
            _without(
                "the registration of the job's buffers",
                "a copy more",
                NCCL_GRAPH_REGISTER="0",
                NCCL_LOCAL_REGISTER="0",
            ),
        ),
    ),
    (
        r"msccl|MSCCL",
        (
            _without(
                "RCCL's MSCCL", "slower small collectives", RCCL_MSCCL_ENABLE="0", RCCL_MSCCLPP_ENABLE="0"
            ),
        ),
    ),
    (
        r"rocm_smi_wrap\.cc|alt_rsmi\.cc|ROCm SMI",
        (fix("RCCL cannot read the GPUs' topology. Give the job /dev/kfd, /dev/dri and the host's /sys."),),
    ),
    (r"alloc\.h:\d+ .*Cuda failure|ipcsocket\.cc|\bUDS: |mem_manager\.cc|\bCUMEM\b", (_NO_CUMEM,)),
    (r"\bPXN\b", (_without("sending through another GPU's adapter", "bandwidth", NCCL_PXN_DISABLE="1"),)),
    (r"merge too many NICs|fused NIC|Fusing NET|virtual (?:NIC|device)", (_NO_MERGING, without_rdma())),
    (
        r"net_ib|ibvwrap\.|mlx5dv|NET/(?:IB|MLX5)",
        (
            fix(
                "It arose in NCCL's RDMA transport. List only adapters that are up, and on one fabric.",
                NCCL_IB_HCA="<adapters>",
            ),
            without_rdma(),
        ),
    ),
    (
        r"plugin/net|netPlugin|NET/(?!IB|Socket|MLX5)[A-Za-z]",
        (_without("the network plugin", "its network is not used", NCCL_NET_PLUGIN="none"),),
    ),
    (
        r"transport/p2p\.cc",
        (_without("peer-to-peer transfers", "traffic goes through host memory", NCCL_P2P_DISABLE="1"),),
    ),
    (
        r"transport/shm\.cc|shmutils\.cc",
        (_without("shared memory", "a host's GPUs use the network", NCCL_SHM_DISABLE="1"),),
    ),
    (
        r"Could not find (?:NET|NIC|net id)|ring \d+ does not",
        (
            fix(
                "NCCL could not fit the nodes' adapters into one graph. Give every node the same adapters, "
                "and the same NCCL_IB_HCA and NCCL_TOPO_FILE.",
                command="ibv_devices",
            ),
            _NO_MERGING,
        ),
    ),
    (r"net_socket\.cc|NET/Socket|bootstrap\.cc", (_INTERFACE,)),
)


def for_its_part(facts: Facts) -> list[Remedy]:
    """The warning may be a helper's, such as a system call's. Its trace then tells who called that."""
    warning = facts.message.partition("\n")[0]
    searches = [(_WORDS, warning), (_PARTS, warning), *((_PARTS, each) for each in facts.trace)]
    for table, place in searches:
        for mark, remedies in table:
            if re.search(mark, place):
                return [each for each in remedies if _has_it(each, facts)]
    return []


def _has_it(remedy: Remedy, facts: Facts) -> bool:
    return facts.has_nvls if remedy is _NO_NVLS else facts.has_cumem if remedy is _NO_CUMEM else True
