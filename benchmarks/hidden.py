"""Random and hidden phases: how near the exact filter a policy comes, the pendulum's plot, and speed.

    python benchmarks/hidden.py [--parts filter pendulum schedules] [--seeds 3] [--peer PYTHON]

`--peer` names a Python with sb3-contrib, to time it too. Rates are in steps a second of process time,
without compilation. The rivals take turns, and the median round counts.

The targets are 90% of a timetable's rate, and 5 times the peer's.
"""

import subprocess
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from matplotlib.figure import Figure

import phasejax as pj

PLOT = Path(__file__).parents[1] / "docs" / "results" / "hidden.png"
SMALL = pj.PPO(hidden=(64, 64))
BLIND = {"phase": False, "clock": False}
ROLLOUT, STEPS = 2048, 300


class Naming(pj.Environment):
    """Pays 1 for naming the phase. The observation is that phase's row of `means`, plus standard noise."""

    means: jax.Array
    evaluation_episodes = 200

    @property
    def action_space(self):
        return pj.Discrete(self.phases)

    def initial(self, key, phase):
        return jnp.zeros(())

    def transition(self, key, physical, action, phase):
        return pj.Outcome(physical=physical, reward=action == phase)

    def observe(self, key, physical, phase):
        return self.means[phase] + jax.random.normal(key, self.means.shape[1:])

    def likelihood(self, obs):
        return jnp.exp(-0.5 * jnp.square(obs - self.means).sum(1))


class Symbols(Naming):
    """The observation is one symbol, one-hot. Its probabilities are the phase's row of `means`."""

    def observe(self, key, physical, phase):
        return jax.nn.one_hot(jax.random.categorical(key, jnp.log(self.means[phase])), self.means.shape[1])

    def likelihood(self, obs):
        return self.means @ obs


class Spread(Naming):
    """The observation has mean 0 in every phase, and the phase's row of `means` as its deviation."""

    def observe(self, key, physical, phase):
        return self.means[phase] * jax.random.normal(key, self.means.shape[1:])

    def likelihood(self, obs):
        return (jnp.exp(-0.5 * jnp.square(obs / self.means)) / self.means).prod(1)


class Filter(pj.AbstractPolicy):
    """The forward algorithm. With `forgets`, the best that one observation allows."""

    env: Naming
    forgets: bool = pj.static(default=False)

    def moves(self):
        leaves = 1 / self.env.schedule.dwell[:, None]
        return (1 - leaves) * jnp.eye(self.env.phases) + leaves * self.env.schedule.transitions

    def reset(self, key, ts):
        first = jnp.eye(self.env.phases)[0]
        if not self.forgets:
            return first
        return jax.lax.scan(lambda prior, _: (prior @ self.moves(), prior), first, length=STEPS)[1].mean(0)

    def step(self, key, prior, ts):
        belief = prior * self.env.likelihood(ts.obs)
        return belief.argmax(), prior if self.forgets else belief / belief.sum() @ self.moves()


def others(phases):
    return (1 - np.eye(phases)) / (phases - 1)


def tasks():
    def hidden(transitions, dwell):
        return pj.Schedule.random(transitions, dwell=dwell, steps=STEPS, hidden=True)

    uneven = [[0, 0.8, 0.2], [0.3, 0, 0.7], [0.9, 0.1, 0]]
    return {
        "two phases": Naming(schedule=hidden(others(2), 30), means=jnp.array([[-0.5], [0.5]])),
        "faint cue": Naming(schedule=hidden(others(2), 100), means=jnp.array([[-0.2], [0.2]])),
        "three uneven": Naming(schedule=hidden(uneven, [40, 10, 20]), means=jnp.eye(3)),
        "four symbols": Symbols(schedule=hidden(others(4), 25), means=0.15 + 0.4 * jnp.eye(4)),
        "spread alone": Spread(schedule=hidden(others(2), 30), means=jnp.array([[0.6], [1.2]])),
    }


def against_filter(seeds, steps=100_000):
    """The rules meet seed 0's draws, so every seed's policy is scored on those."""
    for name, env in tasks().items():
        floor, best = (pj.evaluate(env, Filter(env=env, forgets=flag)) for flag in (True, False))
        floor, best = float(floor.reward_per_step), float(best.reward_per_step)
        print(f"{name}: the best blind policy earns {floor:.3f}, and the filter {best:.3f}")
        for label in ("memory", "detected"):
            policy = pj.train(env, label, steps=steps, seeds=seeds, ppo=SMALL, progress=False).policy
            result = pj.evaluate(env, policy.replace(stream=policy.stream[[0] * seeds]))
            share = (result.reward_per_step - floor) / (best - floor)
            print(
                f"  {label}: {share.mean():.1%} of the gain, worst {share.min():.1%}.", result.detection or ""
            )


