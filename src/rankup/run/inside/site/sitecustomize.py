"""Python runs this in every process of a job, because `rankup run` puts its folder on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _start_the_watch() -> None:
    # By path, since the job's interpreter may not have rankup installed.
    package = os.path.join(os.path.dirname(_HERE), "__init__.py")
    spec = importlib.util.spec_from_file_location("_rankup_inside", package)
    if spec and spec.loader:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        module.start()


def _run_the_users_own() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


try:
    _start_the_watch()
except Exception as error:
    sys.stderr.write(f"rankup: process {os.getpid()} runs unwatched: {error!r}\n")
_run_the_users_own()
