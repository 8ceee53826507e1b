"""A warning of NCCL that no rule knows still gets advice for the part that it came from."""

import pytest

from tests.explain.samples import SYSTEM_ERROR, explained, nccl, raised

FAILED = raised(SYSTEM_ERROR.partition(", NCCL version")[0], 0)


def remedies(*pieces):
    (finding,) = explained(*pieces).findings
    assert finding.cause == "insufficient-evidence"
    return finding.remedies


@pytest.mark.parametrize(
    ("file", "variable"),
    [
        ("mnnvl.cc", "NCCL_MNNVL_ENABLE"),
        ("transport/coll_net.cc", "NCCL_COLLNET_ENABLE"),
        ("misc/gdrwrap.cc", "NCCL_GDRCOPY_ENABLE"),
        ("plugin/tuner.cc", "NCCL_TUNER_PLUGIN"),
        ("plugin/profiler.cc", "NCCL_PROFILER_PLUGIN"),
        ("gin/gin_host.cc", "NCCL_GIN_ENABLE"),
        ("transport/net_ib/gin.cc", "NCCL_GIN_ENABLE"),
        ("dev_runtime.cc", "NCCL_WIN_ENABLE"),
        ("register/register.cc", "NCCL_LOCAL_REGISTER"),
        ("os/linux_ipcsocket.cc", "NCCL_CUMEM_ENABLE"),
        ("transport/net_ib/connect.cc", "NCCL_IB_HCA"),
        ("plugin/net.cc", "NCCL_NET_PLUGIN"),
        ("misc/msccl/msccl_setup.cc", "RCCL_MSCCL_ENABLE"),
        ("transport/p2p.cc", "NCCL_P2P_DISABLE"),
        ("transport/shm.cc", "NCCL_SHM_DISABLE"),
        ("transport/net_socket.cc", "NCCL_SOCKET_IFNAME"),
    ],
)
def test_its_source_file_chooses_the_first_remedy(file, variable):
    first, *others = remedies(nccl(0, f"{file}:100 NCCL WARN zap went wrong"), FAILED)
    assert variable in first.env
    assert not any(variable in each.env for each in others)


def test_a_helpers_warning_belongs_to_the_innermost_part_in_its_own_trace():
    others = nccl(1, *["transport/net_socket.cc:9 -> 2"] * 4)
    frames = nccl(0, "include/alloc.h:9 -> 2", "transport/coll_net.cc:9 -> 2", "transport/p2p.cc:9 -> 2")
    first, *_ = remedies(nccl(0, "misc/utils.cc:9 NCCL WARN zap went wrong"), others, frames, FAILED)
    assert "NCCL_COLLNET_ENABLE" in first.env


# In the words of NCCL 2.30, with values of our own.
@pytest.mark.parametrize(
    ("said", "advice"),
    [
        ("Call to pthread_create failed: Resource temporarily unavailable", "ulimit -u"),
        ("Failed to CUDA host alloc 4096 bytes", "too little memory"),
        ("sched_setaffinity failed with error: Invalid argument", "bind itself"),
        ("Call to bind failed: Cannot assign requested address", "Name an interface"),
        ("No algorithm/protocol available for function AllReduce with datatype ncclInt8.", "NCCL_ALGO"),
        ("Invalid config blocking attribute value 7", "built for another NCCL"),
        ("Cuda failure 'invalid resource handle'", "set_device"),
        ("Cuda failure 401 'the operation cannot be performed in the present state'", "NVLink SHARP"),
        ("Cuda failure 'operation not permitted when stream is capturing'", "CUDA graphs"),
        ("AllReduce : invalid type 11", "a call's arguments"),
        ("PXN should not use host buffers for data", "another GPU's adapter"),
        ("TOPO/NET : Tried to merge too many NICs. 5 > 4", "merging"),
        ("Could not find net id 3", "the same adapters"),
    ],
)
def test_its_words_do_where_torch_repeats_them_alone(said, advice):
    assert advice in remedies(FAILED, f"[rank0]: Last error:\n[rank0]: {said}\n")[0].summary


def test_rccl_is_not_told_to_do_without_what_it_lacks():
    log = "RCCL version : 2.22.3-HEAD:7d8d67c\n" + nccl(0, "misc/ipcsocket.cc:9 NCCL WARN UDS: zap") + FAILED
    assert not any("NCCL_CUMEM_ENABLE" in each.env for each in remedies(log))


def test_a_part_that_was_off_already_is_left_out():
    off = nccl(0, "NCCL_P2P_DISABLE set by environment to 1", "transport/p2p.cc:9 NCCL WARN zap went wrong")
    assert not any("NCCL_P2P_DISABLE" in each.env for each in remedies(off, FAILED))


@pytest.mark.parametrize(("release", "has_cumem"), [("2.18.5", False), ("2.22.3", True)])
def test_a_failed_allocation_is_cumems_where_nccl_has_that(release, has_cumem):
    failed = nccl(0, "include/alloc.h:9 NCCL WARN Cuda failure 1 'invalid argument'")
    first, *_ = remedies(f"NCCL version {release}+cuda12.4\n", failed, FAILED)
    assert ("NCCL_CUMEM_ENABLE" in first.env) == has_cumem
