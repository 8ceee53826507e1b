"""`rankup run` on one node or several, and its reports."""

import json
from pathlib import Path

from tests.support.processes import rankup_on

FAULTY_JOB = Path(__file__).with_name("faulty_job.py")
RESUMING_JOB = Path(__file__).with_name("resuming_job.py")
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
