"""The faults of these jobs, from FAULTS: words of the form KIND:RANK:STEP:PLACE. Each strikes once.

kill     the rank dies of SIGKILL            term     it gets SIGTERM
hang     it sleeps for good                  preempt  every process of its node's job gets SIGTERM
raise    it raises an exception              pause    it waits while the file `pause` is there
"""

import hashlib
import os
import signal
import time
from pathlib import Path

import psutil
import torch

RANK = int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0)


def strike(step, place):
    for fault in os.environ.get("FAULTS", "").split():
        kind, _, where = fault.partition(":")
        if where == f"{RANK}:{step}:{place}" and not Path(f"struck-{fault}").exists():
            Path(f"struck-{fault}").touch()
            print(f"fault {fault} at {time.time()}", flush=True)
            _KINDS[kind]()


def before_each_write(name_it):
    """`name_it` gives the step for the path of a torch.save. The place is the file's name."""
    save = torch.save

    def strike_and_save(state, path, *args, **kwargs):
        if isinstance(path, (str, Path)):
            strike(name_it(str(path)), os.path.basename(path))
        save(state, path, *args, **kwargs)

    torch.save = strike_and_save


def digest(model):
    tensors = (getattr(each, "full_tensor", each.detach)() for each in model.state_dict().values())
    return hashlib.sha256(b"".join(each.cpu().numpy().tobytes() for each in tensors)).hexdigest()[:16]


def _preempt():
    """As Slurm does."""
    rankup = next(each for each in psutil.Process().parents() if "--report=" in " ".join(each.cmdline()))
    for process in [rankup, *rankup.children(recursive=True)]:
        process.terminate()


def _raise():
    raise ValueError("bad sample")


def _pause():
    while Path("pause").exists():
        time.sleep(0.02)


_KINDS = {
    "kill": lambda: signal.raise_signal(signal.SIGKILL),
    "term": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "hang": lambda: time.sleep(3600),
    "preempt": _preempt,
    "raise": _raise,
    "pause": _pause,
}
