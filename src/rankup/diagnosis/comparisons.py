"""What shows only when ranks are compared: another interface, version, network or collective.

Each comparison gets the conclusion so far, if there is one, and may offer a better one.
"""

from __future__ import annotations

from rankup.causes import Facts
from rankup.diagnosis.conclusions import Conclusion, odd_ones
from rankup.diagnosis.hangs import who_was_waited_for
from rankup.diagnosis.interfaces import wrong_interface
from rankup.diagnosis.job import Job

# Ranks that differ in one of these lay out their buffers or messages differently.
_MUST_AGREE = ("NCCL_ALGO", "NCCL_PROTO", "NCCL_BUFFSIZE", "NCCL_NSOCKS_PERTHREAD", "NCCL_SOCKET_NTHREADS")
_UNEXPLAINED = ("insufficient-evidence", "peer-exited", "peer-unreachable", "collective-timeout")


def refine(root: Conclusion, job: Job) -> Conclusion:
    """A more specific conclusion than `root`, or `root` itself."""
    if root.cause not in _UNEXPLAINED or root.facts.variant in ("launcher", "no-log"):
        return root
    better = None
    if not job.progressed:
        better = (
            _versions(root, job) or wrong_interface(root, job) or _networks(root, job) or _settings(root, job)
        )
    if root.cause == "collective-timeout":
        better = better or who_was_waited_for(root, job)
    return better or root


def _versions(root: Conclusion, job: Job) -> Conclusion | None:
    versions = job.banners if len(job.banners) > 1 else job.quoted_versions
    if len(versions) < 2:
        return None
    known = {host: facts["NCCL"] for host, facts in job.facts.items() if host and "NCCL" in facts}
    hosts = odd_ones(known) if known else set()
    summary = (
        f"The ranks loaded different versions of NCCL ({', '.join(versions)}), which cannot work together."
    )
    quotes = [*versions.values(), *root.quotes[:1]]
    return Conclusion("library-mismatch", "likely", summary, quotes, job.ranks_on(hosts), hosts)


def _networks(root: Conclusion, job: Job) -> Conclusion | None:
    quotes = dict(job.networks.values())
    # A plugin's InfiniBand can talk to NCCL's own.
    if len({name[:2] for name in quotes}) < 2:
        return None
    hosts = odd_ones({host: name for host, (name, _) in job.networks.items()})
    summary = f"The hosts chose different networks ({', '.join(quotes)}), which cannot talk to each other."
    return Conclusion(
        "net-plugin", "likely", summary, [*quotes.values(), *root.quotes[:1]], job.ranks_on(hosts), hosts
    )


def _settings(root: Conclusion, job: Job) -> Conclusion | None:
    for name in _MUST_AGREE:
        values = {host: facts[name] for host, facts in job.facts.items() if name in facts}
        if len(set(values.values())) > 1:
            hosts = odd_ones(values)
            summary = (
                f"{name} differs between hosts ({', '.join(sorted(set(values.values()))[:4])}), and must not."
            )
            return Conclusion(
                "settings-mismatch",
                "likely",
                summary,
                root.quotes,
                job.ranks_on(hosts),
                hosts,
                Facts(variable=name),
            )
    return None
