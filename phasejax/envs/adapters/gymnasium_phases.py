"""A Gymnasium simulator whose attributes change with the phase."""

import contextlib
import copy
import dataclasses
import functools
import pkgutil
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from phasejax.core import checks, devices
from phasejax.core.environment import Outcome, State, TimeStep
from phasejax.core.extras import require
from phasejax.core.hosting import Handle, Hosted, HostedState
from phasejax.core.pytree import Frozen, static
from phasejax.core.schedule import Schedule
from phasejax.core.simulators.task import (
    COPIED,
    OBS,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Phase,
    Request,
    Survey,
    Task,
    choices,
)
from phasejax.core.spaces import Box, Discrete, MultiDiscrete, Space
from phasejax.envs.timing import resolve_timing

if TYPE_CHECKING:
    from phasejax.core.simulators.pool import Pool

MOST_WORKERS = 1024


def from_gymnasium(
    make: str | Callable[[], Any],
    phases: Sequence[Phase] | Phase | None = None,
    *,
    dwell: int | Sequence[int] | None = None,
    schedule: Schedule | None = None,
    cycles: int | None = None,
    restart: bool = False,
    termination_reward: float = 0.0,
    workers: int = 0,
    timeout: float | None = 60.0,
) -> "Gymnasium":
    """A Gymnasium 1.x simulator with one setting a phase. Its state carries over a boundary.

    The simulators step on the host, and the networks and the update stay compiled. This call makes a
    simulator or two, tries every phase, and takes one step. Every reset is given a seed, so a simulator that
    draws from `self.np_random` gives the same results for the same seeds.

    - **Observations** are flattened to float32, as by `gymnasium.spaces.flatten`.
    - **Discrete actions** are numbered from 0, also in rules and in exported policies. The simulator is given
      that number plus its space's `start`.
    - **`info`**: "action_mask" forbids actions, and where it is absent all are legal. The numbers that the
      first step reports become metrics, and count as 0 in a step that lacks them or gives None.
    - **A vector environment** from `make`, `SyncVectorEnv` or `AsyncVectorEnv`, gives only its simulators.
      The library resets them itself, so every autoreset mode has the same result.

    The observation at a phase's first step was made under the phase before. Each environment of each learner
    has its own simulator, and training uses one host and one device. No worker outlives the run.

    `Coordinated`, `HandoffAware`, `calibrate` and the explanation start episodes from stored states, so they
    are refused unless a deep copy of the simulator goes on exactly as the original does. `Adaptive` then
    warns, and keeps one network.

    Args:
        make: A name in Gymnasium's registry, or a function of no arguments that builds a new simulator.
        phases: A list with one entry a phase, or one entry. Each is a dict of attributes to set on the
            unwrapped environment, such as `{"g": 2.0}` or `{"model.opt.gravity": [0, 0, -5]}`, or a function
            that is given that environment. An attribute that a dict leaves out has the simulator's own
            value, as its last reset left it. What a function changes stays changed, so every phase must then
            set it. A phase is applied before its first step, and before and after each reset, so a function
            must assign values, not scale them. What the simulator worked out from an attribute when it was
            built, such as CartPole's `total_mass`, has to be set too.
        dwell: The steps that each phase lasts (the simulator's `TimeLimit`); or give a `schedule`.
        cycles: Passes through the schedule in an episode (1).
        restart: When the task terminates or is truncated, start it again within the episode, so that every
            phase is reached. `info` then has "task_terminated" and "task_truncated". Otherwise either ends
            the episode, and the schedule takes the place of any `TimeLimit`.
        termination_reward: Added to the reward of a step on which the task terminates.
        workers: The processes that share the simulators, on Linux and macOS. With 0 they step in this one,
            unless `make` gives an `AsyncVectorEnv`. Only a worker can survive a simulator's crash.
        timeout: The seconds after which one call to a simulator counts as hung; None to wait for ever.

    Returns:
        The environment. Its own `reset` and `step` work too, but a `State` can be stepped only once, and
        `close()` ends the simulators that they opened. At most 4,096 simulators are open at once.

    Raises:
        TypeError: If `make` gives no Gymnasium environment, its actions are not Discrete, MultiDiscrete,
            MultiBinary or a Box of reals, or its observations have no fixed size.
        ValueError: If a phase sets an attribute that the simulator lacks, that does not take the value or
            that all simulators share, or if nothing gives the dwell.
        RuntimeError: Here or in training, if a simulator raises an error, hangs or dies. It has the
            simulator's traceback.
    """
    gymnasium = require("gymnasium")
    from phasejax.core.simulators.pool import Pool

    if isinstance(make, str):
        if ":" not in make:
            _check_registered(gymnasium, make)
        make = functools.partial(gymnasium.make, gymnasium.registry.get(make, make))
    if not callable(make):
        raise TypeError(
            "make must be a name such as 'Pendulum-v1', or a function that builds a simulator, since "
            f"training needs many; not {make!r}"
        )
    task = Task(make=make, phases=_phases(phases), restart=checks.flag("restart", restart))
    workers = checks.whole("workers", workers, least=0, most=MOST_WORKERS)
    timeout = None if timeout is None else checks.number("timeout", timeout, above=0)
    survey = Pool(task, workers=workers, timeout=timeout).ask("survey")
    if dwell is None and schedule is None and (dwell := survey.time_limit) is None:
        raise ValueError(f"{survey.name} has no TimeLimit; give dwell, the steps that a phase lasts")
    schedule, cycles = resolve_timing(
        phases=None,
        dwell=dwell,
        schedule=schedule,
        cycles=cycles,
        listed={"phases": task.phases},
        defaults=(1, 1, 1),
    )
    if survey.normalizers:
        warnings.warn(
            f"{' and '.join(survey.normalizers)} would keep separate statistics in every simulator, so "
            "evaluation and a saved policy would not see the scale that training saw; leave that to "
            "PPO(normalize_obs=True, normalize_reward=True)",
            stacklevel=2,
        )
    task = dataclasses.replace(task, classes=tuple(_importable(survey.classes)))
    workers = workers or min(survey.processes, devices.cores())
    # The pool is not a field, as where a simulator runs is no part of a run's identity.
    vars(task)["pool"] = Pool(dataclasses.replace(task), workers=workers, timeout=timeout, survey=survey)
    return Gymnasium(
        schedule=schedule,
        cycles=cycles,
        task=task,
        space=_space(survey.action_space),
        termination_reward=checks.number("termination_reward", termination_reward),
    )


