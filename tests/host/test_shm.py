"""A job's files in /dev/shm go with it, and no other file does."""

import signal
import sys

import pytest

from tests.support.processes import eventually

# Holds files as NCCL does: newer releases by a descriptor, older ones by a mapping alone.
HOLDER = """
import ctypes, os, signal, sys

for name in sys.argv[1:]:
    fd = os.open(f"/dev/shm/{name}", os.O_RDWR | os.O_CREAT)
    if "mapped" in name:
        os.ftruncate(fd, 4096)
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
    host.sh("touch /dev/shm/nccl-unheld")
    other = start(sys.executable, "-c", HOLDER, "nccl-foreign", "nccl-shared", host=host)
    other.wait_for("holding")
    node.popen.send_signal(number)
    eventually(lambda: host.processes() == [other.pid], "the end of the job")
    kept = ["dataset", "nccl-foreign", "nccl-older", "nccl-shared", "nccl-unheld"]
    assert host.sh("ls /dev/shm").split() == kept
