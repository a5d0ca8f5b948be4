"""Plays shielded episodes against a fixed opponent."""

import functools

import jax
import jax.numpy as jnp


def reckless(env, state, seen):
    """Player 0's admissible action of the highest cost. In the mixed mode, the costliest and the safest."""
    cost = env.bundles[0].cost[0, 0]
    cost = cost[jnp.minimum(state.time, len(cost) - 1), env.graph_state(state)]
    if env.action_space.shape:
        return jnp.stack([cost.argmax(), cost.argmin()])
    return jnp.where(seen.action_mask[0], cost, -1).argmax()


# It runs for far longer than it compiles, so it is optimised under --quick-compile too.
@functools.partial(
    jax.jit, static_argnames=("episodes", "steps"), compiler_options={"xla_backend_optimization_level": 3}
)
def violations(env, opponent, *, episodes, steps):
    """In how many episodes a reckless player 0 violates; `opponent` is [states, actions]."""

    def step(carry, inputs):
        (state, seen, violated), (key, draw) = carry, inputs
        mine = reckless(env, state, seen)
        theirs = jnp.sum(draw >= jnp.cumsum(opponent, axis=-1)[env.graph_state(state), :-1])
        state, seen = env.step(key, state, jnp.stack([mine, jnp.full_like(mine, theirs)]))
        return (state, seen, violated | seen.info["unsafe"][0]), None

    def episode(key):
        reset_key, step_key, opponent_key = jax.random.split(key, 3)
        inputs = jax.random.split(step_key, steps), jax.random.uniform(opponent_key, (steps,))
        _, seen, violated = jax.lax.scan(step, (*env.reset(reset_key), False), inputs)[0]
        return violated, ~seen.info["shield_certified"][0] | (seen.info["shield_replacements"][0] > 0)

    violated, trouble = jax.lax.map(episode, jax.random.split(jax.random.key(0), episodes), batch_size=1000)
    return jnp.where(trouble.any(), -1, violated.sum())
