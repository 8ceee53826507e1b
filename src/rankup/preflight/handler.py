"""One node's part in the preflight: it handles a fixed set of node 0's requests."""

from __future__ import annotations

import contextlib
import os
import resource
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rankup import records
from rankup.backend import native
from rankup.control import port
from rankup.control.cluster import Cluster
from rankup.host import background, health, interfaces, libnccl, limits, storage, survey
from rankup.preflight import cache, changes, echo, prober
from rankup.preflight.messages import (
    Dial,
    DialRequest,
    Listener,
    Order,
    PreflightReply,
    PreflightRequest,
    ScriptSettings,
    SurveyReply,
    Trial,
)
from rankup.probe.messages import ProbeTask
from rankup.probe.runner import ProbeError, ProbeRunner, listen_locally

_POLL_SECONDS = 0.2
_DIALS_AT_ONCE = 32
_OWN_NOFILE = 1024
# Seconds for the file systems' first answers. A job does not wait for a slow one, and `check` asks again.
_STORAGE_BEFORE_A_JOB, _STORAGE_IN_CHECK = 0.25, 2.0


class WarmProbe:
    """A probe that imports torch before its preflight begins. It uses no GPU until that starts a trial."""

    def __init__(self, python: str) -> None:
        self.store = listen_locally()
        self.runner = ProbeRunner(python, store=self.store)

    def close(self) -> None:
        self.runner.close()
        self.store.close()


@dataclass(frozen=True, kw_only=True)
class PreflightOptions:
    """What the user asked of this node. `check_only` is for `check`, which has no job to put at risk."""

    backend: str | None
    fix: bool
    min_busbw: float | None
    use_cache: bool
    probe_torch: bool
    python: str
    check_only: bool = False
    # Whether NCCL has passed before, and the job has then run on it. No other backend will do now.
    nccl_worked: bool = False
    # The nodes that the job could do without now. A fault of theirs is not worth a costly repair.
    replaceable: frozenset[int] = frozenset()
    # For each rank of this node, what the script sets for itself.
    script: Sequence[ScriptSettings] = ()
    # Whether the job's ranks are waiting for the result. Its store then has the master port.
    started: bool = False
    # Whether the script can be given our backend. It may take as long as an import of torch.
    can_swap: Callable[[], bool] = lambda: True
    # The preflight uses it in place of a new one, and closes it.
    warm_probe: WarmProbe | None = None
    # Where the job writes, beside the usual places.
    paths: Sequence[str] = ()


