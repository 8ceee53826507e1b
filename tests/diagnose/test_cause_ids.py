import ast
import json
from pathlib import Path

import rankup
from rankup import Finding, Report, causes
from rankup.cause_id import CauseId


def test_every_id_has_its_entry_in_the_catalogue():
    assert [cause.id for cause in causes.every()] == sorted(CauseId)


def test_an_id_is_its_string_wherever_a_user_meets_it():
    report = Report("run", "failed", (Finding(CauseId.GPU_OOM, "certain", "Full."),))
    assert report.cause in {"gpu-oom"}
    assert f"{report.cause} {report.cause!s:>8} {[report.cause]}" == "gpu-oom  gpu-oom ['gpu-oom']"
    assert Report.from_dict(json.loads(json.dumps(report.to_dict()))) == report


def test_a_report_with_a_cause_from_a_later_release_opens():
    finding = {"cause": "solar-flare", "confidence": "likely", "summary": "Bits flipped."}
    report = Report.from_dict({"schema": 1, "status": "failed", "findings": [finding]})
    assert report.to_dict()["cause"] == "solar-flare"
    assert causes.of(report.cause).cure is causes.Cure.RESTART


def test_the_source_spells_out_no_id_outside_its_definition():
    package, ids = Path(rankup.__file__).parent, set(CauseId)
    spelled = {
        (path.relative_to(package).as_posix(), node.value)
        for path in package.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and node.value in ids and path.name != "cause_id.py"
    }
    # These only have a cause's spelling: the name of an event, and a phrase in logs.
    assert spelled <= {
        ("live/notifications.py", "slow-rank"),
        ("causes/catalogue/non_finite.py", "non-finite"),
    }
