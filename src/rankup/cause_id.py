"""The ids of the causes. `rankup.causes` says what each one means."""

from __future__ import annotations

import enum


class CauseId(str, enum.Enum):
    """A string that prints, compares and is stored as its value.

    Compare with `==`: a report that was read back holds plain strings, perhaps those of a later release.
    """

    __str__ = str.__str__
    __repr__ = str.__repr__

    CHECKPOINT_DAMAGED = "checkpoint-damaged"
    COLLECTIVE_MISMATCH = "collective-mismatch"
    COLLECTIVE_TIMEOUT = "collective-timeout"
    CPU_LIMITED = "cpu-limited"
    CUDA_ERROR = "cuda-error"
    DATA_CORRUPTION = "data-corruption"
    DISK_FULL = "disk-full"
    DRIVER_MISMATCH = "driver-mismatch"
    DUPLICATE_GPU = "duplicate-gpu"
    FABRIC_MANAGER = "fabric-manager"
    FD_LIMIT = "fd-limit"
    GPU_DEGRADED = "gpu-degraded"
    GPU_FAULT = "gpu-fault"
    GPU_OOM = "gpu-oom"
    GPU_VISIBILITY = "gpu-visibility"
    HOST_OOM = "host-oom"
    HOSTNAME_UNRESOLVED = "hostname-unresolved"
    IB_CONFIG = "ib-config"
    IB_LINK_ERROR = "ib-link-error"
    INSUFFICIENT_EVIDENCE = "insufficient-evidence"
    INVALID_DEVICE = "invalid-device"
    JOB_KILLED = "job-killed"
    LAUNCH_CONFIG = "launch-config"
    LAUNCHER_SSH = "launcher-ssh"
    LIBRARY_MISMATCH = "library-mismatch"
    MASTER_UNREACHABLE = "master-unreachable"
    MEMLOCK_LIMIT = "memlock-limit"
    MODEL_MISMATCH = "model-mismatch"
    MTU_BLACKHOLE = "mtu-blackhole"
    NCCL_BUG = "nccl-bug"
    NET_PLUGIN = "net-plugin"
    NON_FINITE = "non-finite"
    NOT_RESUMED = "not-resumed"
    P2P_HANG = "p2p-hang"
    P2P_LIMIT = "p2p-limit"
    P2P_UNSUPPORTED = "p2p-unsupported"
    PEER_EXITED = "peer-exited"
    PEER_UNREACHABLE = "peer-unreachable"
    PORT_IN_USE = "port-in-use"
    PROCESS_CRASHED = "process-crashed"
    RANK_MISSING = "rank-missing"
    RANK_STALLED = "rank-stalled"
    SETTINGS_MISMATCH = "settings-mismatch"
    SHM_EXHAUSTED = "shm-exhausted"
    SLOW_LINK = "slow-link"
    SLOW_NODE = "slow-node"
    SLOW_RANK = "slow-rank"
    SLOW_TRANSPORT = "slow-transport"
    STORAGE_STALLED = "storage-stalled"
    USER_EXCEPTION = "user-exception"
    WRONG_INTERFACE = "wrong-interface"
