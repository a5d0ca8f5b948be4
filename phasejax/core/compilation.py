"""JAX's persistent compilation cache, for work that is run again."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache


@contextmanager
def persistent_cache() -> Iterator[None]:
    """Keep compiled programs in the user's cache folder meanwhile, unless JAX has a cache already."""
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        yield
        return
    _use(str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "phasejax")))
    try:
        yield
    finally:
        _use(None)


def _use(folder: str | None) -> None:
    jax.config.update("jax_compilation_cache_dir", folder)
    compilation_cache.reset_cache()
