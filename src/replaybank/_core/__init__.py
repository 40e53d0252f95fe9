"""The compiled core, in the best build that this processor can run. `__init__.pyi` lists what it has.

The source is in `cpp/`. Set REPLAYBANK_BASELINE=1 to use the build that every processor runs.
"""

import os
from importlib import import_module

from replaybank._core.processor import BEST_BUILD

BUILD = "baseline" if os.environ.get("REPLAYBANK_BASELINE") == "1" else BEST_BUILD
_members = vars(import_module(f"{__name__}.{BUILD}"))
globals().update({name: member for name, member in _members.items() if not name.startswith("_")})
