"""Runs a plan on every node of a job, backend by backend, and makes the report."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import signal
import statistics
import sys
from collections.abc import Callable, Sequence

from rankup import phrases, records
from rankup.bench.plan import Plan
from rankup.bench.ranks import RankOutput, run_ranks
from rankup.cause_id import CauseId
from rankup.causes import advise
from rankup.control.cluster import Cluster, ClusterError
from rankup.control.rendezvous import assemble
from rankup.errors import UsageError
from rankup.job.spec import JobSpec
from rankup.probe.runner import ProbeRunner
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
            _validate(plan, cluster)
            with contextlib.closing(ProbeRunner(sys.executable)) as runner:
                cluster.route_store(runner.store_port)
                return _sweep(plan, cluster, runner, progress or (lambda *_: None))
    except ClusterError as error:
        return Report("bench", "failed", (error.finding,))


def _sweep(plan: Plan, cluster: Cluster, runner: ProbeRunner, progress: OnProgress) -> Report:
    ranks = sum(node.nproc for node in cluster.nodes)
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
        outputs = run_ranks(plan, backend, cluster, runner, on_size)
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


def _validate(plan: Plan, cluster: Cluster) -> None:
    ranks = sum(node.nproc for node in cluster.nodes)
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


def _wrong_values(backend: str, plan: Plan, outputs: Sequence[RankOutput]) -> list[Finding]:
    wrong = {output.rank: sum(line.wrong for line in output.lines) for output in outputs}
    if not (ranks := [rank for rank, count in wrong.items() if count]):
        return []
    where = phrases.name_numbers("rank", ranks)
    summary = f"{plan.collective} on {backend} gave {sum(wrong.values())} wrong values on {where}."
    return [Finding(CauseId.DATA_CORRUPTION, "certain", summary, remedies=advise(CauseId.DATA_CORRUPTION))]


def _failure(backend: str, plan: Plan, outputs: Sequence[RankOutput]) -> list[Finding]:
    if all(output.done for output in outputs):
        return []
    if killed := [output for output in outputs if output.signal]:
        number = killed[0].signal
        cause = CauseId.JOB_KILLED if number in (signal.SIGKILL, signal.SIGTERM) else CauseId.PROCESS_CRASHED
        summary = (
            f"On {backend}, rank {killed[0].rank} was ended by signal {number} ({signal.strsignal(number)})."
        )
        return [Finding(cause, "certain", summary, (killed[0].rank,), remedies=advise(cause))]
    from rankup.postmortem import explain_text

    failed = [output for output in outputs if output.error]
    found = explain_text({f"{backend}/rank-{each.rank}.log": each.log for each in outputs}).findings
    # Ranks that are merely stuck leave a log that says nothing.
    if found and (failed or found[0].cause != CauseId.INSUFFICIENT_EVIDENCE):
        return [dataclasses.replace(found[0], summary=f"On {backend}: {found[0].summary}")]
    if failed:
        cause = CauseId.INSUFFICIENT_EVIDENCE
        summary = f"On {backend}, rank {failed[0].rank}: {failed[0].error}."
        return [Finding(cause, "possible", summary, remedies=advise(cause), traceback=failed[0].log[-4000:])]
    cause = CauseId.COLLECTIVE_TIMEOUT
    summary = f"{plan.collective} on {backend} did not finish a size in {plan.timeout:g} s; -T allows more."
    return [Finding(cause, "certain", summary, remedies=advise(cause))]
