"""What shows only when a log's hosts or ranks are compared: another version, interface or collective."""

from __future__ import annotations

from rankup import causes
from rankup.cause_id import CauseId
from rankup.causes import Facts
from rankup.diagnose.hosts import Difference, compare_networks, compare_settings, compare_versions
from rankup.diagnose.logs.conclusions import Conclusion
from rankup.diagnose.logs.hangs import who_was_waited_for
from rankup.diagnose.logs.interfaces import wrong_interface
from rankup.ingest.log import JobLog
from rankup.ingest.quotes import Quote
from rankup.job.state import JobState
from rankup.phrases import listing


def refine(root: Conclusion, log: JobLog, job: JobState) -> Conclusion:
    """A more specific conclusion than `root`, or `root` itself."""
    # A connection that never opens may be a firewall's doing, or follow from a difference.
    is_open = causes.of(root.cause).is_vague or root.cause == CauseId.PEER_UNREACHABLE
    if not is_open or root.facts.variant in ("launcher", "no-log", "unknown-error"):
        return root
    better = None
    if not log.progressed:
        better = (
            _versions(root, log) or wrong_interface(root, log) or _networks(root, log) or _settings(root, log)
        )
    if root.cause == CauseId.COLLECTIVE_TIMEOUT:
        better = better or who_was_waited_for(root, log, job)
    return better or root


def _versions(root: Conclusion, log: JobLog) -> Conclusion | None:
    versions = log.nccl.banners if len(log.nccl.banners) > 1 else log.nccl.quoted_versions
    if len(versions) < 2:
        return None
    # Most lines that give a version do not say on which host.
    unplaced = Difference(CauseId.LIBRARY_MISMATCH, f"The ranks loaded NCCL {listing(versions)}", set())
    difference = compare_versions(log.hosts(), "nccl") or unplaced
    return _conclusion(difference, [*versions.values(), *root.quotes[:1]], log)


def _networks(root: Conclusion, log: JobLog) -> Conclusion | None:
    if not (difference := compare_networks(log.hosts())):
        return None
    one_for_each = dict(log.nccl.networks.values())
    return _conclusion(difference, [*one_for_each.values(), *root.quotes[:1]], log)


def _settings(root: Conclusion, log: JobLog) -> Conclusion | None:
    difference = next((each for each in compare_settings(log.hosts()) if each.breaks_nccl), None)
    return _conclusion(difference, root.quotes, log) if difference else None


def _conclusion(difference: Difference, quotes: list[Quote], log: JobLog) -> Conclusion:
    summary, hosts = f"{difference.summary}. These cannot work together.", difference.at_fault
    facts = Facts(variable=difference.variable)
    return Conclusion(difference.cause, "likely", summary, quotes, log.ranks_on(hosts), hosts, facts)
