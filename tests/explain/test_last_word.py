"""A job whose work has the last word has not failed, whatever it printed on the way."""

import pytest

from tests.explain.samples import CLOSED, OOM, STEPS, comm, explained, nccl, raised, torchrun_summary

UP = "(APIServer pid=41) INFO:     Application startup complete.\n"
WORK = [
    "step 30 loss 2.0411\n",
    "  0%|          | 1/2430 [00:11<7:41:02, 11.39s/it]\n",
    "Train loss/train/total: 11.7902\n",
    "100\timages/sec: 154.1 +/- 0.1\n",
    "Avg generation throughput: 61.8 tokens/s, CPU KV cache usage: 0.0%\n",
    'INFO: 10.4.0.2:4000 - "POST /v1/x HTTP/1.1" 200 OK\n',
]


def traceback(exception, *frames):
    lines = "".join(f'  File "{file}", line 9, in {function}\n    go()\n' for file, function in frames)
    return f"Traceback (most recent call last):\n{lines}{exception}\n"


CAUGHT = traceback("TypeError: no answer", ("/work/reward.py", "score"))


@pytest.mark.parametrize("work", WORK)
def test_work_after_a_caught_exception(work):
    assert explained(STEPS, CAUGHT, work).status == "ok"
    assert explained(STEPS, work, CAUGHT).cause == "user-exception"


@pytest.mark.parametrize(
    "failure",
    [
        CAUGHT + torchrun_summary(1),
        traceback("TypeError: no answer", ("/work/train.py", "<module>")),
        traceback(OOM, ("/work/train.py", "step")),
        traceback(CLOSED, ("/work/train.py", "step")),
    ],
)
def test_one_step_does_not_undo_an_exit_or_a_fault_of_the_machine(failure):
    assert explained(STEPS, failure, WORK[0]).status == "failed"


@pytest.mark.parametrize(
    "frames",
    [
        [("/env/zap/__init__.py", "has_triton"), ("/env/site-packages/zap/kernels.py", "<module>")],
        [("<string>", "<module>"), ("/tmp/pip-install-k2/zap/setup.py", "<module>")],
        [("/env/ray/dashboard/dashboard.py", "<module>")],
    ],
    ids=["an import", "a build of pip's", "Ray's dashboard"],
)
def test_the_top_of_a_module_need_not_be_the_job(frames):
    assert explained(traceback("ImportError: no triton", *frames), STEPS).status == "ok"


@pytest.mark.parametrize(
    "after",
    [
        traceback("OSError: [Errno 16] Device or resource busy", ("/lib/util.py", "_run_finalizers")),
        "ssh: connect to host archive1 port 22: Connection timed out\n",
        "slurmstepd: error: Exceeded job memory limit at some point.\n",
        "[W1120 16:40:12.402 TCPStore.cpp:125] [c10d] recvValue failed: failed to recv, got 0 bytes\n",
    ],
)
@pytest.mark.parametrize("end", ["`Trainer.fit` stopped: `max_steps=20` reached.\n", "Finished training\n"])
def test_what_a_script_meets_once_it_has_trained(end, after):
    assert explained(STEPS, end, after).status == "ok"


def test_an_engine_may_go_once_its_work_is_done():
    gone = "Engine core proc EngineCore_DP0 died unexpectedly, shutting down client.\n"
    bar = "Running requests: 100%|##| 8/8 [02:41<00:00,  8.17it/s]\n"
    table = "".join(f"|task{n}|exact_match|0.88|\n" for n in range(5))
    assert explained(bar, table, gone).status == "ok"
    assert explained(UP, gone, "Dataset dataset_2_0 execution finished in 39.48 seconds\n").status == "ok"
    assert explained(bar, UP, gone).status == "failed"


@pytest.mark.parametrize(
    "logged", ["Received request cmpl-1: prompt: '{}'", "Receive: obj=GenerateReqInput(text='{}')"]
)
def test_a_prompt_is_no_evidence(logged):
    assert explained(UP, logged.format("Why an illegal memory access?") + "\n").status == "ok"


