"""A warning that its process outlived, or undid, is no cause."""

import pytest

from rankup.postmortem import explain_text
from tests.explain.samples import (
    STEPS,
    SYSTEM_ERROR,
    bootstrap,
    comm,
    explained,
    nccl,
    no_answer,
    port_event,
    raised,
    start_up,
    timed_out,
    torchrun_summary,
    warning,
)

BANNER = "NCCL version 2.40.1+cuda14.0\n"
UNKNOWN = warning(0, "ZAP/Socket : zap requires a library that is not there")
SET_UP_WARNINGS = {
    "unknown": UNKNOWN,
    "a plugin's": warning(0, "NET/OFI Unable to use the zap extension"),
    "in words that can be fatal": warning(0, "Call to ibv_reg_mr failed with error Cannot allocate memory"),
    "below WARN": "gpu1:700:900 [0] plugin/net.cc:9 NCCL ATTN Failed to initialize NET plugin Zap\n",
}
ENDINGS = {
    "healthy": "",
    "user-exception": raised("ValueError: bad sample", 0),
    "collective-timeout": timed_out(0, 900),
    "insufficient-evidence": raised(SYSTEM_ERROR, 0),
}
DOWN, BACK = port_event(0, "port error(10)"), port_event(0, "port active(9)")
READY = comm(0, 1, "Init COMPLETE")


@pytest.mark.parametrize("said", SET_UP_WARNINGS.values(), ids=SET_UP_WARNINGS)
@pytest.mark.parametrize("cause", ENDINGS)
def test_a_warning_before_init_complete_leaves_the_cause(said, cause):
    lazily = nccl(
        0, "Channel 00/0 : 0[0] -> 1[1] [send] via NET/IB/0", "Connected all rings, use ring PXN 0 GDR 0"
    )
    report = explain_text(
        {"nccl.log": bootstrap(0) + said + READY + lazily, "job.log": STEPS + ENDINGS[cause]}
    )
    assert (report.cause, report.warnings) == (cause, ())
    assert all(said.strip() != each.text for finding in report.findings for each in finding.evidence)


@pytest.mark.parametrize("said", SET_UP_WARNINGS.values(), ids=SET_UP_WARNINGS)
def test_nor_does_it_take_the_blame_for_a_hang(said):
    assert explained(said, start_up()).cause == "p2p-hang"


def test_a_lazy_connection_fails_after_init_complete_whatever_other_ranks_complete():
    failed = warning(0, "Call to ibv_modify_qp failed with 61 No data available")
    assert explained(bootstrap(0), READY, failed, comm(1, 2, "Init COMPLETE")).cause == "ib-config"


def test_another_communicator_does_not_undo_a_failed_transfer():
    assert explained(bootstrap(0), READY, no_answer(0, "10.4.0.2"), READY).cause == "ib-link-error"


@pytest.mark.parametrize("output", [STEPS, "rank 0: sum ok\n", "rank 0 ends at 20\n", "Model saved\n"])
def test_at_level_warn_the_jobs_own_output_shows_that_it_went_on(output):
    for report in (
        explained(BANNER, UNKNOWN, output),
        explain_text({"nccl": BANNER + UNKNOWN, "job": output}),
    ):
        assert (report.status, report.warnings) == ("ok", ())
        assert [each.reason for each in report.noise] == ["The job went on after this."]


def test_an_unknown_warning_that_nothing_follows_is_the_lead():
    for before, after in ((BANNER, ""), (BANNER + STEPS, ""), (BANNER, "call 3 failed, giving up\n```\n")):
        (finding,) = explained(before, UNKNOWN, after).findings
        assert (finding.cause, finding.evidence[0].text) == ("insufficient-evidence", UNKNOWN.strip())
    assert explained(READY, UNKNOWN, comm(0, 1, "Destroy COMPLETE")).status == "ok"


def test_no_warning_of_nccl_is_behind_the_scripts_own_exception():
    log = BANNER + SET_UP_WARNINGS["a plugin's"]
    assert [each.cause for each in explained(log, raised("KeyError: 'label'", 0)).findings] == [
        "user-exception"
    ]
    assert explained(log, raised(SYSTEM_ERROR, 0)).cause == "net-plugin"


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        (DOWN, "ib-link-error"),
        (DOWN + READY, "ib-link-error"),
        (DOWN + BACK, "collective-timeout"),
        (DOWN + BACK + DOWN, "ib-link-error"),
        (DOWN + port_event(0, "port active(9)", port="mlx5_1:1"), "ib-link-error"),
        (DOWN + port_event(1, "port active(9)", host="gpu2"), "ib-link-error"),
    ],
)
def test_port_active_clears_port_error_on_that_port_alone(events, cause):
    assert explained(READY, STEPS, events, timed_out(0, 900)).cause == cause


