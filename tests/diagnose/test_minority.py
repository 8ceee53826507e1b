"""The one rule for the minority, and the one comparison of hosts that rests on it."""

import pytest

from rankup.diagnose.hosts import compare_networks, compare_settings
from rankup.diagnose.minority import minority
from rankup.job.hosts import HostFacts


@pytest.mark.parametrize(
    ("values", "odd"),
    [("", set()), ("aaa", set()), ("aba", {1}), ("abca", {1, 2}), ("ab", set()), ("aabbc", set())],
)
def test_only_a_larger_side_puts_the_others_at_fault(values, odd):
    assert minority(dict(enumerate(values))) == odd


def test_a_tie_break_decides_only_between_equal_sides():
    def prefers_b(value):
        return (value == "b",)

    assert minority(dict(enumerate("ab")), prefers_b) == {0}
    assert minority(dict(enumerate("aab")), prefers_b) == {2}


@pytest.mark.parametrize(("known", "odd"), [(True, [{"c"}]), (False, [])])
def test_a_variable_counts_as_unset_only_where_every_setting_is_known(known, odd):
    settings = {"a": {"NCCL_ALGO": "Ring"}, "b": {"NCCL_ALGO": "Ring"}, "c": {"NCCL_SOCKET_IFNAME": "eth1"}}
    hosts = [HostFacts(name, settings=own, has_every_setting=known) for name, own in settings.items()]
    assert [each.at_fault for each in compare_settings(hosts)] == odd


def test_a_plugin_s_infiniband_is_on_the_side_of_nccl_s_own():
    hosts = [HostFacts("a", network="IB"), HostFacts("b", network="IBext"), HostFacts("c", network="Socket")]
    assert compare_networks(hosts[:2]) is None
    assert compare_networks(hosts).at_fault == {"c"}
