"""Lines that look alarming and are not. A rule's `says` tells why."""

from rankup.causes.model import Rule, Weight

# A rank that says this has reached the end of its interpreter, and was not killed.
ORDERLY_EXIT = Rule(
    "group-not-destroyed",
    "The script ended without destroying its process group.",
    phrases=("destroy_process_group() was not called", "process group has NOT been destroyed"),
    weight=Weight.HARMLESS,
    example="[rank0]:[W301 10:00:00.1 ProcessGroupNCCL.cpp:1524] Warning: WARNING: destroy_process_group() "
    "was not called before program exit, which can leak resources.",
    near_miss="calling destroy_process_group()",
)

HARMLESS = (
    ORDERLY_EXIT,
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
        example="[W socket.cpp:464] [c10d] The server socket cannot be initialized on [::]:29500 (errno: "
        "97 - Address family not supported by protocol).",
        near_miss="[W socket.cpp:426] [c10d] The server socket has failed to bind to [::]:29500 (errno: "
        "98 - Address already in use).",
    ),
    Rule(
        "no-reverse-dns",
        "Only a reverse DNS look-up failed; the connection works.",
        phrases=("hostname of the client socket cannot be retrieved",),
        weight=Weight.HARMLESS,
        example="[W socket.cpp:200] [c10d] The hostname of the client socket cannot be retrieved. err=-3",
        near_miss="[W socket.cpp:697] [c10d] The IPv4 network addresses of (gpu1, 29500) cannot be "
        "retrieved (gai error: -2).",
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
        example="gpu1:20:20 [0] NCCL INFO NET/Plugin : No plugin found (libnccl-net.so), using internal "
        "implementation",
        near_miss="gpu1:20:20 [0] NCCL INFO NET/Plugin: Loaded net plugin from libnccl-net.so",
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
            "ibv_get_device_list failed",
            "dlvsym failed on",
        ),
        weight=Weight.HARMLESS,
        example="gpu1:20:20 [0] misc/ibvwrap.cc:63 NCCL WARN Failed to open libibverbs.so[.1]",
        near_miss="gpu1:20:20 [0] misc/nvmlwrap.cc:47 NCCL WARN Failed to open libnvidia-ml.so.1",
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
            "peer access is already enabled",
            'Missing "iommu=pt"',
            "NUMA auto balancing enabled",
            "HSA_FORCE_FINE_GRAIN_PCIE",
            "Failed to set CPU affinity",
            "is deprecated",
            "limiting to",
            "is greater than the maximum allowed",
        ),
        pattern="NCCL (?:WARN|INFO|ATTN)",
        weight=Weight.HARMLESS,
        example="gpu1:20:44 [0] NCCL INFO Could not get speed from /sys/class/net/eth0/speed. Defaulting "
        "to 10 Gbps.",
        near_miss="Could not get speed from the config file",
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
        ),
        pattern="NET/IB",
        weight=Weight.HARMLESS,
        example="gpu1:20:49 [0] transport/net_ib.cc:93 NCCL WARN NET/IB : Got async event : client "
        "reregistration",
        near_miss="gpu1:20:49 [0] transport/net_ib.cc:93 NCCL WARN NET/IB : Got async event : port error",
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
        example="gpu1:20:20 [0] NCCL INFO comm 0x55d1 rank 0 nranks 2 cudaDev 0 busId 1000 - Abort COMPLETE",
        near_miss="gpu1:20:20 [0] NCCL INFO comm 0x55d1 rank 0 nranks 2 cudaDev 0 busId 1000 - Init COMPLETE",
    ),
    Rule(
        "optional-port",
        "Something optional could not have its port, and the job goes on without it.",
        phrases=("ignoring the error", "Call to bind failed"),
        pattern=r"ignoring|\bRAS\b|ras/|28028",
        weight=Weight.HARMLESS,
        example="[W] Failed to bind to port 29400: address already in use, ignoring the error",
        near_miss="gpu1:20:20 [0] misc/socket.cc:399 NCCL WARN Call to bind failed : Address already in use",
    ),
    Rule(
        "barrier-device",
        "PyTorch guessed this rank's GPU. It matters only if the guess is wrong.",
        phrases=(
            "to perform barrier as devices used",
            "as device used by this process is currently unknown",
            "Guessing device ID based on global rank",
            "using best-guess GPU",
            "User did not provide device ID; using device",
        ),
        weight=Weight.HARMLESS,
        example="[W ProcessGroupNCCL.cpp:4115] [PG ID 0 Rank 0] using GPU 0 to perform barrier as devices "
        "used by this process are currently unknown.",
        near_miss="gpu1:20:31 [0] init.cc:720 NCCL WARN Duplicate GPU detected : rank 1 and rank 0 both "
        "on CUDA device 3b000",
    ),
    Rule(
        "handled-oom",
        "The job caught an out-of-memory error and went on.",
        phrases=("out of memory", "from OOM"),
        pattern="memory.{0,200}(?:skipping|retry|attempting to recover|reducing batch)|"
        "attempting to recover from OOM",
        weight=Weight.HARMLESS,
        example="WARNING: ran out of memory, skipping batch",
        near_miss="torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.50 GiB.",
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
        example="[gpu1:311] pml_ucx.c:226 Error: UCP worker does not support MPI_THREAD_MULTIPLE",
        near_miss="WARNING: Open MPI failed to TCP connect to a peer MPI process.",
    ),
    Rule(
        "leaked-semaphores",
        "Python tidies up after workers that were ended. It is not the cause.",
        phrases=("leaked semaphore", "leaked shared_memory"),
        weight=Weight.HARMLESS,
        example="UserWarning: resource_tracker: There appear to be 6 leaked semaphore objects to clean up "
        "at shutdown",
        near_miss="OSError: [Errno 28] No space left on device: semaphore",
    ),
)