def lazily(*said):
    """Two ranks on a release that connects after `Init COMPLETE`."""
    return BANNER + "".join(
        bootstrap(rank)
        + comm(rank, 2, "Init COMPLETE")
        + nccl(rank, *(each.format(rank, 1 - rank) for each in said))
        for rank in range(2)
    )


def test_lazy_connections_show_how_far_a_silent_job_got():
    ring, done = "Channel 00/0 : {0}[0] -> {1}[1] via P2P/CUMEM", "Connected all rings, use ring PXN 0 GDR 1"
    send = ring.replace("00/0", "02/1")
    assert "ends while NCCL connects" in explained(lazily(ring)).findings[0].summary
    assert explained(lazily(ring, done)).cause == "p2p-hang"
    assert explained(lazily(ring, done, send)).cause == explained(lazily(ring, done, ring)).cause == "healthy"


@pytest.mark.parametrize(("host", "cause"), [("gpu1", "ib-link-error"), ("gpu2", "process-crashed")])
def test_a_crash_is_clean_up_only_on_the_host_whose_transfer_had_failed(host, cause):
    logs = {"job.err": torchrun_summary(-11), "job.out": BANNER + no_answer(1, "10.4.0.9", host)}
    assert explain_text(logs).cause == cause


def test_a_hint_is_no_cause_once_the_job_has_gone_on_for_long():
    hint = "[W ProcessGroupGloo.cpp:751] Warning: Unable to resolve hostname to a (local) address.\n"
    assert explained(hint, "world_size=2\n").cause == "hostname-unresolved"
    assert explained(hint, "world_size=2\n", "read shard 7\n" * 60).status == "ok"


def test_another_command_of_the_script_may_fail_before_the_job():
    failed = "/env/bin/python: No module named pip\n"
    assert (explained(failed).cause, explained(failed, STEPS).cause) == ("user-exception", "healthy")


def test_a_script_may_kill_its_own_server():
    killed = "run.sh: line 9: 81 Killed python server.py\n"
    assert explained(STEPS, "Stopping the server\n", killed).status == "ok"
    assert explained(STEPS, "Early stopping is off\n", killed).cause == "host-oom"


def test_an_unknown_error_counts_only_if_the_log_ends_in_it():
    start, said = "world_size=2\n", "ERROR: the coordinator did not come up\n"
    (finding,) = explained(start, said, "Stopping services\n").findings
    assert (finding.confidence, finding.evidence[0].text) == ("possible", said.strip())
    assert explained(start, said, "read shard 7\n" * 20).status == explained(STEPS, said).status == "ok"


def test_an_engine_ends_its_own_ray_workers():
    ended = "*** SIGTERM received at time=1700000000 on cpu 3 ***\n"
    assert explained(STEPS, "Shutting down Ray distributed executor.\n", ended).status == "ok"
    assert explained(STEPS, ended).cause == "job-killed"


@pytest.mark.parametrize(
    "failure", ["run.sh: line 9: 81 Killed python a.py", "a.py: error: argument -n: bad"]
)
def test_a_script_that_says_finished_whatever_happened_hides_no_failure(failure):
    assert explained(f"{failure}\n", "Job finished\n").status == "failed"


def test_steps_that_a_script_ends_after_its_work_are_no_failure():
    ended = "srun: forcing job termination\nsrun: error: gpu1: task 0: Killed\n"
    assert explained(STEPS, "Benchmark completed\n", ended).status == "ok"
    assert explained(STEPS, ended).status == "failed"


def test_an_engine_may_end_after_its_last_prompt():
    gone = "Engine core proc EngineCore_DP0 died unexpectedly, shutting down client.\n"
    bar = "Processed prompts: {}%|#| 4/8 [00:05<00:00,  5.81s/it]\n"
    assert (explained(bar.format(100), gone).status, explained(bar.format(50), gone).status) == (
        "ok",
        "failed",
    )


def test_the_reasons_that_a_line_guesses_at_are_not_facts():
    guesses = "The worker died unexpectedly. Possible reasons include: (1) SIGSEGV or SIGBUS\n"
    assert explained(guesses).cause == "insufficient-evidence"


@pytest.mark.parametrize(
    "said",
    [
        "The limit is low. This can cause errors like `OSError: [Errno 24] Too many open files`.",
        "If you get `CUDA error: invalid device function`, build again.",
        "WARNING 03-01 10:00:00 [utils.py:9] No cache: Too many open files",
    ],
)
def test_an_error_that_is_only_warned_of_is_no_cause(said):
    assert explained(f"{said}\n", STEPS, timed_out(0, 900)).cause == "collective-timeout"


