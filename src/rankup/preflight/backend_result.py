"""What the preflight has found out about one backend."""

from __future__ import annotations

from dataclasses import dataclass, field

from rankup.preflight import cache
from rankup.preflight.messages import Backend
from rankup.preflight.network import Network
from rankup.preflight.repair import Repair, Repairs
from rankup.preflight.trial import ALL_REDUCE, Nodes, TrialOutcome
from rankup.report import Check, Finding, Measurement


@dataclass
class BackendResult:
    """`problems` are why the backend fails as it is, each with the repair that cures it, if one does."""

    backend: Backend
    network: Network
    problems: list[tuple[Finding, Repair | None]] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    repairs: Repairs = ()
    # Only our backend passes.
    swap: bool = False
    # The backend cannot work without a repair.
    proven: bool = False
    # A setting of the user's has ruled out the repairs that were left.
    forbidden: bool = False
    passed: TrialOutcome | None = None
    over_rdma: bool = False
    failed: TrialOutcome | None = None
    # The nodes without which the fault would be gone, if those are known and are not all.
    at_fault: Nodes = ()
    # The speed of two hosts that need no repair.
    healthy: Measurement | None = None

    @property
    def curable(self) -> bool:
        return self.swap or all(repair for _, repair in self.problems)

    @property
    def is_cured_for_free(self) -> bool:
        return self.curable and not self.swap and not any(each.is_costly for each in self.repairs)

    @property
    def fails_any_job(self) -> bool:
        """Many jobs need nothing but an all-reduce."""
        return self.failed is not None and self.failed.operation == ALL_REDUCE

    @property
    def measurement(self) -> Measurement | None:
        return self.passed.measurement if self.passed else None

    def as_last_repair(self) -> cache.LastRepair:
        repairs = {cache.digest(each.changes): each.only_on for each in self.repairs}
        return cache.LastRepair(repairs, self.swap)
