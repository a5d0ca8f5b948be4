"""A process forked after JAX started has none of JAX's threads, so work that needs them waits for ever."""

import os

from jax._src.xla_bridge import backends_are_initialized  # No public call asks without starting them.

_threads_lost = False


def check_not_forked() -> None:
    if _threads_lost:
        raise RuntimeError(
            "JAX would hang in this worker, which was forked after JAX had started. Start workers with "
            "spawn: AsyncVectorEnv(..., context='spawn'), SubprocVecEnv(..., start_method='spawn') or "
            "multiprocessing.get_context('spawn'). Or step in one process, with SyncVectorEnv"
        )


def _note_fork() -> None:
    global _threads_lost
    _threads_lost = backends_are_initialized()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