class Latest(Frozen):
    """The physical state: what the simulator last returned."""

    handle: Handle
    reply: Float[Array, " reply"]


class Gymnasium(Hosted):
    """Build one with `from_gymnasium`.

    `reset` and `step` call the simulator. The methods that an author writes only read its reply.
    """

    task: Task = static()
    space: Space = static()
    termination_reward: float

    ppo_defaults: ClassVar[Mapping[str, Any]] = {"hidden": (64, 64)}

    @property
    def action_space(self) -> Space:
        return self.space

    def close(self) -> None:
        """End all of its simulators and workers. The next reset starts new ones."""
        self._pool.close()

    def reset(
        self, key: PRNGKeyArray, *, offset: Float[ArrayLike, ""] | None = None
    ) -> tuple[State, TimeStep]:
        state, seen = super().reset(key, offset=offset)
        state = HostedState(**vars(state), slot=jnp.asarray(self._usage.slot, jnp.int32))
        state = self._asked(self._pool.reset, key, state, jnp.zeros(0, jnp.int32), copy=True)
        return state, self._seen_anew(key, state, seen)

    def step(self, key: PRNGKeyArray, state: Any, action: ArrayLike) -> tuple[State, TimeStep]:
        near_end = state.clock + 2 >= self._stay(state)
        state = self._asked(self._pool.step, key, state, self._words(action), copy=near_end)
        following, seen = super().step(key, state, action)
        cut_short = (state.physical.reply[TRUNCATED] > 0) & (not self.task.restart)
        following = following.replace(blocks_left=jnp.where(cut_short, 0, following.blocks_left))
        return HostedState(**vars(following), slot=state.slot), seen.replace(
            truncated=seen.truncated | cut_short
        )

    def initial(self, key: PRNGKeyArray, phase: Int[Array, ""]) -> Latest:
        handle = Handle(number=jnp.zeros(2, jnp.int32), copied=jnp.bool(False))
        return Latest(handle=handle, reply=jnp.zeros(self._survey.reply_size, jnp.float32))

    def transition(
        self, key: PRNGKeyArray, physical: Latest, action: Array, phase: Int[Array, ""]
    ) -> Outcome:
        reply, flags = physical.reply, self._survey.info
        numbers = zip(flags, reply[len(reply) - len(flags) :], strict=True)
        info = {name: value != 0 if flags[name] else value for name, value in numbers}
        terminated = reply[TERMINATED] > 0
        if self.task.restart:
            info |= {"task_terminated": terminated, "task_truncated": reply[TRUNCATED] > 0}
        return Outcome(
            physical=physical,
            reward=reply[REWARD] + jnp.where(terminated, self.termination_reward, 0),
            terminated=False if self.task.restart else terminated,
            info=info,
        )

    def observe(self, key: PRNGKeyArray, physical: Latest, phase: Int[Array, ""]) -> Float[Array, " obs"]:
        return physical.reply[OBS : OBS + self._survey.obs_size]

    def legal_actions(self, physical: Latest, phase: Int[Array, ""]) -> Bool[Array, " options"] | None:
        if not self._survey.mask_size:
            return super().legal_actions(physical, phase)
        return physical.reply[OBS + self._survey.obs_size :][: self._survey.mask_size] == 0

    def graph(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            f"{self._title} is a simulator, which gives no graph. A certificate needs a finite environment's "
            "table of transitions: see envs.from_toy_text and envs.from_outcomes"
        )

    @property
    def _title(self) -> str:
        return self._survey.name

    @property
    def _pool(self) -> "Pool":
        return vars(self.task)["pool"]

    @property
    def _survey(self) -> Survey:
        assert self._pool.survey is not None
        return self._pool.survey

    @property
    def _why_uncopyable(self) -> str | None:
        if "uncopyable" not in vars(self.task):
            vars(self.task)["uncopyable"] = self._pool.ask("why_uncopyable")
        reason = vars(self.task)["uncopyable"]
        return reason and f"{self._title} cannot be copied ({reason})"

    def _finish(self, after: Array) -> Array:
        def finish(rows: np.ndarray) -> np.ndarray:
            self._pool.finish({*rows[:, 0].tolist()})
            return rows[:, 1:]

        row = jnp.append(
            self._usage.label, jax.lax.bitcast_convert_type(after.astype(jnp.float32), jnp.int32)
        )
        words = _on_host(finish, row, after.size).reshape(after.shape)
        return jax.lax.bitcast_convert_type(words, jnp.float32).astype(after.dtype)

    def _words(self, action: ArrayLike) -> Int[Array, " action"]:
        """Always one that the simulator can take, or a seed that diverges would stop the others too."""
        action, space = jnp.ravel(jnp.asarray(action)), self.space
        if action.size != np.prod(space.shape):
            raise TypeError(
                f"an action in {space} has shape {space.shape}, and this has {action.size} numbers"
            )
        if not isinstance(space, Box):
            return jnp.clip(action.astype(jnp.int32), 0, np.array(space.sizes, np.int32) - 1)
        low, high = np.array([space.low, space.high], np.float32)
        action = jnp.clip(jnp.nan_to_num(action.astype(jnp.float32)), low, high)
        return jax.lax.bitcast_convert_type(action, jnp.int32)

    def _asked(self, call: Any, key: PRNGKeyArray, state: Any, action: Array, *, copy: Any) -> HostedState:
        """`state`, with the simulator's reply."""
        bits, handle = jax.random.key_data(key), state.physical.handle
        head = Request(
            slot=state.slot,
            label=self._usage.label,
            source=handle.number[0],
            moment=handle.number[1],
            phase=self.schedule.order[state.block],
            seed=(bits[0] ^ bits[1]) & 0x7FFFFFFF,
            copy=copy & self._usage.copies,
            goes_on=(state.blocks_left > 1) & (self.phases > 1),
        )
        request = jnp.concatenate([jnp.stack([jnp.asarray(x).astype(jnp.int32) for x in head]), action])
        words = _on_host(call, request, 2 + self._survey.reply_size)
        reply = jax.lax.bitcast_convert_type(words[2:], jnp.float32)
        latest = Latest(handle=Handle(number=words[:2], copied=reply[COPIED] > 0), reply=reply)
        return state.replace(physical=latest, slot=jnp.where(state.slot > 0, words[0], state.slot))


