"""Flight Recorder dumps, and errors as the installed PyTorch really prints them."""

import io
import json
import os
import pickle
import sys

import pytest

from rankup.errors import UsageError
from rankup.ingest import dumps
from rankup.postmortem import explain, explain_text
from tests.support.needs import needs_gloo_recorder
from tests.support.processes import free_port

JOB = """
import datetime, pathlib, sys, traceback, torch, torch.distributed as dist
from torch._C import _distributed_c10d as c10d

def record(name, call):
    try:
        call()
    except Exception:
        pathlib.Path(f"{name}.{rank}.txt").write_text(traceback.format_exc())

rank, port = int(sys.argv[1]), int(sys.argv[2])
store = dist.TCPStore("127.0.0.1", port, 2, rank == 0)
dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
dist.all_reduce(torch.ones(4))
if rank == 0:
    brief = datetime.timedelta(seconds=0.2)
    options = dist.AllreduceOptions()
    options.timeout = brief
    record("collective-timeout", lambda: dist.group.WORLD.allreduce([torch.ones(4)], options).wait())
    record("port-in-use", lambda: dist.TCPStore("127.0.0.1", port, 1, True, use_libuv=False))
    record("rank-missing", lambda: store.wait(["never"], brief))
    record("launch-config", lambda: next(dist.rendezvous("env://")))
    store.set("timed out", "")
else:
    store.wait(["timed out"])
    record("peer-exited", lambda: dist.recv(torch.ones(1), 0))
pathlib.Path(f"json/trace_{rank}.json").write_bytes(c10d._dump_fr_trace_json())
pathlib.Path(f"pickle/trace_{rank}").write_bytes(c10d._dump_fr_trace())
"""


@needs_gloo_recorder
def test_what_pytorch_really_writes(start, tmp_path):
    for form in ("json", "pickle"):
        (tmp_path / form).mkdir()
    port = free_port()
    env = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_FR_BUFFER_SIZE": "100"}
    ranks = [start(sys.executable, "-c", JOB, rank, port, env=env) for rank in (0, 1)]
    for rank in ranks:
        rank.wait()
    errors = {path.name.split(".")[0]: path.read_text() for path in tmp_path.glob("*.txt")}
    assert len(errors) == 5, ranks[0].output
    assert {cause: explain_text({"job.log": text}).cause for cause, text in errors.items()} == {
        c: c for c in errors
    }
    for form in ("json", "pickle"):
        (finding,) = explain(tmp_path / form).findings
        assert (finding.cause, finding.ranks) == ("rank-stalled", (1,))


def dump(*operations, unfinished=0):
    entries = [
        {
            "process_group": ("0", "default_pg"),
            "collective_seq_id": number,
            "profiling_name": f"nccl:{operation}",
            "input_sizes": [[4]],
            "input_dtypes": ["Float"],
            "time_created_ns": 2**60,
            "duration_ms": 0.5,
            "retired": number <= len(operations) - unfinished,
        }
        for number, operation in enumerate(operations, 1)
    ]
    return {"version": "2.4", "pg_config": {"0": {"ranks": "[0, 1, 2]"}}, "entries": entries}


def explain_dumps(directory, *dumped):
    for rank, each in enumerate(dumped):
        data = json.dumps(each).encode() if rank == 0 else pickle.dumps(each, protocol=2 * rank)
        (directory / f"nccl_trace_rank_{rank}").write_bytes(data)
    return explain(directory)


def test_the_rank_that_called_something_else_is_named(tmp_path):
    usual = dump("broadcast", "all_reduce", unfinished=1)
    (finding,) = explain_dumps(tmp_path, usual, dump("broadcast", "all_gather", unfinished=1), usual).findings
    assert (finding.cause, finding.ranks) == ("collective-mismatch", (1,))
    assert finding.evidence[0].text == "rank 1 has not finished #2, all_gather of 4 float"


def test_the_rank_that_never_came_is_named(tmp_path):
    waiting = dump("broadcast", "all_reduce", unfinished=1)
    (finding,) = explain_dumps(tmp_path, waiting, waiting, dump("broadcast")).findings
    assert (finding.cause, finding.ranks) == ("rank-stalled", (2,))


def test_ranks_in_step_are_healthy_but_one_dump_is_too_little(tmp_path):
    assert explain_dumps(tmp_path, dump("all_reduce", unfinished=1)).cause == "insufficient-evidence"
    assert explain_dumps(tmp_path, *[dump("all_reduce")] * 3).cause == "healthy"


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_data_loads_as_pickle_would_load_it(protocol):
    data = {
        "entries": [None, True, -7, 300, 70_000, -(2**40), 0.25, "é" * 300, {"a": []}],
        "shared": [[1]] * 2,
    }
    assert dumps.load(pickle.dumps(data, protocol)) == data


def test_a_pickle_cannot_run_anything(tmp_path):
    class MakesADirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(UsageError, match="more than plain data"):
        explain(io.BytesIO(pickle.dumps({"entries": [MakesADirectory()]})))
    assert not (tmp_path / "made").exists()


def test_a_pickle_that_repeats_itself_or_is_cut_short_is_refused():
    doubled = [0]
    for _ in range(60):
        doubled = [doubled, doubled]
    with pytest.raises(UsageError, match="nests or repeats"):
        dumps.load(pickle.dumps({"entries": doubled}))
    with pytest.raises(UsageError, match="cut short"):
        dumps.load(pickle.dumps(dump("all_reduce"))[:-20])
