from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Milestone, Rule, Weight
from rankup.causes.nccl_patterns import NOT_FATAL
from rankup.report import Remedy

_NO_PROVIDER = (
    "any optimal provider|Only EFA provider|initialization failed|No eligible provider|"
    "Unable to find a protocol|Failed to initialize|Initializing plugin failed|fi_getinfo|"
    "requires at least|OFI NCCL failure"
)
# The plugin also warns of optional parts, such as its tuner and GIN. These words mean that a transfer or
# a connection failed.
_OFI_FAILURE = (
    r"completed with error|\bRC:? -?\d|register memory|Cannot continue|error (?:listening|connecting)|"
    "exception in plugin (?:listen|connect|accept)|provider has encountered"
)
_SHARP_SET_UP = "SHARP (?:coll init|group create|int8)"

_RULES = (
    Rule(
        "ofi-unavailable",
        "The OFI plugin (EFA, Slingshot) found no provider that it can use.",
        phrases=("NET/OFI",),
        pattern=_NO_PROVIDER,
        unless=NOT_FATAL,
        weight=Weight.HINT,
        confidence="likely",
        variant="efa",
        survived_by=Milestone.NETWORK,
    ),
    Rule(
        "ofi-failed",
        "The OFI plugin (EFA, Slingshot) failed.",
        phrases=("NET/OFI", "Libfabric EFA provider has encountered"),
        pattern=_OFI_FAILURE,
        unless=f"{NOT_FATAL}|{_NO_PROVIDER}|INFO: ",
        variant="efa",
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "ofi-warning",
        "The OFI plugin (EFA, Slingshot) gave a warning, and nothing else in the log explains the failure.",
        phrases=("NET/OFI",),
        pattern="WARN",
        unless=f"{NOT_FATAL}|{_NO_PROVIDER}|{_OFI_FAILURE}",
        weight=Weight.HINT,
        confidence="possible",
        variant="efa",
        survived_by=Milestone.READY,
    ),
    Rule(
        "efa-fork",
        "The job called fork(), as a DataLoader does, and EFA's provider ended it for that.",
        phrases=("Libfabric EFA provider is operating in",),
        variant="efa-fork",
    ),
    Rule(
        "cxi-exhausted",
        "A queue of the Slingshot adapter overflowed, and libfabric ended the process for that.",
        phrases=("FI_CXI_RX_MATCH_MODE=[hybrid|software] is required", "Event Queue overflow detected"),
    ),
    Rule(
        "crash-in-plugin",
        "A process crashed inside NCCL's network plugin.",
        phrases=("libnccl-net", "librccl-net", "_plugin.c:"),
        # The innermost frames of UCX's and Open MPI's backtraces.
        pattern=r"(?:^[0-3] 0x[0-9a-f]{8}|\[ [0-3]\] /).{0,300}(?:ccl-net|(?:p2p|ib|ucx|sharp)_plugin\.c)",
        confidence="likely",
        explains=(CauseId.PROCESS_CRASHED,),
    ),
    Rule(
        "network-not-found",
        "The network that NCCL was told to use is not available on this node.",
        phrases=("Error: network", "Failed to initialize any NET plugin", "Network returned 0 device"),
        pattern="network .{1,40} not found|any NET plugin|returned 0 device",
    ),
    Rule(
        "networks-differ",
        "One rank's connection was of another kind than its peer expected: the ranks use different networks.",
        phrases=("wrong type", "is neither AF_INET", "Wrong socket type from"),
        pattern=r"wrong type \d != \d|Wrong socket type|family [1-9]",
        confidence="likely",
        explains=(CauseId.PEER_EXITED,),
    ),
    Rule(
        "vendor-plugin",
        "NCCL's plugin for UCX, SHARP or GPUDirect-TCPX failed.",
        phrases=(
            "NET/UCX",
            "ucx_plugin.c",
            "ucx_rma_plugin.c",
            "SHARP",
            "NET/GPUDirectTCPX",
            "gpu_tx_reg_mr",
            "client connect failed",
            "receive-datapath-manager",
        ),
        pattern="WARN.{0,200}(?:fail|error|unable|cannot|no (?:ctrl interface|interface|cuDevices) found)",
        unless=f"{NOT_FATAL}|{_SHARP_SET_UP}|NVLink SHARP|Got completion|ibv_|async",
        confidence="likely",
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "sharp-unavailable",
        "SHARP could not start. NCCL can do without it, but nothing else in the log explains the failure.",
        phrases=("SHARP coll init error", "SHARP group create"),
        weight=Weight.HINT,
        confidence="possible",
        survived_by=Milestone.READY,
    ),
)
_SLINGSHOT = fix(
    "On Slingshot, use the site's build of the plugin, and the settings that HPE gives for NCCL.",
    FI_MR_CACHE_MONITOR="userfaultfd",
    FI_CXI_DISABLE_HOST_REGISTER="1",
    FI_CXI_RX_MATCH_MODE="hybrid",
    FI_CXI_DEFAULT_CQ_SIZE="131072",
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    on_slingshot = facts.shows(r"\bcxi|slingshot|PTLTE_|UNDELIVERABLE|VNI_NOT_FOUND")
    if facts.says("VNI_NOT_FOUND|domain.*Function not implemented"):
        yield fix(
            "On Slingshot, ranks talk only within a virtual network that the launcher sets up. Start all "
            "from one srun. On one node, or between steps, ask for it.",
            command="srun --network=single_node_vni,job_vni ...",
        )
    if facts.says("Unresponsive receiver|Unreachable remote") and not facts.progressed:
        yield fix(
            "EFA's packets do not arrive. Allow all traffic from the security group to itself, inbound and "
            "outbound, and keep the nodes in one subnet."
        )
    if facts.says("wrong type|Using network"):
        yield fix(
            "Give every node the same NCCL_IB_DISABLE, NCCL_NET and NCCL_SOCKET_IFNAME. A launcher that uses "
            "ssh passes on only what it is told to: mpirun -x NAME, or DeepSpeed's .deepspeed_env."
        )
    if facts.variant == "efa-fork" or facts.shows(r"fork\(\)|FORK_SAFE"):
        yield fix("Make libfabric safe for fork().", FI_EFA_FORK_SAFE="1")
    elif facts.says(r"register memory \(type = 2\)(?!.*Cannot allocate)") and not on_slingshot:
        yield fix(
            "libfabric cannot register the GPU's memory. Update it, with the EFA installer on AWS. Before "
            "that installer's 1.29.1, NCCL from 2.19 needs this setting.",
            FI_EFA_SET_CUDA_SYNC_MEMOPS="0",
        )
    elif facts.says("register memory|Cannot allocate memory"):
        yield fix(
            "Lift the limit on locked memory (--ulimit memlock=-1), and keep EFA off huge pages.",
            FI_EFA_USE_HUGE_PAGE="0",
        )
    if facts.says("network .{1,40} not found|any NET plugin"):
        yield fix(
            "NCCL_NET names a network that did not load. Unset it, or give every node the same network "
            "plugin, in LD_LIBRARY_PATH with the libraries that it needs. If NCCL_NET_PLUGIN is set and "
            "names no such file, unset that."
        )
    elif facts.says(r"UCX|SHARP|_plugin\.c") and facts.nccl_since(2, 12):
        yield workaround(
            "Do without the plugin: NCCL has RDMA of its own.", NCCL_NET_PLUGIN="none", cost="SHARP and UCX"
        )
    if on_slingshot:
        yield _SLINGSHOT
    elif facts.variant == "efa":
        yield fix(
            "Install matching EFA, libfabric and aws-ofi-nccl releases on every node, pass the EFA devices "
            "into the container, and allow all traffic within the security group, outbound too."
        )
        if not facts.shows(r"\bEFA\b"):  # both networks use this plugin
            yield _SLINGSHOT
    else:
        yield fix(
            "Give every node the same network plugin, built for this NCCL, and the same devices. Set "
            "NCCL_NET only to a network that every node has."
        )
    settings = {"NCCL_NET_PLUGIN": "none", "NCCL_NET": "Socket"} if facts.nccl_since(2, 12) else {}
    yield workaround(
        "Use plain sockets on every node."
        + ("" if settings else " Take libnccl-net.so off the library path."),
        cost="far less bandwidth between nodes",
        **(settings or {"NCCL_IB_DISABLE": "1"}),
    )
    log = {} if facts.in_force({"NCCL_DEBUG": "INFO"}) else {"NCCL_DEBUG": "INFO"}
    yield confirm("Compare the 'Using network' lines of all ranks.", **log)


CAUSE = Cause(
    id=CauseId.NET_PLUGIN,
    title="NCCL's network plugin failed, or ranks use different networks",
    about="A vendor plugin (EFA or Slingshot through OFI, SHARP, UCX, gIB) failed, or loaded on some nodes "
    "only, so that one rank speaks RDMA to another that expects sockets.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "gpu1:20:44 [0] nccl_net_ofi:100 NCCL WARN NET/OFI aws-ofi-nccl initialization failed",
        "gpu1:20:44 [0] nccl_net_ofi:100 NCCL WARN NET/OFI Request 0x7f20 completed with error. RC: 21. "
        "Error: Unreachable remote",
        "gpu1:20:44 [0] nccl_net_ofi:100 NCCL WARN NET/OFI MR key allocation failed",
    ),
)
