import os
from pathlib import Path

import pytest

from tests.support.needs import need
from tests.support.serving import ENVIRONMENT


@pytest.fixture
def jobs():
    return Path(__file__).with_name("jobs")


@pytest.fixture
def installed(monkeypatch):
    """vLLM and Ray are called by name, as in an activated environment."""
    need((ENVIRONMENT / ".done").exists(), "run `make test-serving`")
    monkeypatch.setenv("PATH", f"{ENVIRONMENT / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
