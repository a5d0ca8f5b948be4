"""What the commands that train have in common when they print and plot."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import numpy as np

from phasejax.core.paths import local

_PICTURES = (".png", ".pdf", ".svg")


def check_picture(path: Path | None) -> None:
    """Before the long work, and not after it."""
    if path and path.suffix.lower() not in _PICTURES:
        raise ValueError(f"--plot {path} must end in one of {', '.join(_PICTURES)}")
    if path and not local(path).parent.is_dir():
        raise ValueError(f"--plot {path}: there is no folder {path.parent}")


def plain(value: Any) -> Any:
    """What JSON can hold: NaN, infinity and what was not measured become null."""
    if hasattr(value, "_json_fields"):
        return plain(value._json_fields())
    if dataclasses.is_dataclass(value):
        return plain({name: item for name, item in vars(value).items() if not name.startswith("_")})
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
