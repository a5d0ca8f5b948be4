import io
import sys
import types

import pytest
from rich.console import Console

from phasejax.core import progress


@pytest.mark.parametrize("place", ["terminal", "notebook", "log"])
def test_progress_shows_the_rate_and_time_left_of_the_new_work(place, monkeypatch):
    out, clock = io.StringIO(), types.SimpleNamespace(now=0.0)
    console = Console(
        file=out,
        force_terminal=place == "terminal",
        force_jupyter=place == "notebook",
        width=120,
        legacy_windows=False,
        _environ={},
    )
    handle = types.SimpleNamespace(update=lambda shown, raw: out.write(shown["text/html"]))
    monkeypatch.setitem(
        sys.modules, "IPython.display", types.SimpleNamespace(display=lambda *_, **__: handle)
    )
    monkeypatch.setattr(progress, "Console", lambda **_: console)
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(sys, "stderr", out)
    with progress.Progress("<train>", 10_000) as bar:
        bar.skip(4000)
        for clock.now, steps in ((100.0, 100), (140.0, 2000)):
            bar.add(steps)
    assert "61% of 10,000 steps, 50 steps/s, 0:01:18 left" in out.getvalue()
    assert ("&lt;train&gt; <progress" in out.getvalue()) == (place == "notebook")
