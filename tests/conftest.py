import asyncio
import inspect
import sys

import pytest

from tests.support.hosts import Network, why_no_namespaces
from tests.support.needs import need
from tests.support.processes import Process
from tests.support.runs import Runs
from tests.support.statuses import Statuses
from tests.support.training import Training


def pytest_addoption(parser):
    parser.addoption(
        "--real-gpus", action="store_true", help="run the tests marked gpu on this machine's GPUs"
    )
    parser.addoption("--simulated-gpus", type=int, default=4, help="how many GPUs the simulated machine has")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Each `async def` test gets an event loop of its own."""
    if not inspect.iscoroutinefunction(test := pyfuncitem.obj):
        return None
    asyncio.run(test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}))
    return True


@pytest.fixture(autouse=True)
def private_state(tmp_path_factory, monkeypatch):
    """Keep run directories and cached preflights out of the developer's home, and apart between tests."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("XDG_STATE_HOME", str(home / "state"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / "cache"))


@pytest.fixture
def make_hosts(tmp_path_factory):
    """`make_hosts(3)` gives three test hosts that can reach each other and nothing else."""
    need(not why_no_namespaces(), why_no_namespaces())
    networks = []

    def make(count):
        networks.append(Network(count, tmp_path_factory.mktemp("network")))
        return networks[-1].hosts

    yield make
    for network in networks:
        network.close()


@pytest.fixture
def start(tmp_path, tmp_path_factory):
    """`start(*argv, host=None, env=None)` starts a process in `tmp_path`, and ends it with the test."""
    processes = []
    directory = tmp_path_factory.mktemp("output")

    def start_process(*argv, cwd=tmp_path, **options):
        processes.append(Process(argv, directory / str(len(processes)), cwd=cwd, **options))
        return processes[-1]

    yield start_process
    for process in processes:
        process.close()


@pytest.fixture
def hold_port(start):
    """`hold_port(host, port)` starts a process that listens there, and returns it once it does."""
    program = (
        "import signal, socket, sys; s = socket.create_server(('', int(sys.argv[1]))); "
        "print('up', flush=True); signal.pause()"
    )

    def hold(host, port):
        holder = start(sys.executable, "-c", program, port, host=host)
        holder.wait_for("up")
        return holder

    return hold


@pytest.fixture
def runs(start, tmp_path):
    runs = Runs(start, tmp_path)
    yield runs
    runs.assert_explain_agrees()


@pytest.fixture
def statuses(start):
    return Statuses(start)


@pytest.fixture
def training(runs, tmp_path):
    return Training(tmp_path, runs)
