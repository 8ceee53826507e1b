"""Inference engines and Ray: an error ends one request or one worker more often than the job."""

import pytest

from rankup.postmortem import explain_text
from tests.explain.samples import ILLEGAL, OOM, STEPS, explained, inside, raised

UP = "(APIServer pid=41) INFO:     Application startup complete.\n"
STOP = "(APIServer pid=41) INFO:     Waiting for application shutdown.\n"
IDLE = "Avg prompt throughput: {0}.0 tokens/s, Avg generation throughput: 0.0 tokens/s\n"
ENGINE_GONE = "ERROR 03-01 10:00:09 [core_client.py:600] Engine core proc 0 died unexpectedly\n"
DIED = "UserWarning: resource_tracker: process died unexpectedly, relaunching.\n"
REFUSED = raised("ValueError: the prompt is too long", file="/env/vllm/entrypoints/serving.py")


def answers(status, count=5, method="POST"):
    return "".join(f'INFO: 10.4.0.2:{4000 + n} - "{method} /v1/x HTTP/1.1" {status}\n' for n in range(count))


@pytest.mark.parametrize(
    ("after", "cause"),
    [
        (answers("200 OK"), "healthy"),
        (answers("400 Bad Request", 1), "healthy"),
        (answers("500 Internal Server Error"), "user-exception"),
        (answers("200 OK", method="GET"), "user-exception"),
        ("".join(map(IDLE.format, range(5))), "user-exception"),
    ],
)
def test_a_server_outlives_an_error_if_it_answers_requests_afterwards(after, cause):
    assert explained(UP, answers("200 OK"), REFUSED, after).cause == cause


def test_what_follows_an_orderly_stop_is_no_failure():
    assert explained(UP, STOP, ENGINE_GONE, raised("KeyboardInterrupt"), "Killed\n").status == "ok"
    assert explained(UP, ENGINE_GONE, STOP).cause == "insufficient-evidence"
    assert explained(UP, raised(OOM), STOP).cause == "gpu-oom"
    assert explained(UP, STOP, STEPS, raised(OOM)).cause == "gpu-oom"
    assert (
        explained(UP, "slurmstepd: error: *** JOB 1 CANCELLED AT 1 DUE TO TIME LIMIT ***\n", STOP).cause
        == "job-killed"
    )


def test_a_server_gets_its_own_flags():
    log = "[2026-03-01 10:00:00 DP0 TP1] Scheduler hit an exception: " + raised(
        OOM, file="/env/sglang/srt/a.py"
    )
    (finding,) = explained(log).findings
    assert finding.cause == "gpu-oom"
    assert "lower --mem-fraction-static" in finding.remedies[0].summary


@pytest.mark.parametrize(
    ("percent", "after", "cause"),
    [(100, "step:6 - loss:0.8\n", "healthy"), (100, "", "host-oom"), (50, "step:3 - loss:0.8\n", "host-oom")],
)
def test_a_worker_that_is_killed_after_the_last_step_was_cleared_away(percent, after, cause):
    killed = raised("RuntimeError: DataLoader worker (pid 9) is killed by signal: Killed.").replace(
        "in main", "in <module>"
    )
    assert (
        explained(
            STEPS, f"Training Progress: {percent}%|#| 6/6 [03:00<00:00, 30.00s/it]\n", killed, after
        ).cause
        == cause
    )


def test_rays_count_of_repeats_is_no_part_of_the_message():
    (finding,) = explained(raised("KeyError: 'label' [repeated 7x across cluster]")).findings
    assert finding.summary.endswith("KeyError: 'label'")


def test_what_an_engine_logs_for_debugging_yields_to_an_exception():
    probe = "DEBUG 03-01 10:00:00 [__init__.py:76] No CUDA: NVML Shared Library Not Found\n"
    assert [each.cause for each in explained(probe, raised("KeyError: 'label'")).findings] == [
        "user-exception"
    ]


