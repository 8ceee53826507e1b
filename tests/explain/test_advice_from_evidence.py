"""The first four remedies follow what the log shows, and leave out what it shows was tried."""

import pytest

from tests.explain.samples import (
    STEPS,
    SYSTEM_ERROR,
    bootstrap,
    comm,
    explained,
    nccl,
    raised,
    start_up,
    timed_out,
    torchrun_summary,
    warning,
)

TWO_HOSTS = bootstrap(0) + bootstrap(1, "eth0:10.4.0.2", "gpu2")
ONE_HOST = comm(0, 2, "Init START") + comm(1, 2, "Init START")
RETRY_EXCEEDED = warning(0, "NET/IB : Got completion with error 12, opcode 0, len 0, vendor err 129")
REFUSED = warning(1, "socketPollConnect: connect returned Connection refused, exceeded error retry count")
NO_P2P = warning(0, "Cuda failure 217 'peer access is not supported between these two devices'")
SEGFAULT = "Fatal Python error: Segmentation fault\n"


def taken(port):
    return f"RuntimeError: The server socket has failed to bind to [::]:{port} (errno: 98).\n"


def out_of_memory(allocated, unused):
    return raised(
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.00 GiB. GPU 0 has a total capacity "
        "of "
        f"40.00 GiB of which 12.00 MiB is free. Of the allocated memory {allocated} is allocated by PyTorch, "
        f"and {unused} is reserved by PyTorch but unallocated."
    )


def version(release):
    return f"NCCL version {release}+cuda12.4\n"


def unreached(host, port):
    return (
        f"[E] [c10d] The client socket has timed out after 60s while trying to connect to ({host}, {port})."
    )


def unresolved(host):
    return f"[W] [c10d] The IPv6 network addresses of ({host}, 29500) cannot be retrieved (gai error: -2)."


