"""Where a library itself fails: which one it is, and which release of it to try."""

import pytest

from tests.explain.samples import STEPS, explained, nccl, raised, warning

FAILED = raised("torch.distributed.DistBackendError: NCCL error in: a.cpp:1, unhandled cuda error", 0)
SEGFAULT = "[gpu1:81:0:81] Caught signal 11 (Segmentation fault: address not mapped)\n"


def first(*pieces):
    finding = explained(*pieces).findings[0]
    return finding, finding.remedies[0]


@pytest.mark.parametrize(
    ("gpu", "old", "least"),
    [
        ("NVIDIA A100-SXM4-80GB", "2.6.4", "2.7.3"),
        ("NVIDIA H200", "2.14.3", "2.15.1"),
        ("NVIDIA B200", "2.21.5", "2.25.1"),
        ("NVIDIA GeForce RTX 5090", "2.25.1", "2.26.2"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "2.25.1", "2.26.2"),
    ],
)
def test_a_release_that_is_older_than_the_gpu(gpu, old, least):
    finding, remedy = first(f"GPU 0: {gpu}\nNCCL version {old}+cuda12.8\n", FAILED)
    assert finding.cause == "nccl-bug"
    assert f'"nvidia-nccl-cu12>={least}"' in remedy.command
    assert explained(f"GPU 0: {gpu}\nNCCL version {least}+cuda12.8\n", FAILED).cause != "nccl-bug"
    assert explained(f"GPU 0: {gpu}\nNCCL version {old}+cuda12.8\n", STEPS, FAILED).cause != "nccl-bug"


def test_rccl_has_faults_of_its_own_and_none_of_nccls_wheels():
    finding, remedy = first("Device: AMD Instinct MI300X\nRCCL version 2.16.2+hip5.6\n", FAILED)
    assert (finding.cause, remedy.command) == ("nccl-bug", "")
    assert "Upgrade RCCL to 2.17.1" in remedy.summary


@pytest.mark.parametrize(("version", "known"), [("2.21.5", False), ("2.22.3", True), ("2.26.6", False)])
def test_rccls_banner_selects_its_later_faults(version, known):
    finding, _ = first(f"RCCL version : {version}-HEAD:7d8d67c\n", SEGFAULT)
    assert any("RCCL_MSCCL_ENABLE" in each.env for each in finding.remedies) == known


@pytest.mark.parametrize(("cuda", "command"), [("13.0", "nvidia-nccl-cu13"), ("11.8", "--upgrade torch")])
def test_an_unknown_warning_is_quoted_first_with_its_place_and_release(cuda, command):
    finding, remedy = first(f"NCCL version 2.28.3+cuda{cuda}\n", warning(0, "zap went wrong"), FAILED)
    assert "zap went wrong" in finding.evidence[0].text
    assert "NCCL 2.28.3, from misc/file.cc:100" in finding.summary
    assert command in remedy.command
    assert not any("NCCL_DEBUG" in each.env for each in finding.remedies)


def test_the_warning_that_torch_repeats_is_not_asked_for_again():
    def asks(said):
        finding, _ = first(FAILED, f"[rank0]: Last error:\n[rank0]: {said}\n")
        return any("NCCL_DEBUG" in each.env for each in finding.remedies)

    assert (asks("zap went wrong"), asks("")) == (False, True)


@pytest.mark.parametrize("prefix", ["", "[rank0]: "])
def test_the_warning_that_torch_repeats_is_the_lead(prefix):
    finding, _ = first(FAILED, f"{prefix}Last error:\n{prefix}zap went wrong\n")
    assert finding.evidence[0].text == f"{prefix}zap went wrong"
    assert "The last warning of NCCL" in finding.summary


@pytest.mark.parametrize(
    "after", ["\nzap is saving\n", "Exception raised from zap at a.cpp:3\n", "[rank1]: zap is saving\n"]
)
def test_what_follows_an_empty_last_error_is_no_warning(after):
    finding, _ = first(FAILED, f"Last error:\n{after}")
    assert "only the class" in finding.summary


@pytest.mark.parametrize("newline", [" ", "\n\n"])
def test_a_repeated_warning_is_the_lead_in_a_paste_with_other_newlines(newline):
    said = f"{FAILED}ncclInternalError: Internal check failed.\nLast error:\nzap went wrong\n"
    finding, _ = first(said.replace("[rank0]: ", "").replace("\n", newline))
    assert "zap went wrong" in finding.evidence[0].text
    assert "The last warning of NCCL" in finding.summary


def test_nvshmems_first_error_is_the_lead():
    finding, remedy = first(
        "/src/zap.cpp:12: non-zero status: 7 zap\n/src/init.cu:9: non-zero status: 7 init\n"
    )
    assert "NVSHMEM, from src/zap.cpp:12" in finding.summary
    assert "NVSHMEM" in remedy.summary


@pytest.mark.parametrize(
    ("stack", "library"),
    [
        (
            "==== backtrace (tid: 81) ====\n 0  /lib/libucs.so.0(f+0x2) [0x7f]\n"
            " 1  /env/zap.cpython-312.so(+0x2) [0x7f]\n",
            "zap",
        ),
        (
            "[gpu1:81] *** Process received signal ***\n[gpu1:81] [ 0] /lib/libc-2.31.so(+0x4)[0x7f]\n"
            "[gpu1:81] [ 1] /lib/libzap.so.2(+0x4)[0x7f]\n",
            "libzap",
        ),
        (
            "*** SIGSEGV received at time=1 on cpu 3 ***\nPC: @     0x7f  (unknown)  ncclTopoFillGpu()\n",
            "libnccl",
        ),
        (
            "\n*** SIGTERM received at time=1 on cpu 3 ***\nPC: @     0x7f  (unknown)  ncclCommAbort\n"
            "==== backtrace (tid:     81) ====\n 0  /lib/libzap.so(f+0x2) [0x7f]\n",
            "libzap",
        ),
        (
            "==== backtrace (tid:     81) ====\n 0 0x0000000000042520 __sigaction()  ???:0\n"
            " 1 0x00000000000511aa ncclProxyService()  /src/proxy.cc:1400\n",
            "libnccl",
        ),
        ('!!!!!!! Segfault encountered !!!!!!!\n  File "init.cc", line 9, in ncclCommInitRank\n', "libnccl"),
    ],
)
def test_a_crash_is_that_of_the_innermost_library(stack, library):
    finding, remedy = first(SEGFAULT, stack)
    assert finding.summary.endswith(f"It was inside {library}.")
    assert ("newer NCCL" if library == "libnccl" else f"Update {library},") in remedy.summary


def test_the_plugins_release_counts_too():
    for version, known in (("1.12.0", True), ("1.12.1", False)):
        _, remedy = first(nccl(0, f"NET/OFI Initializing aws-ofi-nccl {version}-aws"), SEGFAULT)
        assert ("Upgrade aws-ofi-nccl to 1.12.1" in remedy.summary) == known


def test_a_line_that_jobs_survive_is_certain_only_beside_a_fatal_one():
    said = warning(0, "Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'")
    assert (first(said)[0].confidence, first(said, FAILED)[0].confidence) == ("likely", "certain")