class RequestHandler:
    def __init__(self, cluster: Cluster, options: PreflightOptions, say: Callable[[str], None]) -> None:
        self._cluster, self._options, self._say = cluster, options, say
        self._said: set[str] = set()
        # By whether they load the libnccl that came with torch. They take turns on one store socket.
        self._runners: dict[bool, ProbeRunner] = {}
        self._store: socket.socket | None = None
        if warm := options.warm_probe:
            self._runners[False], self._store = warm.runner, warm.store
            self._route_store(warm.runner.store_port)
        self._always_bundled = self._bundled = False
        self._server: echo.EchoServer | None = None
        self._interfaces: tuple[interfaces.Interface, ...] = ()
        # The directories that must not be touched, since they do not answer.
        self._silent: set[str] = set()
        # As the survey found it.
        self.health: health.MachineHealth | None = None
        self._job_limits = {name: limits.read(name) for name in limits.RESOURCES}
        # A limit that starves the job must not starve its diagnosis.
        files = self._job_limits["nofile"]
        self._set_nofile(max(files.soft, min(files.hard, _OWN_NOFILE)))
        self._with_gpus = options.backend != "gloo"
        # It begins now, so that it is over when node 0 asks.
        self._reading = health.HealthReading(
            options.paths, with_gpus=self._with_gpus, thorough=options.check_only
        )

    def handle(self, request: PreflightRequest) -> PreflightReply:
        """A failure costs only the check that made the request."""
        try:
            return PreflightReply(self._steps()[request.step](request.argument))
        except ProbeError as error:
            return PreflightReply(error=str(error))
        except Exception as error:
            return PreflightReply(error=f"{type(error).__name__}: {error}"[:300])

    def accept(self, wanted: changes.Changes) -> tuple[dict[str, str | None], dict[int, int]]:
        """The variables and the soft limits for `wanted`, if all of it is allowed."""
        wanted.validate({interface.name for interface in self._interfaces})
        return {**wanted.env, **(self._bundled_env() if wanted.bundled_nccl else {})}, {
            limits.RESOURCES[name]: limits.for_setrlimit(changes.raised(name, self._job_limits[name]))
            for name in wanted.limits
        }

    def say(self, line: str) -> None:
        """What was said while the search went on is not said again at its end."""
        if line not in self._said:
            self._said.add(line)
            self._say(line)

    def close(self) -> None:
        self._stop_listening()
        self._reading.close()
        for runner in self._runners.values():
            runner.close()
        if self._store:
            self._store.close()
            self._route_store(0)
        self._set_nofile(self._job_limits["nofile"].soft)

    def _steps(self) -> dict[str, Callable[[Any], object]]:
        return {
            "survey": lambda _: self._survey(),
            "import": lambda _: bool(self._probe()),
            "runtime": lambda _: self._probe().runtime(prober.IMPORT_TIMEOUT),
            "bundled_nccl": lambda _: libnccl.identify(self._runners[False].bundled_nccl),
            "use_bundled_nccl": lambda _: self._use_bundled_nccl(),
            "init_alone": lambda _: libnccl.init_alone(),
            "can_swap": lambda _: self._options.can_swap(),
            "listen": lambda part: self._listen(records.decode(str, part)),
            "dial": lambda part: self._dial(records.decode(DialRequest, part)),
            "start": lambda part: self._start(records.decode(Trial, part)),
            "poll": lambda _: self._probe().poll(_POLL_SECONDS),
            "order": lambda part: self._order(records.decode(dict[int, Order], part)),
            "read_devices": lambda _: self._read_devices(),
            "directories": lambda _: self._reading.directories(background.PATIENCE),
            "stop": lambda part: prober.stop(self._probe(), with_logs=records.decode(bool, part)),
            "say": lambda part: self.say(records.decode(str, part)),
        }

    def _survey(self) -> SurveyReply:
        options, reading = self._options, self._reading
        if options.check_only:
            self._silent = {each.path for each in reading.directories(_STORAGE_IN_CHECK) if each.is_silent}
        if options.probe_torch and (not options.use_cache or (self._cluster.is_node_0 and cache.is_empty())):
            # No trial can be spared, so let torch import while NVML wakes up. A failure shows again later.
            with contextlib.suppress(OSError):
                self._probe()
        changed = {**os.environ, **(options.script[0].env if options.script else {})}
        environment = {name: value for name, value in changed.items() if value is not None}
        found = survey.take(
            with_gpus=self._with_gpus, with_home=storage.home() not in self._silent, environment=environment
        )
        found = replace(found, nofile=self._job_limits["nofile"])
        self._interfaces = found.addresses
        self.health = reading.result(_STORAGE_BEFORE_A_JOB)
        return SurveyReply(
            found,
            self._uplink(),
            cache.software(options.python) if options.use_cache else "",
            fix=options.fix,
            backend_path=native.describe(),
            probe_torch=options.probe_torch,
            store_port=self._store_socket().getsockname()[1] if options.started else 0,
            health=self.health,
        )

    def _read_devices(self) -> health.MachineHealth:
        self._reading.read_devices_again()
        return replace(self._reading.result(0), directories=())

    def _order(self, orders: Mapping[int, Order]) -> dict[int, Any]:
        is_first = any(order.kind == "model" for order in orders.values())
        return self._probe().ask(orders, prober.SET_UP_TIMEOUT if is_first else prober.ORDER_TIMEOUT)

    def _uplink(self) -> str:
        cluster = self._cluster
        peers = [node.address for node in cluster.nodes[1:]] if cluster.is_node_0 else [cluster.address[0]]
        sources = (interfaces.source_toward(peer.removeprefix("::ffff:")) for peer in peers)
        return next((source for source in sources if source != "::1" and not source.startswith("127.")), "")

    def _probe(self) -> ProbeRunner:
        if self._bundled not in self._runners:
            env = dict(self._bundled_env() if self._bundled else {})
            if storage.temporary() in self._silent:
                env["TMPDIR"] = "/dev/shm"
            self._runners[self._bundled] = ProbeRunner(self._options.python, env, self._store_socket())
        return self._runners[self._bundled]

    def _store_socket(self) -> socket.socket:
        if self._store is None:
            self._store = port.listen(0) if self._has_open_store else listen_locally()
            self._route_store(self._store.getsockname()[1])
        return self._store

    @property
    def _has_open_store(self) -> bool:
        return self._options.started and self._cluster.is_node_0 and self._cluster.size > 1

    def _route_store(self, number: int) -> None:
        if not self._options.started:
            self._cluster.route_store(number)

    def _use_bundled_nccl(self) -> None:
        self._always_bundled = self._bundled = True

    def _bundled_env(self) -> Mapping[str, str | None]:
        if not (False in self._runners and (path := self._runners[False].bundled_nccl)):
            raise changes.RefusedChangeError("refused to load torch's own libnccl, since it has none")
        return libnccl.preferring(path, os.environ)

    def _listen(self, address: str) -> Listener | None:
        self._stop_listening()
        if not address:
            return None
        if address not in [interface.address for interface in self._interfaces]:
            raise ValueError(f"{address!r:.60} is not an address of this node")
        self._server = echo.EchoServer(address)
        return self._server.listener

    def _stop_listening(self) -> None:
        if self._server:
            self._server.close()
            self._server = None

    def _dial(self, request: DialRequest) -> list[Dial]:
        from concurrent.futures import ThreadPoolExecutor

        declared = {address for node in self._cluster.nodes for address in node.addresses}
        if foreign := [each.address for each in request.listeners if each.address not in declared]:
            raise ValueError(f"refused to dial {foreign[0]!r:.60}, which no node of the job has declared")
        with ThreadPoolExecutor(_DIALS_AT_ONCE) as pool:
            return list(pool.map(lambda listener: echo.call(listener, request.second_try), request.listeners))

    def _start(self, trial: Trial) -> None:
        env, raised = self.accept(trial.changes)
        self._bundled = self._always_bundled or trial.changes.bundled_nccl
        cluster, runner = self._cluster, self._probe()
        ranks = tuple(cluster.nodes[cluster.index].ranks)
        script = dict(zip(ranks, self._options.script, strict=False))
        remote_store = cluster.address[0], trial.store_port or cluster.address[1]
        env |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,ENV,BOOTSTRAP,NET,P2P,SHM"}
        if trial.relay:
            env |= cluster.relay_env()
        if trial.diagnose:
            env["NCCL_RUN_DIAGNOSTICS"] = "1"
        inherited = {resource.RLIMIT_NOFILE: limits.for_setrlimit(self._job_limits["nofile"].soft)}
        task = ProbeTask(
            number=trial.number,
            program=prober.TIMED_PROGRAM if trial.timed else prober.PROGRAM,
            takes_orders=trial.timed,
            argument={"set_up_only": trial.diagnose},
            backend=trial.backend,
            ranks=() if trial.world == () else ranks,
            world_size=sum(node.nproc for node in cluster.nodes),
            store=("127.0.0.1", runner.store_port) if cluster.is_node_0 else remote_store,
            separate_store=cluster.is_node_0 and trial.world is not None,
            first_gpu=trial.first_gpu,
            gpus={rank: own.gpu for rank, own in script.items() if own.gpu is not None},
            alone=trial.alone,
            world=trial.world or (),
            rank_env={rank: own.env for rank, own in script.items() if own.env},
            env=env,
            limits=tuple((inherited | raised).items()),
            capture_nccl_log=True,
        )
        runner.start(task)

    def _set_nofile(self, soft: int) -> None:
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (limits.for_setrlimit(soft), hard))
