"""Halves the time that the tests' thousands of processes take to import torch, and to exit.

The garbage collector goes through torch's objects again and again while they are made, and once more at the
end. Here it waits for the import, and then leaves them out. What a job makes later is collected as usual.
The Makefile puts this file into each environment, where it acts only in a test's processes.
"""

import gc
import sys
from importlib.machinery import PathFinder


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in ("torch", "torch._dynamo") or not (spec := PathFinder.find_spec(name, path)):
            return None
        run = spec.loader.exec_module

        def run_without_collecting(module):
            was_enabled = gc.isenabled()
            gc.disable()
            try:
                run(module)
            finally:
                gc.freeze()
                if was_enabled:
                    gc.enable()

        spec.loader.exec_module = run_without_collecting
        return spec


sys.meta_path.insert(sys.meta_path.index(PathFinder), Finder)
