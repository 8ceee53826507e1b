"""Lines that look alarming and are not. A rule's `says` tells why."""

from rankup.causes import xids
from rankup.causes.model import Milestone, Rule, Weight

# A rank that says this has reached the end of its interpreter, and was not killed.
ORDERLY_EXIT = Rule(
    "group-not-destroyed",
    "The script ended without destroying its process group.",
    phrases=("destroy_process_group() was not called", "process group has NOT been destroyed"),
    weight=Weight.HARMLESS,
)

# A server has no other way to end.
SERVER_STOPPED = Rule(
    "server-stopped",
    "The server was asked to stop. What follows is its processes going down.",
    phrases=(
        "Shutting down FastAPI HTTP server",
        "EngineCore: trigger received signal",
        "Draining requests and shutting down",
        "Waiting for application shutdown",
        "Received SIGINT (Ctrl+C), forcing",
        "Shutting down Ray distributed executor",
    ),
    weight=Weight.HARMLESS,
    survived_by=Milestone.PROGRESS,  # then the script that ran it has gone on to other work
)

STEP_STOPPED = Rule(
    "step-stopped",
    "srun was told to end its tasks, as a script does with its servers once its work is done.",
    phrases=("srun: forcing job termination",),
    weight=Weight.HARMLESS,
)

HARMLESS = (
    STEP_STOPPED,
    ORDERLY_EXIT,
    SERVER_STOPPED,
    Rule(
        "no-ipv6",
        "PyTorch tried IPv6 or a name's other address first, and went on to the next.",
        phrases=(
            "Address family not supported by protocol",
            "errno: 97",
            "system error: 10049",
            "errno: 99",
            "errno: 22 - Invalid argument",
        ),
        pattern="socket",
        weight=Weight.HARMLESS,
    ),
    Rule(
        "no-reverse-dns",
        "Only a reverse DNS look-up failed; the connection works.",
        phrases=("hostname of the client socket cannot be retrieved",),
        weight=Weight.HARMLESS,
    ),
    Rule(
        "no-plugin",
        "NCCL looked for an optional plugin, and uses its own code. It matters only if you expected a "
        "vendor's.",
        phrases=(
            "No plugin found",
            "Plugin: Could not find",
            "Plugin load",
            "Failed to find nccl",
            "libnccl-net",
            "libnccl-tuner",
            "libnccl-profiler",
            "librccl-net",
        ),
        pattern="plugin",
        unless="Loaded|Success",
        weight=Weight.HARMLESS,
    ),
    Rule(
        "no-rdma",
        "There is no InfiniBand here, so NCCL uses sockets. It matters only if you expected RDMA.",
        phrases=(
            "Failed to open libibverbs",
            "NET/IB : No device found",
            "Failed to open libmlx5",
            "libibverbs: Warning: couldn't",
            "libibverbs: Warning: no userspace",
            "dlvsym failed on",
        ),
        weight=Weight.HARMLESS,
    ),
    Rule(
        "optional-part",
        "An optional part of NCCL or of its plugin is unavailable, such as communication that the GPU starts "
        "(GIN). Ordinary collectives do not need it.",
        phrases=(
            "GIN only supports RDMA transport protocol",
            "GIN plugin does not support FI_MR_ENDPOINT",
            "GIN requires GDRCopy",
            "GIN requires the OFI NET plugin",
            "Failed to initialize GDRCopy",
            "rma_socket requires GDRCopy",
            "lib wrapper not initialized",
            "tuner plugin can not be loaded",
            "NCCL_OFI_TUNER is not available",
            "Not configuring NCCL_TUNER_PLUGIN",
            "Unable to configure tuner",
            "Datatypes not supported",
            "Cannot enable MSCCL++",
            "Could not find ncclGetVersion symbol",
            "nvmlDeviceGetGpuFabricInfoV() failed",
        ),
        pattern="NCCL WARN",
        weight=Weight.HARMLESS,
    ),
    Rule(
        "nccl-fallback",
        "NCCL carries on with a default or a fallback.",
        phrases=(
            "Could not get speed from",
            "do not appear to be working",
            "falling back",
            "wrong magic",
            "Could not enable P2P",
            "is being ignored",
            ", ignoring",
            "disabling CollNet",
            "Cannot initialize CollNet",
            'Missing "iommu=pt"',
            "NUMA auto balancing enabled",
            "HSA_FORCE_FINE_GRAIN_PCIE",
            "Failed to set CPU affinity",
            "is deprecated",
            "limiting to",
            "is greater than the maximum allowed",
            ", defaulting to",
            "using dlid as fallback",
            "removing from active backends",
            "failed transiently",
        ),
        pattern="NCCL (?:WARN|INFO|ATTN)",
        weight=Weight.HARMLESS,
    ),
    Rule(
        "adapter-notice",
        "An RDMA adapter reported a routine event.",
        phrases=(
            "port active",
            "client reregistration",
            "GID table change",
            "LID change",
            "P_Key change",
            "SM change",
            "communication established",
            "send queue drained",
            "path migrated",
            "last WQE reached",
            "SRQ limit reached",
        ),
        pattern="NET/IB",
        weight=Weight.HARMLESS,
    ),
    Rule(
        "shutdown",
        "NCCL prints this whenever it shuts down, also after a good run.",
        phrases=(
            "Abort COMPLETE",
            "Connection closed by localRank",
            "[Service thread] Accept failed",
            "res=3, closed=0",
            "Failed to execute operation Close",
            "was not finalized before destruction",
        ),
        weight=Weight.HARMLESS,
    ),
    Rule(
        "optional-port",
        "Something optional could not have its port, and the job goes on without it.",
        phrases=("ignoring the error", "Call to bind failed"),
        pattern=r"ignoring|\bRAS\b|ras/|28028",
        weight=Weight.HARMLESS,
    ),
    Rule(
        "barrier-device",
        "PyTorch guessed this rank's GPU. It matters only if the guess is wrong.",
        phrases=(
            "to perform barrier as devices used",
            "as device used by this process is currently unknown",
            "Guessing device ID based on global rank",
            "User did not provide device ID; using device",
        ),
        weight=Weight.HARMLESS,
    ),
    Rule(
        "handled-oom",
        "The line also says that the job skips or retries, so it caught this error and went on.",
        phrases=("out of memory", "from OOM"),
        pattern="memory.{0,200}(?:skipping|retry|attempting to recover|reducing batch|will be decreased)|"
        "attempting to recover from OOM",
        weight=Weight.HARMLESS,
    ),
    Rule(
        "mpi-transport",
        "Open MPI passed over a transport that it cannot use, and took another.",
        phrases=(
            "UCP worker does not support",
            "was unable to find any relevant network interfaces",
            "error initializing an OpenFabrics device",
            "Read -1, expected",
            "No OpenFabrics connection schemes",
        ),
        weight=Weight.HARMLESS,
    ),
    Rule(
        "leaked-semaphores",
        "Python tidies up after workers that were ended. It is not the cause.",
        phrases=("leaked semaphore", "leaked shared_memory"),
        weight=Weight.HARMLESS,
    ),
    Rule(
        "xid-without-action",
        "This Xid is one after which NVIDIA's catalogue asks for no action, like 63, 92 and 121.",
        phrases=("Xid",),
        pattern=xids.NO_ACTION,
        weight=Weight.HARMLESS,
    ),
    Rule(
        "nccl-notice",
        "This is a notice, not an error: NCCL goes on after it.",
        phrases=("NCCL ATTN",),
        weight=Weight.HARMLESS,
    ),
)
