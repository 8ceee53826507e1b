import itertools
import json
import os
import sys
from types import SimpleNamespace

import pytest

from rankup import records
from rankup.report import Report
from tests.preflight.faults import MASTER_PORT
from tests.preflight.simulated.machine import HERE, Machine
from tests.support.processes import RANKUP, free_port


@pytest.fixture(autouse=True)
def plain_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("NCCL_", "GLOO_", "CUDA_VISIBLE"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def machine(tmp_path_factory):
    return lambda *arguments, **options: Machine(tmp_path_factory.mktemp("machine"), *arguments, **options)


@pytest.fixture
def simulate(start):
    """Run the preflight on simulated GPU machines, a rank for each GPU. Gives each node's result."""

    def run(mode, *machines, flags=(), hosts=None, env=None, nproc=None, prefix=()):
        master = ("--master-addr", hosts[0].name if hosts else "127.0.0.1", "--master-port", free_port())
        processes = [
            start(
                *(*prefix, sys.executable, HERE / "node.py", mode, *flags),
                *("--nproc-per-node", nproc or len(each.nvml["gpus"])),
                *(("--nnodes", len(machines), "--node-rank", index, *master) if len(machines) > 1 else ()),
                host=hosts[index] if hosts else None,
                env={**each.env(), **(env[index] if isinstance(env, list) else env or {})},
            )
            for index, each in enumerate(machines)
        ]
        results = []
        for process in processes:
            assert process.wait() == 0, process.output
            data = json.loads(process.stdout)
            report = records.decode(Report, data.pop("report"))
            results.append(SimpleNamespace(**data, report=report, said=process.stderr))
        assert all(result.report == results[0].report for result in results)
        return results

    return run


@pytest.fixture
def on_hosts(start, tmp_path):
    """Run a rankup command on every host. Gives the processes, once they have ended, and their reports."""
    numbers = itertools.count()

    def run(hosts, command, *arguments, env=None, prefix=()):
        paths = [tmp_path / f"report-{next(numbers)}.json" for _ in hosts]
        processes = [
            start(
                *(*prefix, *RANKUP, command, "--report", path, "--nnodes", len(hosts), "--node-rank", index),
                *("--master-addr", hosts[0].name, "--master-port", MASTER_PORT, *arguments),
                host=host,
                env=env,
            )
            for index, (host, path) in enumerate(zip(hosts, paths, strict=True))
        ]
        for process, path in zip(processes, paths, strict=True):
            process.status = process.wait()
            assert path.exists(), process.output
        return processes, [Report.from_dict(json.loads(path.read_text())) for path in paths]

    return run
