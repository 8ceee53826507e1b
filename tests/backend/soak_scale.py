"""Hundreds of ranks. They take minutes and every core, so pytest runs this file only when it is named:

chrt --idle 0 pytest -s tests/backend/soak_scale.py
"""

import psutil
import pytest

from tests.backend.ranks import sum_of_ranks
from tests.backend.test_scale import behind_one_port, sockets, sums_in_new_groups

pytestmark = pytest.mark.timeout(1800)


def test_two_hosts_of_32_ranks_all_reduce_through_one_port(make_ranks, make_hosts):
    ranks = behind_one_port(make_ranks, make_hosts(2), 32).join()
    assert ranks.run(sum_of_ranks) == ranks.run(sum_of_ranks, 300_000) == [sum(range(64))] * 64
    assert "via TCP through the relay" in ranks[0].output


@pytest.mark.parametrize(("size", "hosts"), [(72, 9), (256, 1), (256, 8)])
def test_a_rank_in_8_groups_holds_at_most_100_sockets(make_ranks, make_hosts, size, hosts):
    ranks = make_ranks([host for host in make_hosts(hosts) for _ in range(size // hosts)]).join()
    total = sum(range(size))
    assert ranks.run(sum_of_ranks, 100_000) == [total] * size
    for _ in range(7):
        assert ranks.run(sums_in_new_groups, 1, 100_000) == [{total}] * size
    most, descriptors = max(map(sockets, ranks)), max(psutil.Process(rank.pid).num_fds() for rank in ranks)
    print(f"{size} ranks on {hosts} hosts: at most {most} sockets, and {descriptors} descriptors in all")
    assert most <= 100
