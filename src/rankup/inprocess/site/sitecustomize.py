"""Python runs this in every process of a job, because `rankup run` puts its directory on PYTHONPATH.

A job may start any Python, so this file must run on 2.7 too: it has no f-strings and no annotations.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_OLDEST_WATCHED = (3, 8)


def _start_the_watch():  # type: () -> None
    import importlib.util

    # By path, since the job's interpreter may not have rankup installed.
    package = os.path.join(os.path.dirname(_HERE), "__init__.py")
    spec = importlib.util.spec_from_file_location("_rankup_inprocess", package)
    if spec and spec.loader:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        module.start()


def _run_the_users_own():  # type: () -> None
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    ours = sys.modules.pop(__name__)
    # Python 2 empties a module that nothing refers to.
    sys.modules["_rankup_sitecustomize"] = ours
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
        sys.modules[__name__] = ours


if sys.version_info >= _OLDEST_WATCHED:
    try:
        _start_the_watch()
    except Exception as error:
        sys.stderr.write("rankup: process " + str(os.getpid()) + " runs unwatched: " + repr(error) + "\n")
_run_the_users_own()
