"""The folder for large temporary files, and for what one run leaves to the next."""

import hashlib
import os
from pathlib import Path


def work_root(chosen: Path | None = None) -> Path:
    """Create and return the folder `chosen`, or else $CLICKSCORE_WORK, or else `clickscore` in the user's cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = chosen or Path(os.environ.get("CLICKSCORE_WORK") or cache / "clickscore")
    root.mkdir(parents=True, exist_ok=True)
    return root


def digest(*values: object) -> str:
    """Return a short hash of the values' `repr`, to name a folder by or to compare with."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
