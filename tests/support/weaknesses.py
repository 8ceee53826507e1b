"""Real limits for test hosts, made inside their own namespaces and on their own processes."""

import contextlib
import math
import os
import signal
import subprocess
import threading
import time

_PERIOD = 0.01


def shape(namespaces, device, megabits, to=()):
    """Limits what leaves by `device`, or with None lifts the limit. `to` has lower ones, by address."""
    script = [f"tc qdisc delete dev {device} root 2>/dev/null || true"]
    if megabits:
        script.append(f"tc qdisc add dev {device} root handle 1: htb default 1")
        for number, (address, rate) in enumerate([("", megabits), *dict(to).items()], 1):
            limit = f"rate {rate * 1000:.0f}kbit burst 64k cburst 64k quantum 65536"
            script.append(f"tc class add dev {device} parent 1: classid 1:{number} htb {limit}")
            if address:
                match = f"protocol ip u32 match ip dst {address}"
                script.append(f"tc filter add dev {device} parent 1: {match} flowid 1:{number}")
    namespaces.sh("\n".join(script))


@contextlib.contextmanager
def starved(send_signal, share):
    """Processes get the CPU for only `share` of every 10 ms, as under a hypervisor that steals the rest."""
    done = threading.Event()

    def cycle():
        # On a busy machine, it would otherwise be late.
        with contextlib.suppress(PermissionError):
            os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
        while not done.wait(_PERIOD * share):
            send_signal(signal.SIGSTOP)
            time.sleep(_PERIOD * (1 - share))
            send_signal(signal.SIGCONT)

    thread = threading.Thread(target=cycle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextlib.contextmanager
def crowded_out(group, share):
    """Beside a busy process on every core, the process `group` gets at most `share` of what others do."""
    # Each step of niceness takes a fifth of the weight.
    nice = math.ceil(math.log((2 - share) / share, 1.25))
    busy = ("sh", "-c", "while :; do :; done")
    hogs = [subprocess.Popen(["taskset", "-c", str(core), *busy]) for core in os.sched_getaffinity(0)]
    try:
        with _niceness(group, nice):
            yield
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


@contextlib.contextmanager
def _niceness(group, nice):
    """Linux may also weigh each session as a whole."""

    def set_to(value):
        os.setpriority(os.PRIO_PGRP, group, value)
        with contextlib.suppress(FileNotFoundError), open(f"/proc/{group}/autogroup", "r+") as file:
            file.write(str(value))

    set_to(nice)
    yield
    set_to(0)


@contextlib.contextmanager
def hung_mount(host, path):
    """A FUSE file system whose server never answers."""
    with open("/dev/fuse", "r+b", buffering=0) as server:
        options = f"fd={server.fileno()},rootmode=40000,user_id=0,group_id=0"
        mount = host.command("mount", "-ci", "-t", "fuse", "-o", options, "hung", path)
        subprocess.run(mount, pass_fds=[server.fileno()], check=True)
        yield
    host.sh(f"umount -cil {path}")


@contextlib.contextmanager
def full_disk(host, path, *, of_inodes=False):
    fill = f"cd {path}; touch $(seq 99)" if of_inodes else f"head -c 4M /dev/zero > {path}/filler"
    host.sh(f"mount -t tmpfs -o size=4m,nr_inodes=100 disk {path}; {fill}")
    yield
    host.sh(f"umount -l {path}")
