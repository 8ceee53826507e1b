import json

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
