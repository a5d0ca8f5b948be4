"""Write the manual's tables from the stored results. It trains nothing.

    python benchmarks/tables.py

A page marks a table with `<!-- generated: NAME -->` and `<!-- end -->`, and `TABLES[NAME]` makes it.
"""

import contextlib
import functools
import io
import json
import re
import runpy
from pathlib import Path

HERE = Path(__file__).parent
DOCS = HERE.parent / "docs"
MARKED = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


@functools.cache
def script(name):
    return runpy.run_path(str(HERE / name))


def stored(results):
    return json.loads((HERE / results).read_text())


def shown(name, results):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        script(name)["show"](stored(results))
    return text.getvalue().strip()


def campaign(table):
    return "\n".join(script("campaign.py")[table]())


TABLES = {
    **script("paper_tables.py")["TABLES"],
    "coordinated": functools.partial(shown, "coordinated.py", "coordinated.json"),
    "adaptive": functools.partial(shown, "adaptive.py", "results/adaptive.json"),
    "campaign": functools.partial(campaign, "table"),
    "campaign-adaptive": functools.partial(campaign, "adaptive_table"),
    "campaign-audits": functools.partial(campaign, "audit_table"),
    "causes": functools.partial(shown, "causes.py", "results/causes.json"),
}


def filled(text):
    return MARKED.sub(lambda found: f"{found[1]}\n{TABLES[found[2]]()}\n\n{found[3]}", text)


if __name__ == "__main__":
    for page in DOCS.rglob("*.md"):
        page.write_text(filled(page.read_text()))
    script("paper_tables.py")["picture"]().savefig(DOCS / "results" / "paper.png", dpi=120)
    profile = script("adaptive.py")["profile"](stored("results/adaptive.json"))
    profile.savefig(DOCS / "results" / "adaptive.png", dpi=110)
