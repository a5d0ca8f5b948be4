"""A study as one HTML page that needs no other file and runs no script."""

import base64
import dataclasses
import io
from html import escape
from importlib.metadata import version

import matplotlib
import numpy as np

from phasejax.core import markup
from phasejax.studies import study_plot
from phasejax.studies.study import Study

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: white; max-width: 60rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.6rem; margin-bottom: 0 }
h2 { font-size: 1.2rem; margin-top: 2rem }
section { overflow-x: auto }
.verdict { border-left: 5px solid #0072b2; background: #eef6fb; padding: 0.2rem 1rem; font-size: 1.15rem }
table { border-collapse: collapse; font-size: 0.9rem; font-variant-numeric: tabular-nums; margin: 1rem 0 }
th, td { padding: 0.25rem 1.2rem 0.25rem 0; border-bottom: 1px solid #ddd; max-width: 36rem }
thead th { border-bottom: 2px solid #888 }
img { width: 100%; min-width: 36rem }
"""


def page(study: Study) -> str:
    scores = study.scores
    by_seed = ([score if np.isfinite(score) else "diverged" for score in own] for own in scores.values())
    sections = {
        "Scores": markup.table(*study._table()) + markup.paragraphs(*study._divergences()),
        "Why": markup.paragraphs(*study._explanations()),
        "Learning curves": _image(study, ("curves", "finals"), "Learning curves and final scores"),
        "Reward by phase age": _image(study, ("ages",), "Reward by phase age")
        if study.by_age
        else markup.paragraphs("It was not measured. Call compare on the whole schedule, with explain=True."),
        "Reward a step, by seed": markup.table(["seed", *scores], zip(study.seeds, *by_seed, strict=True)),
        "Settings": _settings(study),
    }
    body = "\n".join(f"<h2>{title}</h2><section>{part}</section>" for title, part in sections.items() if part)
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(study.environment)}: {study.verdict}</title>
<style>{_STYLE}</style>
</head>
<body>
<h1>Share or specialise?</h1>
{markup.paragraphs(study._heading())}
<div class="verdict">{markup.paragraphs(study._conclusion())}</div>
{body}
{markup.paragraphs(f"Written by phasejax {version('phasejax')}.")}
</body>
</html>
"""


def _image(study: Study, panels: tuple[str, ...], description: str) -> str:
    image = io.BytesIO()
    # Left as text, a label is set in the browser's fonts, whatever its script.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "phasejax"}):
        study_plot.draw(study, panels).savefig(image, format="svg", metadata={"Date": None})
    data = base64.b64encode(image.getvalue()).decode()
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{data}">'


def _settings(study: Study) -> str:
    runs = list(study.runs.values())
    episodes = np.shape(next(iter(study.evaluations.values())).episode_lengths)[-1]
    common = [
        ("environment", study.environment),
        *(study.settings or {}).items(),
        ("seeds", ", ".join(map(str, study.seeds))),
        ("evaluation episodes", episodes),
        ("alpha", study.alpha),
    ]
    each = [
        ("architecture", *(run.architecture for run in runs)),
        ("steps of one seed", *(f"{run.steps:,}" for run in runs)),
        (
            "hidden",
            *(
                run.architecture.hidden or ("own body" if run.architecture.body else run.ppo.hidden)
                for run in runs
            ),
        ),
        *(
            (field.name, *(getattr(run.ppo, field.name) for run in runs))
            for field in dataclasses.fields(runs[0].ppo)
            if field.name != "hidden"
        ),
    ]
    return markup.table((), common) + markup.table(["", *study.runs], each)
