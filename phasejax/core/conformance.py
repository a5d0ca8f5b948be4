"""`check_env`: finds the usual mistakes in an environment, and says how to mend them."""

import dataclasses
import re
import traceback
import warnings
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from phasejax.core import checks, mistakes
from phasejax.core.environment import Environment, Outcome, State, TimeStep, check_environment
from phasejax.core.pytree import select
from phasejax.core.spaces import Box, Space

MAX_STEPS = 100_000
_LEAST_COPIES, _MOST_COPIES = 8, 64
_NAN = "Look for a division by 0, or a log or root of a number at or below 0"


def check_env(env: Environment, *, steps: int = 1000, seed: int = 0) -> None:
    """Raise an error that explains the first mistake found in `env`.

    It traces each method as training does, and then plays `steps` random legal actions in copies that start
    in each phase (the first 64). It warns if every episode terminates at the same step.
    """
    check_environment(env)
    steps = checks.whole("steps", steps, least=2, most=MAX_STEPS)
    key = jax.random.key(checks.whole("seed", seed, least=0, most=2**31 - 1))
    _check_fields(env)
    _traced("action_space", _check_space, env)
    space, leading = env.action_space, () if env.players is None else (env.players,)
    action = jax.ShapeDtypeStruct(leading + space.shape, jnp.float32 if isinstance(space, Box) else jnp.int32)
    # A wrapper, such as a shield, writes only `reset` and `step`.
    if type(env).reset is Environment.reset:
        _check_methods(env, key, action)
    first = _traced("reset", lambda env, key: env.reset(key), env, key)
    _check_time_step(env, first[1])
    following = _traced("step", lambda env, *given: env.step(*given), env, key, first[0], action)
    _check_same("reset", first, "step", following, "(state, ts)")
    _check_pure(env, key, action)
    _check_play(env, key, steps)


def _check_fields(env: Environment) -> None:
    for path, leaf in jax.tree.leaves_with_path(env):
        if not isinstance(leaf, jax.Array | np.ndarray | np.number | np.bool_ | int | float):
            raise TypeError(
                f"the field env{jax.tree_util.keystr(path)} holds a {type(leaf).__name__}, which JAX cannot "
                "trace; declare it with `= pj.static()`"
            )
    fields = {field.name: field for field in dataclasses.fields(env)}
    for name, value in vars(env).items():
        if name in fields and fields[name].metadata.get("static") and type(value).__hash__ is None:
            raise TypeError(
                f"the static field {name} holds a {type(value).__name__}, which cannot be hashed; "
                "make it a tuple, or leave out pj.static() so that it is traced"
            )


def _check_space(env: Environment) -> None:
    if not isinstance(env.action_space, Space):
        raise TypeError(
            f"action_space must be a property that gives pj.Box, pj.Discrete or pj.MultiDiscrete, not "
            f"{env.action_space!r}; pack any other action into one of these, and unpack it in transition"
        )


def _traced(method: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """The shapes and dtypes of a result, with the environment's own fields traced too."""
    try:
        shapes = jax.eval_shape(function, *arguments)
    except (TypeError, IndexError) as error:
        if (words := mistakes.advice(error)) is None:
            raise
        libraries = tuple(str(Path(module.__file__ or "").parent) for module in (jax, np, checks))
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if not f.filename.startswith(libraries) and "contextlib" not in f.filename]
        where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        where += f", `{own[-1].line}`" if own and own[-1].line else ""
        raise TypeError(f"{method} cannot be compiled{where}. {words}") from error
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), shapes)


def _check_methods(env: Environment, key: PRNGKeyArray, action: Any) -> None:
    def call(method: str, *arguments: Any) -> Any:
        phase = jax.ShapeDtypeStruct((), jnp.int32)
        return _traced(method, lambda env, *given: getattr(env, method)(*given), env, *arguments, phase)

    physical = call("initial", key)
    outcome = call("transition", key, physical, action)
    if not isinstance(outcome, Outcome):
        raise TypeError(
            f"transition must return pj.Outcome(physical=..., reward=...), not a {type(outcome).__name__}"
        )
    _check_same("initial", physical, "transition", outcome.physical, "physical")
    _check_same("initial", physical, "boundary", call("boundary", key, physical), "physical")
    if isinstance(seen := call("observe", key, physical), dict | None):
        raise TypeError(f"observe must return one array, not {type(seen).__name__}; use jnp.concatenate")
    call("legal_actions", physical)


