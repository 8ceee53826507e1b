"""Builds the backend's C core into a wheel, or in place for an editable install. It may do without."""

import runpy
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

CORE = "rankup/backend/_core.abi3.so"


class CoreHook(BuildHookInterface):
    def initialize(self, version, build_data):
        source = Path(self.root, "src")
        build = runpy.run_path(str(source / "rankup/backend/core/build.py"))["build"]
        self._directory = tempfile.TemporaryDirectory()
        target = source / CORE if version == "editable" else Path(self._directory.name, "core.so")
        if failure := build(target):
            self.app.display_warning(f"rankup's backend will run without its C core: {failure}")
        elif version != "editable":
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"cp310-abi3-{platform}")
            build_data["force_include"][str(target)] = CORE

    def finalize(self, version, build_data, artifact_path):
        self._directory.cleanup()
