"""A line that the job outlives, or that only passes an error on, must not count against a node."""

import pytest

from rankup.causes import Facts, advise
from rankup.postmortem import explain_text

OWN_ERROR = (
    'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\nValueError: no labels\n'
)
TIMEOUT = (
    "[rank0]:[E ProcessGroupNCCL.cpp:616] [Rank 0] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=812, OpType=ALLREDUCE, Timeout(ms)=600000) "
    "ran for 600031 milliseconds before timing out.\n"
)
SYSTEM_ERROR = "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:94, unhandled system error\n"


def warning(text, file="init.cc"):
    return f"gpu1:20:44 [0] {file}:254 NCCL WARN {text}\n"


def cause_of(*pieces):
    return explain_text({"job.log": "".join(pieces)}).cause


OPTIONAL_PARTS = [
    "NET/OFI GIN only supports RDMA transport protocol.",
    "NET/OFI GIN plugin does not support FI_MR_ENDPOINT",
    "NET/OFI GIN requires GDRCopy 2.5+ for forced PCIe copy support",
    "RMA/Socket : rma_socket requires GDRCopy; and GDR Copy is not available",
    "lib wrapper not initialized.",
]
OTHER_WARNINGS = [
    "NET/OFI Unable to start a part that a later release will have",
    "NET/IB : SHARP coll init error: Cannot create SHARP job(-11)",
    "NET/IB : Local mergedDev mlx5_0 has a different number of devices=1 as remote mlx5_0+mlx5_1 2",
]


@pytest.mark.parametrize("text", OPTIONAL_PARTS)
def test_a_missing_optional_part_is_no_failure(text):
    assert cause_of("NCCL version 2.32.3+cuda13.0\n", warning(text)) == "healthy"


@pytest.mark.parametrize("text", OPTIONAL_PARTS + OTHER_WARNINGS)
def test_a_warning_at_start_up_does_not_displace_the_real_cause(text):
    assert cause_of(warning(text), OWN_ERROR) == "user-exception"
    assert cause_of(warning(text), TIMEOUT) == "collective-timeout"


def test_an_unknown_warning_of_the_plugin_explains_a_bare_error():
    assert cause_of(warning(OTHER_WARNINGS[0]), SYSTEM_ERROR) == "net-plugin"


@pytest.mark.parametrize(
    "file", ["transport/nvls.cc", "transport/multicast.cc", "transport/p2p.cc", "include/alloc.h"]
)
@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("2 'out of memory'", "gpu-oom"),
        ("214 'uncorrectable ECC error encountered'", "gpu-fault"),
        ("710 'device-side assert triggered'", "cuda-error"),
        ("46 'CUDA-capable device(s) is/are busy or unavailable'", "invalid-device"),
    ],
)
def test_an_error_of_the_gpu_is_not_blamed_on_the_transport_that_met_it(file, error, cause):
    report = explain_text({"job.log": warning(f"Cuda failure {error}", file)})
    assert [finding.cause for finding in report.findings] == [cause]


def test_multicast_memory_that_cannot_be_bound_is_the_fabrics():
    text = (
        "Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152 : CUDA error 2 'out of memory'."
    )
    assert cause_of(warning(text, "transport/nvls.cc")) == "fabric-manager"


def test_a_broken_imex_is_not_met_with_turning_nvls_off():
    settings = [dict(remedy.env) for remedy in advise("fabric-manager", Facts(variant="imex")) if remedy.env]
    assert settings == [{"NCCL_MNNVL_ENABLE": "0"}]


def xid(number, text="pid=911"):
    return f"[8123.4] NVRM: Xid (PCI:0000:3b:00): {number}, {text}\n"


@pytest.mark.parametrize("number", [63, 92, 93, 106, 107, 121, 137])
def test_an_xid_that_needs_no_action_is_no_failure(number):
    assert cause_of(xid(number), "step 1 loss 2.30\n") == "healthy"


@pytest.mark.parametrize("number", [8, 11, 13, 25, 31, 32, 69, 94])
def test_an_xid_that_only_ends_the_process_is_no_hardware_fault(number):
    assert cause_of(xid(number)) == "cuda-error"
    assert cause_of(xid(number), OWN_ERROR) == "user-exception"


@pytest.mark.parametrize("number", [48, 62, 64, 74, 79, 95, 119, 140])
def test_an_xid_that_needs_a_reset_is_a_hardware_fault(number):
    finding = explain_text({"job.log": xid(number) + OWN_ERROR}).findings[0]
    assert (finding.cause, finding.confidence) == ("gpu-fault", "certain")


def test_xid_154_goes_by_the_new_action():
    changed = "GPU recovery action changed from {} to {}"
    none, reset = "0x0 (None)", "0x1 (GPU Reset Required)"
    assert cause_of(xid(154, changed.format(none, reset))) == "gpu-fault"
    assert cause_of(xid(154, changed.format(reset, none)), "step 1 loss 2.30\n") == "healthy"


def test_a_connection_of_the_wrong_kind_explains_the_closed_one_that_follows():
    notice = (
        "gpu1:20:44 [0] misc/crypt.cc:90 NCCL ATTN Wrong socket type from 10.4.0.2<40113> (peer 3 != 4)\n"
    )
    closed = warning("socketProgress: Connection closed by remote peer gpu2<40113>")
    assert cause_of(notice, closed, SYSTEM_ERROR) == "net-plugin"
