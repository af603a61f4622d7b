"""Adds the compiled extension to a wheel. For an editable install it is built beside its sources."""

from __future__ import annotations

import runpy
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ExtensionHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        builder = runpy.run_path(str(Path(self.root, "src/tilemm/native/build.py")))
        self._scratch = tempfile.TemporaryDirectory(prefix="tilemm-")
        try:
            library = builder["build"]() if version == "editable" else builder["build"](Path(self._scratch.name))
        except builder["BuildError"] as error:
            self.app.display_warning(f"tilemm will run on the CPU only, since its launcher was not built: {error}")
            return
        if version != "editable":
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["force_include"][str(library)] = f"tilemm/native/{library.name}"
            build_data.update(pure_python=False, tag=f"cp311-abi3-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
