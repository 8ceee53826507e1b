"""Runs one test of PyTorch's own suite for process groups inside a rank that is already up.

The suite's runner would start three interpreters for each test. This does what it does in each of them.
"""

import functools
import os
import unittest
from datetime import timedelta

import torch.distributed as dist

from tests.support.processes import PATIENCE

WORLD_SIZE = 3


@functools.cache
def suite():
    os.environ.update(BACKEND="rankup", WORLD_SIZE=str(WORLD_SIZE))
    from torch.testing._internal.common_distributed import DistTestCases

    for feature in ("plugin", "ddp", "subgroup"):
        DistTestCases.backend_feature[feature].add("rankup")
    from torch.testing._internal.distributed import distributed_test

    # The suite's barrier polls files, and its 10 s are too few on a busy machine.
    sync = distributed_test.Barrier.sync
    distributed_test.Barrier.sync = lambda wait_for=None, timeout=None: sync(wait_for, PATIENCE)

    class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        pass

    return distributed_test, Suite


def run(name, rank, folder):
    """Return "passed", "skipped", or "absent" if this release of torch has no such test."""
    module, tests = suite()
    if not hasattr(tests, name):
        return "absent"
    os.environ["TEMP_DIR"] = str(folder)
    module.Barrier.barrier_id = 0
    test = tests(name)
    test.rank, test.file_name = rank, str(folder / "store")
    dist.init_process_group("rankup", test.init_method, timedelta(seconds=PATIENCE), WORLD_SIZE, rank)
    verdict = "passed"
    try:
        getattr(test, name)()
    except (unittest.SkipTest, SystemExit):
        verdict = "skipped"
    test._barrier()
    dist.destroy_process_group()
    return verdict
