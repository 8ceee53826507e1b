"""Seeded programs over random groups: healthy ones are never ended, and a fault names just its rank."""

from collections import Counter
from random import Random

from rankup.diagnose.hangs import find_hang, find_mismatch
from rankup.job.hang import HangKind
from tests.diagnose.programs import SYMMETRIC, Job

PROGRAMS = 2000


def test_a_healthy_program_is_never_ended_wherever_its_ranks_are_delayed():
    seen = Counter()
    for seed in range(PROGRAMS):
        job = Job(Random(seed))
        job.run(steps=job.random.randint(1, 3 * sum(map(len, job.programs))))
        state = job.state()
        hang = find_hang(state)
        assert not (hang and hang.fatal), seed
        assert not find_mismatch(state), seed
        seen[hang and hang.kind] += 1
    assert seen[HangKind.ABSENT] > PROGRAMS / 10


def inject(job):
    """The fault's name, rank and cause. None if the draw does not suit the program."""
    rank = job.random.randrange(job.size)
    if not job.programs[rank]:
        return None
    at = job.random.randrange(len(job.programs[rank]))
    operation, fault = job.programs[rank][at], job.random.choice(["late", "exits", "gpu", "size"])
    if fault == "late":
        job.cpu_stops[rank] = at
        return fault, rank, "rank-stalled"
    if operation.name not in SYMMETRIC:
        return None
    # A batch does not show which peer it still lacks, so one that has done its part and exited looks alike.
    if fault == "exits" and not any(each.name == "batch" for program in job.programs for each in program):
        job.cpu_stops[rank], job.exited = at, {rank}
        return fault, rank, "collective-mismatch"
    if fault == "gpu" and job.backend != "gloo":
        job.gpu_stops[rank] = at
        return fault, rank, "rank-stalled"
    # Between two ranks there is no minority.
    if fault == "size" and operation.name != "all_to_all" and len(operation.needs) > 2:
        job.strays[rank] = operation
        return fault, rank, "collective-mismatch"
    return None


def test_one_injected_fault_names_just_its_rank():
    seen, seed = Counter(), 0
    while sum(seen.values()) < PROGRAMS:
        job = Job(Random(seed := seed + 1))
        if injected := inject(job):
            fault, rank, cause = injected
            job.run()
            hang = find_hang(job.state())
            assert (hang.finding.cause, hang.finding.ranks) == (cause, (rank,)), (seed, fault, hang)
            assert hang.fatal == (fault in ("exits", "size")), (seed, fault, hang)
            seen[fault] += 1
    assert min(seen[fault] for fault in ("late", "exits", "gpu", "size")) > PROGRAMS / 40
