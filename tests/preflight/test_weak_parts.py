"""Node 0's side of the measurements, on speeds that a function gives."""

import itertools
import random
from dataclasses import replace

import pytest

from rankup.host.gpu_health import GpuHealth
from rankup.host.hardware import Hardware
from rankup.host.health import MachineHealth
from rankup.preflight import comparison, parts, weak_parts
from rankup.preflight.static_checks import StaticChecks
from rankup.preflight.timing import Timings
from tests.preflight.model import inventory, with_survey


class Measured:
    """`share(part, self)` is a share of the usual speed. `paused` tells the two measurements apart."""

    def __init__(self, job, share, models=None, on_gpus=True):
        self.rounds, self.paused, self._share = 0, False, share
        models = models or ["A40" if on_gpus else ""] * job.world_size
        tallies = comparison.compare(parts.of_job(job, models), self._time, self._pause)
        self.result = weak_parts.find(job, Timings(tallies), StaticChecks())
        self.named = [(each.cause, *each.hosts) for each in self.result.warnings]

    def _time(self, together, number):
        self.rounds += 1
        ranks = [end.rank for part in together for end in part.ends]
        assert len(ranks) == len(set(ranks))
        return [100 * self._share(part, self) for part in together]

    def _pause(self):
        self.paused = True


def hosts_of(part):
    return {end.host.index for end in part.ends}


def half(holds):
    return lambda part, _: 0.5 if holds(part) else 1.0


@pytest.mark.parametrize("count", [*range(1, 20), 64, 1001])
def test_pairs_change_from_round_to_round_and_cover_small_jobs_and_all_neighbours(count):
    rounds = parts.pairings(count)
    pairs = [pair for each in rounds for pair in each]
    assert len(rounds) <= 7
    assert len(pairs) == len(set(pairs))
    assert all(len({*itertools.chain(*each)}) == 2 * len(each) for each in rounds)
    wanted = itertools.combinations(range(count), 2) if count <= 8 else itertools.pairwise(range(count))
    assert set(wanted) <= set(pairs)
    assert min(sum(host in pair for pair in pairs) for host in range(count)) >= min(count - 1, 4)


def test_a_larger_job_takes_no_more_rounds():
    slow_node = half(lambda part: part.spans_hosts and 5 in hosts_of(part))
    small, large = (Measured(inventory(hosts, 1), slow_node) for hosts in (8, 1024))
    assert small.named == large.named == [("slow-node", "node5")]
    assert large.rounds <= small.rounds * 1.2
    assert (len(large.result.speeds), large.result.speeds[0].slow) == (2048, True)


@pytest.mark.parametrize("hosts", [3, 4, 5, 8, 40])
def test_a_slow_node_is_told_from_a_slow_link(hosts):
    job = inventory(hosts, 1)
    node = Measured(job, half(lambda part: part.spans_hosts and 1 in hosts_of(part)), on_gpus=False)
    assert node.named == [("slow-node", "node1")]
    assert node.result.warnings[0].summary.startswith(
        "node1 moves data at 50 GB/s, 50% of its peers' 100 GB/s"
    )
    link = Measured(job, half(lambda part: hosts_of(part) == {1, 2}), on_gpus=False)
    assert link.named == [("slow-link", "node1", "node2")]
    assert link.result.warnings[0].pairs == (("node1", "node2"),)


def test_a_gpu_and_a_gpus_rail_are_named_with_their_rank():
    def is_weak(part):
        ranks = {end.rank for end in part.ends}
        return (part.kind == "gpu" and 6 in ranks) or (part.spans_hosts and 11 in ranks)

    gpu, rail = Measured(inventory(4, 4), half(is_weak)).result.warnings
    assert (gpu.cause, gpu.ranks, rail.cause, rail.ranks) == ("gpu-degraded", (6,), "slow-node", (11,))
    assert gpu.summary == "GPU 2 of node1 multiplies matrices at 50 GFLOP/s, 50% of its peers' 100 GFLOP/s."
    assert rail.summary.startswith("From GPU 3, node2 moves data")


def test_a_gpu_that_is_slow_with_its_hosts_others_is_named_and_an_uneven_mesh_is_not():
    def link_of(*ranks):
        return half(lambda part: part.kind == "link" and set(ranks) <= {end.rank for end in part.ends})

    assert [each.ranks for each in Measured(inventory(1, 4), link_of(2)).result.warnings] == [(2,)]
    assert Measured(inventory(1, 4), link_of(2, 3)).named == []
    single = half(lambda part: part.kind == "link" and part.ends[0].rank // 2 != part.ends[1].rank // 2)
    assert Measured(inventory(1, 4, link="NVL"), single).named == []


def test_a_starved_host_is_named_once():
    assert Measured(inventory(4, 4), half(lambda part: 2 in hosts_of(part))).named == [("slow-node", "node2")]


def test_a_gpu_that_another_process_uses_is_not_called_degraded():
    job = inventory(1, 4)
    busy = replace(job.members[0], health=MachineHealth(gpus=(GpuHealth(1, "GPU-1", processes=1),)))
    slow = half(lambda part: part.kind == "gpu" and part.ends[0].rank == 1)
    (warning,) = Measured(replace(job, members=(busy,)), slow).result.warnings
    assert (warning.cause, warning.summary.endswith("Another process is using it.")) == ("slow-node", True)


def test_other_hardware_is_no_fault():
    job = with_survey(inventory(4, 1), 3, models=Hardware(cpu="older", cards=("slower",)))
    measured = Measured(job, half(lambda part: 3 in hosts_of(part)), models=["A40", "A40", "A40", "T4"])
    assert measured.named == []
    assert "1 without a peer" in measured.result.checks[1].detail


def test_two_racks_are_no_fault():
    across = half(lambda part: len({host // 4 for host in hosts_of(part)}) == 2)
    assert Measured(inventory(8, 1), across).named == []


def test_what_is_slow_in_only_one_measurement_is_not_named():
    measured = Measured(
        inventory(4, 1), lambda part, run: 0.1 if 1 in hosts_of(part) and not run.paused else 1
    )
    assert (measured.paused, measured.named) == (True, [])
    assert {check.outcome for check in measured.result.checks} == {"ok"}


@pytest.mark.parametrize(
    ("error", "named"), [("uncorrectable ECC error encountered", 1), ("out of memory", 0)]
)
def test_only_a_hardware_fault_during_the_timing_fails_the_check(error, named):
    timings = Timings(problem=f"on node1, rank 4 has ended: RuntimeError: CUDA error: {error}", failed_on=1)
    weak = weak_parts.find(inventory(2), timings, StaticChecks())
    assert [(each.cause, each.hosts) for each in weak.failures] == [("gpu-fault", ("node1",))] * named
    assert (weak.checks[0].outcome, weak.warnings) == ("not checked", [])


def test_noise_names_nothing_and_hides_little():
    """Each sample finds its core free, or shared with one or two others."""
    found = 0
    for seed in range(200):
        chance = random.Random(seed)

        def noise(*_, chance=chance):
            return chance.uniform(0.9, 1) / chance.choices([1, 2, 3], [0.75, 0.2, 0.05])[0]

        job = inventory(4 + seed % 5, 1)
        assert Measured(job, noise, on_gpus=False).named == []
        slow = half(lambda part: part.kind == "cpu" and 1 in hosts_of(part))
        named = Measured(job, lambda *each, slow=slow: slow(*each) * noise(), on_gpus=False).named
        assert named in ([], [("slow-node", "node1")])
        found += len(named)
    assert found >= 190
