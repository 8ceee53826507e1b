"""What the whole log adds to a conclusion: the facts that its advice is fitted to, and known faults."""

from __future__ import annotations

import dataclasses
import re

from rankup.causes import Facts
from rankup.causes.releases import known_faults
from rankup.diagnosis.conclusions import Conclusion
from rankup.diagnosis.job import Job

_MOST_GPUS_ON_A_HOST = 16
_LATE_COLLECTIVE = re.compile(r"SeqNum=\d{3}")


def facts_for(conclusion: Conclusion, job: Job) -> Facts:
    """The conclusion's own facts, and the job's."""
    known, quotes = conclusion.facts, conclusion.quotes
    said = "\n".join(
        [
            *(text for each in quotes for text in (each.line.text, *each.before, *each.after)),
            conclusion.traceback,
        ]
    )
    settings = job.launch.settings_at(quotes[0]) if quotes else {}
    for of_host in job.facts.values():
        settings |= {name: value for name, value in of_host.items() if name[1:5] == "CCL_"}
    if job.has_info:
        settings["NCCL_DEBUG"] = "INFO"
    return dataclasses.replace(
        known,
        platform=job.launch.platform,
        launcher=job.launch.launcher,
        nccl_version=job.nccl_version,
        backend=known.backend or ("nccl" if job.processes or job.nccl_version or "NCCL" in said else ""),
        world_size=known.world_size or job.size or None,
        interface=known.interface or settings.get("NCCL_SOCKET_IFNAME", ""),
        said=said,
        hosts=_hosts(job),
        progressed=any(each.trained for each in job.endings.values()) or bool(_LATE_COLLECTIVE.search(said)),
        network=next((name for name, _ in job.networks.values()), settings.get("NCCL_NET", "")),
        frameworks=job.launch.frameworks,
        settings=settings,
        ports_tried=known.ports_tried | job.launch.ports,
    )


def _hosts(job: Job) -> int | None:
    named = {each.host for each in job.processes.values()} | set(job.rank_hosts.values())
    named = {job.aliases.get(host, host) for host in named} - {""}
    highest = max(job.size - 1, max(job.rank_hosts, default=0))
    over_network = any(transport.startswith("NET") for transport in job.links.values())
    if len(named) > 1 or job.nodes > 1 or highest >= _MOST_GPUS_ON_A_HOST or (over_network and not job.nodes):
        return max(len(named), job.nodes, 2)
    all_here = len(named) == 1 and 0 < job.size <= len(job.processes)
    return 1 if job.nodes == 1 or job.launch.one_node or all_here else None


def reconsider(root: Conclusion, job: Job) -> Conclusion:
    """`root`, unless the platform or NCCL's release gives its lines another meaning."""
    if root.cause == "gpu-oom" and root.facts.variant == "nccl" and job.launch.platform == "wsl":
        if not job.progressed:
            summary = (
                "CUDA refused NCCL's shareable memory at the start. Under WSL it says 'out of memory' for "
                "that, however much is free."
            )
            facts = dataclasses.replace(root.facts, variant="cumem")
            return Conclusion("p2p-unsupported", "possible", summary, root.quotes, facts=facts)
    elif root.cause == "cuda-error" and not job.progressed:
        facts = facts_for(root, job)
        if facts.shows("Test (?:CUDA|HIP|NCCL) failure") and (job.first_p2p or not job.links):
            summary = (
                "nccl-tests, which have no kernels of the job's own, failed in their first collective. A GPU "
                "that cannot reach its peer's memory as the driver promised does that."
            )
            quotes = [*root.quotes[:1], *filter(None, [job.first_p2p])]
            return Conclusion("p2p-unsupported", "likely" if job.first_p2p else "possible", summary, quotes)
    elif root.cause == "insufficient-evidence" and job.nccl_version:
        for fault in known_faults(root.cause, facts_for(root, job)):
            if fault.telling:
                summary = f"This is the mark of a fault in NCCL {job.nccl_version}: {fault.what}."
                return Conclusion("nccl-bug", "likely", summary, root.quotes)
    return root
