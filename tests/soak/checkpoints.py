"""The ways in which a job saves. Every number in a checkpoint is its step, which shows if it is whole."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import torch

from tests.soak import files
from tests.soak.plan import COLLECTIVE

_SHARDS = 4


def target_of(plan, rank):
    return "checkpoint" if plan.method in COLLECTIVE else f"checkpoint{rank}"


class Writer:
    """Its functions are not named for saving, so that rankup must go by the files."""

    def __init__(self, plan, who, group):
        self._plan, self._who, self._group = plan, who, group
        # Waits for what is being written in the background.
        self.wait = lambda: None

    def write(self, step):
        self.wait()
        plan, rank = self._plan, self._who["rank"]
        facts = {**self._who, "target": target_of(plan, rank), "step": step}
        state, how = torch.full((files.SIZE // 4,), step, dtype=torch.int32), (plan.save_seconds, plan.atomic)
        if plan.method == "torch.save":
            files.write_file(lambda file: torch.save(state, file), *how, facts)
        elif plan.method == "plain":
            files.write_file(lambda file: file.write(state.numpy().tobytes()), *how, facts)
        elif plan.method == "safetensors":
            save_pretrained(state, plan.save_seconds, facts)
        elif plan.method in COLLECTIVE:
            self._write_together({str(rank): state}, facts)
        else:
            torch.save(state, local := f"local-{facts['host']}-{rank}")
            copy = [sys.executable, "-I", "-S", files.__file__, local, json.dumps([*how, facts])]
            self.wait = subprocess.Popen(copy).wait
            if plan.method == "child":
                self.wait()

    def _write_together(self, state, facts):
        import torch.distributed.checkpoint as dcp

        def open_slowly(path, _):
            if Path(path).suffix == ".distcp":
                files.record("begin", **facts)
            return files.SlowFile(path, self._plan.save_seconds)

        writer = dcp.FileSystemWriter(facts["target"], overwrite=True)
        writer.fs.create_stream = open_slowly
        if self._plan.method == "distributed":
            dcp.save(state, storage_writer=writer, process_group=self._group)
            files.record("end", **facts)
        else:
            saving = dcp.async_save(state, storage_writer=writer, process_group=self._group)
            saving.add_done_callback(lambda done: done.exception() or files.record("end", **facts))
            self.wait = saving.result


def save_pretrained(state, seconds, facts):
    """Shards, with work between them. No file is open for long, so only this name shows the save."""
    from safetensors.torch import save_file

    files.record("begin", **facts)
    Path(facts["target"]).mkdir(exist_ok=True)
    for number, shard in enumerate(state.chunk(_SHARDS)):
        save_file({"state": shard}, f"{facts['target']}/{number}.safetensors")
        time.sleep(seconds / _SHARDS)
    files.record("end", **facts)


def step_in(plan, path):
    """None if there is no checkpoint, or `torn`."""
    if not path.exists():
        return None
    # Each library has errors of its own for a file that is cut short, and one is no Exception.
    with contextlib.suppress(BaseException):
        state = _read(plan, path)
        if len(state) == files.SIZE // 4 * (plan.size if plan.method in COLLECTIVE else 1):
            (step,) = state.unique().tolist()
            return step
    return "torn"


def _read(plan, path):
    if plan.method == "plain":
        return torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.int32)
    if plan.method == "safetensors":
        from safetensors.torch import load_file

        return torch.cat([load_file(each)["state"] for each in path.glob("*.safetensors")])
    if plan.method in COLLECTIVE:
        import torch.distributed.checkpoint as dcp

        state = {str(rank): torch.empty(files.SIZE // 4, dtype=torch.int32) for rank in range(plan.size)}
        dcp.load(state, checkpoint_id=path, no_dist=True)
        return torch.cat(list(state.values()))
    return torch.load(path)
