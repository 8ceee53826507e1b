"""An error that no rule has met: what its words suggest, and how sure that makes rankup."""

import pytest

from tests.explain.samples import STEPS, explained, raised, torchrun_summary

WORDED = {
    "RuntimeError: Insufficient GPU memory for this model": "gpu-oom",
    "RuntimeError: Failed to allocate request for 1.50GiB on device ordinal 0": "gpu-oom",
    "RuntimeError: MODULE:PT_DEVMEM Allocation failed for size::1048576": "gpu-oom",
    "RuntimeError: Insufficient space in /dev/shm for the message queue": "shm-exhausted",
    "ValueError: The object store's size (200.0 GB) exceeds /dev/shm size (10.7 GB)": "shm-exhausted",
    "OSError: the scratch file system is full": "disk-full",
    "RuntimeError: Native API returns: 20 (UR_RESULT_ERROR_DEVICE_LOST)": "gpu-fault",
    "RuntimeError: ABORTED: The TPU is already in use by process 7": "invalid-device",
    "ValueError: Port 12345 is used by other components": "port-in-use",
    "RuntimeError: cannot find address for host gpu2": "hostname-unresolved",
    "RuntimeError: NVSHMEM's device version does not match its host library": "library-mismatch",
    "RuntimeError: the collective's arguments are inconsistent between ranks": "collective-mismatch",
    "RuntimeError: found a NaN in the router's output": "non-finite",
    "RuntimeError: fi_getinfo error: ret -61": "net-plugin",
    "RuntimeError: No AMD GPU found": "invalid-device",
    "RuntimeError: Attempting to use the same CUDA device for multiple distinct roles/ranks": "duplicate-gpu",
    "RuntimeError: kernel zap is for sm80-sm100, but was built for sm121": "driver-mismatch",
    "AssertionError: Invalid NCCL versions: 2.30.4 (loaded), 2.28.9 (expected)": "library-mismatch",
    "RuntimeError: ORTE: Data unpack would read past end of buffer": "library-mismatch",
    "RuntimeError: UCX could not connect: timed out": "peer-unreachable",
}


@pytest.mark.parametrize("error", WORDED)
def test_its_words_suggest_a_cause(error):
    finding = explained(STEPS, raised(error, 1)).findings[0]
    assert (finding.cause, finding.confidence) == (WORDED[error], "possible")
    assert error in finding.evidence[0].text


@pytest.mark.parametrize("error", WORDED)
def test_they_suggest_nothing_while_the_job_goes_on(error):
    assert explained(STEPS, f"error: {error.partition(': ')[2]}\n", STEPS).status == "ok"


@pytest.mark.parametrize(
    "error",
    [
        "ValueError: GPU memory utilization must be less than 1.0",
        "RuntimeError: Failed to allocate a port",
        "RuntimeError: Expected all tensors to be on the same device",
        "ValueError: The length is too great. This may lead to wrong outputs or CUDA errors.",
        "ValueError: not enough values to unpack (expected 2, got 1)",
        "RuntimeError: a leaf Variable that requires grad is being used in an in-place operation.",
    ],
)
def test_half_of_the_words_suggest_nothing(error):
    assert explained(STEPS, raised(error)).cause == "user-exception"


@pytest.mark.parametrize("end", ["", "Aborted (core dumped)\n", torchrun_summary(1)])
def test_a_program_in_c_may_say_it(end):
    said = "mm_posix.c:162  UCX  ERROR Not enough memory to write 42 bytes. Check /dev/shm.\n"
    assert explained(said, end).cause == "shm-exhausted"


@pytest.mark.parametrize(
    ("error", "confidence"),
    [
        ("ValueError: the label is empty", "certain"),
        ("ValueError: the peer of this rank is not ready", "possible"),
        ("AttributeError: 'Config' object has no attribute 'rank'", "certain"),
    ],
)
def test_an_exception_about_the_machine_may_not_be_the_jobs_own(error, confidence):
    assert explained(STEPS, raised(error)).findings[0].confidence == confidence


@pytest.mark.parametrize(
    "kind", ["sqlite3.OperationalError", "urllib3.exceptions.ReadTimeoutError", "cv2.error"]
)
def test_a_module_with_a_digit_is_no_host(kind):
    finding = explained(STEPS, raised(f"{kind}: no luck")).findings[0]
    assert (finding.cause, finding.hosts) == ("user-exception", ())
    assert f"{kind}: no luck" in finding.summary


