"""Seeded jobs, of any shape and with any outcomes of their trials."""

import os
import random

import pytest

from rankup.preflight.backend_check import SEARCH_TIME
from rankup.preflight.search import LASTING
from tests.preflight.model import FAILS, HANGS, POLL, STATUS_12, Failure, Job, dead_cards, inventory, needs

SEEDS = range(int(os.environ.get("SEEDS", 150)))
CAUSES = ("ib-link-error", "ib-config", "net-plugin", "shm-exhausted", "p2p-unsupported", "fabric-manager")
FAILURES = (HANGS, FAILS, Failure(stage="init"), *(Failure("error", cause) for cause in CAUSES))


def machines(chance, **fixed):
    shape = {
        "hosts": chance.choice([1, 2, 2, 3, 4, 5, 8, 17]),
        "gpus": chance.choice([2, 4, 8]),
        "link": chance.choice(["PIX", "NVL"]),
        "nccl": chance.choice(["2.21.5", "2.27.7", "2.32.3"]),
        "cards": chance.choice([0, 1, 2, 8]),
        "env": chance.choice([{}, {"NCCL_ALGO": "Ring"}, {"NCCL_IB_GID_INDEX": "1"}]),
    }
    return inventory(**shape | fixed)


def passing_fault(chance, hosts):
    """It is there from the start, for some trials or for a time, on one node or on all."""
    failure, node = chance.choice(FAILURES), chance.choice([None, chance.randrange(hosts)])
    trials, seconds = chance.randint(1, 12), chance.uniform(1, 100)
    lasts = chance.choice([lambda run: run.number < trials, lambda run: run.began < seconds])
    return lambda run: failure if lasts(run) and (node is None or node in run.env) else None


def is_untouched(job):
    return not any(job.changes) and not job.decision.replaces


@pytest.mark.parametrize("seed", SEEDS[::10])
def test_no_fault_that_passes_by_itself_leads_to_a_repair(seed):
    for chance in map(random.Random, range(seed, seed + 10)):
        hosts = machines(chance)
        job = Job(hosts, passing_fault(chance, len(hosts.members))).check()
        assert is_untouched(job), job.report


@pytest.mark.parametrize("seed", SEEDS[::10])
def test_a_link_that_flaps_is_not_given_up_although_tcp_passes_meanwhile(seed):
    for chance in map(random.Random, range(seed, seed + 10)):
        count, seconds = chance.choice([2, 3, 8]), chance.uniform(1, LASTING)
        down = dead_cards([(chance.randrange(count), "mlx5_0")])
        hosts = machines(chance, hosts=count, cards=chance.choice([1, 2, 8]))
        job = Job(hosts, lambda run, down=down, seconds=seconds: run.began < seconds and down(run)).check()
        assert is_untouched(job), job.report


@pytest.mark.parametrize("seed", SEEDS[::10])
def test_one_error_at_any_point_does_not_make_the_repair_of_a_lasting_fault_dearer(seed):
    for chance in map(random.Random, range(seed, seed + 10)):
        count, strike = chance.choice([2, 3, 8]), chance.randrange(12)
        hosts = machines(chance, hosts=count, cards=2, env={"NCCL_IB_GID_INDEX": "1"})
        lasting = chance.choice(
            [
                needs("NCCL_IB_GID_INDEX", STATUS_12),
                needs(
                    "NCCL_CUMEM_HOST_ENABLE"
                    if hosts.members[0].nccl_release > (2, 23)
                    else "NCCL_SHM_DISABLE"
                ),
                dead_cards([(chance.randrange(count), "mlx5_1")]),
            ]
        )
        calm = Job(hosts, lasting).check()
        struck = Job(
            hosts, lambda run, n=strike, lasting=lasting: STATUS_12 if run.number == n else lasting(run)
        )
        struck.check()
        assert calm.report.status == "repaired"
        assert not struck.decision.replaces
        assert set().union(*struck.changes) <= set().union(*calm.changes), (strike, struck.report)


@pytest.mark.parametrize("seed", SEEDS[::10])
def test_no_search_outlasts_its_deadline_and_every_repair_is_earned(seed):
    for chance in map(random.Random, range(seed, seed + 10)):
        hosts = machines(chance, hosts=chance.choice([1, 2, 4, 9, 128]))
        odds = chance.choice([0.3, 0.7, 0.95, 1])

        def fault(run, chance=chance, odds=odds):
            return chance.choice(FAILURES) if chance.random() < odds else None

        job = Job(hosts, fault, seconds=chance.choice([2, 20, 200])).check()
        assert job.searched_for <= SEARCH_TIME + POLL
        if not is_untouched(job):
            whole = [run for run in job.runs if len(run.env) == len(hosts.members) and not run.alone]
            first_pass = next(place for place, run in enumerate(whole) if not run.failure)
            unchanged = [
                run for run in whole[first_pass:] if run.backend == "nccl" and not any(run.env.values())
            ]
            assert unchanged
            assert all(run.failure for run in unchanged)
