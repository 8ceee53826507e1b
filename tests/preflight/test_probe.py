"""What a node makes of its test ranks' NCCL logs while they run."""

import contextlib
import sys

from rankup.probe.messages import ProbeTask
from rankup.probe.runner import ProbeRunner
from tests.support.processes import PATIENCE, eventually

# It only says where its log is, and leaves the writing to the test.
PROGRAM = "import os\ndef run(rank):\n    rank.report(result=os.environ['NCCL_DEBUG_FILE'])"


def test_a_retry_is_no_progress_and_a_failed_transfer_is_noticed(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    task = ProbeTask(
        number=0,
        program=str(program),
        backend="nccl",
        ranks=(0,),
        world_size=1,
        store=("", 0),
        capture_nccl_log=True,
    )
    with contextlib.closing(ProbeRunner(sys.executable)) as runner:
        runner.runtime(PATIENCE)
        runner.start(task)
        eventually(lambda: runner.poll(0).stage == "done", "the rank to end")

        def after(line):
            before = runner.poll(0).activity
            with open(runner.ranks()[0].results[0], "a") as log:
                print(f"node0:7:7 [0] {line}", file=log)
            progress = runner.poll(0)
            return progress.activity > before, progress.transfer_failed

        assert after("NCCL INFO Bootstrap: Using eth0:198.18.0.1<0>") == (True, False)
        assert after("NCCL INFO connect returned No route to host, retrying (2/34)") == (False, False)
        assert after("p2p.cc:688 NCCL WARN NET/IB: Got completion from peer 198.18.0.2<1>") == (True, True)
