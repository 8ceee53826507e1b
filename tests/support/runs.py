"""`rankup run` on one node or several, and its reports."""

import json
from collections import defaultdict
from pathlib import Path

import rankup
from rankup import causes
from rankup.diagnose.logs.report import LOGS_LACK
from tests.support.processes import rankup_on

FAULTY_JOB = Path(__file__).with_name("faulty_job.py")
RESUMING_JOB = Path(__file__).with_name("resuming_job.py")
EVALUATING_JOB = Path(__file__).with_name("evaluating_job.py")
# rankup with a fault of its own, which strikes once the job runs.
BROKEN_POLICY = """
import sys
from rankup.cli.main import main
from rankup.coordinator import policy
policy._while_running = lambda *_: 1 / 0
sys.exit(main())
"""


class Runs:
    """Starts nodes with the `start` fixture. Each has a `--report` of its own."""

    def __init__(self, start, directory):
        self._start, self._directory, self._reports = start, directory, {}

    def node(self, *words, under=(), **options):
        """`under` is a command that starts rankup, such as srun."""
        path = self._directory / f"report{len(self._reports)}.json"
        process = self._start(
            *under, *rankup_on(options.get("host")), "run", f"--report={path}", *words, **options
        )
        self._reports[process] = path
        return process

    def on_hosts(self, hosts, *words, node_ranks=None, nnodes=None, **options):
        place = [f"--nnodes={nnodes or len(hosts)}", f"--master-addr={hosts[0].name}"]
        ranks = node_ranks or range(len(hosts))
        return [
            self.node(*place, f"--node-rank={rank}", *words, host=host, **options)
            for rank, host in zip(ranks, hosts, strict=True)
        ]

    def report(self, process):
        process.wait()
        assert self._reports[process].exists(), process.output
        return json.loads(self._reports[process].read_text())

    def root_cause(self, process):
        """The cause, and the ranks at fault."""
        report = self.report(process)
        return report["cause"], report["findings"][0]["ranks"] if report["findings"] else []

    def assert_explain_agrees(self):
        """For every failed attempt, `explain` gets the logs of all its nodes, and none of their reports."""
        logs = defaultdict(list)
        ended = (path for process, path in self._reports.items() if process.popen.poll() is not None)
        for path in filter(Path.is_file, ended):
            folder = json.loads(path.read_text() or "{}").get("facts", {}).get("run folder")
            for directory, finding in _failed_attempts(Path(folder)) if folder else ():
                attempt = directory.name if directory != Path(folder) else ""
                logs[attempt, finding.cause, finding.ranks, finding.summary] += directory.glob("*.log")
        for (_, cause, ranks, summary), paths in logs.items():
            if any(path.read_bytes().strip() for path in paths):
                report = rankup.explain(*sorted(paths))
                assert _agrees(report, cause, ranks), (
                    f"run: {cause} {ranks} {summary}\nexplain: {report.findings[:1]}\n{paths}"
                )


def _failed_attempts(folder):
    for directory in sorted(folder.glob("attempt-*")) or [folder]:
        # The last attempt's report is the job's.
        path = next(filter(Path.is_file, [directory / "report.json", folder / "report.json"]), None)
        report = rankup.Report.from_dict(json.loads(path.read_text())) if path else None
        if report and report.status == "failed":
            yield directory, report.findings[0]


def _agrees(explained, cause, ranks):
    """The same cause and ranks; or it blames nobody, names no other cause, and says what the logs lack."""
    if not explained.findings:
        return False
    found = explained.findings[0]
    if (found.cause, found.ranks) == (cause, ranks):
        return True
    says_so = found.cause == "insufficient-evidence" or LOGS_LACK in found.summary
    return says_so and not found.ranks and (found.cause == cause or causes.of(found.cause).is_vague)
