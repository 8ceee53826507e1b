"""The value checks pass on right answers, from two backends, and count wrong ones."""

import contextlib

import pytest
import torch
import torch.distributed as dist

from rankup.bench.cases import Case
from rankup.bench.plan import COLLECTIVES, ELEMENT_BYTES, OPERATIONS, Plan
from tests.backend.ranks import Ranks

COUNT = 1000


@pytest.fixture(scope="module")
def five(tmp_path_factory):
    with contextlib.closing(Ranks([None] * 5, tmp_path_factory.mktemp("ranks"))) as ranks:
        yield ranks.join()


def wrong_after_call_and_after_damage(plan, backend=None):
    case = Case(plan, COUNT, torch.device("cpu"), backend and dist.new_group(backend=backend))
    case.fill(3)
    case.call()
    clean = case.count_wrong(3)
    case.output[-1, -2:] += 1
    return clean, case.count_wrong(3)


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_every_collective(five, collective):
    checked = [rank == 3 or collective not in ("reduce", "gather") for rank in range(5)]
    expected = [(0, 2 * each) for each in checked]
    assert five.run(wrong_after_call_and_after_damage, Plan(collective, root=3)) == expected


@pytest.mark.parametrize("collective", ["all_reduce", "alltoall", "scatter"])
def test_gloo_agrees(five, collective):
    assert five.run(wrong_after_call_and_after_damage, Plan(collective), "gloo") == [(0, 2)] * 5


@pytest.mark.parametrize("op", OPERATIONS)
def test_every_reduction_is_checkable_in_every_dtype(five, op):
    for dtype in ELEMENT_BYTES:
        assert five.run(wrong_after_call_and_after_damage, Plan(op=op, dtype=dtype)) == [(0, 2)] * 5, dtype