def _check_same(first: str, before: Any, second: str, after: Any, name: str) -> None:
    if len({jax.tree.structure(before), jax.tree.structure(after)}) > 1:
        raise TypeError(
            f"{name} changes structure: {first} gives {jax.tree.structure(before)}, and {second} gives "
            f"{jax.tree.structure(after)}. Return the same containers and keys from both"
        )
    for (path, old), new in zip(jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True):
        leaf = name + jax.tree_util.keystr(path)
        if old.shape != new.shape:
            raise TypeError(
                f"{leaf} changes shape: {first} gives {old.shape}, and {second} gives {new.shape}. "
                "A Box action is a vector, so take action[0] for a number; pad whatever would grow"
            )
        if old.dtype != new.dtype:
            raise TypeError(
                f"{leaf} changes dtype: {first} gives {old.dtype}, and {second} gives {new.dtype}. Start it "
                f"as jnp.{new.dtype}(...), or end with .astype(jnp.{old.dtype})"
            )


def _check_time_step(env: Environment, seen: TimeStep) -> None:
    leading, each = ((), "") if env.players is None else ((env.players,), " a player")
    if not seen.obs.shape or seen.obs.shape[:-1] != leading:
        raise TypeError(
            f"observe must return one vector{each}, not shape {seen.obs.shape}; use jnp.ravel or jnp.stack"
        )
    if seen.reward.shape != leading:
        raise TypeError(
            f"reward must be one number{each}, not shape {seen.reward.shape}; sum it, or take an entry"
        )
    if seen.terminated.shape:
        raise TypeError(f"terminated must be one flag, not shape {seen.terminated.shape}; use jnp.any")
    space, mask = env.action_space, seen.action_mask
    wanted = None if isinstance(space, Box) else f"bool{[*leading, sum(space.sizes)]}"
    given = None if mask is None else f"{getattr(mask, 'dtype', 'list')}{list(np.shape(mask))}"
    if given != wanted:
        raise TypeError(f"legal_actions must return {wanted} for {space}, not {given}")


def _check_pure(env: Environment, key: PRNGKeyArray, action: Any) -> None:
    """A draw from NumPy happens once, while tracing, and so two traces differ."""

    def trace() -> tuple[str, list[bytes]]:
        program = jax.make_jaxpr(lambda key, action: env.step(key, env.reset(key)[0], action))(key, action)
        constants = [np.asarray(each).tobytes() for each in program.consts if _is_numeric(each)]
        return re.sub(r"0x[0-9a-f]+", "", str(program)), constants

    if trace() != trace():
        raise ValueError(
            "the environment is not a pure function: it draws from numpy.random or random, or reads a value "
            "that changes. Compiled, it would repeat one draw for ever. Use jax.random with the given key, "
            "and keep whatever changes in the physical state"
        )


def _check_play(env: Environment, key: PRNGKeyArray, steps: int) -> None:
    order, durations = np.asarray(env.schedule.order), np.asarray(env.schedule.durations, np.int64)
    firsts = np.unique(order, return_index=True)[1]
    starts = (np.cumsum(durations) - durations + 0.5)[firsts] / durations.sum()
    offsets = np.resize(starts, np.clip(env.phases, _LEAST_COPIES, _MOST_COPIES)).astype(np.float32)
    play = jax.jit(jax.vmap(lambda env, key, offset: _play(env, key, offset, steps), (None, 0, 0)))
    faults, phase, age, terminated, truncated = jax.device_get(
        play(env, jax.random.split(key, len(offsets)), offsets)
    )
    shown = np.stack(list(faults.values()))
    if shown.any():
        step, fault, copy = np.argwhere(shown.transpose(2, 0, 1))[0]
        after, what, mend = list(faults)[fault]
        when = f"step {age[copy, step]} of an episode" if after else "a reset"
        raise ValueError(f"{what} after {when}, in phase {phase[copy, step]}. {mend}")
    if not truncated[:, -1].all():
        raise ValueError(
            "the last step of the schedule does not set truncated, so an episode never ends. A step of your "
            "own must call super().step, and keep the flag"
        )
    lengths = age[:, :-1][terminated[:, :-1]]
    if len(lengths) >= 4 and 1 < lengths.min() == age[:, :-1].max():
        warnings.warn(
            f"every episode that terminated did so at step {lengths[0]}. If that is a time limit, it is a "
            "missing truncation: terminated tells the learner that nothing follows. Leave it out, and let "
            "the schedule and cycles end the episode",
            stacklevel=3,
        )