def test_the_resource_tracker_prints_its_exceptions_and_goes_on():
    tracker = raised("KeyError: '/mp-1'", file="/lib/python3.12/multiprocessing/resource_tracker.py")
    assert explained(UP, answers("200 OK"), DIED, tracker).status == "ok"


def test_of_several_runs_in_a_file_the_last_comes_first():
    start = "INFO 03-01 10:00:00 [core.py:96] Initializing a V1 LLM engine (v0.15.0)\n"
    report = explained(start, raised(OOM), start, raised("KeyError: 'label'"))
    assert [each.cause for each in report.findings] == ["user-exception", "gpu-oom"]
    assert explained(start, raised(OOM), start, raised("RuntimeError: a peer is gone")).cause == "gpu-oom"


@pytest.mark.parametrize(("command", "cause"), [("$server", "healthy"), ("python train.py", "host-oom")])
def test_a_command_that_the_script_kills_on_purpose_may_be_reported_late(command, cause):
    killed = "run.sh: line 9: 81 Killed  {}\n".format
    assert explained("Stopping the server\n", killed("$server"), STEPS, STEPS, killed(command)).cause == cause


def test_what_rays_actors_log_is_a_jobs_log():
    assert (
        explained("(Learner pid=81) 2026-03-01 10:00:00,000 INFO a.py:3 -- Built 2 policies\n").status == "ok"
    )


@pytest.mark.parametrize("failure", ["E       AssertionError: not close\n", "FAILED tests/a.py::test_b\n"])
def test_later_tests_do_not_undo_a_failed_one(failure):
    assert explained(STEPS, failure, STEPS).cause == "user-exception"


SGLANG_LISTINGS = [
    "server_args=ServerArgs(mem_fraction_static=0.93, speculative_algorithm='EAGLE', enable_lora=None, "
    "attention_backend='fa3', disable_custom_all_reduce=True, ep_size=1, pp_size=2)\n",
    "server_args={'mem_fraction_static': 0.93, 'speculative_algorithm': 'EAGLE', 'enable_lora': None, "
    "'attention_backend': 'fa3', 'disable_custom_all_reduce': True, 'ep_size': 1, 'pp_size': 2}\n",
]


def advice(*pieces):
    return "\n".join(each.summary for each in explained(*pieces).findings[0].remedies)


def vllm_start(given):
    engine = "Initializing a V1 LLM engine (v0.36.0) with config: model='m', speculative_config=None"
    return f"(APIServer pid=41) INFO 03-01 10:00:00 [startup.py:96] non-default args: {given}\n{engine}\n"


@pytest.mark.parametrize("listing", SGLANG_LISTINGS)
def test_the_advice_goes_by_the_options_that_the_engine_listed(listing):
    said = advice(listing, inside("sglang/srt/layers/attention/a.py", ILLEGAL))
    assert "another --attention-backend (now fa3)" in said
    assert "one by one: --speculative-algorithm, --pp-size." in said
    assert "Start the engine without CUDA graphs" in said
    assert "--enable-lora" not in advice(listing, inside("sglang/srt/lora/a.py", ILLEGAL))
    assert "lower --mem-fraction-static (now 0.93)" in advice(listing, inside("sglang/srt/a.py", OOM))


def test_an_option_that_was_set_is_not_advised():
    crash = inside("vllm/compilation/a.py", ILLEGAL)
    eager = vllm_start({"enforce_eager": True, "kv_cache_dtype": "fp8"})
    assert "--enforce-eager" in advice(vllm_start({"port": 80}), crash)
    assert "--enforce-eager" not in advice(eager, crash)
    assert "Halve" not in advice(
        eager, inside("vllm/a.py", "ValueError: No available memory for the cache blocks")
    )


