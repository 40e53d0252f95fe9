"""Makes every Python process under `run` take the core from the folder that `run` has built it in."""

import os
import sys
from importlib.machinery import PathFinder


class SanitizedCore:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in ("replaybank._core.baseline", "replaybank._core.x86_64_v3"):
            return None
        spec = PathFinder.find_spec(name, [os.environ["SANITIZED_CORE"]])
        if spec is None:  # Otherwise the ordinary build would be tested, and would pass.
            raise ImportError(f"{name} has not been built with sanitizers.")
        return spec


sys.meta_path.insert(0, SanitizedCore)
