"""What the first release stored opens whole. Never regenerate the directory: add one for each format."""

import json
import shutil
from pathlib import Path

import rankup

STORED = Path(__file__).with_name("run-directory")


def assert_holds(whole, part):
    """Later releases may add keys."""
    if isinstance(part, dict):
        for key, value in part.items():
            assert_holds(whole[key], value)
    elif isinstance(part, list):
        for pair in zip(whole, part, strict=True):
            assert_holds(*pair)
    else:
        assert whole == part


def test_the_directory_gives_its_report_with_nothing_lost():
    assert_holds(rankup.explain(STORED).to_dict(), json.loads((STORED / "report.json").read_text()))


def test_its_logs_alone_give_the_same_cause(tmp_path):
    shutil.copytree(STORED, tmp_path / "run", ignore=shutil.ignore_patterns("report.json"))
    finding = rankup.explain(tmp_path / "run").findings[0]
    assert (finding.cause, finding.ranks) == ("user-exception", (1,))
