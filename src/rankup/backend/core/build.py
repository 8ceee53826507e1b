"""Compiles the core with $CC and $CFLAGS: `python build.py [TARGET]`, by default in place."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

_HERE = Path(__file__).resolve().parent
# No contraction: a fused multiply and add would round differently from one processor to the next.
_FLAGS = (
    "-std=gnu11 -D_GNU_SOURCE=1 -O3 -Wall -ffp-contract=off -fno-trapping-math "
    "-fvisibility=hidden -fPIC -shared -pthread"
)


def build(target: Path) -> str:
    """Return why it could not be built, or an empty string."""
    if sys.platform != "linux":
        return "the backend needs Linux"
    # A process may have the old file mapped, and another install may be building it too.
    with tempfile.TemporaryDirectory(dir=target.parent) as directory:
        built = Path(directory, target.name)
        command = shlex.split(f"{os.environ.get('CC') or 'cc'} {_FLAGS} {os.environ.get('CFLAGS', '')}")
        command += [f"-I{sysconfig.get_path('include')}", *map(str, sorted(_HERE.glob("*.c"))), f"-o{built}"]
        try:
            subprocess.run(command, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            target.unlink(missing_ok=True)  # An older build would not fit the Python code.
            return f"{command[0]}: {error.strerror if isinstance(error, OSError) else 'failed'}"
        built.replace(target)
    return ""


if __name__ == "__main__":
    sys.exit(build(Path(sys.argv[1]) if sys.argv[1:] else _HERE.parent / "_core.abi3.so") or 0)
