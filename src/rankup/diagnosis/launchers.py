"""What a log says about how the job was started, and whom its launcher blamed."""

from __future__ import annotations

import re

from rankup.logs.lines import Line

# Marks of each, the more telling first: a job under accelerate shows torchrun's too.
_LAUNCHERS = {
    "accelerate": ("accelerate/commands", "accelerate launch"),
    "deepspeed": ("deepspeed.launcher", "sigkill_handler", "[runner.py:"),
    "torchrun": ("torchrun", "distributed/elastic", "distributed.elastic"),
    "mpirun": ("mpirun", "mpiexec", "MPI_ABORT"),
}
_PLATFORMS = {
    "kubernetes": ("svc.cluster.local", "kubelet", "kubectl", "OOMKilled", "pytorchjob"),
    "slurm": ("slurmstepd", "srun: ", "SLURM_"),
    "wsl": ("/usr/lib/wsl", "WSL2"),
    "docker": ("docker run", "/.dockerenv"),
}
_MARKS = {mark: name for kinds in (_LAUNCHERS, _PLATFORMS) for name, marks in kinds.items() for mark in marks}
_ANY_MARK = re.compile("|".join(map(re.escape, _MARKS)))
_SUMMARY_FIELD = re.compile(r"(host|rank) ?: (\S+)")
_BLAME = re.compile(r"[Pp]rocess (\d{1,4}) terminated with|noticed that process rank (\d{1,7})")


class Launch:
    """The launcher, the platform, and the rank that failed first in each source."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._root_cause_in = ""
        self._host = ""
        self.first_failed: dict[str, tuple[int, str]] = {}  # by source: the rank and its host

    @property
    def launcher(self) -> str:
        """One of `Facts.launcher`'s values, or nothing."""
        return next((name for name in _LAUNCHERS if name in self._seen), "")

    @property
    def platform(self) -> str:
        """One of `Facts.platform`'s values, or nothing."""
        return next((name for name in _PLATFORMS if name in self._seen), "")

    def observe_host(self, name: str) -> None:
        """Docker names a container after the start of its id."""
        if re.fullmatch(r"[0-9a-f]{12}", name):
            self._seen.add("docker")

    def observe(self, line: Line) -> None:
        """Learn from a line that is not NCCL's."""
        body = line.body
        if mark := _ANY_MARK.search(body):
            self._seen.add(_MARKS[mark[0]])
        if line.tag.startswith("pod/"):
            self._seen.add("kubernetes")
        if body.startswith("Root Cause"):
            self._root_cause_in = line.source
        elif self._root_cause_in == line.source and (field := _SUMMARY_FIELD.match(body)):
            if field[1] == "host":
                self._host = field[2]
            elif re.fullmatch(r"[0-9]{1,7}", field[2]):
                self.first_failed.setdefault(line.source, (int(field[2]), self._host))
                self._root_cause_in = ""
        elif "rocess" in body and (blame := _BLAME.search(body)):
            self.first_failed.setdefault(line.source, (int(blame[1] or blame[2]), line.host))