CASES = {
    "a first collective": (timed_out(0, 1), "NCCL_P2P_DISABLE", "TRACE_BUFFER"),
    "a first collective on one host": (ONE_HOST + timed_out(0, 1), "NCCL_P2P_DISABLE", "IFNAME"),
    "a late collective": (timed_out(0, 812), "every rank", "NCCL_P2P_DISABLE"),
    "P2P is off": ("$ export NCCL_P2P_DISABLE=1\n" + timed_out(0, 1), "every rank", "NCCL_P2P_DISABLE"),
    "P2P is off in the next attempt": (
        start_up() + "export NCCL_P2P_DISABLE=1\n",
        "NCCL_P2P_DISABLE",
        "IFNAME",
    ),
    "NCCL says that P2P is off": (
        nccl(0, "NCCL_P2P_DISABLE set by environment to 1.") + NO_P2P,
        "NCCL_SHM_DISABLE",
        "NCCL_P2P_DISABLE",
    ),
    "NCCL's log is on": (bootstrap(0) + raised(SYSTEM_ERROR), "all nodes' logs", "NCCL_DEBUG"),
    "NCCL's log is only suggested": (
        raised("RuntimeError: NCCL error: unhandled system error (run with NCCL_DEBUG=INFO for details)"),
        "'NCCL_DEBUG': 'INFO'",
        "all nodes' logs",
    ),
    "ports that failed": (taken(29500) + taken(29501), "29502", "'29501'"),
    "a port that a command used": ("$ torchrun --master-port 29501 a.py\n" + taken(29500), "29502", "29501"),
    "a shared GPU": (out_of_memory("9.00 GiB", "20.00 MiB"), "31 GiB", "expandable_segments"),
    "a full GPU": (out_of_memory("38.50 GiB", "20.00 MiB"), "smaller batch", "another process"),
    "a fragmented GPU": (out_of_memory("30.00 GiB", "8.50 GiB"), "expandable_segments", "another process"),
    "a shared GPU, in the older words": (
        "RuntimeError: CUDA out of memory. Tried to allocate 20.00 MiB (GPU 0; 16.00 GiB total capacity; "
        "1.90 GiB already allocated; 3.00 MiB free; 2.00 GiB reserved in total by PyTorch)",
        "14 GiB",
        "expandable_segments",
    ),
    "RDMA that never worked": (RETRY_EXCEEDED, "NCCL_IB_GID_INDEX", "ib_write_bw"),
    "RDMA that had worked": (STEPS + RETRY_EXCEEDED, "cable", "NCCL_IB_GID_INDEX"),
    "a peer on this host": (ONE_HOST + REFUSED, "'lo'", "security group"),
    "a peer on another": (TWO_HOSTS + REFUSED, "security group", "'lo'"),
    "a store on this host": (unreached("localhost", 29400), "is_host=1", "cloud"),
    "an address in brackets": (unresolved("[fd00::1]"), "brackets", "Make [fd00"),
    "a name that leads to loopback": (
        "RuntimeError: [gloo/transport/tcp/pair.cc:799] connect [127.0.1.1]:20411: Connection refused",
        "GLOO_SOCKET_IFNAME",
        "hosts 127",
    ),
    "mpirun across hosts": (
        TWO_HOSTS + NO_P2P + "mpirun detected that\n",
        "mpirun -x NCCL_P2P_DISABLE",
        "srun",
    ),
    "a file on one node": (raised("FileNotFoundError: [Errno 2] index.npy", 9), "shared file system", "NCCL"),
    "the Trainer's timeout": (
        'File "/x/transformers/trainer.py", line 1\n' + timed_out(0, 812),
        "ddp_timeout",
        "P2P",
    ),
    "a tensor on the CPU": (
        raised("RuntimeError: No backend type associated with device type cpu"),
        "Move the tensor",
        "CUDA build",
    ),
    "an extension for another torch": (
        "ImportError: fused.so: undefined symbol: _ZN3c104cuda9SetDeviceEi",
        "Build it again",
        "CUDA_HOME",
    ),
    "another NCCL": (
        "ImportError: libtorch_cuda.so: undefined symbol: ncclCommSplit",
        "LD_PRELOAD",
        "Build it",
    ),
    "too few slots": ("There are not enough slots available in the system", "--oversubscribe", "as-root"),
    "a fork under EFA": ("As a result, the Libfabric EFA provider is operating in", "FORK_SAFE", "HUGE_PAGE"),
    "a release with the fault": (version("2.26.2") + SEGFAULT, "NCCL_CUMEM_HOST_ENABLE", "NUMA node"),
    "a release before it": (version("2.23.4") + SEGFAULT, "Rebuild", "known fault"),
    "the release that cures it": (version("2.26.3") + SEGFAULT, "Rebuild", "known fault"),
    "a crash long after the start": (
        version("2.26.2") + STEPS + SEGFAULT,
        "Rebuild",
        "known fault",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_first_four_remedies(name):
    text, has, lacks = CASES[name]
    remedies = explained(text).findings[0].remedies[:4]
    told = "\n".join(f"{each.summary} {each.command} {dict(each.env)}" for each in remedies)
    assert has in told
    assert lacks not in told


def test_a_telling_mark_names_the_release_that_cures_it():
    failure = warning(0, "UDS: Sending data over socket /tmp/nccl-socket-1 failed : Connection refused (111)")
    (finding,) = explained(version("2.19.3"), failure).findings
    assert finding.cause == "nccl-bug"
    assert "Upgrade NCCL to 2.20.5" in finding.remedies[0].summary
    assert explained(version("2.20.5"), failure).cause == "insufficient-evidence"


def test_under_wsl_nccls_lack_of_memory_at_the_start_is_not_the_gpus():
    failure = raised(SYSTEM_ERROR) + "Cuda failure 2 'out of memory'\n" + torchrun_summary(1)
    assert explained(failure).cause == "gpu-oom"
    assert explained(failure.replace("gpu1", "DESKTOP-4K2J9QX")).cause == "p2p-unsupported"
