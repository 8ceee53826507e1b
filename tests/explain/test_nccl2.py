"""PyTorch's nccl2 backend. The wordings are those that 2.15 and 2.16 print over a stand-in for CUDA."""

import pytest

from tests.explain.samples import STEPS, explained, raised, torchrun_summary


def logged(text, file="ProcessGroupNCCL.cpp"):
    return f"[rank1]:[E301 10:00:00.244730460 {file}:379] [TC][rank=1][name=0] {text}\n"


DUMPING = (
    "[rank1]:[E301 10:00:00.245319660 FlightRecorderHook.cpp:606] FlightRecorderHook: dumping trace on "
    "collective failure\n"
)
WAITING = logged("Waiting 15000ms for health check and flight recorder dump before aborting")
TIMED_OUT = logged("Operation timed out after 600012 ms", "WorkNCCL.cpp") + DUMPING
ABORTING = logged("Aborting process on rank 1 due to timeout - timeout watchdog detected operation timeout")
ABORTED = raised("RuntimeError: NCCL communicator was aborted after a previous error", 1)
DETAILS = " (run with NCCL_DEBUG=INFO for details)"


def async_error(text):
    return DUMPING + logged(f"nccl hit async error on rank 1: {text}") + WAITING + ABORTED


CASES = {
    # The script runs on for 15 s after its communicator is aborted.
    "a timeout": ("collective-timeout", TIMED_OUT, ABORTING, WAITING, STEPS, torchrun_summary(-6)),
    "a timeout that the script notices": ("collective-timeout", TIMED_OUT, ABORTING, WAITING, ABORTED),
    "only the abort": ("collective-timeout", ABORTING, torchrun_summary(-6)),
    "only the last words": ("insufficient-evidence", WAITING, torchrun_summary(-6)),
    "a lost peer": ("peer-exited", async_error("remote process exited or there was a network error")),
    "a bare error later": ("insufficient-evidence", async_error("unhandled system error" + DETAILS)),
    "a bare error at the start": (
        "insufficient-evidence",
        raised("RuntimeError: Failed to initialize NCCL communicator: invalid usage" + DETAILS),
    ),
    "a bare error in a call": (
        "insufficient-evidence",
        raised("RuntimeError: NCCL Send failed in batch operation: invalid argument" + DETAILS),
    ),
    "an error with its reason": (
        "gpu-oom",
        raised("RuntimeError: NCCL AllReduce failed: unhandled cuda error" + DETAILS, 1),
        "[rank1]: NCCL Last Error: Cuda failure 2 'out of memory'\n",
    ),
    "rank 0 is late": (
        "rank-missing",
        raised(
            "torch.distributed.DistStoreError: wait timeout after 6000ms, keys: "
            "/default_pg/0//cuda//0/nccl_storekey_0"
        ),
    ),
    "a group left open": (
        "healthy",
        STEPS,
        logged("ProcessGroupNCCL 0 was not finalized before destruction."),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_only_finding(name):
    cause, *pieces = CASES[name]
    report = explained(*pieces)
    assert (report.cause, len(report.findings)) == (cause, cause != "healthy")


def test_a_timeout_blames_nobody_and_points_to_the_dumps_that_exist():
    (finding,) = explained(TIMED_OUT, ABORTING, WAITING, torchrun_summary(-6)).findings
    assert finding.ranks == ()
    assert "comm_lib_trace_rank_" in finding.remedies[0].command
    assert "(now 600 s)" in " ".join(each.summary for each in finding.remedies)
    assert not any(name.startswith("TORCH_") for each in finding.remedies for name in each.env)
