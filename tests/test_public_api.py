import subprocess
import sys

import pytest

import rankup
from rankup.phrases import name_numbers


def test_the_public_names_load_on_demand_and_without_torch():
    program = (
        "import sys, rankup; assert not [name for name in sys.modules if name.startswith('rankup.')];"
        "[getattr(rankup, name) for name in rankup.__all__]; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_explain_is_a_function_that_returns_a_report(tmp_path):
    (tmp_path / "job.log").write_text("RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB\n")
    report = rankup.explain(tmp_path / "job.log")
    assert report.cause == "gpu-oom"
    assert rankup.Report.from_dict(report.to_dict()) == report


@pytest.mark.parametrize(
    ("data", "message"),
    [([], "no schema"), ({"schema": 2}, "upgrade rankup"), ({"schema": 1, "status": 3}, "status")],
)
def test_data_that_is_no_report_is_refused_by_name(data, message):
    with pytest.raises(rankup.UsageError, match=message):
        rankup.Report.from_dict(data)


def test_version():
    printed = subprocess.run([sys.executable, "-m", "rankup", "--version"], capture_output=True, text=True)
    assert printed.stdout == f"rankup {rankup.__version__}\n"


def test_ranks_are_named_briefly():
    assert name_numbers("rank", [1]) == "rank 1"
    assert name_numbers("rank", [5, 0, 1, 2, 4]) == "ranks 0-2, 4, 5"
    assert name_numbers("rank", range(0, 100, 2), most=2) == "ranks 0, 2 and 48 more"