def test_a_notebook_heads_its_traceback_with_the_class():
    heading = f"{'ValueError':<42}Traceback (most recent call last)\nCell In[4], line 8\n"
    assert "no label" in explained(STEPS, heading, "ValueError: no label\n").findings[0].summary


@pytest.mark.parametrize("end", ["\n", "^M\n"])
def test_the_launchers_trimmed_error_does_not_carry_the_exception_on(end):
    error = "[rank0]: safetensors_rust.SafetensorError: Error while deserializing header: HeaderTooLarge"
    text = f"{error}{end}torch.distributed.elastic.multiprocessing.errors.ChildFailedError:{end}"
    assert explained(text).findings[0].evidence[0].text == error


def test_an_abort_is_shown_with_the_assertion_before_it():
    failed = "python: shmem.hpp:244: void Check(): Assertion `ready' failed.\n"
    finding = explained(STEPS, failed, "Aborted (core dumped)\n").findings[0]
    assert (finding.cause, finding.evidence[0].text) == ("process-crashed", failed.strip())


def test_a_job_that_shows_no_work_and_ends_in_an_error_is_not_healthy():
    started, error = "ggml_cuda_init: found 2 CUDA devices:\n", "main: error: unable to read the model\n"
    assert explained(started, error).status == "failed"
    assert explained(started, error, "eval time = 46.63 ms per token, 21.44 tokens/s\n").status == "ok"


def test_an_exception_of_cython_follows_its_frame_at_once():
    lines = raised("pyarrow.lib.ArrowInvalid: no float").replace("    step(batch)\n", "")
    assert explained(STEPS, lines).findings[0].summary.endswith("ArrowInvalid: no float")


def test_a_hint_is_only_possible_where_the_error_that_ended_a_process_is_missing():
    hint = "[W301 ProcessGroupGloo.cpp:511] Warning: Unable to resolve hostname to a (local) address.\n"
    finding = explained(hint, torchrun_summary(1)).findings[0]
    assert (finding.cause, finding.confidence) == ("hostname-unresolved", "possible")


def test_an_exception_that_follows_a_raised_symptom_does_not_replace_it():
    no_handle = raised("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED", 1)
    assert explained(no_handle, raised("AssertionError: no checkpoint was written")).cause == "gpu-oom"
    assert explained(no_handle, raised("KeyError: 'label'", 0)).cause == "user-exception"


def test_of_ranks_that_print_through_each_other_the_one_whole_line_is_quoted():
    torn = [raised(each) for each in ("KeyErrorKeyError: ", "KeyError", "KeyError: : ", "KeyError:")]
    finding = explained(*torn, raised("KeyError: 'label'"), *torn).findings[0]
    assert finding.summary == "The job's own code raised KeyError: 'label'"


def test_a_traceback_that_was_pasted_without_its_ends_is_the_jobs_own():
    frame = '  File "/work/train.py", line 41, in main\n'
    finding = explained(frame, "    assert lines >= batch\n").findings[0]
    assert (finding.cause, finding.confidence) == ("user-exception", "possible")
    assert explained("assert lines >= batch\n").cause == "insufficient-evidence"


@pytest.mark.parametrize("said", ["FATAL: zap went wrong\n", "zap.cc:9: error: zap went wrong\n"])
def test_an_error_that_is_in_the_log_is_quoted_and_not_asked_for(said):
    (finding,) = explained(said).findings
    assert (finding.cause, finding.evidence[0].text) == ("insufficient-evidence", said.strip())
    assert not any("tee job.log" in each.command for each in finding.remedies)


@pytest.mark.parametrize(
    ("said", "flag"),
    [
        (
            "RuntimeError: Engine core initialization failed. See root cause above.",
            "--gpu-memory-utilization",
        ),
        (
            "Received sigquit from a child process. It usually means the child failed.",
            "--mem-fraction-static",
        ),
    ],
)
def test_an_engine_that_died_of_what_is_not_in_the_log_gets_its_usual_cures(said, flag):
    first, second, *_ = explained(f"{said}\n").findings[0].remedies
    assert first.kind == "confirm"
    assert flag in second.summary
