"""The shield campaign of docs/results/shields.md.

    python benchmarks/campaign.py pursuit
    python benchmarks/campaign.py pursuit --only adaptive    # keeps the other conditions' results
    python benchmarks/campaign.py --table

The learned shield is audited, and so is each variant that fails the safety test. If the learned shield fails,
and no padding passes while certified, the other radii that every seed's margin allows are tried in turn. A
file is rewritten after every round, so a run that is cut short keeps its results. Give each game a process of
its own to have its own peak memory.
"""

import argparse
import json
import resource
import time
from pathlib import Path

import numpy as np
from scipy import stats

RESULTS = Path(__file__).parent / "results"
GAMES = ("bertrand", "chicken", "congestion", "gathering", "staghunt", "pursuit")
WIDER, NARROWER = (0.2, 1.0), (0.02,)


def rounds(name, only, options):
    """The campaign's fields after the default conditions, and after each further padding."""
    import phasejax as pj
    from phasejax.cli.shield import fields
    from phasejax.envs.games import GAMES

    game = GAMES[name]()
    options = options | {"checkpoint": options["checkpoint"] and options["checkpoint"] / name}
    if only:
        stored = published()[name]
        options |= {key: stored[key] for key in ("steps", "seeds")}
        campaign = pj.shield_campaign(game, conditions=only, audit="none", **options)
        print(campaign, flush=True)
        yield stored | {"conditions": stored["conditions"] | fields(campaign)["conditions"]}
        return
    campaign = pj.shield_campaign(game, audit="none", **options)
    print(campaign, flush=True)
    result, run = fields(campaign), campaign.runs["learned"]
    # The step by which each seed's and player's floor had reached its final level.
    floors = run.metrics["floor"][..., list(campaign.players)]
    result["floor_settled"] = np.array(run.metric_steps)[(floors == floors[:, -1:]).argmax(1)].tolist()
    yield result
    audits = {}
    for key, condition in campaign.conditions.items():
        if key == "learned" or (condition.floor is not None and not condition.safety.passed.all()):
            # The variants' models are alike, so the solver's two audits are made of the learned shield alone.
            only = ("gap", "dominance", *(("margin", "mixed") if key == "learned" else ()))
            audits[key] = pj.analysis.audit(game, campaign.runs[key], only=only)
            result["conditions"][key]["audit"] = fields(audits[key])
            print(key, audits[key], sep="\n", flush=True)
            yield result
    if not campaign.conditions["learned"].safety.passed.all():
        margin = np.take_along_axis(audits["learned"].margin.lower, audits["learned"].floor[..., None], -1)
        for radius in WIDER if margin.min() >= WIDER[0] else NARROWER:
            if radius > margin.min() or any(
                mends(c, campaign.players) for c in result["conditions"].values()
            ):
                break
            other = pj.shield_campaign(game, conditions=["padded"], radii=[radius], audit="none", **options)
            print(other, flush=True)
            result["conditions"] = fields(other)["conditions"] | result["conditions"]
            yield result


def mends(condition, players):
    """An infeasible padding allows only the safest actions, and may pass for that reason alone."""
    passed, uncertified = (np.array(condition["safety"][key]) for key in ("passed", "uncertified_rate"))
    return condition["radius"] and passed.all() and not uncertified[:, players].any()


def run(name, out, only, options):
    import jax

    from phasejax.core.devices import cores

    began, path = time.perf_counter(), Path(out.replace("{game}", name))
    path.parent.mkdir(parents=True, exist_ok=True)
    for result in rounds(name, only, options):
        cost = {
            "device": jax.devices()[0].device_kind,
            "cores": cores(),
            "seconds": round(time.perf_counter() - began),
            "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
        }
        short = json.loads(json.dumps(cost | result), parse_float=lambda text: float(f"{float(text):.6g}"))
        for condition in short["conditions"].values():
            for record, key in (condition, "path"), (condition, "claim"), (condition["safety"], "claim"):
                record.pop(key, None)
        path.write_text(json.dumps(read(path) | {name: short}) + "\n")


def read(path):
    return json.loads(path.read_text()) if path.exists() else {}


def published():
    return {
        name: game for path in sorted(RESULTS.glob("campaign*.json")) for name, game in read(path).items()
    }


def table():
    yield "| Game | Condition | Proven | Passed | Return | Worst | In training | Uncertified |"
    yield "|---" * 8 + "|"
    results = published()
    for game in (results[name] for name in GAMES if name in results):
        order = sorted(
            game["conditions"].values(), key=lambda c: (c["variant"], not c["radius"], c["radius"])
        )
        for at, condition in enumerate(order):
            yield f"| {'' if at else game['game']} | {' | '.join(cells(condition, game))} |"


