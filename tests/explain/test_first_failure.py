"""The first failure, apart from its echoes and from what the job survived."""

import pytest

from rankup.postmortem import explain_text
from tests.explain.samples import (
    CLOSED,
    OOM,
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

CHAINED = "\nDuring handling of the above exception, another exception occurred:\n\n"
TIME_LIMIT = "slurmstepd: error: *** JOB 81 ON gpu1 CANCELLED AT 2025-03-01T10:00:00 DUE TO TIME LIMIT ***\n"
CANCELLED = "slurmstepd: error: *** STEP 81.0 ON gpu1 CANCELLED AT 2025-03-01T10:00:00 ***\n"
NO_NAME = "[W] [c10d] The IPv6 network addresses of (a, 29500) cannot be retrieved (gai error: -2).\n"
NO_STORE = "[E] [c10d] The client socket has timed out after 60s while trying to connect to (a, 29500).\n"
HIDDEN_GPU = warning(0, "nvmlDeviceGetHandleByPciBusId() failed: Not Found")

CASES = {
    "an echo that is printed first": ("user-exception", raised(CLOSED, 0), raised("KeyError: 'x'", 1)),
    "an echo alone": ("peer-exited", raised(CLOSED, 0), torchrun_summary(1, 0)),
    "an abort after the monitoringdog": ("collective-timeout", timed_out(1, 9), torchrun_summary(-6)),
    "an abort after an NCCL error": ("insufficient-evidence", raised(SYSTEM_ERROR), torchrun_summary(-6)),
    "an abort alone": ("process-crashed", STEPS, torchrun_summary(-6)),
    "a kill that the others notice first": ("host-oom", raised(CLOSED, 0), torchrun_summary(-9)),
    "a kill by the launcher itself": ("insufficient-evidence", STEPS, torchrun_summary(1)),
    "a bus error": ("shm-exhausted", STEPS, torchrun_summary(-7)),
    "errors after the time limit": (
        "job-killed",
        STEPS,
        TIME_LIMIT,
        raised("ValueError: closed"),
        raised(OOM),
    ),
    "a step cancelled after an error": ("peer-exited", raised(CLOSED), CANCELLED),
    "a step cancelled out of the blue": ("job-killed", STEPS, CANCELLED, raised(CLOSED)),
    "an exception while a timeout is handled": (
        "collective-timeout",
        timed_out(0, 9),
        raised("KeyError: 1", 0),
    ),
    "an exception while an echo is handled": ("peer-exited", raised(CLOSED), CHAINED, raised("KeyError: 1")),
    "a known error wrapped in another": (
        "gpu-oom",
        raised(OOM),
        CHAINED,
        raised("RuntimeError: step failed"),
    ),
    "a name that never resolved": ("hostname-unresolved", NO_NAME, NO_STORE),
    "a name that resolved in the end": ("collective-timeout", NO_NAME, STEPS, timed_out(0, 9)),
    "a start-up warning before a real error": ("user-exception", NO_NAME, raised("KeyError: 1")),
    "a warning that NCCL survived": ("healthy", HIDDEN_GPU, comm(0, 1, "Init COMPLETE")),
    "the same warning, fatal": ("gpu-visibility", HIDDEN_GPU, raised(SYSTEM_ERROR), STEPS),
    "output that was buffered past the crash": ("gpu-oom", raised(OOM), STEPS),
    "an exception at exit": ("healthy", STEPS, "Exception ignored in: <function>\n", raised("KeyError: 1")),
    "an exception after its echo": ("user-exception", raised(CLOSED), raised("KeyError: 1")),
    "a class in lower case": ("user-exception", STEPS, "[rank0]: struct.error: unpack requires 4 bytes\n"),
    "an exception after a warning": ("user-exception", STEPS, "WARNING: slow disk\n", raised("KeyError: 1")),
    "a thread that died last": ("user-exception", STEPS, "Exception in thread T:\n", raised("KeyError: 1")),
    "a thread that died early": ("healthy", "Exception in thread T:\n", raised("KeyError: 1"), STEPS),
    "a stray connection": ("healthy", warning(0, "Net : Connection closed by remote peer"), STEPS),
    "one more step": ("peer-exited", warning(0, "Net : Connection closed by remote peer"), "step 3 loss 1.2"),
    "an import that was tried": ("healthy", "ModuleNotFoundError: No module named 'apex'\n", STEPS),
    "a cut-off traceback": ("insufficient-evidence", STEPS, "Traceback (most recent call last):\n"),
    "hardware behind a CUDA error": (
        "gpu-fault",
        raised("RuntimeError: CUDA error: an illegal memory access was encountered"),
        "[ 81.5] NVRM: Xid (PCI:0000:3b:00): 79, pid=911, GPU has fallen off the bus.\n",
    ),
    "descriptors behind shared memory": (
        "fd-limit",
        raised("RuntimeError: unable to open shared memory object </torch_1>: Too many open files (24)"),
    ),
    "Ray's list of guesses": (
        "insufficient-evidence",
        "ray.exceptions.RayActorError: The actor died. There are some potential root causes. (1) The process "
        "is killed by SIGKILL by OOM killer. (3) The worker is crashed unexpectedly due to SIGSEGV.\n",
    ),
    "a download that cannot resolve": (
        "user-exception",
        raised("socket.gaierror: [Errno -2] Name or service not known", file="/lib/urllib3/connection.py"),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_only_finding(name):
    cause, *pieces = CASES[name]
    report = explained(*pieces)
    assert report.cause == cause
    assert len(report.findings) == (cause != "healthy")


def test_the_rank_that_raised_is_blamed_and_its_traceback_kept():
    ours, theirs = raised("IndexError: no such label", 1), raised(CLOSED, 0)
    interleaved = zip(theirs.splitlines(keepends=True), ours.splitlines(keepends=True), strict=True)
    report = explained(*(line for pair in interleaved for line in pair), torchrun_summary(1, 0))
    (finding,) = report.findings
    assert (finding.ranks, finding.confidence, finding.evidence[0].line) == ((1,), "certain", 8)
    assert finding.traceback == raised("IndexError: no such label").rstrip()
    assert "closed by peer" in report.noise[0].evidence.text


def test_without_prefixes_the_launcher_names_the_rank():
    (finding,) = explained(raised(OOM), torchrun_summary(1, rank=3)).findings
    assert (finding.ranks, finding.hosts) == ((3,), ("gpu1",))


def test_sruns_label_is_the_rank_unless_each_task_is_a_launcher():
    labelled = "".join(f" 5: {line}" for line in raised(OOM).splitlines(keepends=True))
    assert explained(labelled).findings[0].ranks == (5,)
    assert explained(" 5: + torchrun train.py\n", labelled).findings[0].ranks == ()


def test_each_node_blames_itself_but_only_one_is_right():
    logs = {"a.log": raised(CLOSED, 0) + torchrun_summary(1, 0), "b.log": torchrun_summary(-11, 1)}
    (finding,) = explain_text(logs).findings
    assert (finding.cause, finding.ranks, finding.evidence[0].source) == ("process-crashed", (1,), "b.log")


def test_between_logs_the_earlier_time_wins():
    logs = {
        "a.log": "2025-03-01 10:00:09 " + warning(0, "Cuda failure 'out of memory'").lstrip(),
        "b.log": "2025-03-01 10:00:02 " + warning(1, "Duplicate GPU detected : rank 1 and rank 0").lstrip(),
    }
    assert explain_text(logs).cause == "duplicate-gpu"


def test_independent_problems_are_separate_findings():
    report = explained(raised("KeyError: 'label'", 0), raised(OOM, 1))
    assert [(each.cause, each.ranks) for each in report.findings] == [
        ("user-exception", (0,)),
        ("gpu-oom", (1,)),
    ]


def test_a_hang_and_the_taken_port_of_the_retry_are_both_named():
    report = explained(start_up(), raised("RuntimeError: Address already in use"))
    assert [each.cause for each in report.findings] == ["port-in-use", "p2p-hang"]


def test_a_bare_nccl_error_gets_the_command_that_would_tell():
    report = explained(raised("cupy.cuda.nccl.NcclError: NCCL_ERROR_SYSTEM_ERROR"), "mpirun detected that\n")
    assert report.cause == "insufficient-evidence"
    assert report.findings[0].remedies[1].command.startswith("mpirun -n 1 -x NCCL_DEBUG=INFO")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Step 1: heat the oven.\nStep 2: bake until done.\n",
        "NCCL is a library. torch.distributed uses it.\n",
        "import torch.distributed as dist\ndist.init_process_group('nccl')\n",
        "Build finished. 12 tests passed. OK\n",
    ],
)
def test_text_that_is_no_job_log_is_never_healthy(text):
    assert explained(text).cause == "insufficient-evidence"


def test_evidence_has_its_neighbours():
    before, after = nccl(0, "one", "two", "three", "four"), nccl(0, "five", "six", "seven", "eight")
    evidence = explained(before, warning(0, "Cuda failure 'out of memory'"), after).findings[0].evidence[0]
    assert evidence.line == 6
    assert [line.split()[-1] for line in evidence.before] == ["two", "three", "four"]
    assert [line.split()[-1] for line in evidence.after] == ["five", "six", "seven"]


def test_advice_names_what_the_log_does():
    report = explained(
        bootstrap(0, host="3f9c1a2b7d4e"), warning(0, "Error: failed to extend /dev/shm/nccl-a")
    )
    assert report.findings[0].remedies[0].command.startswith("docker run --shm-size")
    assert "nc -vz -w 5 a 29500" in [each.command for each in explained(NO_STORE).findings[0].remedies]


@pytest.mark.parametrize(
    ("text", "cause", "ranks"),
    [
        ("rank 1 (a, pid 4) died before the end of barrier(), collective 7 of group 0", "peer-exited", (1,)),
        (
            "timed out after 3 s in the start of group 0: ranks 2-4, 7 did not join",
            "rank-missing",
            (2, 3, 4, 7),
        ),
        (
            "timed out after 3 s in barrier(), collective 7 of group 0: rank 1 did not call it",
            "rank-stalled",
            (1,),
        ),
        (
            "ranks disagree on collective 7 of group 0: ranks 0, 2 called a(); rank 1 called b()",
            "collective-mismatch",
            (1,),
        ),
    ],
)
def test_our_backend_names_the_rank_at_fault(text, cause, ranks):
    (finding,) = explained(raised(f"RuntimeError: rankup: {text}", 0)).findings
    assert (finding.cause, finding.ranks) == (cause, ranks)


def test_memory_that_ran_out_is_the_cause_though_other_nodes_tell_of_the_signal_first():
    assert explained("[rank: 0] Received SIGTERM: 15\n", raised(OOM, 11)).cause == "gpu-oom"