def _play(env: Environment, key: PRNGKeyArray, offset: Float[Array, ""], steps: int) -> tuple[Any, ...]:
    """Random play with resets. The last step is moved to the end of the episode, however long that is."""

    def step(carry: tuple[Any, Array], given: tuple[PRNGKeyArray, Array]) -> tuple[Any, Any]:
        (running, age), (key, last) = carry, given
        action_key, step_key, reset_key = jax.random.split(key, 3)
        state, seen = select(age == 0, env.reset(reset_key, offset=offset), running)
        end = state.replace(clock=env.schedule.durations[state.block] - 1, blocks_left=jnp.int32(1))
        action = _random_action(env, action_key, seen.action_mask)
        following, result = env.step(step_key, select(last, end, state), action)
        # The first set is news only after a reset.
        faults = OrderedDict(
            ((after, *words), shows)
            for after, view in enumerate(((state, seen), (following, result)))
            for words, shows in _faults(env, *view)
        )
        carry = (following, result), jnp.where(result.terminated | result.truncated, 0, age + 1)
        return carry, (faults, seen.phase, age + 1, result.terminated, result.truncated)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(env.reset, key))
    given = jax.random.split(key, steps), jnp.arange(steps) == steps - 1
    return jax.lax.scan(step, (blank, jnp.int32(0)), given)[1]


def _faults(env: Environment, state: State, seen: TimeStep) -> list[tuple[tuple[str, str], Bool[Array, ""]]]:
    """Each fault, its mend, and whether it shows. A cause is listed before its effects."""
    faults = [
        ((f"{name}{jax.tree_util.keystr(path)} is NaN", _NAN), jnp.isnan(leaf).any())
        for name, tree in (("physical", state.physical), ("info", seen.info))
        for path, leaf in jax.tree.leaves_with_path(tree)
        if jnp.issubdtype(leaf.dtype, jnp.floating)
    ]
    for name, value in (("the reward", seen.reward), ("the observation", seen.obs)):
        faults.append(((f"{name} is NaN or infinite", _NAN), ~jnp.isfinite(value).all()))
    if seen.action_mask is not None:
        open_choices = jnp.stack([part.any(-1) for part in _options(env.action_space, seen.action_mask)])
        words = "no action is legal", "Leave one legal in every state, or terminate"
        faults.append((words, ~open_choices.all() & ~seen.terminated))
    return faults


def _options(space: Any, mask: Array) -> list[Array]:
    return jnp.split(mask, np.cumsum(space.sizes)[:-1], axis=-1)


def _random_action(env: Environment, key: PRNGKeyArray, mask: Any) -> Float[Array, "..."] | Int[Array, "..."]:
    space, leading = env.action_space, () if env.players is None else (env.players,)
    if isinstance(space, Box):
        # A policy's actions are clipped, so they often lie on a bound.
        low, high = np.array([space.low, space.high], np.float32)
        middle = np.where(np.isfinite(high - low), np.nan_to_num(low) / 2 + np.nan_to_num(high) / 2, 0)
        drawn = jax.vmap(space.sample)(jax.random.split(key, env.players or 1)).reshape(leading + space.shape)
        return jnp.clip(middle + 1.25 * (drawn - middle), low, high).astype(jnp.float32)
    scores = jnp.where(mask, jax.random.uniform(key, mask.shape), -1)
    chosen = jnp.stack([part.argmax(-1) for part in _options(space, scores)], -1)
    return chosen.reshape(leading + space.shape).astype(jnp.int32)


def _is_numeric(array: Any) -> bool:
    return not jnp.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key)
