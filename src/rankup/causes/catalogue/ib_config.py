from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, without_rdma, workaround
from rankup.causes.model import Cause, Cure, Milestone, Rule, Weight
from rankup.causes.nccl_patterns import NOT_FATAL
from rankup.causes.transports import transport_of
from rankup.report import Remedy

_RULES = (
    Rule(
        "queue-pair",
        "An RDMA queue pair could not be connected: the GID index or the choice of adapter is wrong.",
        phrases=(
            "ibv_modify_qp",
            "ibv_create_ah",
            "ibv_query_gid",
            "ibv_set_ece",
            "Failed to modify QP",
            "ibv_create_qp",
        ),
        pattern="fail",
        unless=f"{NOT_FATAL}|dlv?sym|ibv_create_qp(?!.{{0,30}}(?:Invalid argument|not supported))",
        confidence="likely",
    ),
    Rule(
        "mixed-adapters",
        "The job mixes adapters that cannot talk to each other, such as InfiniBand and RoCE.",
        phrases=(
            "connect incompatible devices",
            "device is incompatible with the local",
            "different link_layer",
            "Detected mixed local Net device counts",
        ),
        unless=NOT_FATAL,
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "unlike-adapters",
        "NCCL warned of adapters that differ in link type or in number, and the job failed later.",
        phrases=("merge incompatible devices", "has a different number of devices"),
        unless=NOT_FATAL,
        weight=Weight.HINT,
        confidence="likely",
        survived_by=Milestone.PROGRESS,
        foretells=True,
    ),
    Rule(
        "gid-table",
        "NCCL could not read an adapter's GID table.",
        phrases=("failed in ncclIbRoceGetVersionNum", "GID info query failed"),
        confidence="likely",
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "nvshmem-transport",
        "NVSHMEM cannot reach some GPU: RDMA from GPU memory is not set up.",
        phrases=("building transport map failed", "Unable to create ah."),
        confidence="likely",
    ),
    Rule(
        "transport-skipped",
        "NVSHMEM or Mooncake found no RDMA that it can use.",
        phrases=(
            "init failed for transport: IBGDA",
            "or nvidia_peermem detected",
            "No RDMA devices found",
            "Mooncake Transfer Engine initialization failed",
        ),
        weight=Weight.HINT,
        confidence="likely",
        survived_by=Milestone.READY,
    ),
    Rule(
        "provider-abi",
        "An adapter's library is of another release than its driver in the kernel, so RDMA cannot use it.",
        phrases=("does not support the kernel ABI of",),
        weight=Weight.HINT,
        confidence="possible",
        variant="provider",
        survived_by=Milestone.NETWORK,
    ),
    Rule(
        "adapter-closed",
        "NCCL could not open an RDMA adapter.",
        phrases=(
            "ibv_open_device failed",
            "NET/IB : Unable to open device",
            "NET/IB : Unable to query",
            "ibv_alloc_pd failed",
            "ibv_query_port failed",
        ),
        weight=Weight.HINT,
        confidence="possible",
        survived_by=Milestone.NETWORK,
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    if transport_of(facts) == "NVSHMEM":
        yield fix(
            "NVSHMEM does not fall back on sockets. Load nvidia_peermem on every node, give the container "
            "the RDMA devices, and name adapters that are up. IBGDA also needs gdrdrv, or the driver's "
            "PeerMappingOverride=1.",
            command="sudo modprobe nvidia_peermem",
            NVSHMEM_HCA_LIST="<adapters>",
            NVSHMEM_IB_GID_INDEX="<index, for RoCE>",
        )
        if not facts.several_hosts:
            yield workaround(
                "On one node, keep NVSHMEM off the network.",
                NVSHMEM_REMOTE_TRANSPORT="none",
                cost="one node only",
            )
        yield workaround("Turn off what uses NVSHMEM between nodes, such as DeepEP.", cost="its speed")
        yield confirm("Compare ports, link layers and GIDs between nodes.", command="ibstat; show_gids")
        return
    if facts.variant == "provider":
        yield fix(
            "Install the adapter's library of the host's release in the container, or mount the host's."
        )
    if facts.says("No RDMA devices|Engine initialization|open.device"):
        yield fix("Give the container the RDMA devices (/dev/infiniband), and the user access to them.")
    automatic = bool(facts.nccl_version) and facts.nccl_since(2, 21, 5)
    gid = "leave NCCL_IB_GID_INDEX unset, as NCCL now picks it" if automatic else "set its RoCE v2 GID index"
    adapters = fix(
        f"List only adapters that are up, of one link type and on one fabric. For RoCE, {gid}.",
        NCCL_IB_HCA="<adapters>",
        **({} if automatic else {"NCCL_IB_GID_INDEX": "<index, often 3>"}),
    )
    if facts.says("modify_qp.*(?:timed out|unreachable)"):
        route = fix(
            "The two adapters have no route to each other. Give each an address that its peers reach, or, if "
            "only adapters of one rail are joined, keep NCCL on the rails.",
            NCCL_CROSS_NIC="0",
            NCCL_IB_HCA="<adapters that are joined>",
        )
        yield from (route, adapters) if automatic else (adapters, route)  # the default GID has no route
    else:
        yield adapters
    yield without_rdma()
    device = f" {facts.word('device', '')}" if facts.device else ""
    yield confirm("Compare ports, link layers and GIDs between nodes.", command=f"ibstat{device}; show_gids")


CAUSE = Cause(
    id=CauseId.IB_CONFIG,
    title="InfiniBand or RoCE is set up wrongly",
    about="NCCL could not open or connect its RDMA queues: the GID index is wrong or empty, the adapters are "
    "on different fabrics, or InfiniBand and RoCE ports are mixed.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "gpu1:20:44 [0] misc/ibvwrap.cc:100 NCCL WARN Call to ibv_modify_qp failed with 101 Network is "
        "unreachable, on dev mlx5_2:1, curr state INIT, next state RTR",
        "gpu1:20:44 [0] transport/net_ib/connect.cc:100 NCCL WARN NET/IB : Attempted to connect incompatible"
        " devices: [0]mlx5_0:1/IB and [1]mlx5_4:1/RoCE.",
        "gpu1:20:44 [0] transport/net_ib/init.cc:100 NCCL WARN NET/IB : Attempted to merge incompatible "
        "devices: [0]mlx5_0:1/IB and [1]mlx5_4:1/RoCE.",
    ),
    explains=(CauseId.IB_LINK_ERROR,),
    cure=Cure.NODE,
)
