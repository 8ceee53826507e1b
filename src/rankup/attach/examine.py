"""Everything that can be seen of one host's ranks, as a report."""

from __future__ import annotations

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from rankup.attach import dumps, ras
from rankup.attach.jobs import LocalJob
from rankup.attach.observe import observe
from rankup.cause_id import CauseId
from rankup.causes import Facts, advise
from rankup.diagnose import attached
from rankup.errors import UsageError
from rankup.host import gpus
from rankup.job.state import ANY_BACKEND, RankSnapshot
from rankup.phrases import clip, name_numbers, name_some
from rankup.report import Evidence, Finding, Host, Report

_BETWEEN_QUERIES = 0.7
_NVML_PATIENCE = 3.0
_MOST_RAS_LINES = 12


def examine(job: LocalJob, seconds: int) -> Report:
    """Watch the job for so long. Raises `UsageError` if its stacks cannot be read."""
    host = socket.gethostname()
    with ThreadPoolExecutor(len(job.ranks) + 1) as pool:
        nvml = pool.submit(gpus.read, timeout=_NVML_PATIENCE)
        seen = list(pool.map(lambda rank: observe(rank, host, seconds), job.ranks))
        if all(each.exited for each in seen):
            raise UsageError("the job has just ended")
        if not any(each.frames for each in seen):
            pid = job.ranks[0].process.pid
            raise UsageError(
                f"py-spy cannot read the ranks; `py-spy dump --nonblocking --pid {pid}` says why"
            )
        snapshots = {each.rank: each for each in (*_finished(job, host), *seen)}
        facts = {"command": clip(job.command, 300), "watched for": f"{seconds} s"}
        facts[attached.MASTER_PORT] = job.ranks[0].env.get("MASTER_PORT", "")
        if not job.ranks[0].world_size:
            facts["ranks"] = (
                "perhaps numbered by their place on this host, since their processes tell no more"
            )
        evidence: tuple[Evidence, ...] = ()
        # A job that moves is asked nothing.
        if not attached.is_well(snapshots.values()):
            snapshots, evidence = _with_records(snapshots, job, seconds, facts)
    report = attached.conclude(snapshots.values(), evidence)
    return replace(
        report,
        facts={name: value for name, value in {**facts, **report.facts}.items() if value},
        hosts=(Host(host, _gpu_facts(nvml.result())),),
        warnings=_lost_gpus(host, nvml.result()),
    )


def _with_records(
    snapshots: dict[int, RankSnapshot], job: LocalJob, seconds: int, facts: dict[str, str]
) -> tuple[dict[int, RankSnapshot], tuple[Evidence, ...]]:
    """Add what NCCL and torch have recorded, and say in `facts` what that was."""
    evidence: tuple[Evidence, ...] = ()
    try:
        if where := ras.address(job):
            again_at, before = time.monotonic() + _BETWEEN_QUERIES, ras.ask(where)
            if before.communicators:
                time.sleep(max(again_at - time.monotonic(), 0))
                snapshots = ras.add_counts(snapshots, job, before, ras.ask(where), seconds)
            facts["NCCL's RAS"] = "its counts are used" if before.communicators else "quoted, not analysed"
            evidence = tuple(Evidence("NCCL's RAS", 0, line) for line in before.problems[:_MOST_RAS_LINES])
    except ras.Unavailable as reason:
        facts["NCCL's RAS"] = f"not read: {reason}"
    # Dumps say more than counts, but the two number collectives differently. Counts reach other hosts.
    reach_further = any(each.collectives and not each.frames for each in snapshots.values())
    if not reach_further and (with_dumps := dumps.add_records(snapshots, job)):
        facts["Flight Recorder dumps"] = name_numbers("rank", (each.rank for each in job.ranks))
        return with_dumps, evidence
    return snapshots, evidence


def _finished(job: LocalJob, host: str) -> list[RankSnapshot]:
    """torchrun ends all ranks when one fails, so those that it no longer has are at the script's end."""
    some = job.ranks[0]
    local_rank, local_size = (some.env.get(name, "") for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    if "TORCHELASTIC_RUN_ID" not in some.env or not (local_rank.isdecimal() and local_size.isdecimal()):
        return []
    first = max(some.rank - int(local_rank), 0)
    return [
        RankSnapshot(rank, host, "finished", some.world_size, unrecorded=(ANY_BACKEND,))
        for rank in range(first, min(first + int(local_size), some.world_size))
    ]


def _gpu_facts(nvml: gpus.Gpus | None) -> dict[str, str]:
    if nvml is None:
        return {}
    if nvml.error:
        return {"NVML": nvml.error}
    names = name_some(each.name for each in nvml.devices if each.name)
    return {"driver": nvml.driver, "GPUs": f"{len(nvml.devices)} x {names}"}


def _lost_gpus(host: str, nvml: gpus.Gpus | None) -> tuple[Finding, ...]:
    return tuple(
        Finding(
            CauseId.GPU_FAULT,
            "likely",
            f"NVML cannot open GPU {index} of {host}: {gpu.fault}.",
            hosts=(host,),
            remedies=advise(CauseId.GPU_FAULT, Facts()),
        )
        for index, gpu in enumerate(nvml.devices if nvml else ())
        if gpu.fault
    )
