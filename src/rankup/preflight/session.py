"""The preflight as each node calls it."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from rankup import records
from rankup.cause_id import CauseId
from rankup.control import rendezvous
from rankup.control.cluster import Cluster, ClusterError
from rankup.errors import UsageError
from rankup.host import gpus
from rankup.host.health import MachineHealth
from rankup.job.spec import JobSpec
from rankup.launchers.flags import STATIC_PORT
from rankup.phrases import print_note
from rankup.preflight.changes import Changes, RefusedChangeError
from rankup.preflight.handler import PreflightOptions, RequestHandler, WarmProbe
from rankup.preflight.messages import PreflightDecision, PreflightRequest, ScriptSettings
from rankup.preflight.rpc import REQUEST_TIMEOUT, NotCheckedError, PreflightRpc
from rankup.progress import OnProgress
from rankup.report import Check, Report


@dataclass(frozen=True)
class Preflight:
    """`report` is the same on every node. The rest is what this node must do before its ranks start.

    None in `env` unsets a variable. `limits` maps `resource.RLIMIT_*` to a soft limit. `backend` takes the
    place of those in `replaces`. With `one_port`, the store and the relay stay behind the master port.
    `provisional` and `conclusive` are those of `PreflightDecision`. `health` is how this node was found.
    """

    report: Report
    env: Mapping[str, str | None] = field(default_factory=dict)
    limits: Mapping[int, int] = field(default_factory=dict)
    backend: str | None = None
    replaces: tuple[str, ...] = ()
    one_port: bool = False
    provisional: bool = False
    conclusive: bool = False
    health: MachineHealth | None = None


def preflight(
    cluster: Cluster,
    *,
    backend: str | None,
    fix: bool,
    min_busbw: float | None,
    use_cache: bool,
    probe_torch: bool,
    say: Callable[[str], None],
    progress: OnProgress | None = None,
    python: str = sys.executable,
    can_swap: Callable[[], bool] = lambda: True,
    nccl_worked: bool = False,
    replaceable: frozenset[int] = frozenset(),
    script: Sequence[ScriptSettings] = (),
    started: bool = False,
    warm_probe: WarmProbe | None = None,
) -> Preflight:
    """Call this on every node of `cluster` at once, before a job. Raises ClusterError if a node is lost.

    `backend` is None if unknown. The report is `failed` only if the job is proven unable to run. A finding
    names only the hosts that the evidence is against, which may be none or all. Nothing but the cache lasts
    from one call to the next, so it can be called again with other members. `PreflightOptions` has the rest.
    """
    options = PreflightOptions(
        backend=backend,
        fix=fix,
        min_busbw=min_busbw,
        use_cache=use_cache,
        probe_torch=probe_torch,
        python=python,
        can_swap=can_swap,
        nccl_worked=nccl_worked,
        replaceable=replaceable,
        script=script,
        started=started,
        warm_probe=warm_probe,
    )
    return _participate(cluster, options, say, progress)


def check(
    nproc_per_node: int | None = None,
    *,
    nnodes: int = 1,
    node_rank: int = 0,
    master_addr: str = "127.0.0.1",
    master_port: int | None = None,
    backend: str | None = None,
    min_busbw: float | None = None,
    probe_torch: bool = True,
    paths: Sequence[str | os.PathLike[str]] = (),
) -> Report:
    """Test the machines as `rankup check` does, and change nothing. It is safe in a notebook.

    By default there is a rank for each GPU, or two on the CPU. For several nodes, call it on each at once.
    `paths` are directories in which the job will write, such as that of its checkpoints.
    A remedy marked `verified` has passed the same test. Raises `UsageError` for a wrong argument.
    """
    if isinstance(paths, (str, os.PathLike)):
        paths = [paths]
    spec = JobSpec(
        nnodes,
        node_rank=node_rank,
        nproc=default_ranks() if nproc_per_node is None else nproc_per_node,
        master_addr=master_addr,
        master_port=(STATIC_PORT if nnodes > 1 else 0) if master_port is None else master_port,
    )
    return check_spec(
        spec,
        backend=backend,
        min_busbw=min_busbw,
        probe_torch=probe_torch,
        say=print_note,
        paths=[os.fspath(each) for each in paths],
    )


def check_spec(
    spec: JobSpec,
    *,
    backend: str | None,
    min_busbw: float | None,
    probe_torch: bool,
    say: Callable[[str], None],
    progress: OnProgress | None = None,
    paths: Sequence[str] = (),
) -> Report:
    if backend not in (None, "nccl", "gloo", "rankup"):
        raise UsageError(f"the backend must be nccl, gloo or rankup, not {backend!r}")
    if min_busbw is not None and not 0 < min_busbw < math.inf:
        raise UsageError(f"the least bus bandwidth must be a number of GB/s above 0, not {min_busbw}")
    if bad := [path for path in paths if not path or "\0" in path]:
        raise UsageError(f"{bad[0]!r} is not the path of a directory")
    options = PreflightOptions(
        backend=backend,
        fix=False,
        min_busbw=min_busbw,
        use_cache=False,
        probe_torch=probe_torch,
        python=sys.executable,
        check_only=True,
        paths=[os.path.expanduser(path) for path in paths],
    )
    try:
        # If the master port is taken, the nodes meet on another, and can still run the other checks.
        with rendezvous.assemble(spec, say, fix=True) as cluster:
            return _participate(cluster, options, say, progress).report
    except ClusterError as error:
        return Report("check", "failed", (error.finding,))


def default_ranks() -> int:
    return gpus.visible_count() or 2


def _participate(
    cluster: Cluster, options: PreflightOptions, say: Callable[[str], None], progress: OnProgress | None
) -> Preflight:
    handler = RequestHandler(cluster, options, say)
    try:
        decision = (
            _lead(cluster, handler, options, progress) if cluster.is_node_0 else _follow(cluster, handler)
        )
        own = decision.changes[cluster.index] if cluster.index < len(decision.changes) else Changes()
        if not options.fix and (own or decision.replaces):
            raise RefusedChangeError("refused a repair, since this node was told to make none")
        env, limits = handler.accept(own)
    except (RefusedChangeError, records.RecordError) as error:
        raise cluster.abort(
            cluster.blame(CauseId.LAUNCH_CONFIG, [0], f"made a request that was not followed: {error}.")
        ) from None
    finally:
        handler.close()
    for line in decision.announcements:
        handler.say(line)
    backend = "rankup" if decision.replaces else None
    return Preflight(
        decision.report,
        env,
        limits,
        backend,
        decision.replaces,
        decision.one_port,
        decision.provisional,
        decision.conclusive,
        handler.health,
    )


def _lead(
    cluster: Cluster, handler: RequestHandler, options: PreflightOptions, progress: OnProgress | None
) -> PreflightDecision:
    # Only node 0 needs these, and a job is waiting.
    from rankup.preflight import remedies
    from rankup.preflight.plan import PreflightPlan

    try:
        decision = PreflightPlan(cluster, PreflightRpc(cluster, handler, progress), options).run()
    except ClusterError:
        raise
    except Exception as error:  # a fault of ours must not cost the job
        why = str(error) if isinstance(error, NotCheckedError) else f"{type(error).__name__}: {error}"
        report = Report(
            "check" if options.check_only else "run",
            "ok" if not cluster.findings else "repaired" if options.fix else "failed",
            cluster.findings if options.fix else tuple(map(remedies.unapplied, cluster.findings)),
            checks=(Check("preflight", "not checked", why),),
        )
        decision = PreflightDecision(report, announcements=(f"the machines were not checked: {why}",))
    cluster.broadcast(PreflightRequest("finish", decision), REQUEST_TIMEOUT)
    return decision


def _follow(cluster: Cluster, handler: RequestHandler) -> PreflightDecision:
    while (
        request := records.decode(PreflightRequest, cluster.broadcast(None, REQUEST_TIMEOUT))
    ).step != "finish":
        cluster.gather(handler.handle(request), REQUEST_TIMEOUT)
    return records.decode(PreflightDecision, request.argument)