def test_torchrun_may_lose_its_rendezvous_once_the_job_has_ended():
    ended = ':::MLLOG {"event_type": "INTERVAL_END", "key": "run_stop", "metadata": {"status": "success"}}\n'
    lost = "WARNING: The node 'a_1_0' has failed to send a keep-alive heartbeat to the rendezvous '7'.\n"
    assert (explained(STEPS, ended, lost).cause, explained(STEPS, lost).cause) == ("healthy", "peer-exited")


def test_a_child_may_abort_before_the_job_starts():
    aborted, start = "Aborted (core dumped)\n", "Setting OMP_NUM_THREADS environment variable to 1\n"
    assert explained(aborted, start, STEPS).cause == "healthy"
    assert explained(start, STEPS, aborted).cause == explained(aborted, start).cause == "process-crashed"


def in_a_thread(file, exception):
    return "Exception in thread Thread-1:\n" + raised(exception, file=file)


FINISHED = "Training completed\n"
ANSWERED = 'INFO:     127.0.0.1:40000 - "POST /v1/completions HTTP/1.1" 200 OK\n'
AUTOTUNING = "E0301 10:00:00.000000 77 torch/_inductor/select_algorithm.py:5934] "
HEALTHY_LOGS = {
    "a kernel that autotuning passes over": (
        f"{STEPS}{AUTOTUNING}No valid triton configs. OutOfMemoryError: out of resource: triton_mm\n"
    ),
    "a tracker's thread": STEPS
    + in_a_thread("/env/wandb/sdk/a.py", "BrokenPipeError: [Errno 32] Broken pipe"),
    "a client after its loop": STEPS + FINISHED + raised("RuntimeError: Event loop is closed"),
    "an actor that Ray has ended": STEPS
    + FINISHED
    + "(A pid=7) *** SIGTERM received at time=1 on cpu 3 ***\n",
    "a task that Ray ran again": "(raylet) A worker died or was killed while executing a task\n" + STEPS,
    "a loader's worker at the exit": STEPS
    + FINISHED
    + "Exception ignored in: <function __del__>\n"
    + raised("RuntimeError: DataLoader worker (pid 12) is killed by signal: Killed."),
    "a warning without its level": "Setup Custom allreduce failed with peer access is not supported. To "
    f"silence this warning, specify --disable-custom-all-reduce explicitly.\n{ANSWERED}",
    "an exception in an older torch's warning": "".join(
        f"[2024-03-01 10:00:00,000] torch._dynamo.convert_frame: [WARNING] {line}\n"
        for line in [
            *raised("torch._dynamo.exc.BackendCompilerFailed: raised:").splitlines(),
            "AssertionError: no",
        ]
    )
    + STEPS,
    "torch's warning from a destructor": STEPS
    + FINISHED
    + "[W301 10:00:00.1 NCCLSymmetricMemory.cu:268] failed: invalid argument (run with NCCL_DEBUG=WARN)\n",
    "a traceback that Ray has shortened": '(A pid=7)   File "/work/a.py", line 3, in f\n'
    "(A pid=7) KeyError: 1 [repeated 2x across cluster]\n" + STEPS + FINISHED,
    "a destructor in an actor of Ray Data": STEPS
    + "".join(
        f"(MapWorker(MapBatches(Zap)) pid=7) {line}\n"
        for line in ["Exception ignored in: <function __del__>", *raised("TypeError: no").splitlines()]
    ),
    "requests on one connection": raised("KeyError: 'a'") + ANSWERED * 3,
}


@pytest.mark.parametrize("text", HEALTHY_LOGS.values(), ids=HEALTHY_LOGS)
def test_what_ends_nothing_is_no_alarm(text):
    assert explained(text).cause == "healthy"


def test_the_jobs_own_thread_is_not_a_trackers():
    assert explained(STEPS, in_a_thread("/work/loader.py", "KeyError: 'a'")).cause == "user-exception"


@pytest.mark.parametrize(("answers", "cause"), [(3, "user-exception"), (600, "insufficient-evidence")])
def test_a_caught_exception_explains_an_exit_only_within_what_a_buffer_holds(answers, cause):
    assert explained(raised("KeyError: 'a'"), ANSWERED * answers, torchrun_summary(1)).cause == cause


@pytest.mark.parametrize(("steps", "cause"), [(0, "user-exception"), (6, "insufficient-evidence")])
def test_an_unknown_error_explains_only_the_exit_that_follows_it(steps, cause):
    report = explained("zap: error: no such dataset\n", STEPS * steps, torchrun_summary(1))
    assert report.cause == cause
    assert ("no such dataset" in report.findings[0].evidence[0].text) == (cause == "user-exception")


def test_an_interrupt_after_steps_ended_the_job():
    finding = explained(STEPS, raised("KeyboardInterrupt")).findings[0]
    assert (finding.cause, finding.confidence) == ("job-killed", "possible")


