"""How programs are compiled: XLA's options, and JAX's persistent cache."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

CACHE_BYTES = 2**29
LEAST_SECONDS = 0.1
"""A program that compiles faster is not kept."""
_CACHE_ERROR = "persistent compilation cache entry"

_lock, _open = threading.Lock(), contextlib.ExitStack()
_users = 0


def options(platform: str, *, brief: bool) -> dict[str, Any]:
    """A `brief` program runs so little that optimising it would cost more than it saves."""
    if platform != "cpu":
        return {}
    if not brief:
        return {"xla_cpu_prefer_vector_width": 512}
    # The older code generator is quicker still, and went with jaxlib 0.10.
    older = {"xla_cpu_use_fusion_emitters": False} if version("jaxlib").startswith("0.10.") else {}
    return {"xla_backend_optimization_level": 0} | older


@contextlib.contextmanager
def persistent_cache() -> Iterator[None]:
    """Keep what is compiled meanwhile. JAX's settings are global, so the last thread out restores them."""
    global _users
    with _lock:
        if not _users:
            _open.enter_context(_cache())
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _open.close()


@contextlib.contextmanager
def _cache() -> Iterator[None]:
    """Our own folder, unless JAX has been given one. What goes wrong with either only costs time."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    folder = home / "phasejax" / "programs"
    ours = jax.config.jax_compilation_cache_dir is None and home.is_absolute()  # type: ignore[attr-defined]
    settings = {
        "jax_compilation_cache_dir": str(folder),
        "jax_compilation_cache_max_size": CACHE_BYTES,
        "jax_persistent_cache_min_compile_time_secs": LEAST_SECONDS,
        # XLA writes a GPU's tuning files itself, past the bound, and fails to compile where it cannot.
        "jax_persistent_cache_enable_xla_caches": "none",
    }
    before = {name: getattr(jax.config, name) for name in settings}
    show = warnings.showwarning

    def mend(message: Warning | str, *details: Any) -> None:
        if _CACHE_ERROR not in str(message):
            show(message, *details)
        elif ours:
            # JAX never replaces a damaged entry, and does not say which one it is.
            with contextlib.suppress(OSError):
                for entry in [*folder.glob("jit_*-cache"), *folder.glob("jit_*-atime")]:
                    entry.unlink(missing_ok=True)

    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.filterwarnings("always", f".*{_CACHE_ERROR}")
        warnings.showwarning = mend  # type: ignore[assignment]
        if ours:
            stack.callback(_use, before)
            _use(settings)
        yield


def _use(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
