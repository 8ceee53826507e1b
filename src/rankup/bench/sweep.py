"""Runs a plan on every node of a job, backend by backend, and makes the report."""

from __future__ import annotations

import dataclasses
import importlib.util
import signal
import statistics
from collections.abc import Callable, Sequence

from rankup import phrases, records
from rankup.bench.plan import Plan
from rankup.bench.ranks import RankOutput, RankTask, run_ranks
from rankup.causes import advise
from rankup.control.cluster import Cluster, ClusterError
from rankup.control.port import free_port
from rankup.control.rendezvous import assemble
from rankup.errors import UsageError
from rankup.job.spec import JobSpec
from rankup.progress import OnProgress
from rankup.report import Finding, Measurement, Report

_TALK_SECONDS = 90.0


def bench(
    plan: Plan,
    spec: JobSpec,
    *,
    say: Callable[[str], None] = lambda _: None,
    progress: OnProgress | None = None,
) -> Report:
    """Call it on every node with the same plan. All get the same report."""
    if importlib.util.find_spec("torch") is None:
        raise UsageError("measuring a backend needs torch, which is not installed")
    try:
        with assemble(spec, say) as cluster:
            return _sweep(plan, cluster, progress or (lambda *_: None))
    except ClusterError as error:
        return Report("bench", "failed", (error.finding,))


def _sweep(plan: Plan, cluster: Cluster, progress: OnProgress) -> Report:
    ranks = sum(node.nproc for node in cluster.nodes)
    _validate(plan, cluster, ranks)
    counts = plan.counts(ranks)
    measurements: list[Measurement] = []
    findings: list[Finding] = []
    versions: set[str] = set()
    paths: set[str] = set()
    for index, backend in enumerate(plan.backends):

        def on_size(done: int, before: int = index * len(counts), backend: str = backend) -> None:
            size = plan.size(counts[min(done, len(counts) - 1)], ranks)
            progress(before + done, len(counts) * len(plan.backends), f"{backend}, {size} bytes")

        on_size(0)
        outputs = _run_backend(plan, backend, cluster, ranks, on_size)
        lines = [line for output in outputs for line in output.lines]
        if refusal := next((line.refusal for line in lines if line.refusal), ""):
            raise UsageError(refusal)
        versions.update(line.torch for line in lines)
        paths.update(line.backend_path for line in lines if line.backend_path)
        for count, row in zip(counts, zip(*(output.lines for output in outputs), strict=False), strict=False):
            seconds = statistics.fmean(line.seconds for line in row)
            measurements.append(
                plan.measurement(backend, count, ranks, seconds, sum(line.wrong for line in row))
            )
        findings += _wrong_values(backend, plan, outputs) + _failure(backend, plan, outputs)
    hosts = len({node.hostname for node in cluster.nodes})
    facts = {
        "ranks": f"{ranks} on {phrases.count(hosts, 'host')}, {plan.device} tensors",
        "iterations": f"{plan.iterations} timed, {plan.warmups} to warm up, {plan.checks} checked",
        "redop": plan.op if "reduce" in plan.collective else "",
        "root": str(plan.root) if plan.collective in ("broadcast", "reduce", "gather", "scatter") else "",
        "torch": ", ".join(sorted(versions)),
        "rankup backend": "; ".join(sorted(paths)),
    }
    return Report(
        "bench",
        "failed" if findings else "ok",
        tuple(findings),
        warnings=cluster.findings,
        facts={name: value for name, value in facts.items() if value},
        measurements=tuple(measurements),
    )


def _validate(plan: Plan, cluster: Cluster, ranks: int) -> None:
    plans = [records.decode(Plan, each) for each in cluster.all_gather(plan, _TALK_SECONDS)]
    for node, other in zip(cluster.nodes, plans, strict=True):
        for name, value in dataclasses.asdict(other).items():
            if value != getattr(plans[0], name):
                raise UsageError(
                    f"the nodes were given different flags: {name} is {value} on {node.hostname}, "
                    f"but {getattr(plans[0], name)} on {cluster.nodes[0].hostname}"
                )
    if plan.root >= ranks:
        raise UsageError(f"-r is {plan.root}, but the ranks are 0 to {ranks - 1}")
    if not plan.counts(ranks):
        raise UsageError(f"-e ({plan.largest} bytes) is too small for {plan.collective} on {ranks} ranks")


def _run_backend(
    plan: Plan, backend: str, cluster: Cluster, ranks: int, on_size: Callable[[int], None]
) -> list[RankOutput]:
    host, port = cluster.address
    if cluster.leads:
        host, port = "127.0.0.1", free_port()
        cluster.route_store(port)
    cluster.broadcast(None, _TALK_SECONDS)  # No rank may dial the store of the backend before.
    node = cluster.nodes[cluster.index]
    tasks = [
        RankTask(plan, backend, rank, node.first_local_rank + index, ranks, host, port)
        for index, rank in enumerate(node.ranks)
    ]
    own = run_ranks(tasks, {"MASTER_ADDR": host, **cluster.relay_env()}, on_size)
    everyone = cluster.all_gather(own, plan.timeout + _TALK_SECONDS)
    return [output for each in everyone for output in records.decode(tuple[RankOutput, ...], each)]


def _wrong_values(backend: str, plan: Plan, outputs: Sequence[RankOutput]) -> list[Finding]:
    wrong = {output.rank: sum(line.wrong for line in output.lines) for output in outputs}
    if not (ranks := [rank for rank, count in wrong.items() if count]):
        return []
    where = phrases.name_numbers("rank", ranks)
    summary = f"{plan.collective} on {backend} gave {sum(wrong.values())} wrong values on {where}."
    return [Finding("data-corruption", "certain", summary, remedies=advise("data-corruption"))]


def _failure(backend: str, plan: Plan, outputs: Sequence[RankOutput]) -> list[Finding]:
    if all(output.status == 0 for output in outputs):
        return []
    if killed := [output for output in outputs if (output.status or 0) < 0]:
        number = -(killed[0].status or 0)
        cause = "job-killed" if number in (signal.SIGKILL, signal.SIGTERM) else "process-crashed"
        summary = (
            f"On {backend}, rank {killed[0].rank} was ended by signal {number} ({signal.strsignal(number)})."
        )
        return [Finding(cause, "certain", summary, (killed[0].rank,), remedies=advise(cause))]
    from rankup.postmortem import explain_text

    if found := explain_text({f"{backend}/rank-{each.rank}.log": each.log for each in outputs}).findings:
        return [dataclasses.replace(found[0], summary=f"On {backend}: {found[0].summary}")]
    if failed := [output for output in outputs if output.status]:
        cause, summary = (
            "insufficient-evidence",
            f"On {backend}, rank {failed[0].rank} exited with status {failed[0].status}.",
        )
        return [Finding(cause, "possible", summary, remedies=advise(cause), traceback=failed[0].log[-4000:])]
    summary = f"{plan.collective} on {backend} did not finish a size in {plan.timeout:g} s; -T allows more."
    return [Finding("collective-timeout", "certain", summary, remedies=advise("collective-timeout"))]
