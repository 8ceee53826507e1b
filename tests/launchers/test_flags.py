import argparse
import os

import pytest

from rankup.errors import UsageError
from rankup.job.spec import JobSpec
from rankup.launchers import flags


def parser():
    made = argparse.ArgumentParser()
    flags.add_spec_options(made)
    flags.add_passing_options(made)
    return made


def spec(line):
    return flags.read_spec(parser().parse_args(line.split()))


def test_every_flag_of_the_installed_torchrun_is_accepted_and_passed_on():
    from torch.distributed.run import get_args_parser

    theirs = get_args_parser()
    about_torchrun_itself = {"-h", "--help", "--print-completion", "--print_completion"}
    for action in theirs._actions:
        for flag in set(action.option_strings) - about_torchrun_itself:
            words = [flag] if action.nargs == 0 else [flag, next(iter(action.choices or "1"))]
            passed = flags.torchrun_arguments(parser().parse_args(words))
            assert theirs.parse_args([*passed, "a.py"]) == theirs.parse_args([*words, "a.py"])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", JobSpec()),
        ("--nproc_per_node 4 --master_port 1234", JobSpec(nproc=4, master_port=1234)),
        (
            "--nnodes 2 --node-rank 1 --master-addr a",
            JobSpec(2, node_rank=1, master_addr="a", master_port=29500),
        ),
        ("--nnodes 2 --rdzv-endpoint [::1]:9", JobSpec(2, master_addr="::1", master_port=9)),
        ("--standalone --master-port 5", JobSpec()),
        (
            "--nnodes 1:3 --rdzv-backend c10d --rdzv-endpoint a --rdzv-id j "
            "--rdzv-conf join_timeout=9,is_host=0",
            JobSpec(
                1, 2, None, master_addr="a", master_port=29400, is_host=False, job_id="j", join_timeout=9
            ),
        ),
    ],
)
def test_layouts(line, expected):
    assert spec(line) == expected


def test_a_flag_beats_its_variable(monkeypatch):
    monkeypatch.setenv("PET_NNODES", "4")
    monkeypatch.setenv("PET_NODE_RANK", "3")
    assert (spec("--node-rank 0").nnodes, spec("--node-rank 0").node_rank) == (4, 0)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--nnodes two", "--nnodes must be a whole number"),
        ("--nnodes 3:2", "MIN:MAX"),
        ("--nnodes 2 --node-rank 2", "from 0 to 1"),
        ("--nproc-per-node 0", "--nproc-per-node"),
        ("--master-port 70000", "port"),
        ("--rdzv-endpoint a:b", "HOST:PORT"),
    ],
)
def test_a_wrong_flag_is_named(line, message):
    with pytest.raises(UsageError, match=message):
        spec(line)


def test_cpus_are_counted_as_the_installed_torchrun_counts_them():
    from torch.distributed.run import determine_local_world_size

    every = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(every)])
    try:
        assert spec("--nproc-per-node cpu").nproc == determine_local_world_size("cpu")
    finally:
        os.sched_setaffinity(0, every)