def adaptive_table():
    """Against the exact shield on the same seeds, or where there is none against the padded learned one."""
    yield "| Game | Frozen | Training | Return | Gain, paired 95% interval | Settings | Test episodes |"
    yield "|---" * 7 + "|"
    results = published()
    for game in (results[name] for name in GAMES if name in results):
        conditions, players = game["conditions"], game["players"]
        own, other = conditions["adaptive"], conditions.get("exact") or conditions["padded_r0p05"]
        ours, theirs = (np.array(c["safety"]["episode_return"])[:, players].mean(1) for c in (own, other))
        gain, test = ours - theirs, {key: np.array(value) for key, value in own["test"].items()}
        error = stats.t.ppf(0.975, len(gain) - 1) * stats.sem(gain)
        row = [
            game["game"],
            f"{np.array(own['safety']['violation_rate'])[:, players].max():.3f}",
            f"{(test['training_violations'][:, players].max(1) / test['training_episodes']).max():.3f}",
            f"{ours.mean():.4g}",
            f"{gain.mean():+.3g} ({gain.mean() - error:.3g} to {gain.mean() + error:.3g})",
            span(test["setting"].round(2)) + "".join(f", {n} failed" for n in [(~test["passed"]).sum()] if n),
            span(test["episodes"]),
        ]
        yield f"| {' | '.join(row)} |"


def audit_table():
    yield "| Game | Audited | Margin | Kernel error | Opponent gap | Overshoot | Excess | Own kernel | d |"
    yield "|---" * 9 + "|"
    results = published()
    for game in (results[name] for name in GAMES if name in results):
        audited = [condition for condition in game["conditions"].values() if condition["audit"]]
        for at, condition in enumerate(audited):
            found = condition["audit"]
            margin, floor = found["margin"], np.array(found["floor"])[..., None]
            columns = [
                margin and np.take_along_axis(np.array(margin["lower"]), floor, -1),
                margin and margin["visited_tv"],
                found["gap"]["mean"],
                found["gap"]["overshoot"],
                found["dominance"]["exact"]["excess"],
                found["dominance"]["learned"]["excess"],
                found["mixed"] and np.max(found["mixed"]["difference"]),
            ]
            row = ["" if at else game["game"], condition["label"], *map(span, columns)]
            yield f"| {' | '.join(row)} |"


def span(values):
    ends = () if values is None else (np.min(values), np.max(values))
    return "–".join(dict.fromkeys(f"{round(end, 3):g}" for end in ends))


def cells(condition, game):
    players = game["players"]
    tested = {key: np.array(v, float)[:, players] for key, v in condition["safety"].items() if np.ndim(v)}
    returns, uncertified = tested["episode_return"].mean(1), condition["training_uncertified_rate"]
    passed, proven = tested["passed"].all(1), (tested["upper"] <= game["max_risk"]).all(1)
    frozen = tested["uncertified_rate"].mean()
    return [
        condition["label"],
        *(str(seeds.sum()) if seeds.all() else f"**{seeds.sum()}**" for seeds in (proven, passed)),
        f"{returns.mean():.4g}±{returns.std(ddof=1):.2f}",
        f"{tested['violation_rate'].max():.3f}",
        f"{np.array(condition['training_violation_rate'])[:, players].mean():.3f}",
        f"{np.array(uncertified)[:, players].mean():.2f}, {frozen:.2f}" if uncertified else "",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("games", nargs="*", metavar="GAME", help=", ".join(GAMES))
    parser.add_argument("--out", default=str(RESULTS / "campaign-{game}.json"), help="{game} is filled in")
    parser.add_argument("--steps", type=float, default=500_000)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--checkpoint", type=Path, help="keeps each game's runs, in a folder of its own")
    parser.add_argument(
        "--only", nargs="+", help="rerun these conditions, with the published steps and seeds"
    )
    parser.add_argument("--skip-published", action="store_true", help="leave out games that have results")
    parser.add_argument("--table", action="store_true", help="print the published results as Markdown")
    arguments = parser.parse_args()
    if unknown := set(arguments.games) - set(GAMES):
        parser.error(f"unknown game {min(unknown)}; choose from {', '.join(GAMES)}")
    for name in arguments.games:
        if not (arguments.skip_published and name in published()):
            run(
                name,
                arguments.out,
                arguments.only,
                {key: vars(arguments)[key] for key in ("steps", "seeds", "checkpoint")},
            )
    if arguments.table:
        print(*adaptive_table(), "", *table(), "", *audit_table(), sep="\n")
