"""The job's journal, and a slow disk. As a program, it is the child that copies a checkpoint."""

import io
import json
import os
import sys
import time

JOURNAL = "journal.log"
SIZE, _CHUNK = 1 << 20, 1 << 15


def record(event, directory=".", **facts):
    with open(os.path.join(directory, JOURNAL), "a") as journal:
        journal.write(json.dumps({"event": event, "time": time.time(), **facts}) + "\n")


def read_journal(directory="."):
    with open(os.path.join(directory, JOURNAL)) as journal:
        return [json.loads(line) for line in journal if line.endswith("\n")]


class SlowFile(io.FileIO):
    """It takes `seconds` for SIZE bytes."""

    def __init__(self, path, seconds):
        super().__init__(path, "w")
        self._pause = seconds / SIZE

    def write(self, data):
        data = memoryview(data).cast("B")
        for start in range(0, len(data), _CHUNK):
            time.sleep(self._pause * super().write(data[start : start + _CHUNK]))
        return len(data)


def write_file(fill, seconds, atomic, facts):
    """`fill` gets the open file."""
    target = facts["target"]
    path = f"{target}.{os.getpid()}" if atomic else target
    record("begin", **facts)
    with SlowFile(path, seconds) as file:
        fill(file)
    if atomic:
        os.replace(path, target)
    record("end", **facts)


if __name__ == "__main__":
    with open(sys.argv[1], "rb") as source:
        write_file(lambda file: file.write(source.read()), *json.loads(sys.argv[2]))
