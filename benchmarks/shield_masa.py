"""The peer of shield.py, run by the Python that has MASA-Safe-RL. It prints steps a second, as JSON."""

import importlib.metadata
import json
import time

from masa.common.constraints.pctl import PCTLEnv
from masa.common.labelled_env import LabelledEnv
from masa.common.wrappers import ConstraintMonitor, TimeLimit
from masa.envs.tabular import bridge_crossing
from masa.prob_shield import prob_shield_wrapper_v1, prob_shield_wrapper_v2

STEPS, REPEATS = 3000, 5


def rate(wrapper) -> float:
    env = LabelledEnv(TimeLimit(bridge_crossing.BridgeCrossing(), 100), bridge_crossing.label_fn)
    env = ConstraintMonitor(PCTLEnv(env, cost_fn=bridge_crossing.cost_fn, alpha=0.1))
    env = wrapper(env, init_safety_bound=0.1)
    env.action_space.seed(1)
    actions, seconds = [env.action_space.sample() for _ in range(STEPS)], []
    env.reset(seed=1)
    for _ in range(REPEATS):
        start = time.perf_counter()
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        seconds.append(time.perf_counter() - start)
    return STEPS / min(seconds)


if __name__ == "__main__":
    name = f"MASA-Safe-RL {importlib.metadata.version('masa-safe-rl')}"
    modules = {"v1": prob_shield_wrapper_v1, "v2": prob_shield_wrapper_v2}
    print(
        json.dumps({f"{name} {key}": rate(module.ProbShieldWrapperDisc) for key, module in modules.items()})
    )
