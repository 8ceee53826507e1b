import json
import re

import pytest

from tests.support.needs import needs_gloo_recorder
from tests.support.processes import RANKUP


def test_the_demo_trains(start):
    demo = start(*RANKUP, "demo")
    assert demo.wait() == 0, demo.output
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", demo.stdout)]
    assert losses[-1] < losses[0] / 5


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        pytest.param("hang", "rank-stalled", marks=[needs_gloo_recorder, pytest.mark.slow]),
        ("crash", "user-exception"),
        pytest.param("mismatch", "collective-mismatch", marks=[needs_gloo_recorder, pytest.mark.slow]),
    ],
)
def test_each_fault_gets_a_short_root_cause(start, tmp_path, fault, cause):
    demo = start(*RANKUP, "demo", "--fault", fault, "--report", "report.json")
    assert demo.wait() == 1
    finding = json.loads((tmp_path / "report.json").read_text())["findings"][0]
    assert (finding["cause"], finding["ranks"]) == (cause, [1]), demo.output
    root_cause = demo.stderr[demo.stderr.index("rankup: failed") :]
    assert root_cause.count("\n") - finding["traceback"].count("\n") <= 25