@pytest.mark.parametrize(("lines", "cause"), [(5, "user-exception"), (600, "job-killed")])
def test_a_caught_exception_is_no_cause_once_the_job_has_printed_much_more(lines, cause):
    working = "".join(f"trajectory {number} is assembled\n" for number in range(lines))
    cancelled = "slurmstepd: error: *** JOB 8812 ON gpu1 CANCELLED AT 2025-03-01T10:00:00 ***\n"
    assert explained(STEPS, raised("KeyError: 'a'"), working, cancelled).cause == cause


def test_ray_train_may_wait_for_its_cluster_to_grow():
    waited = "The worker group startup timed out after 60.0 seconds waiting for 2 workers.\n"
    assert (explained(waited).cause, explained(waited, STEPS).cause) == ("rank-missing", "healthy")


@pytest.mark.parametrize(
    ("level", "cause"), [("WARNING", "healthy"), ("INFO", "healthy"), ("ERROR", "invalid-device")]
)
def test_what_is_logged_below_the_level_of_an_error_may_be_outlived(level, cause):
    said = f"2026-03-01 10:00:00,123 {level} Invalid device index in 'cuda:x', so the first path is used.\n"
    assert explained(said, STEPS).cause == cause
    assert explained(STEPS, said).cause == "invalid-device"


def test_an_optional_import_that_was_logged_yields_to_the_error_after_it():
    absent = raised("ModuleNotFoundError: No module named 'wandb'").replace("in main", "in <module>")
    logged = f"ERROR:root:Unable to import wandb.\n{absent}"
    assert explained(logged, raised("KeyError: 'label'")).findings[0].summary.endswith("'label'")
    assert explained(logged, STEPS).status == "ok"
    assert explained(logged, torchrun_summary(1)).findings[0].summary.endswith("'wandb'")


@pytest.mark.parametrize("prefix", ["", "E0301 10:00:00.938000 99 elastic/agent/server/api.py:1013] "])
def test_torchrun_may_lose_the_store_once_its_ranks_have_succeeded(prefix):
    closed = "Failed to recv, got 0 bytes. Connection was likely closed."
    warned = f"[W301 10:00:00.063 TCPStore.cpp:155] [c10d] recvValueWithTimeout failed: {closed}\n"
    said = "Error waiting on exit barrier. Elapsed: 0.01 seconds\n" + raised(f"DistNetworkError: {closed}")
    said = said.replace("in main", "in _exit_barrier")
    barrier = "".join(prefix + line for line in said.splitlines(keepends=True))
    assert explained(start_up(), warned, barrier).status == "ok"
    failed = raised("KeyError: 'label'", 0) + torchrun_summary(1, rank=0)
    assert explained(start_up(), failed, warned, barrier).cause == "user-exception"


@pytest.mark.parametrize(("frame", "cause"), [("rmtree", "healthy"), ("<module>", "user-exception")])
def test_a_torn_repeat_of_an_ignored_exception_is_ignored(frame, cause):
    def busy(function):
        return f'  File "/lib/a.py", line 3, in {function}\n    go()\nOSError: [Errno 16] Busy: .nfs0012\n'

    whole = "Traceback (most recent call last):\n" + busy("_run_finalizers")
    assert explained(STEPS, whole, busy(frame), FINISHED).cause == cause


@pytest.mark.parametrize(
    ("running", "end", "cause"),
    [
        (0, "Terminated\n", "healthy"),
        (3, "Terminated\n", "job-killed"),
        (0, "slurmstepd: error: *** JOB 7 ON gpu1 CANCELLED AT 10:00 DUE TO TIME LIMIT ***\n", "job-killed"),
    ],
)
def test_a_server_may_be_ended_once_it_is_idle(running, end, cause):
    statistics = f"Engine 000: Avg generation throughput: 0.0 tokens/s, Running: {running} reqs\n"
    assert explained("vLLM API server version 0.11.0\n", ANSWERED * 3, statistics, end).cause == cause


@pytest.mark.parametrize(
    "cancelled",
    ["asyncio.exceptions.CancelledError", "ray.exceptions.TaskCancelledError: Task was cancelled."],
)
def test_what_an_interrupt_cancels_is_no_cause(cancelled):
    assert explained(STEPS, raised(cancelled), raised("KeyboardInterrupt")).cause == "job-killed"


@pytest.mark.parametrize("exited", ["", "srun: error: gpu1: task 0: Exited with exit code 1\n"])
def test_slurms_clean_up_has_not_cancelled_what_came_before_it(exited):
    cancelled = raised("asyncio.exceptions.CancelledError").replace("in main", "in <module>")
    clean_up = "slurmstepd: error: *** STEP 5.0 ON gpu1 CANCELLED AT 2025-03-01T10:00:00 ***\n"
    assert explained(STEPS, cancelled, exited, clean_up).cause == "user-exception"
    assert explained(STEPS, clean_up, cancelled, exited).cause == "job-killed"
