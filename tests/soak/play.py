"""Runs one job on test hosts of its own, and strikes it."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

from tests.soak import checkpoints, files
from tests.support.hosts import Network
from tests.support.processes import RANKUP, TORCHRUN, Process

HERE = Path(__file__).parent
JOIN_TIMEOUT, TIME_LIMIT = 60, 400
_SIGNALS = {"segfault": signal.SIGSEGV, "kill": signal.SIGKILL, "hang": signal.SIGSTOP}


def play(plan, directory, under_rankup):
    """Returns the journal, to which it adds the fault, how the nodes ended, and what the files hold."""
    directory.mkdir(parents=True)
    (directory / files.JOURNAL).touch()
    with contextlib.ExitStack() as stack:
        network = Network(plan.hosts + (plan.spare and under_rankup), directory)
        stack.callback(network.close)
        nodes = {}
        for index, host in enumerate(network.hosts):
            argv = _command(plan, index, under_rankup)
            nodes[host] = Process(argv, directory / host.name, host, _environment(directory), directory)
            stack.callback(nodes[host].close)
        deadline = time.monotonic() + TIME_LIMIT

        def is_over():
            # torchrun waits five minutes for a host that went away after its ranks had finished.
            finished = {each["rank"] for each in files.read_journal(directory) if each["event"] == "finished"}
            ended = all(node.popen.poll() is not None for node in nodes.values())
            return ended or time.monotonic() > deadline or (not under_rankup and len(finished) == plan.size)

        while not (is_over() or _is_due(plan, files.read_journal(directory))):
            time.sleep(0.1)
        if not is_over():
            time.sleep(plan.delay)
            _strike(plan, directory, network, nodes)
        while not is_over():
            time.sleep(0.5)
        for host, node in nodes.items():
            files.record("exit", directory, host=host.name, status=node.popen.poll())
    for target in sorted({checkpoints.target_of(plan, rank) for rank in range(plan.size)}):
        files.record("found", directory, target=target, step=checkpoints.step_in(plan, directory / target))
    return files.read_journal(directory)


def _command(plan, index, under_rankup):
    place = f"--node-rank={index}" if index < plan.hosts else "--spare"
    flags = [f"--nnodes={plan.hosts}", f"--nproc-per-node={plan.ranks_per_host}", place]
    flags += ["--master-addr=node0", "--master-port=29500"]
    script = [HERE / "job.py", plan.seed]
    if not under_rankup:
        return [*TORCHRUN, *flags, *script]
    flags.append(f"--join-timeout={JOIN_TIMEOUT}")
    if plan.recover:
        flags.append("--recover")
    if not plan.preflight:
        flags.append("--no-check")
    return [*RANKUP, "run", *flags, *(["--", sys.executable] if plan.forks else []), *script]


def _environment(directory):
    return {
        "PYTHONPATH": f"{HERE / 'site'}:{HERE.parents[1]}",
        "PYTHONDONTWRITEBYTECODE": "",
        "OMP_NUM_THREADS": "1",
        "XDG_STATE_HOME": str(directory / "state"),
        "XDG_CACHE_HOME": str(directory / "cache"),
    }


def _is_due(plan, journal):
    return plan.fault != "none" and any((each["event"], each["step"]) == plan.trigger for each in journal)


def _strike(plan, directory, network, nodes):
    starts = (each for each in files.read_journal(directory) if each["event"] == "start")
    pid = next(each["pid"] for each in starts if each["rank"] == plan.victim)
    index = plan.victim // plan.ranks_per_host
    host = network.hosts[index]
    files.record("fault", directory, pid=pid, host=host.name)
    if plan.fault in _SIGNALS:
        _signal(host, [pid], _SIGNALS[plan.fault])
    elif plan.fault == "exception":
        (directory / f"raise-{pid}").touch()
    elif plan.fault == "sigterm":
        nodes[host].popen.terminate()
    elif plan.fault == "power":
        # All at once: a process that ran on for a moment would see the others die.
        _signal(host, host.processes(), signal.SIGSTOP)
        host.lose_power()
    elif plan.fault == "outage":
        network.switch.sh(f"ip link set port{index} nomaster")
        time.sleep(plan.lasts)
        network.switch.sh(f"ip link set port{index} master bridge0")
    else:
        stopped = host.processes() if plan.fault == "freeze" else [pid]
        _signal(host, stopped, signal.SIGSTOP)
        time.sleep(plan.lasts)
        files.record("thaw", directory)
        # rankup wakes last, which is the worst case.
        _signal(host, sorted(stopped, key=lambda each: each == nodes[host].pid), signal.SIGCONT)


def _signal(host, pids, number):
    """The id of a process that has ended may be another's by now."""
    alive = host.processes()
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            if pid in alive:
                os.kill(pid, number)