def _on_host(
    function: Callable[[np.ndarray], np.ndarray], row: Int[Array, " given"], size: int
) -> Int[Array, " size"]:
    """`function` of the rows of every `vmap` around it, in one call."""

    def of_rows(rows: Any) -> np.ndarray:
        rows = np.asarray(rows)
        return function(rows.reshape(-1, rows.shape[-1])).reshape(*rows.shape[:-1], size)

    def in_place(_context: Any, out: Any, rows: Any) -> None:
        np.asarray(out)[...] = of_rows(rows)

    shape = jax.ShapeDtypeStruct((size,), jnp.int32)
    if devices.on_cpu():  # It spares `pure_callback`'s copies to and from JAX arrays.
        return buffer_callback(in_place, shape, vmap_method="broadcast_all")(row)
    return jax.pure_callback(of_rows, shape, row, vmap_method="broadcast_all")


def _check_registered(gymnasium: Any, name: str) -> None:
    try:
        gymnasium.spec(name)
    except gymnasium.error.Error as error:
        raise ValueError(f"make={name!r} is not in Gymnasium's registry: {error}") from None


def _importable(names: Sequence[str]) -> Iterator[type]:
    """The classes that can be found by name, which one that a function made cannot."""
    for name in names:
        with contextlib.suppress(ImportError, AttributeError, ValueError):
            yield pkgutil.resolve_name(name)


def _phases(given: Any) -> tuple[Phase, ...]:
    listed: list[Any] = [
        {} if each is None else each for each in (given if isinstance(given, list | tuple) else [given])
    ]
    for phase in (listed := listed or [{}]):
        if not (callable(phase) or (isinstance(phase, Mapping) and all(isinstance(x, str) for x in phase))):
            raise TypeError(
                "each of phases must be a dict of attributes, such as {'g': 2.0}, or a function of the "
                f"unwrapped environment; not {phase!r}"
            )
    if any(map(callable, listed)) and {} in listed:
        raise ValueError(
            f"phase {listed.index({})} sets nothing, and so would keep what another phase's function "
            "changed; give it a function that sets the usual values"
        )
    return tuple(phase if callable(phase) else copy.deepcopy(dict(phase)) for phase in listed)


def _space(space: Any) -> Space:
    if not (sizes := choices(space)):
        return Box(np.ravel(space.low).tolist(), np.ravel(space.high).tolist())
    return MultiDiscrete(sizes) if space.shape else Discrete(sizes[0])
