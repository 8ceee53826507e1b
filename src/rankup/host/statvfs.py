"""The child that asks file systems how full they are. Each path has a thread, since any may hang.

A job waits for it, so it is run by its path, without `site`, and imports next to nothing.
"""

import os
import sys
import threading


def _look(index: int, path: str) -> None:
    """Writes the path's index, an errno, and without an error the fields of `storage.Space`."""
    try:
        while True:
            try:
                stats = os.statvfs(path)
                break
            except FileNotFoundError:  # the job may make the directory yet
                path = os.path.dirname(path)
        blocks = stats.f_blocks * stats.f_frsize, stats.f_bavail * stats.f_frsize
        numbers = [0, os.stat(path).st_dev, *blocks, stats.f_files, stats.f_favail, os.access(path, os.W_OK)]
    except OSError as error:
        numbers = [error.errno or -1]
    os.write(1, b" ".join(b"%d" % number for number in (index, *numbers)) + b"\n")


if __name__ == "__main__":
    for each in enumerate(sys.argv[1:]):
        threading.Thread(target=_look, args=each).start()