@pytest.mark.parametrize(
    ("statuses", "status"),
    [([500], "failed"), ([200, 500, 500], "ok"), ([200, 500, 500, 500], "failed"), ([500] * 3 + [200], "ok")],
)
def test_a_server_whose_last_requests_all_fail_is_not_healthy(statuses, status):
    answers = (f'INFO: 10.4.0.2:4000 - "POST /v1/x HTTP/1.1" {each} X\n' for each in statuses)
    assert explained(UP, *answers).status == status


def test_a_scripts_own_measurements_show_a_job_and_a_list_of_packages_does_not():
    assert explained(*(f"[{n}] Time for all_reduce: 0.0005{n}\n" for n in range(4))).status == "ok"
    assert explained(*(f"nvidia-nccl-cu1{n}==2.2{n}\n" for n in range(4))).status == "failed"


def test_an_error_that_long_work_follows_may_be_an_earlier_runs():
    crash = traceback(OOM, ("/work/train.py", "<module>")) + torchrun_summary(1)
    rerun = "".join(f"step {step} loss 2.5\n" for step in range(600))
    (finding,) = explained(STEPS, crash, rerun).findings
    assert (finding.cause, finding.confidence, "earlier run" in finding.summary) == (
        "gpu-oom",
        "possible",
        True,
    )
    assert explained(STEPS, crash, STEPS * 20).findings[0].confidence == "certain"
    # The logs of two nodes, joined.
    echo = traceback(CLOSED, ("/work/train.py", "<module>"))
    first = explained(STEPS, crash, rerun, echo).findings[0]
    assert (first.cause, first.confidence) == ("gpu-oom", "certain")
    own = traceback("KeyError: 1", ("/work/train.py", "<module>"))
    assert [each.cause for each in explained(crash, rerun, own).findings] == ["user-exception", "gpu-oom"]


def test_what_is_being_retried_weighs_less_than_an_exception():
    retried = "W0301 10:00:01.1 7 comm.cc:129] bind failed: Address already in use, retrying in 3 s\n"
    retried += "Loading 3 files\n"
    assert explained(retried).cause == "port-in-use"
    assert (
        explained(retried, traceback("KeyError: 1", ("/work/train.py", "<module>"))).cause == "user-exception"
    )


def test_a_failure_before_a_run_that_ended_well_is_only_a_warning():
    rerun = "".join(f"step {step} loss 2.5\n" for step in range(600))
    crash = traceback(OOM, ("/work/train.py", "<module>")) + torchrun_summary(1)
    report = explained(crash, rerun, "Training complete\n")
    assert (report.status, [each.cause for each in report.warnings]) == ("ok", ["gpu-oom"])
    assert explained(crash, rerun.replace("2.5", "nan"), "Training complete\n").status == "failed"
    # A module's own `except ImportError` prints the same frame as a script that has died.
    printed = traceback("ModuleNotFoundError: No module named 'wandb'", ("/work/logs.py", "<module>"))
    assert explained(printed, rerun).status == "ok"
    assert explained(traceback("KeyError: 1", ("/work/train.py", "<module>")), rerun).status == "failed"
    assert explained(printed, torchrun_summary(1), rerun).status == "failed"


def test_an_error_that_nccl_outlived_does_not_make_an_earlier_warning_fatal():
    stall = "W stall_inspector.cc:107] One or more tensors were submitted to be reduced, gathered or "
    stall += "broadcasted by subset of ranks and are waiting for remainder of ranks\n"
    assert explained(stall).cause == "collective-mismatch"
    assert explained(stall, nccl(0, "init.cc:765 -> 2"), comm(0, 2, "Init COMPLETE"), STEPS).status == "ok"


