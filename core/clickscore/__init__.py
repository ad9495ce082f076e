"""Train click-through-rate models and score rows with them. docs/python.md describes this API.

The rest of this package is what training and serving share. Its layers, from the top; no import goes upward:

cli/         the `clickscore` command
scoring.py   offline scoring of a file or a data frame
history/     counts and lists of a log's earlier rows
experiment/  the experiment file's sections on the log and the features
registry/    stored versions, and which of them take traffic (registry/policy.py)
bundle/      one version's files, and loading them
runtime/     ONNX Runtime sessions, and the limit on a batch's size
encoding/    raw values to embedding ids; its docstring says how to add a feature type
tables/      reading, joining and writing users' tables
values/      what a raw value means as a category, a key, a number, a list or a time
storage/     a folder or an S3 bucket, behind one interface
schema.py    a model's features and entities
history_schema.py  its history features, and their tables
sources.py   where a column's value comes from
config.py    the base class of settings
errors.py    the exception tree

Any layer may use cpus.py (thread pools), memory.py (glibc's allocator), progress.py (console output) and work.py (the
folder for large temporary files).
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
