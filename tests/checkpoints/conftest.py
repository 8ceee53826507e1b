import pytest

from tests.checkpoints.support import Jobs


@pytest.fixture
def jobs(runs, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return Jobs(runs)
