"""PyTorch's own suite for process groups. torch_suite.txt lists its tests that apply to a plug-in on CPUs."""

from pathlib import Path

import pytest

from tests.backend import torch_suite
from tests.backend.ranks import Ranks

NAMES = Path(__file__).with_name("torch_suite.txt").read_text().split()


@pytest.fixture(scope="module")
def pool():
    """Holds the ranks from one passing test to the next."""
    kept = []
    yield kept
    for ranks in kept:
        ranks.close()


@pytest.mark.parametrize("name", NAMES)
def test_passes(name, pool, tmp_path):
    for folder in ("barrier", "test_dir", "init_dir"):
        (tmp_path / folder).mkdir()
    ranks = pool.pop() if pool else Ranks([None] * torch_suite.WORLD_SIZE, tmp_path)
    for index, rank in enumerate(ranks):
        rank.begin(torch_suite.run, name, index, tmp_path)
    try:
        verdicts = set(ranks.results())
    except BaseException:
        ranks.close()
        raise
    pool.append(ranks)
    if verdicts == {"absent"}:
        pytest.skip("this release of torch does not have it")
    assert verdicts == {"passed"}
