"""Only what the job did counts: not its source, the errors that it caught, or what people add to its log."""

import pytest

from tests.explain.samples import (
    CLOSED,
    OOM,
    STEPS,
    SYSTEM_ERROR,
    comm,
    explained,
    raised,
    start_up,
    timed_out,
    torchrun_summary,
    warning,
)

LISTING = """\
import os
import torch.distributed as dist

def setup():
    \"\"\"Joins the job.

    Raises:
        RuntimeError: Address already in use, if the port is taken.
    \"\"\"
    # CUDA out of memory is handled by the caller
    loss = 0.0
    if "RANK" not in os.environ:
        raise RuntimeError("RANK expected, but not set")
    message = "Segmentation fault"
    retry = (
        attempt < 3
        and "Connection reset by peer" in message
    )
    print("Training complete")
def main():
 if size<=0:raise ValueError(f"WORLD_SIZE must be positive, got {size}")
 try:step()
 except RuntimeError: print("CUDA out of memory")
"""
MANY_STEPS = "".join(f"step {number} loss 2.{number}\n" for number in range(1, 6))
UNCAUGHT = raised(OOM).replace("in main", "in <module>")
PORT_TAKEN = raised("RuntimeError: The server socket has failed to bind to [::]:29500 (errno: 98).")
TALK = (
    "It never gets done, even after 2 hours.\nSame here on 4 cards.\nTried step 3 of the guide, no luck.\n"
    "The load of all 4 GPUs is at 100% and the fans are ok.\n- Platform: Linux-5.4\n- PyTorch version: "
    "2.0.1\n"
)
SHELL = (
    "export NCCL_IB_GID_INDEX=3\n(ml) me@gpu1:~/run2$ nvidia-smi -L\nCUDA_VISIBLE_DEVICES=0,1 accelerate "
    "launch --num_processes 2 train.py\n"
)
BANNER = (
    "The following values were not passed to `accelerate launch` and had defaults used instead:\n"
    "\t`--num_processes` was set to a value of `4`\n\t`--num_machines` was set to a value of `1`\n"
    "Using 4 workers\n"
)


def causes_in(*pieces):
    return [finding.cause for finding in explained(*pieces).findings]


def test_a_source_listing_is_neither_failure_nor_progress():
    assert causes_in(LISTING, STEPS) == []
    assert causes_in(LISTING, start_up()) == causes_in(start_up(), LISTING) == ["p2p-hang"]
    assert causes_in(LISTING, raised(OOM)) == causes_in(LISTING, OOM) == ["gpu-oom"]
    assert causes_in(LISTING, "[10:00:00]   GPU has fallen off the bus\n") == ["gpu-fault"]


def test_talk_and_shell_lines_do_not_hide_a_hang():
    for added in (TALK, SHELL, TALK + SHELL):
        (finding,) = explained(start_up(), added).findings
        assert (finding.cause, finding.confidence) == ("p2p-hang", "likely")


@pytest.mark.parametrize("between", [TALK + SHELL, SHELL + BANNER, BANNER])
@pytest.mark.parametrize("newline", ["\n", " "])
def test_a_hang_and_its_retry_in_one_paste(between, newline):
    assert causes_in(start_up().replace("\n", newline), "\n", between, PORT_TAKEN) == [
        "port-in-use",
        "p2p-hang",
    ]


@pytest.mark.parametrize("step", ["loss = 2.31", "Acc@1 76.1% loss 2.31", "'loss': 2.31"])
def test_output_that_looks_like_code_is_still_output(step):
    quoted = "model.py:7: FutureWarning: autocast is deprecated\n  with autocast():\n"
    assert causes_in(start_up(), quoted, step) == []


def test_a_logger_may_begin_a_traceback_and_the_job_may_catch_it_often():
    logged = "".join(
        f"(Actor pid=7) {line}\n"
        for line in f"12:00:01,5 ERROR rewards: {raised('KeyError: 1')}".splitlines()
    )
    assert causes_in(logged, MANY_STEPS, logged) == []
    assert causes_in(logged, MANY_STEPS, logged, timed_out(0, 9)) == ["collective-timeout"]


def test_the_code_under_a_frame_is_no_error():
    text = raised("IndexError: 0").replace("step(batch)", 'if "CUDA out of memory" in error.args[0]:')
    assert causes_in(text) == ["user-exception"]


def test_a_command_is_no_error():
    assert causes_in(STEPS, "$ dmesg | grep 'Out of memory: Killed'\n+ echo Segmentation fault\n") == []


