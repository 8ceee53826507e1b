"""Ray: the job's runtime environment takes rankup to the workers, on any node of the cluster.

The first worker of a host to join a process group starts a satellite there, which watches that host's ranks.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import socket
from typing import Any

from .. import channel, exceptions, protocol, secret_names
from ..rank import this_process
from . import nccl

_SITE = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "site")
_CLIENT = "rankup cannot see the workers of a cluster that the driver reaches through Ray Client (ray://)."


def reach_workers(ray: Any) -> None:
    if not hasattr(ray, "remote"):
        return  # some other module of that name
    init, make_config = ray.init, ray.job_config.JobConfig

    @functools.wraps(init)
    def init_and_reach(*args: Any, **kwargs: Any) -> Any:
        address = args[0] if args else kwargs.get("address")
        if str(address or os.environ.get("RAY_ADDRESS", "")).startswith("ray://"):
            channel.report_blind_spot("ray client", _CLIENT)
        elif variables := _for_workers():
            config = kwargs.get("job_config") or make_config()
            with contextlib.suppress(Exception):  # Ray says better what is wrong with the user's own
                _always_add(config, variables)
                kwargs["job_config"] = config
        return init(*args, **kwargs)

    ray.init = init_and_reach


def _for_workers() -> dict[str, str | None]:
    # A worker's child may be a driver too, as vLLM's engine is.
    if protocol.RAY_VARIABLE in os.environ:
        return {name: os.environ.get(name, "") for name in protocol.RAY_WORKERS_VARIABLES}
    return channel.call(protocol.DrivesRay(kind="drives ray")).get("env", {})


def _always_add(config: Any, variables: dict[str, str | None]) -> None:
    """Ray sets the environment last, once it has merged the script's with a submitted job's."""
    set_runtime_env = config.set_runtime_env

    def set_with_ours(runtime_env: Any, *args: Any, **kwargs: Any) -> None:
        given = dict(runtime_env or {})
        theirs = given.get("env_vars") or {}
        # Ray expands it on each node. Braces would leave an empty entry, which is the working directory.
        path = theirs.get("PYTHONPATH", "$PYTHONPATH")
        path = path if _SITE in path else os.pathsep.join(filter(None, (_SITE, path)))
        set_runtime_env({**given, "env_vars": {**theirs, **variables, "PYTHONPATH": path}}, *args, **kwargs)

    set_with_ours(config.runtime_env)
    config.set_runtime_env = set_with_ours


def meet_satellite() -> None:
    """Before a worker joins its process group."""
    if protocol.RAY_VARIABLE not in os.environ or this_process.is_rank:
        return
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        # Only one process of a host gets the name. Callers queue there while the satellite starts.
        listener.bind("\0" + os.environ[protocol.SOCKET_VARIABLE])
        listener.listen(1024)
        _start_satellite(listener.fileno())
    # Ray writes the process's title over the variables that /proc shows.
    secrets = [each for each in os.environ.items() if secret_names.may_hold_one(*each)]
    log = channel.call(protocol.Arriving(kind="arriving", secrets=secrets)).get("env", {})
    if path := log.get(protocol.NCCL_LOG_VARIABLE):
        os.environ[protocol.NCCL_LOG_VARIABLE] = path
        nccl.yield_nccl_log(os)


def _start_satellite(listener: int) -> None:
    """It is nobody's child, since Ray ends a worker's children with it."""
    import subprocess

    python = json.loads(os.environ[protocol.RAY_VARIABLE])["python"]
    subprocess.run(
        ["/bin/sh", "-c", '"$@" &', "sh", python, "-E", "-m", "rankup.agent.satellite", str(listener)],
        cwd="/",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=[listener],
        start_new_session=True,
    )


def watch_training_function(module: Any) -> None:
    """Ray Train catches its exception, and kills the worker however it has ended."""
    run = module.ThreadRunner.run

    @functools.wraps(run)
    def run_watched(self: Any, target: Any) -> Any:
        @functools.wraps(target)
        def watched() -> Any:
            try:
                result = target()
            except Exception as error:
                if this_process.is_rank:
                    exceptions.report(error)
                raise
            channel.call(protocol.FunctionReturned(kind="function returned"))
            return result

        return run(self, watched)

    module.ThreadRunner.run = run_watched