LAST_WORDS = {
    "trainer-1 exited with code 1\n": "insufficient-evidence",
    "ERROR:root:Training failed: no sample fits\n": "insufficient-evidence",
    "Job 'raysubmit_8k2' failed\n": "insufficient-evidence",
    "F0301 10:00:01.123456 77 pool.cc:12] Check failed: size > 0\n": "process-crashed",
    "python: pool.cc:12: void* take(int): Assertion `size > 0' failed.\n": "process-crashed",
    "F0301 10:00:01.123456 77 pool.cc:12] Check failed: device allocation failed\n": "gpu-oom",
    "F0301 10:00:01.123456 77 pool.cc:12] No pool is left\n": "insufficient-evidence",
    "libgomp: Thread creation failed: Resource temporarily unavailable\n": "user-exception",
}


@pytest.mark.parametrize(("said", "cause"), LAST_WORDS.items())
def test_steps_do_not_make_up_for_a_fatal_last_word(said, cause):
    assert explained(STEPS, said).cause == cause


@pytest.mark.parametrize("said", LAST_WORDS)
def test_the_same_words_are_of_another_program_if_the_job_goes_on_or_has_finished(said):
    assert explained(STEPS, said, STEPS).status == "ok"
    assert explained(STEPS, "Training complete\n", said).status == "ok"


def test_an_exit_status_that_the_job_has_outlived_before_is_not_its_own():
    sandbox = "sandbox exited with code 1\n"
    assert explained(STEPS, sandbox, STEPS, sandbox).status == "ok"
    assert explained(STEPS, sandbox, *(f"scored sample {n}\n" for n in range(60))).status == "ok"


@pytest.mark.parametrize(
    "success", ["SystemExit: 0", "JobException: Job a_b:trainer JobState.COMPLETED at node local"]
)
def test_an_exception_may_tell_of_success(success):
    ending = raised(success).replace("in main", "in <module>")
    assert explained(STEPS, ending).status == "ok"
    assert explained(STEPS, raised("KeyError: 'loss'"), ending).cause == "user-exception"
    failure = ending.replace(": 0", ": 1").replace("COMPLETED", "FAILED")
    assert explained(STEPS, failure).cause == "insufficient-evidence"


def test_ssh_may_go_on_after_a_host_key_has_changed():
    changed = "@    WARNING: REMOTE HOST IDENTIFICATION HAS CHANGED!     @\n"
    assert explained(changed, "All done!\n").cause != "launcher-ssh"
    assert explained(changed, "Host key verification failed.\n").cause == "launcher-ssh"


def test_a_server_that_stops_because_its_engine_died_has_failed():
    died = "ERROR 03-01 10:00:00 [client.py:306] RuntimeError('Engine process (pid 81) died.')\n"
    assert explained(UP, died, "INFO:     Waiting for application shutdown.\n").status == "failed"


def test_steps_do_not_part_an_abort_from_its_reason():
    abort = "terminate called after throwing an instance of 'c10::Error'\n"
    report = explained(abort, "  what():  CUDA error: initialization error\n", STEPS)
    assert "forked child" in report.findings[0].remedies[0].summary


def test_a_wait_for_a_web_server_is_not_in_nccl():
    report = explained(raised("KeyboardInterrupt", file="/usr/lib/python3.12/http/client.py"))
    assert not any(remedy.env for remedy in report.findings[0].remedies)


def test_a_log_that_is_cut_after_a_warning_has_not_ended_in_an_error():
    warned = "2025-03-01 10:00:00.1: W dso_loader.cc:59] dlerror: libcupti.so: cannot open shared object\n"
    assert explained(comm(0, 1, "Init COMPLETE"), warned).cause != "user-exception"
    assert explained(comm(0, 1, "Init COMPLETE"), warned.replace(" W ", " E ")).cause == "user-exception"


@pytest.mark.parametrize(
    "verdict",
    [
        "make: *** [Makefile:2: train] Error 3\n",
        "gpu1 systemd[1]: train.service: Main process exited, code=exited, status=1/FAILURE\n",
        "ERROR conda.cli.main_run:execute(148): `conda run python train.py` failed. (See above for error)\n",
        "wandb: Waiting for W&B process to finish... (failed 1).\n",
    ],
)
def test_what_ran_the_job_says_that_it_failed(verdict):
    assert explained(STEPS, verdict).cause == "insufficient-evidence"
    assert explained(verdict, STEPS).status == "ok"