def test_only_the_options_of_the_run_that_failed_count():
    crash, eager = inside("vllm/a.py", ILLEGAL), vllm_start({"enforce_eager": True})
    assert "--enforce-eager" in advice(eager, vllm_start({"port": 80}), crash)
    assert "--enforce-eager" in advice(crash, eager)


FAILED_TO_START = raised("RuntimeError: Engine core initialization failed. See root cause above.")


@pytest.mark.parametrize("then", ["httpx.ConnectError: All attempts failed", "CancelledError:"])
def test_a_client_of_an_engine_that_has_failed_is_not_the_cause(then):
    assert explained(FAILED_TO_START, raised(then)).cause == "insufficient-evidence"
    assert explained(raised(then), FAILED_TO_START).cause == "user-exception"


def test_the_options_that_vllm_repeats_after_an_error_begin_no_new_run():
    dump = "ERROR 03-01 10:00:00 [dump_input.py:72] Dumping input data for V1 LLM engine (v0.36.0)\n"
    assert explained(vllm_start({}), raised(OOM), dump, raised("KeyError: 7")).cause == "gpu-oom"
    assert explained(vllm_start({}), UP, dump).cause == "insufficient-evidence"


@pytest.mark.parametrize("begun", ["Capturing the model for CUDA graphs.", "Capture cuda graph begin."])
def test_a_log_that_ends_as_the_graphs_are_captured_is_a_hang(begun):
    assert "without CUDA graphs" in advice(vllm_start({}), f"{begun}\n").splitlines()[0]
    assert explained(vllm_start({}), f"{begun}\n", UP).status == "ok"


def test_the_error_of_a_program_that_a_child_runs_is_not_the_jobs():
    child = (
        'Traceback (most recent call last):\n  File "/lib/process.py", line 314, in _bootstrap\n'
        '    self.run()\n  File "/work/reward.py", line 9, in run\n    {}\n'
        '  File "{}", line 3, in <module>\nZeroDivisionError: division by zero\n'
    )
    assert explained(UP, child.format("exec(code)", "<string>"), answers("200 OK")).status == "ok"
    assert explained(UP, child.format("import a", "a.py"), answers("200 OK")).cause == "user-exception"


@pytest.mark.parametrize(
    "summary", ["EngineCore failed to start.\n", raised("ray.exceptions.ActorDiedError: it raised an error")]
)
def test_a_summary_may_come_before_the_failed_connection_that_caused_it(summary):
    assert explained(summary, raised("requests.ConnectionError: no hub")).cause == "user-exception"


BEGINS = "INFO 01-01 10:00:00 [gpu_model_runner.py:9] Starting to load model /models/zap...\n"
HALFWAY = "Loading safetensors checkpoint shards:  50% Completed | 4/8 [00:20<00:20,  5.00s/it]\n"
LOADED = "INFO 01-01 10:01:00 [gpu_model_runner.py:9] Model loading took 15.2 GiB memory and 40.1 seconds\n"
LISTENS = "INFO:     Application startup complete.\n"


@pytest.mark.parametrize(
    ("logs", "is_cut_short"),
    [
        ([BEGINS + HALFWAY], True),
        (["[2026-01-01 10:00:00 TP0] Load weight begin. avail mem=78.00 GB\n" + HALFWAY], True),
        ([HALFWAY], True),
        ([HALFWAY + HALFWAY.replace(" 50%", "100%")], False),
        ([BEGINS + LOADED + BEGINS + HALFWAY], True),
        ([BEGINS + HALFWAY + LOADED], False),
        ([BEGINS + HALFWAY + LISTENS], False),
        ([BEGINS + HALFWAY, LISTENS], False),
    ],
)
def test_a_log_that_ends_in_the_loading_of_weights_is_not_healthy(logs, is_cut_short):
    report = explain_text({f"node{number}.log": text for number, text in enumerate(logs)})
    assert report.cause == ("insufficient-evidence" if is_cut_short else "healthy")
    assert any("loads its weights" in each.summary for each in report.findings) == is_cut_short
