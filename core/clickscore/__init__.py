"""Train click-through-rate models and score rows with them. docs/python.md describes this API.

The rest of this package is what training and serving share: tables, the encoder, bundles and the runtime.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from clickscore.errors import ClickscoreError

# ONNX Runtime's official builds upload telemetry unless this is set before they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__all__ = ["ClickscoreError", "Model", "Published", "load", "train"]

# By name, and imported on first use, so that the command line starts without NumPy.
_MODULES = {
    "Model": "clickscore.scoring",
    "load": "clickscore.scoring",
    "Published": "clickscore_training.result",
    "train": "clickscore_training.api",
}

if TYPE_CHECKING:
    from clickscore.scoring import Model, load
    from clickscore_training.api import train
    from clickscore_training.result import Published
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(name)
        return getattr(import_module(_MODULES[name]), name)