@pytest.mark.parametrize(
    ("pieces", "causes"),
    [
        ([raised(OOM), MANY_STEPS], []),
        ([STEPS, raised("OSError: upload failed"), "Training complete\n"], []),
        ([raised("OSError: upload failed"), MANY_STEPS, timed_out(0, 9)], ["collective-timeout"]),
        (["Download failed, retrying\n", raised("OSError: x"), comm(0, 1, "Init COMPLETE")], []),
        (["W0301 10:00:00.1 7 compile.py:9] ", raised("AssertionError: x"), STEPS], []),
        ([UNCAUGHT, MANY_STEPS], ["gpu-oom"]),
        ([raised(OOM), MANY_STEPS, UNCAUGHT], ["gpu-oom"]),
        ([raised(OOM), " 45%|##| 9/20 [00:09<00:11, 1.0it/s]\n" * 8], ["gpu-oom"]),
        ([raised("KeyError: 1"), MANY_STEPS, torchrun_summary(1)], ["user-exception"]),
    ],
)
def test_a_traceback_is_survived_only_if_it_was_caught_and_the_job_went_on(pieces, causes):
    assert causes_in(*pieces) == causes


@pytest.mark.parametrize(
    "text",
    [
        "Initializing distributed: GLOBAL_RANK: 0, MEMBER: 1/2\n"
        "All distributed processes registered. Starting with 2 processes\n"
        "LOCAL_RANK: 0 - CUDA_VISIBLE_DEVICES: [0,1]\n",
        "[Gloo] Rank 0 is connected to 1 peer ranks. Expected number of connected peer ranks is : 1\n",
        "[default] Rendezvous complete for workers. Result:\n  restart_count=0\n  master_addr=gpu1\n"
        "  master_port=29500\n  group_rank=0\n  local_ranks=[0, 1]\n  global_world_sizes=[2, 2]\n",
    ],
)
def test_a_log_that_stops_after_the_rendezvous_is_not_healthy(text):
    assert causes_in(text) == ["insufficient-evidence"]
    assert causes_in(text, STEPS) == []


def test_the_job_s_own_line_does_not_carry_on_the_end_of_nccl_s_set_up():
    done = "node0:7{0}:7{0} [{0}] NCCL INFO comm 0x55d0 rank {0} nranks 2 cudaDev {0} - Init COMPLETE"
    link = "node0:70:70 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/IPC"
    report = explained("\n".join([link, *(f"{done.format(rank)}\npreparing the model" for rank in (0, 1))]))
    assert report.findings[0].evidence[0].text.endswith("Init COMPLETE")


def test_neighbours_of_like_length_stay_apart():
    frames = "".join(
        f'  File "/opt/venv/lib/site-packages/some/{name}.py", line 1, in call\n    return {name}(x)\n'
        for name in ("model", "layer", "block", "inner")
    )
    text = f"Traceback (most recent call last):\n{frames}KeyError: 7"
    assert explained(text).findings[0].traceback == text
    lines = [SYSTEM_ERROR, "ncclSystemError: System call failed."]
    assert [each.text for each in explained("\n".join(lines)).findings[0].evidence] == lines


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("python3: can't open file 'train.py'\n", []),
        (
            "".join(comm(0, 2, "Init START", host) for host in ("a-gpu", "b-gpu")).replace("\n", " "),
            ["a-gpu", "b-gpu"],
        ),
        ("".join(f"10.4.0.1: {comm(rank, 4, 'Init START')}" for rank in range(4)), ["gpu1"]),
    ],
)
def test_no_host_is_invented(text, hosts):
    assert [host.name for host in explained(text).hosts] == hosts


@pytest.mark.parametrize("glue", [" ", ""])
@pytest.mark.parametrize(
    "exception", ["KeyError: 'x'", "ValueError: bad batch 7", "AssertionError", "data.BadShard: 7"]
)
@pytest.mark.parametrize("echo", [raised(CLOSED), CLOSED, CLOSED.removeprefix("RuntimeError: ")])
def test_an_exception_and_its_echo_without_newlines(glue, exception, echo):
    assert causes_in((raised(exception) + echo).replace("\n", glue)) == ["user-exception"]


@pytest.mark.parametrize(
    "text",
    [
        warning(0, "NET/IB : Got completion from peer 10.4.0.2<39104> with error 12, opcode 0"),
        raised("RuntimeError: DDP expects same model across all ranks, but Rank 1 has 62 params", 1),
        "0: # Out of bounds values : 12 FAILED\n",
    ],
)
def test_the_rank_that_reports_is_not_thereby_at_fault(text):
    assert explained(comm(0, 2, "Init COMPLETE"), text).findings[0].ranks == ()


FINALIZER = """\
Traceback (most recent call last):
  File "/usr/lib/python3.11/multiprocessing/util.py", line 300, in _run_finalizers
    finalizer()
  File "/usr/lib/python3.11/shutil.py", line 701, in _rmtree_safe_fd
    os.unlink(entry.name, dir_fd=topfd)
OSError: [Errno 16] Device or resource busy: '.nfs0000000012'
"""
NOT_COMPILED = "".join(
    f"[rank1]:W0301 10:00:00.000000 77 torch/_dynamo/convert_frame.py:1233] {line}\n"
    for line in (
        *raised("torch._dynamo.exc.BackendCompilerFailed: backend='inductor' raised:").splitlines(),
        "RuntimeError: Cannot find a working triton installation.",
    )
)


