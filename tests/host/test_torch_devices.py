"""GPUs that NVML cannot describe. A small package stands in for a build of torch that has them."""

import sys

import pytest

from rankup.host import gpus, survey
from rankup.launchers import flags
from rankup.preflight import host_checks
from rankup.preflight.inventory import Inventory, SurveyedNode
from rankup.probe.runner import ProbeRunner
from tests.support.processes import PATIENCE

ROCM_TORCH = """
from types import SimpleNamespace as Names

__version__ = "2.9.0+rocm6.4"
version = Names(cuda=None, hip="6.4")
cuda = Names(
    device_count=lambda: 3,
    get_device_properties=lambda index: Names(uuid="0000", pci_bus_id=index),
    nccl=Names(version=lambda: (2, 22, 3)),
)
"""


@pytest.fixture(autouse=True)
def rocm_torch(tmp_path, monkeypatch):
    package = tmp_path / "torch/distributed"
    package.mkdir(parents=True)
    (package.parent / "__init__.py").write_text(ROCM_TORCH)
    (package / "__init__.py").write_text("is_available = is_nccl_available = lambda: True")
    (package / "run.py").write_text("determine_local_world_size = {'auto': 5, 'xpu': 5}.__getitem__")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


def test_torch_counts_where_nvml_is_broken_and_only_there(tmp_path):
    assert len(set(gpus.seen_by_job(gpus.Gpus(error="Unknown Error"), tmp_path))) == 3
    assert gpus.seen_by_job(None, tmp_path) == ()


def test_a_rocm_host_has_gpus_and_is_not_blamed_for_lacking_nvidias_driver(tmp_path):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/kfd").touch()
    job = Inventory((SurveyedNode(0, "node0", range(3), survey.take(root=tmp_path)),))
    notes = {name: check(job.members[0], job) for name, check in host_checks.NCCL_JOB.items()}
    assert (notes["GPU driver"].outcome, notes["GPUs for the ranks"].detail) == (
        "not checked",
        "3 of 3 visible",
    )


def test_rccl_counts_as_nccl():
    runner = ProbeRunner(sys.executable)
    try:
        assert runner.runtime(PATIENCE).nccl.version == "2.22.3"
    finally:
        runner.close()


@pytest.mark.parametrize("word", ["auto", "xpu"])
def test_torch_says_how_many_ranks_other_devices_take(monkeypatch, word):
    monkeypatch.setattr(gpus, "visible_count", lambda: 0)
    assert flags.count_ranks(word) == 5
