"""Output, input, signals and exit statuses pass through, and nothing is left behind."""

import os
import pty
import signal
import subprocess
import sys
import termios
import textwrap
from pathlib import Path

import psutil
import pytest

from tests.support.processes import RANKUP, eventually, free_port, is_alive
from tests.support.runs import BROKEN_POLICY

# Under a shell that waits for it, as a launcher does.
AS_A_RANK = ("sh", "-c", 'RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 "$@"; exit', "-")
CHECKPOINTS = """
import os, signal, sys, time

def save(number, _):
    time.sleep(0.5)
    with open(f"checkpoint{os.environ['RANK']}", "a") as checkpoint:
        checkpoint.write(signal.Signals(number).name)
    sys.exit(0)

for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, save)
print("ready")
time.sleep(600)
"""


def test_bytes_in_and_out_are_untouched(tmp_path):
    (tmp_path / "echo.py").write_text("import sys; sys.stdout.buffer.write(sys.stdin.buffer.read())")
    data = b"\x1b[31mred\x1b[0m\r50%\r100%\r\n\xff\x00" * 50_000
    done = subprocess.run(
        [*RANKUP, "run", "--no-check", tmp_path / "echo.py"], input=data, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout == data


def test_a_terminal_stays_a_terminal_of_the_same_size(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os; print(os.isatty(1), os.get_terminal_size(2).columns, input())"
    )
    ours, theirs = pty.openpty()
    subprocess.run(["stty", "cols", "123", "-echo"], stdin=theirs, check=True)
    os.write(ours, b"typed\n")
    command = [*RANKUP, "run", "--no-check", tmp_path / "job.py"]
    subprocess.run(command, stdin=theirs, stdout=theirs, stderr=theirs, check=True)
    assert os.read(ours, 4096) == b"True 123 typed\r\n"
    assert termios.tcgetattr(theirs)[1] & termios.OPOST


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGINT", 130), ("SIGUSR1", 0)])
def test_a_signal_reaches_each_rank_once_with_time_for_a_checkpoint(runs, tmp_path, name, status):
    (tmp_path / "job.py").write_text(CHECKPOINTS)
    node = runs.node("--no-check", "--nproc-per-node=2", "job.py")
    node.wait_for("ready", times=2)
    node.popen.send_signal(signal.Signals[name])
    assert node.wait() == status
    assert [(tmp_path / f"checkpoint{rank}").read_text() for rank in (0, 1)] == [name, name]
    assert runs.report(node)["cause"] == ("job-killed" if status else "healthy")
    assert "Traceback" not in node.output


COUNTS_SIGNALS = """
import os, signal, time

for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
    signal.signal(number, lambda number, _: os.write(1, f"got {signal.Signals(number).name}\\n".encode()))
print("ready")
while not os.path.exists("go"):
    time.sleep(0.02)
"""


def signal_every_process(node, number):
    for process in (*reversed(node.descendants()), node.popen):
        process.send_signal(number)


def test_a_signal_to_every_process_spares_the_launcher_and_reaches_each_rank_once(runs, tmp_path):
    (tmp_path / "job.py").write_text(COUNTS_SIGNALS)
    node = runs.node("--no-check", "--nproc-per-node=2", "job.py")
    node.wait_for("ready", times=2)
    signal_every_process(node, signal.SIGUSR1)
    # Signals are passed on in order, so a second SIGUSR1 would come before this.
    node.popen.send_signal(signal.SIGUSR2)
    node.wait_for("got SIGUSR2", times=2)
    (tmp_path / "go").touch()
    assert (node.wait(), node.stdout.count("got SIGUSR1")) == (0, 2)


def test_a_signal_that_rankup_notices_late_is_not_repeated(runs, tmp_path):
    (tmp_path / "job.py").write_text(COUNTS_SIGNALS)
    node = runs.node("--no-check", "--", sys.executable, "-u", "job.py")
    node.wait_for("ready")
    for process in node.descendants():
        process.send_signal(signal.SIGUSR1)
    # The kernel may pick any thread, and Python runs the handler only when the main one next wakes.
    os.kill(psutil.Process(node.pid).threads()[1].id, signal.SIGUSR1)
    os.kill(psutil.Process(node.pid).threads()[1].id, signal.SIGUSR2)
    node.wait_for("got SIGUSR2")
    (tmp_path / "go").touch()
    assert (node.wait(), node.stdout.count("got SIGUSR1")) == (0, 1)


def test_sigterm_to_every_process_is_not_repeated(runs, tmp_path):
    (tmp_path / "job.py").write_text(COUNTS_SIGNALS)
    node = runs.node("--no-check", "--", sys.executable, "-u", "job.py")
    node.wait_for("ready")
    signal_every_process(node, signal.SIGTERM)
    node.wait_for("job-killed")
    (tmp_path / "go").touch()
    assert (node.wait(), node.stdout.count("got SIGTERM")) == (143, 1)


def test_a_signal_on_one_node_stops_all(runs, tmp_path):
    (tmp_path / "job.py").write_text(CHECKPOINTS)
    place = ("--no-check", "--nnodes=2", f"--master-port={free_port()}")
    nodes = [runs.node(*place, f"--node-rank={rank}", "job.py") for rank in (0, 1)]
    for node in nodes:
        node.wait_for("ready")
    nodes[1].popen.terminate()
    assert [node.wait() for node in nodes] == [143, 143]
    assert [(tmp_path / f"checkpoint{rank}").read_text() for rank in (0, 1)] == ["SIGTERM"] * 2


def test_a_signal_during_the_rendezvous_still_gives_a_report(runs):
    node = runs.node("--nnodes=2", f"--master-port={free_port()}", "--", "true")
    node.wait_for("waiting for node 1")
    node.popen.terminate()
    assert (node.wait(), runs.report(node)["cause"]) == (143, "job-killed")


@pytest.mark.parametrize(("script", "status"), [("exit 0", 0), ("exit 42", 42), ("kill -SEGV $$", 139)])
def test_a_command_keeps_its_status(runs, script, status):
    assert runs.node("--no-check", "--", "sh", "-c", script).wait() == status


def test_a_commands_output_is_explained(runs):
    script = "echo 'torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB' >&2; exit 1"
    assert runs.report(runs.node("--no-check", "--", "sh", "-c", script))["cause"] == "gpu-oom"


def test_even_a_detached_process_ends_when_rankup_is_killed(runs):
    node = runs.node("--no-check", "--", "sh", "-c", "(trap '' TERM; setsid sleep 600 &); echo up; sleep 600")
    node.wait_for("up")
    family = node.descendants()
    assert len(family) >= 3
    node.popen.kill()
    eventually(lambda: not any(map(is_alive, family)), "the end of every process")


def test_ranks_end_when_rankup_and_its_subreaper_are_both_killed(runs, tmp_path):
    (tmp_path / "job.py").write_text(CHECKPOINTS)
    node = runs.node("--no-check", "--", *AS_A_RANK, sys.executable, "-u", "job.py")
    node.wait_for("ready")
    family = node.descendants()
    node.popen.send_signal(signal.SIGSTOP)
    psutil.Process(node.pid).children()[0].kill()
    node.popen.kill()
    eventually(lambda: not any(map(is_alive, family)), "the end of every process")


def test_the_job_ends_when_the_subreaper_is_killed_and_rankups_other_children_do_not(runs):
    script = "(setsid sleep 600 &); sleep 600 & echo up; wait"
    node = runs.node("--no-check", "--", "sh", "-c", script, under=("sh", "-c", 'sleep 601 & exec "$@"', "-"))
    node.wait_for("up")
    bystander, subreaper = sorted(
        psutil.Process(node.pid).children(), key=lambda each: each.name() != "sleep"
    )
    family = subreaper.children(recursive=True)
    try:
        subreaper.kill()
        assert node.wait() == 137
        assert (len(family), list(filter(is_alive, family)), is_alive(bystander)) == (3, [], True)
    finally:
        bystander.kill()


@pytest.mark.parametrize("closed", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_closed_standard_streams_fail_no_job(runs, tmp_path, closed):
    job = ("--", sys.executable, "-c", "print('unheard'); open('done', 'w')")
    node = runs.node("--no-check", *job, under=("sh", "-c", f'exec "$@" {closed}', "-"))
    assert (node.wait(), runs.report(node)["status"], (tmp_path / "done").exists()) == (0, "ok", True)


def test_standard_output_can_still_be_synced(runs, tmp_path):
    (tmp_path / "job.py").write_text(
        textwrap.dedent("""
        import os, sys
        os.fsync(sys.stdout.fileno())
        os.fdatasync(sys.stderr)
        try:
            os.fsync(os.pipe()[1])
        except OSError:
            print("other pipes still refuse")
        """)
    )
    node = runs.node("--no-check", "--", sys.executable, "job.py")
    assert (node.wait(), node.output) == (0, "other pipes still refuse\n")


def test_a_reader_that_leaves_is_felt_by_the_job():
    process = subprocess.Popen([*RANKUP, "run", "--no-check", "--", "yes"], stdout=subprocess.PIPE)
    process.stdout.read(10)
    process.stdout.close()
    assert process.wait() == 128 + signal.SIGPIPE


def test_a_full_disk_costs_the_logs_and_not_the_job(make_hosts, runs, tmp_path):
    (host,) = make_hosts(1)
    (tmp_path / "full").mkdir()
    host.sh(f"mount -t tmpfs -o size=4k full {tmp_path}/full")
    node = runs.node("--no-check", "--run-dir=full", "--", "seq", "100000", host=host)
    assert node.wait() == 0
    assert node.stdout.split() == [str(number) for number in range(1, 100001)]
    assert "are being dropped: No space left on device" in node.stderr


def test_a_run_directory_that_cannot_be_made_costs_only_the_logs(runs):
    node = runs.node("--no-check", "--run-dir=/dev/null/runs", "--", "echo", "hello")
    assert (node.wait(), node.stdout) == (0, "hello\n")
    assert "no logs are kept" in node.stderr


def test_a_fault_in_the_policy_costs_the_diagnosis_and_not_the_job(start, tmp_path):
    Path(tmp_path, "broken.py").write_text(BROKEN_POLICY)
    job = ("sh", "-c", "until [ -e go ]; do sleep 0.05; done; echo done")
    node = start(sys.executable, "broken.py", "run", "--no-check", "--", *job)
    node.wait_for("monitoring has failed")
    (tmp_path / "go").touch()
    assert (node.wait(), node.stdout) == (0, "done\n")


def test_a_fault_in_the_report_costs_no_exit_status(start):
    broken = "from rankup.cli import main, run; run.write_report = lambda *_: 1 / 0; exit(main.main())"
    node = start(sys.executable, "-c", broken, "run", "--no-check", "--", "true")
    assert (node.wait(), "the report could not be made" in node.stderr) == (0, True)
