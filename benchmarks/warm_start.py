"""Why does the warm start trail Shared in Table 14's row D=0.25, M=5, T=100, where the paper has it ahead?

    python benchmarks/warm_start.py    # 132M steps, of which 63M are shared with paper.py

It varies the maps and the blind policy's share of the steps, and scores every run with deterministic and
with sampled actions. Then `python benchmarks/tables.py` writes the table in docs/results/paper.md anew.
"""

from pathlib import Path

import pandas
import tyro

import phasejax as pj

RESULTS = Path(__file__).parent / "results" / "warm_start.csv"
PAIR = {"shared": pj.Shared(), "warmstart": pj.WarmStart()}
SHARES = {"multipolicy": pj.Multipolicy(), "long warmstart": pj.WarmStart(pretrain_share=0.6)}
RUNS = [(0, range(5, 12), PAIR | SHARES), *((maps, [maps], PAIR) for maps in range(1, 9))]
"""The maps' seed, the training seeds and the methods. Table 14 uses maps 0."""


def main(results: Path = RESULTS, checkpoint: Path = Path("paper-runs")) -> None:
    lines = []
    for maps, seeds, methods in RUNS:
        env = pj.envs.PhaseGridWorld(density=0.25, phases=5, dwell=100, seed=maps)
        trained = pj.sweep(
            lambda maps, env=env: env,
            [{"maps": maps}],
            steps=3_000_320,  # As `reproduce` rounds it, to whole rollouts for every phase.
            seeds=list(seeds),
            architectures=methods,
            ppo=pj.PPO(hidden=(64, 64)),
            checkpoint=checkpoint,
        )
        for method, path in trained.groupby("architecture").run.first().items():
            for sampled in (False, True):
                scores = pj.evaluate(env, pj.load(path).policy, stochastic=sampled).reward_per_step
                lines += [(maps, method, sampled, *each) for each in zip(seeds, scores.tolist(), strict=True)]
    columns = ["maps", "method", "sampled", "seed", "value"]
    pandas.DataFrame(lines, columns=columns).to_csv(results, index=False, float_format="%.6g")


if __name__ == "__main__":
    tyro.cli(main)
