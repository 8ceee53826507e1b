"""Real rank processes for tests, forked from a server that has imported torch once."""

import ctypes
import faulthandler
import multiprocessing
import os
import sys
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from rankup.backend.autoload import register
from rankup.backend.torch_versions import has_python_backends
from tests.support.processes import PATIENCE

HAS_DISPATCHER = has_python_backends(torch.__version__)

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "torch", "torch._dynamo", "rankup.backend.patches"])


class RankFailed(AssertionError):
    pass


class Rank:
    """A process that runs the functions it is sent. They must be importable."""

    def __init__(self, host, env, log):
        self._pipe, theirs = _context.Pipe()
        self._log = log
        self.process = _context.Process(target=_serve, args=(theirs, host and host.pid, env, log))
        self.process.start()
        self.pid = self.process.pid
        theirs.close()

    def begin(self, function, *arguments):
        self._pipe.send((function, arguments))

    def result(self):
        assert self._pipe.poll(PATIENCE), f"the rank hangs:\n{self.output}"
        try:
            failure, value = self._pipe.recv()
        except EOFError:
            self.process.join()
            raise RankFailed(f"the rank ended with {self.process.exitcode}:\n{self.output[-8000:]}") from None
        if failure:
            raise RankFailed(failure)
        return value

    def run(self, function, *arguments):
        self.begin(function, *arguments)
        return self.result()

    @property
    def output(self):
        return self._log.read_text()

    def kill(self):
        self.process.kill()
        self.process.join()


class Ranks(list):
    """`hosts` has a test host or None for each rank; `env` is one mapping for all, or one for each."""

    def __init__(self, hosts, folder, env=None):
        envs = env if isinstance(env, list) else [env or {}] * len(hosts)
        # Without an address of the machine's own to offer, ranks outside the test hosts stay on loopback.
        confined = {"RANKUP_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
        super().__init__(
            Rank(
                host, {**os.environ, **({} if host else confined), **envs[rank]}, folder / f"rank-{rank}.log"
            )
            for rank, host in enumerate(hosts)
        )
        self.store = folder / "store"

    def begin_join(self, timeout=PATIENCE, only=None):
        for index, rank in enumerate(self):
            if only is None or index in only:
                rank.begin(outcome, join, self.store, index, len(self), timeout)

    def join(self, timeout=PATIENCE):
        """Start the default group. Calls made later may have a shorter `timeout` than this one has."""
        self.begin_join()
        errors = self.results()
        assert errors == [None] * len(self), errors
        self.run(set_timeout, timeout)
        return self

    def results(self):
        return [rank.result() for rank in self]

    def run(self, function, *arguments):
        for rank in self:
            rank.begin(function, *arguments)
        return self.results()

    def close(self):
        for rank in self:
            rank.kill()


def join(store, rank, size, timeout):
    dist.init_process_group("rankup", f"file://{store}", timedelta(seconds=timeout), size, rank)


def set_timeout(seconds):
    dist.group.WORLD.set_timeout(timedelta(seconds=seconds))


def outcome(function, *arguments):
    """What `function` returns, or its error as text."""
    try:
        return function(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def sum_of_ranks(count=4, group=None):
    tensor = torch.full((count,), float(dist.get_rank()))
    dist.all_reduce(tensor, group=group)
    return tensor.unique().item()


def _serve(pipe, host_pid, env, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    sys.stderr = os.fdopen(2, "w", buffering=1, closefd=False)
    os.environ.clear()
    os.environ.update(env)
    if host_pid:
        for kind in ("net", "uts"):
            with open(f"/proc/{host_pid}/ns/{kind}") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    faulthandler.enable()
    torch.set_num_threads(1)
    register()
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((None, function(*arguments)))
        except (Exception, KeyboardInterrupt, pytest.fail.Exception):
            pipe.send((traceback.format_exc(), None))