@pytest.mark.parametrize("noise", [FINALIZER, NOT_COMPILED])
def test_an_exception_that_was_only_printed_is_no_failure_and_hides_none(noise):
    assert causes_in(noise, STEPS) == causes_in(STEPS, noise, "Training complete\n") == []
    assert causes_in(STEPS, noise, UNCAUGHT) == ["gpu-oom"]


def test_a_job_whose_last_words_are_its_workers_clean_up_is_healthy():
    assert causes_in(STEPS, FINALIZER) == causes_in(STEPS, FINALIZER, FINALIZER) == []
    assert causes_in(STEPS, UNCAUGHT.removesuffix(OOM + "\n"), FINALIZER) == ["insufficient-evidence"]


@pytest.mark.parametrize(
    "noise",
    [
        "Traceback (most recent call last):\n  File \"<string>\", line 1, in <module>\nNameError: name 'x'\n",
        "Unable to import apex: ImportError: amp_C.so: undefined symbol: _ZN2at4_ops\n",
        "Falling back: ImportError: libcudart.so.11.0: cannot open shared object file\n",
    ],
)
def test_an_error_beside_the_job_counts_only_if_the_job_does_not_go_on(noise):
    assert causes_in(noise, MANY_STEPS) == []
    assert causes_in(noise, torchrun_summary(1))[0] in ("user-exception", "library-mismatch")


@pytest.mark.parametrize(
    "summary",
    [
        "{'train_runtime': 812.1, 'train_loss': 1.2, 'epoch': 1.0}\n",
        "`Trainer.fit` stopped: `max_epochs=5` reached.\n",
    ],
)
def test_after_a_trainers_summary_the_stores_end_is_no_failure_but_a_ranks_is(summary):
    store_is_gone = "The node 'gpu2_12_0' has failed to shutdown the rendezvous '44' due to an error\n"
    assert causes_in(STEPS, summary, store_is_gone) == []
    assert causes_in(STEPS, store_is_gone) == ["peer-exited"]
    assert causes_in(STEPS, summary, UNCAUGHT) == ["gpu-oom"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("Hangup", "job-killed"),
        ("Terminated", "job-killed"),
        ("User defined signal 1", "job-killed"),
        ("CPU time limit exceeded", "job-killed"),
        ("File size limit exceeded", "job-killed"),
        ("Killed", "host-oom"),
        ("Aborted", "process-crashed"),
        ("Trace/breakpoint trap", "process-crashed"),
    ],
)
def test_a_signal_that_only_the_shell_tells_of_is_a_failure_unless_it_ended_a_helper(words, cause):
    for before in ("run.sh: line 9: 8112", "[1]+ "):
        assert causes_in(STEPS, f"{before} {words:23} torchrun train.py\n") == [cause]
        assert causes_in(STEPS, f"{before} {words:23} ( while true; do\n") == []
        assert causes_in(STEPS, f"{before} {words:23} nvidia-smi dmon\n") == []
    assert causes_in(STEPS, f"{words}\n") == [cause]


@pytest.mark.parametrize("number", [1, 10, 12, 24, 25])
def test_a_launcher_that_names_a_signal_from_outside_is_believed(number):
    failed = f"E0301 10:00:02.0 77 api.py:869] failed (exitcode: -{number}) local_rank: 0 (pid: 79)\n"
    assert causes_in(STEPS, failed) == ["job-killed"]
    assert causes_in(STEPS, UNCAUGHT, failed) == ["gpu-oom"]


def test_ranks_that_outlive_rank_0s_orderly_exit_have_not_failed():
    left = (
        "[rank0]:[W301 10:00:00.1 ProcessGroupNCCL.cpp:1524] Warning: WARNING: destroy_process_group() "
        "was not called before program exit\n"
    )
    store_is_gone = (
        "[rank1]:[W301 10:00:00.7 TCPStore.cpp:125] [c10d] recvValue failed on SocketImpl(fd=9): "
        "Failed to recv, got 0 bytes. Connection was likely closed.\n"
    )
    assert causes_in(STEPS, left, store_is_gone) == []
    assert causes_in(STEPS, store_is_gone) == ["peer-exited"]
    assert causes_in(STEPS, UNCAUGHT, left, store_is_gone) == ["gpu-oom"]


@pytest.mark.parametrize("ranks", [[1], [1, 3]])
def test_a_desync_report_names_the_ranks_that_did_not_come(ranks):
    report = (
        "\t - [0] Timeout at collective: ALLREDUCE, #3\n"
        "\t - To our best knowledge, the lagging/dead/mismatched ranks that caused the desync are:\n"
        f"\t     {ranks} finished collective #2, but didn't join collective #3 (count from 1)\n"
    )
    finding = explained(STEPS, timed_out(0, 2), report).findings[0]
    assert (finding.cause, finding.ranks) == ("rank-stalled", tuple(ranks))
