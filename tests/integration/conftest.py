import os
import sysconfig

import pytest

from tests.support.mpi import MPI_SETTINGS


@pytest.fixture(autouse=True)
def activated(monkeypatch):
    """The launchers are called by name, as in an activated environment."""
    monkeypatch.setenv("PATH", f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name, value in MPI_SETTINGS.items():
        monkeypatch.setenv(name, value)
