import contextlib
import os
import shutil
import tempfile
from importlib.metadata import version

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--quick-compile", action="store_true", help="skip XLA's optimiser, which takes most of the time"
    )


def pytest_configure(config):
    """Workers and child processes share one compilation cache, which lasts as long as the test run."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="phasejax-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    if config.getoption("--quick-compile"):
        # The older code generator is quicker still, and went with jaxlib 0.10.
        older = " --xla_cpu_use_fusion_emitters=false" * version("jaxlib").startswith("0.10.")
        os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0{older}"
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")


@pytest.fixture
def accelerator_form(monkeypatch):
    """A context manager in which programs take an accelerator's form. No trace crosses its edges."""
    import jax

    @contextlib.contextmanager
    def forced():
        with monkeypatch.context() as patch:
            patch.setenv("PHASEJAX_ACCELERATOR_FORM", "1")
            jax.clear_caches()
            try:
                yield
            finally:
                jax.clear_caches()

    return forced


@pytest.fixture
def compilations():
    """A context manager that lists the programs lowered inside it. A cache on disk hides none of them."""
    import jax

    @contextlib.contextmanager
    def watch():
        seen = []

        def listen(event, _, **details):
            if event.endswith("jaxpr_to_mlir_module_duration"):
                seen.append(details.get("fun_name"))

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield seen
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    return watch
