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
        example="gpu1:20:20 [0] nccl_net_ofi_init:54 NCCL WARN NET/OFI aws-ofi-nccl initialization failed",
        near_miss="gpu1:20:20 [0] NCCL INFO NET/OFI Selected Provider is efa",
    ),
    Rule(
        "ofi-failed",
        "The OFI plugin (EFA, Slingshot) failed.",
        phrases=("NET/OFI", "Libfabric EFA provider has encountered"),
        pattern=_OFI_FAILURE,
        unless=f"{NOT_FATAL}|{_NO_PROVIDER}|INFO: ",
        variant="efa",
        survived_by=Milestone.PROGRESS,
        example="gpu1:20:51 [0] ofi_process_cq:1039 NCCL WARN NET/OFI Request 0x7f20 completed with "
        "error. RC: 21. Error: Unreachable remote",
        near_miss="gpu1:20:20 [0] NCCL INFO NET/OFI Could not find a topology file; using the default",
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
        example="gpu1:20:51 [0] reg_mr:465 NCCL WARN NET/OFI MR key allocation failed",
        near_miss="gpu1:20:20 [0] NCCL INFO NET/OFI Selected Provider is efa",
    ),
    Rule(
        "efa-fork",
        "The job called fork(), as a DataLoader does, and EFA's provider ended it for that.",
        phrases=("Libfabric EFA provider is operating in",),
        variant="efa-fork",
        example="As a result, the Libfabric EFA provider is operating in",
        near_miss="libfabric:20:efa:core:efa_fork_support_request_initialize():56<info> fork is safe",
    ),
    Rule(
        "crash-in-plugin",
        "A process crashed inside NCCL's network plugin.",
        phrases=("libnccl-net", "librccl-net", "_plugin.c:"),
        # The innermost frames of UCX's and Open MPI's backtraces.
        pattern=r"(?:^[0-3] 0x[0-9a-f]{8}|\[ [0-3]\] /).{0,300}(?:ccl-net|(?:p2p|ib|ucx|sharp)_plugin\.c)",
        confidence="likely",
        explains=(CauseId.PROCESS_CRASHED,),
        example=" 1 0x0000000000009e3a nccl_p2p_ib_init()  /src/nccl-rdma-sharp-plugins/src/p2p_plugin.c:320",
        near_miss="gpu1:20:20 [0] NCCL INFO Plugin Path : /opt/hpcx/lib/libnccl-net.so",
    ),
    Rule(
        "network-not-found",
        "The network that NCCL was told to use is not available on this node.",
        phrases=("Error: network", "Failed to initialize any NET plugin", "Network returned 0 device"),
        pattern="network .{1,40} not found|any NET plugin|returned 0 device",
        unless=NOT_FATAL,
        example="gpu1:20:44 [0] net.cc:579 NCCL WARN Error: network gIB not found.",
        near_miss="OSError: Error: network is down",
    ),
    Rule(
        "networks-differ",
        "One rank's connection was of another kind than its peer expected: the ranks use different networks.",
        phrases=("wrong type", "is neither AF_INET"),
        pattern=r"socketFinalizeAccept|wrong type \d != \d|family [1-9]",
        confidence="likely",
        example="gpu1:20:44 [0] misc/socket.cc:441 NCCL WARN socketFinalizeAccept: wrong type 3 != 4",
        near_miss="gpu1:20:44 [0] misc/socket.cc:429 NCCL WARN socketFinalizeAccept: wrong magic 0 != "
        "564ab9f2fc4b9d6c",
    ),
    Rule(
        "vendor-plugin",
        "NCCL's plugin for UCX or SHARP failed.",
        phrases=("NET/UCX", "ucx_plugin.c", "ucx_rma_plugin.c", "sharp_plugin.c", "SHARP"),
        pattern="WARN.{0,200}(?:fail|error|unable|cannot)",
        unless=f"{NOT_FATAL}|{_SHARP_SET_UP}|NVLink SHARP|Got completion|ibv_|async",
        confidence="likely",
        survived_by=Milestone.PROGRESS,
        example="gpu1:20:44 [0] sharp_plugin.c:520 NCCL WARN SHARP allreduce failed",
        near_miss="gpu1:20:44 [0] NCCL INFO NET/Plugin: Loaded coll plugin SHARP (v6)",
    ),
    Rule(
        "sharp-unavailable",
        "SHARP could not start. NCCL can do without it, but nothing else in the log explains the failure.",
        phrases=("SHARP coll init error", "SHARP group create"),
        weight=Weight.HINT,
        confidence="possible",
        survived_by=Milestone.READY,
        example="gpu1:20:44 [0] sharp_plugin.c:320 NCCL WARN NET/IB : SHARP coll init error: Cannot "
        "create SHARP job(-11)",
        near_miss="gpu1:20:44 [0] NCCL INFO NET/Plugin: Loaded coll plugin SHARP (v6)",
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.shows("wrong type|Using network"):
        yield fix(
            "Give every node the same NCCL_IB_DISABLE, NCCL_NET and NCCL_SOCKET_IFNAME. A launcher that uses "
            "ssh passes on only what it is told to: mpirun -x NAME, or DeepSpeed's .deepspeed_env."
        )
    if facts.variant == "efa-fork" or facts.shows(r"fork\(\)|FORK_SAFE"):
        yield fix("Let libfabric survive the DataLoader's fork.", FI_EFA_FORK_SAFE="1")
    elif facts.shows("register memory|Cannot allocate memory"):
        yield fix(
            "Lift the limit on locked memory (--ulimit memlock=-1), and keep EFA off huge pages.",
            FI_EFA_USE_HUGE_PAGE="0",
        )
    if facts.variant == "efa":
        yield fix(
            "Install matching EFA, libfabric and aws-ofi-nccl releases on every node, pass the EFA devices "
            "into the container, and allow all traffic within the security group, outbound too."
        )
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
)
