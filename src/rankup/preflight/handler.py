"""One node's part in the preflight: it handles a fixed set of node 0's requests."""

from __future__ import annotations

import contextlib
import resource
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from rankup import records
from rankup.backend import native
from rankup.control.cluster import Cluster
from rankup.host import interfaces, libnccl, limits, survey
from rankup.preflight import cache, changes, echo, prober
from rankup.preflight.messages import (
    Dial,
    DialRequest,
    Listener,
    PreflightReply,
    PreflightRequest,
    SurveyReply,
    Trial,
)
from rankup.probe.messages import ProbeTask
from rankup.probe.runner import ProbeError, ProbeRunner

_POLL_SECONDS = 0.2
_DIALS_AT_ONCE = 32
_OWN_NOFILE = 1024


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
    # Whether the script can be given our backend. It may take as long as an import of torch.
    can_swap: Callable[[], bool] = lambda: True


class RequestHandler:
    def __init__(self, cluster: Cluster, options: PreflightOptions, say: Callable[[str], None]) -> None:
        self._cluster, self._options, self._say = cluster, options, say
        self._said: set[str] = set()
        self._runner: ProbeRunner | None = None
        self._server: echo.EchoServer | None = None
        self._interfaces: tuple[interfaces.Interface, ...] = ()
        self._job_limits = {name: limits.read(name) for name in limits.RESOURCES}
        # A limit that starves the job must not starve its diagnosis.
        files = self._job_limits["nofile"]
        self._set_nofile(max(files.soft, min(files.hard, _OWN_NOFILE)))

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
        return dict(wanted.env), {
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
        if self._runner:
            self._runner.close()
            self._cluster.route_store(0)
        self._set_nofile(self._job_limits["nofile"].soft)

    def _steps(self) -> dict[str, Callable[[Any], object]]:
        return {
            "survey": lambda _: self._survey(),
            "import": lambda _: bool(self._probe()),
            "runtime": lambda _: self._probe().runtime(prober.IMPORT_TIMEOUT),
            "init_alone": lambda _: libnccl.init_alone(),
            "can_swap": lambda _: self._options.can_swap(),
            "listen": lambda part: self._listen(records.decode(str, part)),
            "dial": lambda part: self._dial(records.decode(DialRequest, part)),
            "start": lambda part: self._start(records.decode(Trial, part)),
            "poll": lambda _: self._probe().poll(_POLL_SECONDS),
            "stop": lambda part: prober.stop(self._probe(), with_logs=records.decode(bool, part)),
            "say": lambda part: self.say(records.decode(str, part)),
        }

    def _survey(self) -> SurveyReply:
        options = self._options
        if options.probe_torch and (not options.use_cache or (self._cluster.leads and cache.is_empty())):
            # No trial can be spared, so let torch import while NVML wakes up. A failure shows again later.
            with contextlib.suppress(OSError):
                self._probe()
        found = replace(survey.take(with_gpus=options.backend != "gloo"), nofile=self._job_limits["nofile"])
        self._interfaces = found.addresses
        return SurveyReply(
            found,
            self._uplink(),
            cache.software(options.python),
            fix=options.fix,
            backend_path=native.describe(),
            probe_torch=options.probe_torch,
        )

    def _uplink(self) -> str:
        cluster = self._cluster
        peers = [node.address for node in cluster.nodes[1:]] if cluster.leads else [cluster.address[0]]
        sources = (interfaces.source_toward(peer.removeprefix("::ffff:")) for peer in peers)
        return next((source for source in sources if source != "::1" and not source.startswith("127.")), "")

    def _probe(self) -> ProbeRunner:
        if self._runner is None:
            self._runner = ProbeRunner(self._options.python)
            self._cluster.route_store(self._runner.store_port)
        return self._runner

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
        cluster, runner = self._cluster, self._probe()
        env |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,ENV,BOOTSTRAP,NET,P2P,SHM"}
        if trial.relay:
            env |= cluster.relay_env()
        if trial.diagnose:
            env["NCCL_RUN_DIAGNOSTICS"] = "1"
        inherited = {resource.RLIMIT_NOFILE: limits.for_setrlimit(self._job_limits["nofile"].soft)}
        task = ProbeTask(
            number=trial.number,
            program=prober.PROGRAM,
            argument={"set_up_only": trial.diagnose},
            backend=trial.backend,
            ranks=tuple(cluster.nodes[cluster.index].ranks),
            world_size=sum(node.nproc for node in cluster.nodes),
            store=("127.0.0.1", runner.store_port) if cluster.leads else cluster.address,
            first_gpu=trial.first_gpu,
            alone=trial.alone,
            env=env,
            limits=tuple((inherited | raised).items()),
            capture_nccl_log=True,
        )
        runner.start(task)

    def _set_nofile(self, soft: int) -> None:
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (limits.for_setrlimit(soft), hard))
