"""A job's files in /dev/shm go with it, and none that may be in use does."""

import signal
import sys

import pytest

from tests.support.processes import eventually

# Holds files as NCCL does: newer releases by a descriptor, older ones by a mapping alone.
HOLDER = """
import ctypes, os, signal, sys

for name in sys.argv[1:]:
    fd = os.open(f"/dev/shm/{name}", os.O_RDWR | os.O_CREAT)
    os.ftruncate(fd, 4096)
    if "mapped" in name:
        ctypes.CDLL(None).mmap(None, ctypes.c_size_t(4096), 3, 1, fd, ctypes.c_long(0))
        os.close(fd)
print("holding", flush=True)
signal.pause()
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_only_the_files_of_the_jobs_own_nccl_are_removed(make_hosts, runs, start, number):
    (host,) = make_hosts(1)
    host.sh("touch /dev/shm/nccl-older")
    names = ("nccl-opened", "nccl-mapped", "nccl-shared", "nccl-older", "dataset")
    node = runs.node("--no-check", "--", sys.executable, "-c", HOLDER, *names, host=host)
    node.wait_for("holding")
    host.sh("touch /dev/shm/nccl-empty; echo > /dev/shm/nccl-theirs; chown nobody /dev/shm/nccl-theirs")
    other = start(
        sys.executable, "-c", HOLDER, "nccl-foreign", "nccl-foreign-mapped", "nccl-shared", host=host
    )
    other.wait_for("holding")
    node.popen.send_signal(number)
    eventually(lambda: host.processes() == [other.pid], "the end of the job")
    kept = {f"nccl-{name}" for name in ("empty", "theirs", "foreign", "foreign-mapped", "older", "shared")}
    assert set(host.sh("ls /dev/shm").split()) == {"dataset", *kept}


def test_a_rank_that_crashes_at_once_leaves_nothing(make_hosts, runs):
    (host,) = make_hosts(1)
    node = runs.node("--no-check", "--", "sh", "-c", "echo > /dev/shm/nccl-crashed; kill -BUS $$", host=host)
    assert (node.wait(), host.sh("ls /dev/shm")) == (128 + signal.SIGBUS, "")


TRIAL = """
import os, sys
from rankup.probe import probe

def hold_a_segment(rank):
    os.ftruncate(os.open(f"/dev/shm/nccl-rank{rank.rank}", os.O_RDWR | os.O_CREAT), 4096)

if sys.argv[1:]:
    probe._run_program, probe._describe_runtime = hold_a_segment, dict
    sys.exit(probe.main())

from rankup.probe.messages import ProbeTask
from rankup.probe.runner import ProbeRunner

ProbeRunner.program = __file__
runner = ProbeRunner(sys.executable)
for number, end in enumerate([runner.stop, runner.close]):
    task = ProbeTask(number=number, program="", backend="nccl", ranks=(0, 1), world_size=2, store=("", 0))
    runner.start(task)
    while runner.poll(1).stage != "done":
        pass
    before = len(os.listdir("/dev/shm"))
    end()
    print(before, len(os.listdir("/dev/shm")))
"""


def test_a_trial_leaves_nothing_whether_it_is_stopped_or_cut_short(make_hosts, start, tmp_path):
    (tmp_path / "trial.py").write_text(TRIAL)
    process = start(sys.executable, tmp_path / "trial.py", host=make_hosts(1)[0])
    assert (process.wait(), process.output) == (0, "2 0\n2 0\n")
