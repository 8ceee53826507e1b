"""`record_hangs.py BACKEND FILE SCENARIO...`: what three ranks say of themselves in each hang of hangs.py.

tests/diagnose/record.py runs this.
"""

import gzip
import json
import multiprocessing
import os
import re
import socket
import sys
import threading
import time
from pathlib import Path

import hangs
import torch._dynamo  # noqa: F401  DDP imports it, and the ranks are forked from here.

from rankup.inprocess.progress import Progress

RANKS = 3
# Longer than torch's watchdogs take to see that a collective has finished.
STILL_FOR = 4


def play(rank, port, backend, scenario, requests, answers):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
    progress = Progress(threading.get_ident())

    def answer():
        while True:
            answers.put(getattr(progress, requests.get())())

    scenarios = hangs.join(backend)
    threading.Thread(target=answer, daemon=True).start()
    scenarios.run(scenario)
    threading.Event().wait()


def set_gpu(state):
    with Path(os.environ["SIMULATED_MACHINE"], "states").open("r+b") as file:
        file.seek(1)
        file.write(state)


def is_setting_up(snapshot):
    return "dumps" not in snapshot or any(
        frame["function"].startswith("warm_up") for frame in snapshot["frames"]
    )


def record(backend, name):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    Path("both_receive").touch()
    fork, stops = multiprocessing.get_context("fork"), {"gpu_stops": b"\2", "gpu_stops_before": b"\1"}
    scenario = "steady" if name in stops else name
    lines = [(fork.Queue(), fork.Queue()) for _ in range(RANKS)]
    ranks = [fork.Process(target=play, args=(n, port, backend, scenario, *lines[n])) for n in range(RANKS)]

    def ask(kind):
        for requests, _ in lines:
            requests.put(kind)
        return [answers.get(timeout=120) for _, answers in lines]

    def counters():
        return [(each["statuses"], each["numbers"], each["position"]) for each in ask("heartbeat")]

    try:
        for rank in ranks:
            rank.start()
        if name in stops:
            while not all(
                done > 8 for statuses, *_ in counters() for _, done in statuses.values() or [(0, 0)]
            ):
                time.sleep(0.2)
            set_gpu(stops[name])
        before = None
        while (now := counters()) != before or any(map(is_setting_up, ask("snapshot"))):
            before = now
            time.sleep(STILL_FOR)
        print("recorded", name, flush=True)
        return ask("snapshot")
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()
        if name in stops:
            set_gpu(b"\0")


def without_this_machine(snapshots):
    for snapshot in snapshots:
        for key in ("thread", "position", "numbers", "time_ns"):
            del snapshot[key]
        entries = [entry for dump in snapshot["dumps"] for entry in dump["entries"]]
        for order, entry in enumerate(sorted(entries, key=lambda entry: entry["time_created_ns"]), 1):
            entry["time_created_ns"] = order
            del entry["thread_id"]
    text = re.sub(r'"/[^"]*packages/torch/', '"/env/site-packages/torch/', json.dumps(snapshots))
    text = re.sub(r'"/[^"]*/lib/python3\.\d+/', '"/env/lib/python3.11/', text)
    return json.loads(re.sub(r'"/(?!env/)[^"]*/', '"/job/', text))


if __name__ == "__main__":
    backend, path, *names = sys.argv[1:]
    recorded = json.loads(gzip.decompress(Path(path).read_bytes())) if os.path.exists(path) else {}
    recorded |= {name: without_this_machine(record(backend, name)) for name in names}
    Path(path).write_bytes(gzip.compress(json.dumps(recorded).encode(), mtime=0))
