"""Every collective against a plain reference, for 1 to 5 ranks, on each transport."""

import contextlib
import hashlib

import pytest
import torch
import torch.distributed as dist

from tests.backend import reference
from tests.backend.ranks import Ranks
from tests.support.hosts import Network, why_no_namespaces
from tests.support.needs import need

# Which test host each rank is on. The hosts' ranks interleave, and their numbers differ.
MIXED = [0, 1, 0, 1, 1]


@pytest.fixture(scope="module", params=["shm", "tcp", "mixed", "mixed in Python"])
def world(request, tmp_path_factory):
    """Five ranks, and the name of their transport."""
    folder = tmp_path_factory.mktemp("ranks")
    with contextlib.ExitStack() as stack:
        hosts = [None] * 5
        if request.param.startswith("mixed"):
            need(not why_no_namespaces(), why_no_namespaces())
            network = stack.enter_context(contextlib.closing(Network(2, folder)))
            hosts = [network.hosts[index] for index in MIXED]
        env = {"RANKUP_TRANSPORT": "tcp" if request.param == "tcp" else "auto"}
        if request.param.endswith("Python"):
            env["RANKUP_CORE"] = "off"
        yield stack.enter_context(contextlib.closing(Ranks(hosts, folder, env))).join(), request.param


@pytest.mark.parametrize("collective", reference.COLLECTIVES, ids=lambda function: function.__name__)
def test_matches_the_reference(world, collective):
    ranks, seed = world
    for size in range(1, 6):
        assert all(ranks.run(reference.check, collective, size, seed)[:size])


def digests_of_rounded_sums(size):
    group = reference.first_ranks(size)
    if dist.get_rank() >= size:
        return None
    digest = hashlib.sha256()
    for dtype in (torch.float32, torch.bfloat16):
        for count in (1000, 700_001):
            tensor = torch.randn(count, generator=torch.Generator().manual_seed(dist.get_rank())).to(dtype)
            dist.all_reduce(tensor, group=group)
            digest.update(tensor.view(torch.uint8).numpy())
    # Which zero is the greater depends on the order of the operands.
    zeros = torch.zeros(100_003) * (-1) ** dist.get_rank()
    dist.all_reduce(zeros, dist.ReduceOp.MAX, group)
    digest.update(zeros.numpy())
    return digest.hexdigest()


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_results_are_bit_identical_across_ranks_and_repeats(world, size):
    ranks, _ = world
    digests = {digest for _ in range(3) for digest in ranks.run(digests_of_rounded_sums, size)[:size]}
    assert len(digests) == 1


def sparse_sum():
    def gradient(rank):
        generator = torch.Generator().manual_seed(rank)
        rows = torch.randint(5000, (1, rank * 700), generator=generator)  # Some twice, and none on rank 0.
        values = torch.randint(9, (rank * 700, 8), generator=generator).float()
        return torch.sparse_coo_tensor(rows, values, (5000, 8), check_invariants=True)

    tensor = gradient(dist.get_rank())
    dist.all_reduce(tensor)
    return tensor.is_sparse and torch.equal(tensor.to_dense(), sum(gradient(r).to_dense() for r in range(5)))


def test_sparse_all_reduce(world):
    assert world[0].run(sparse_sum) == [True] * 5