class Cued(pj.Wrapper):
    """It also observes ±`cue` by the phase, plus standard noise."""

    cue: float

    def observe(self, key, physical, phase):
        sign = self.cue * (2 * phase - 1) + jax.random.normal(key)
        return jnp.append(super().observe(key, physical, phase), sign)


def pendulum(seeds, steps=150_000, dwells=(10, 40, 160)):
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    cues = {"No sign of the phase": 0.0, "With a noisy cue": 0.5}
    ppo = pj.PPO(hidden=(64, 64), normalize_reward=True, gamma=0.95, learning_rate=1e-3)
    for axes, (title, cue) in zip(figure.subplots(1, 2, sharey=True), cues.items(), strict=True):
        scores = {}
        for dwell in dwells:
            schedule = pj.Schedule.random(others(2), dwell=dwell, steps=1000, hidden=True)
            env = Cued(pj.envs.PhasePendulum(schedule=schedule), cue=cue)
            study = pj.compare(
                env, steps=steps, seeds=seeds, ppo=ppo, evaluations=0, explain=False, progress=False
            )
            for label, own in (study.scores | {"told": study.told.scores}).items():
                scores.setdefault(label, []).append(own)
            print(
                title,
                dwell,
                {label: own[-1].round(2).tolist() for label, own in scores.items()},
                study.evaluations["detected"].detection,
                flush=True,
            )
        for label, own in scores.items():
            style = {"color": "0.3", "linestyle": "-."} if label == "told" else {}
            [line] = axes.plot(dwells, np.mean(own, 1), marker="o", label=label, **style)
            axes.fill_between(
                dwells, np.min(own, 1), np.max(own, 1), color=line.get_color(), alpha=0.15, lw=0
            )
        axes.set(title=title, xlabel="mean dwell, in steps", xscale="log")
        axes.set_xticks(dwells, map(str, dwells))
        axes.minorticks_off()
    figure.axes[0].set_ylabel("reward per step")
    figure.axes[0].legend(frameon=False)
    figure.savefig(PLOT, dpi=100)


PEER = """
import sys, time, torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
torch.set_num_threads(1)
layers = dict(net_arch=[64, 64], lstm_hidden_size=32, shared_lstm=True, enable_critic_lstm=False)
model = RecurrentPPO("MlpLstmPolicy", make_vec_env("Pendulum-v1", 8), n_steps=256, batch_size=256,
                     n_epochs=10, ent_coef=0.01, policy_kwargs=layers, device="cpu")
model.learn(2048)
for _ in sys.stdin:
    began = time.process_time()
    model.learn(4096)
    print(4096 / (time.process_time() - began), flush=True)
"""


def rate(schedule, architecture, updates, cycles=None):
    env = pj.envs.PhasePendulum(schedule=schedule, cycles=cycles)
    ppo = pj.PPO(hidden=(64, 64), target_kl=None)
    train = (
        pj.make_train(env, architecture, steps=updates * ROLLOUT, ppo=ppo).lower(jax.random.key(0)).compile()
    )

    def measure():
        began = time.process_time()
        jax.block_until_ready(train(jax.random.key(0)))
        return updates * ROLLOUT / (time.process_time() - began)

    return measure


def race(rivals, rounds):
    """Each one's median rate, and the quartiles of its ratio to the first."""
    rates = [{name: measure() for name, measure in rivals.items()} for _ in range(rounds)]
    for name in rivals:
        ratios = np.quantile([each[name] / next(iter(each.values())) for each in rates], [0.25, 0.5, 0.75])
        print(f"{name}: {np.median([each[name] for each in rates]):,.0f} steps/s;", ratios.round(3))


def schedules():
    def jitter(key, phase):
        return jax.random.randint(key, (), 25, 36)

    rivals = {"fixed": rate(pj.Schedule.cycle(4, 30), pj.Shared(), 60, 2)}
    for name, dwell in {"geometric": 30, "jitter": jitter}.items():
        rivals[name] = rate(pj.Schedule.random(others(4), dwell=dwell, steps=240), pj.Shared(), 60)
    race(rivals, 11)


def recurrent(peer):
    ours = rate(pj.Schedule([0], 200), pj.Shared(**BLIND, memory=32), 30, 1)
    with subprocess.Popen(
        [peer, "-c", PEER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:

        def theirs():
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        race({"RecurrentPPO": theirs, "memory": ours}, 5)


def main(parts: tuple[str, ...] = ("filter", "pendulum", "schedules"), seeds: int = 3, peer: str = ""):
    if "filter" in parts:
        against_filter(seeds)
    if "pendulum" in parts:
        pendulum(seeds)
    if "schedules" in parts:
        schedules()
    if peer:
        recurrent(peer)


if __name__ == "__main__":
    tyro.cli(main)
