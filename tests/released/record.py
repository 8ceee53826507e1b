"""`python -m tests.released.record CHECKOUT DIRECTORY [PART]...`: store what a release writes.

Run it once for each release, as root. What it has stored is never made again.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from tests.support.hosts import Network
from tests.support.processes import RANKUP, Process, eventually
from tests.support.runs import FAULTY_JOB

PLACE = ("--nnodes=2", "--master-addr=node0", "--run-dir=runs")
EVENTS_KEPT = 12_000


class Recorder:
    def __init__(self, checkout, scratch):
        self.checkout, self.scratch, self.work = checkout, scratch, scratch / "work"
        self.work.mkdir()
        shutil.copy(FAULTY_JOB, scratch / "train.py")
        self.script = scratch / "train.py"
        self.env = {
            "PYTHONPATH": str(checkout / "src"),
            "XDG_CACHE_HOME": str(scratch / "cache"),
            "OMP_NUM_THREADS": "1",
        }
        self.network = Network(2, scratch)
        self.hosts = self.network.hosts
        self.started = 0

    def start(self, node, *argv, **env):
        self.started += 1
        output = self.scratch / str(self.started)
        return Process(argv, output, self.hosts[node], {**self.env, **env}, self.work)

    def save(self, name, *argv, node=0):
        process = self.start(node, *argv)
        assert process.wait() in (0, 1), process.output
        (self.work / name).write_text(process.stdout)

    def run(self, *words):
        return [self.start(node, *RANKUP, "run", *PLACE, f"--node-rank={node}", *words) for node in (0, 1)]

    def hang(self):
        """For 0.1.0, which had none of what `runs` uses."""
        for node in self.run("--stall-after=3", "--kill-after=8", self.script, "sleep"):
            assert node.wait() == 1, node.output

    def runs(self):
        for node in self.run("--recover", self.script, "raise"):
            assert node.wait() == 0, node.output
        telling = ("--on-event=cat >> on-event.jsonl", "--metrics-file=live.prom")
        nodes = self.run(*telling, "--stall-after=3", "--kill-after=40", self.script, "sleep")
        nodes[0].wait_for("holds up the job")
        self.save("status.json", *RANKUP, "status", "--json")
        eventually(lambda: "rankup_rank_stalled{" in (self.work / "live.prom").read_text())
        shutil.copy(self.work / "live.prom", self.work / "metrics.prom")
        for node in nodes:
            assert node.wait() == 1, node.output
        (self.work / "live.prom").unlink()
        self.save("history.json", *RANKUP, "history", "--run-dir=runs", "--json")

    def attach(self):
        env = {"WORLD_SIZE": "2", "MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
        ranks = [self.start(n, sys.executable, self.script, "sleep", RANK=str(n), **env) for n in (0, 1)]
        ranks[1].wait_for("fault at")
        for node, rank in enumerate(ranks):
            self.save(f"attach-node{node}.json", *RANKUP, "attach", rank.pid, "--json", node=node)
        for rank in ranks:
            rank.close()
        self.save("explain.json", *RANKUP, "explain", "attach-node0.json", "attach-node1.json", "--json")

    def reports(self):
        self.save("check.json", *RANKUP, "check", "--json")
        self.save("bench.json", *RANKUP, "bench", "all_reduce", "-b", "8", "-e", "16", "--json")

    def interface(self):
        self.save("interface.json", sys.executable, Path(__file__).with_name("interface.py"))

    def store(self, directory):
        """Nothing of this machine stays in the files."""
        shutil.copytree(self.work, directory, dirs_exist_ok=True)
        places = {
            self.work: "/data",
            self.scratch: "/data",
            self.checkout / "src": "/opt/venv/lib/python3.11/site-packages",
            sys.prefix: "/opt/venv",
            sys.base_prefix + "/lib/python": "/usr/lib/python",
        }
        for path in filter(Path.is_file, self.work.rglob("*")):
            text = path.read_text()
            for place, instead in places.items():
                text = text.replace(str(place), instead)
            if path.name == "events.jsonl":
                text = text[:EVENTS_KEPT].rpartition("\n")[0] + "\n"
            if path.suffix == ".json" and path.parent == self.work:
                text = json.dumps(json.loads(text)) + "\n"
            (directory / path.relative_to(self.work)).write_text(text)


def main(checkout, directory, *parts):
    with tempfile.TemporaryDirectory() as scratch:
        recorder = Recorder(Path(checkout).absolute(), Path(scratch))
        try:
            for part in parts or ("runs", "attach", "reports", "interface"):
                getattr(recorder, part)()
        finally:
            recorder.network.close()
        recorder.store(Path(directory))


if __name__ == "__main__":
    main(*sys.argv[1:])
