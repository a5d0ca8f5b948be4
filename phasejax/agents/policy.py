"""A trained policy, ready to act."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, UInt32

from phasejax.agents.architectures import Architecture
from phasejax.agents.controller import Controller, Rule
from phasejax.agents.detector import Detector
from phasejax.agents.ppo import distributions, recurrent
from phasejax.agents.ppo.network import Network, Params, dwell_table, with_memory
from phasejax.agents.ppo.normalizer import Moments
from phasejax.agents.ppo.options import Dwells, overrides
from phasejax.agents.ppo.players import by_environment, by_player, each
from phasejax.core import checks, devices, loops
from phasejax.core.environment import Environment, State, TimeStep, check_environment
from phasejax.core.identity import added
from phasejax.core.policy import AbstractPolicy
from phasejax.core.pytree import is_traced, select, static, take
from phasejax.core.schedule import Schedule, is_hidden, is_random
from phasejax.core.spaces import Box, leaves_a_choice

NO_ACTION = -1
"""What a traced `act`, which cannot raise, gives for a choice that it has no grounds for. A Box's is NaN."""

Memory = Float[Array, "*batch size"] | None
Decision = tuple[Array, Bool[Array, "batch *players"], Memory]
"""The actions, whether there are grounds for each, and the memory after them."""


class _Omitted(int):
    """The default of `occurrence`, which has to be told from a 0 that was given."""


_OMITTED = _Omitted(0)


class Policy(AbstractPolicy):
    """Networks with their normalisers. A run's policy holds every seed, and `policy[0]` is the first.

    The leaves of `params` have the axes [seeds, networks, players] in front, where there are several seeds
    and players. There is one network, or one for each phase.
    """

    params: Params
    obs_moments: Moments | None
    return_moments: Moments | None
    dwells: Dwells
    stream: UInt32[Array, "*seeds 2"]
    """The seed's own randomness for evaluation, the same whatever was trained with that seed."""
    network: Network = static()
    shield: Any = None
    """The fixed or learned shield that it was trained under. See `shielded`."""
    order: Int[Array, "*seeds blocks"] | None = None
    periodic: Bool[Array, "*seeds"] | None = None
    """With `dwells`, these two are the schedule that it was trained on. Version 0.1.0 did not save them."""
    detector: Detector | None = added(None)
    """With `Detected`: what tells the networks the phase and the clock."""

    _trusted = True

    @property
    def architecture(self) -> Architecture:
        return cast(Architecture, self.network.architecture)

    def __len__(self) -> int:
        if self.stream.ndim == 1:
            raise TypeError("this policy is already a single seed's")
        return len(self.stream)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> Self:
        seeds = len(self)
        if isinstance(index, int | np.integer) and not -seeds <= index < seeds:
            raise IndexError(f"the policy holds {seeds} seeds, so there is no policy[{index}]")
        return take(self, np.array(index) if isinstance(index, list) else index)

    def __repr__(self) -> str:
        seeds = "" if self.stream.ndim == 1 else f", seeds={len(self)}"
        kind = self.architecture if self.detector is None else f"Detected({self.architecture})"
        return f"Policy({kind}, hidden={self.network.hidden}{seeds})"

    def shielded(self, env: Environment) -> Environment:
        """The bare `env` under the shield that this seed was trained with, as it stood at the end."""
        check_environment(env)
        if self.shield is None:
            raise ValueError("this policy carries no shield; it was trained without one")
        if self.stream.ndim > 1:
            raise ValueError(
                f"this policy holds {len(self)} seeds; pick one first, as in policy[0].shielded(game)"
            )
        return self.shield.around(env)

    def controller(
        self,
        *,
        env: Environment | None = None,
        schedule: Schedule | None = None,
        seed: int | None = None,
        player: int | None = None,
        rule: Rule | None = None,
    ) -> Controller:
        """This seed for a real plant: `reset()`, then `act(obs)` once a step. It keeps the phase and clock.

        `act` returns a NumPy array, and then the clock moves on. After an error, such as for an observation
        that is not finite, it has not. The controller's `time`, `phase` and `clock` are those of the next
        action. It never truncates: a periodic schedule goes on, and any other repeats its last block.

        It keeps the memory of a policy that has one, and the detector of `Detected`, whose probability of
        each phase is then `belief`. On a random schedule it cannot know the phase. A policy that needs it is
        told, as in `act(obs, phase=1)`, and the clock starts anew whenever that changes; give `clock` too
        where a phase can follow itself. The controller's `phase` and `clock` are then those of the last
        action, or the detector's estimates, or else None.

        Under a shield, `act` returns the action that the shield lets through, and the controller's `budget`
        is the remaining risk at the last action. The shield has to know the plant's state:

        - In a built-in game, the observation tells it.
        - In a game from `from_outcomes` it does too, if you give `env`.
        - Elsewhere, or if two states look alike, give `env` and call `act(obs, physical=...)`, with the state
          as `initial` returns it.
        - To run the shield yourself, call `act(obs, action_mask=..., budget=...)`.

        A state or a move that the shield's model rules out gives a warning. `certified` is then false, and
        only the safest actions are played until a reset. For an `obs` of no state, they are the nearest's.

        The controller counts violations. It cannot see an episode's last state, so end each with
        `reset(violated=...)`, which takes a flag for each player. If they are too frequent for the risk
        limit, it warns, and `alarm` turns true. While the limit holds, the chance of that is at most 1% ever.

        An `AdaptiveShield` was tested with the trained network, so its test does not cover a `rule`. If it
        passed only with sampled actions, the controller warns unless it has a `seed`. Without a shield, a
        policy that was trained with masks needs `act(obs, action_mask=...)`.

        Version 0.1.0 did not save the order of the phases. Give its policies a `schedule`; without one the
        phases are taken in turn, with a warning, or refused if they repeat.

        Args:
            env: the bare environment, which a shield needs unless it is a built-in game. It cannot be a
                view from `fix_phase`.
            schedule: another than it was trained on, with the same phases. By default that of any `env`.
            seed: sample the actions, from this seed. By default the most likely one is played.
            player: in a game, the one seat to play, while others really play the rest. What you give and get
                then has no axis of players.
            rule: your own, to play under the shield in the networks' place: an `AbstractPolicy`, or any
                Python function of a time step. That has `obs`, `action_mask`, `budget`, `phase`, `clock` and
                `occurrence`. The shield replaces an action that it forbids with its safest.
        """
        if self.stream.ndim > 1:
            raise ValueError(f"this policy holds {len(self)} seeds; pick one first, as in policy[0]")
        return Controller(self, env, schedule, seed, player, rule)

    def act(
        self,
        obs: Float[ArrayLike, "*batch obs"],
        *,
        phase: Int[ArrayLike, "*#batch"] | None = None,
        clock: Int[ArrayLike, "*#batch"] | None = None,
        occurrence: Int[ArrayLike, "*#batch"] = _OMITTED,
        action_mask: Bool[ArrayLike, "*#batch options"] | None = None,
        budget: Float[ArrayLike, "*#batch"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Array:
        """The action for one observation or a batch: the most likely one, or with `key` a sample.

        `phase`, `clock`, `occurrence`, `action_mask` and `budget` are needed where they could change the
        action. In a game, `obs`, `action_mask`, `budget` and the action have a player axis after any batch
        axes. It can be jitted; values that would be refused, such as NaN, then give -1, or NaN for a Box.

        Args:
            obs: raw, as `observe` returns it.
            phase, clock, budget: the time step's. Each is needed if the policy reads it.
            occurrence: needed if a phase repeats, the policy reads the occurrence or the clock of blocks that
                differ in length, and `clock` does not tell which block this is.
            action_mask: needed if the policy was trained under a shield, or with a mask that depends on the
                state or forbids anything. Version 0.1.0 did not save that, so an unshielded policy of its
                warns without a mask; pass one, all True if need be.

        Raises:
            TypeError: if one that is needed is left out, or the policy has a memory or a detector. Those act
                through `controller`, or through `reset` and `step`.
            ValueError: if `obs` or `budget` is not finite, nothing is legal, or the weights have diverged.
        """
        if self._memory_size:
            raise TypeError(
                "this policy remembers earlier steps, so one observation does not decide its action; use "
                "policy.controller(), or carry the memory yourself with policy.reset and policy.step"
            )
        return self._act(obs, phase, clock, occurrence, action_mask, budget, key, None)[0]

    def reset(self, key: PRNGKeyArray | None, ts: TimeStep) -> Memory:
        """The memory at the start of an episode: a vector of zeros, or None for a policy that has none."""
        size = self._memory_size
        return jnp.zeros((*np.shape(ts.obs)[:-1], size), jnp.float32) if size else None

    def step(self, key: PRNGKeyArray | None, memory: Memory, ts: TimeStep) -> tuple[Array, Memory]:
        """`act` on a time step, with the memory: a sample, or with None for `key` the most likely action."""
        wanted = (*np.shape(ts.obs)[:-1], self._memory_size)
        if self._memory_size and (memory is None or np.shape(memory) != wanted):
            raise ValueError(f"memory must be an array of shape {wanted}, from reset or from the last step")
        memory = memory if self._memory_size else None
        return self._act(ts.obs, ts.phase, ts.clock, ts.occurrence, ts.action_mask, ts.budget, key, memory)

    @property
    def _memory_size(self) -> int:
        return self.network.memory_size + (0 if self.detector is None else sum(self.detector.sizes))

    @property
    def _weights(self) -> Any:
        return self.params, self.detector and self.detector.params

    @property
    def _needs_phase(self) -> bool:
        return self.detector is None and self.network.needs_phase

    def _act(
        self,
        obs: Any,
        phase: Any,
        clock: Any,
        occurrence: Any,
        action_mask: Any,
        budget: Any,
        key: Any,
        memory: Memory,
    ) -> tuple[Array, Memory]:
        if self.stream.ndim > 1:
            raise ValueError(f"this policy holds {len(self)} seeds; pick one first, as in policy[0].act(...)")
        if self.detector is not None:
            phase = clock = occurrence = 0
        network = self.network
        players = () if network.players is None else (network.players,)
        wanted = (*players, network.obs_size)
        obs = jnp.asarray(obs, jnp.float32)
        if obs.shape[-len(wanted) :] != wanted:
            raise ValueError(f"obs must end in shape {wanted}, but has shape {obs.shape}")
        needs = {
            "phase": (
                phase,
                network.phases > 1 and (network.reads_phase or network.specialised or network.reads("clock")),
            ),
            "clock": (clock, network.reads("clock")),
            "budget": (budget, network.reads_budget),
            "action_mask": (action_mask, network.masked or network.reads_budget),
        }
        for name, (value, needed) in needs.items():
            if needed and value is None:
                raise TypeError(f"this policy needs {name}=, as the environment's time step gives it")
        if action_mask is not None:
            action_mask = _checked_mask(network, action_mask)
        elif network.masked is None and not isinstance(network.space, Box):
            warnings.warn(
                "this policy does not record whether its environment forbids actions, so without "
                "action_mask= it may play one. Pass the time step's mask, or one that is all True",
                stacklevel=2,
            )
        given_phase, phase = phase, _index("phase", phase, network.phases - 1)
        clock = _index("clock", clock, None)
        if occurrence is _OMITTED or occurrence is None:
            occurrence = _implied_occurrence(self, None if given_phase is None else phase, clock)
        occurrence = _index("occurrence", occurrence, network.occurrences - 1)
        # A policy that is blind to the phase may be told the occurrence alone.
        known = given_phase is not None and not is_traced(phase, occurrence, self.dwells)
        if known and not np.all(np.asarray(self.dwells)[phase, occurrence]):
            raise ValueError(f"the schedule has no occurrence {occurrence} of phase {phase}")
        action, sound, memory = grounded_actions(
            self, obs, phase, clock, occurrence, action_mask, budget, key, memory
        )
        if not is_traced(sound) and not np.asarray(sound):
            for name, value in (("obs", obs), ("budget", budget if network.reads_budget else 0)):
                if not np.isfinite(np.asarray(value)).all():
                    raise ValueError(f"{name} holds NaN or infinity, so there is no action to choose")
            raise ValueError("the policy's outputs are not finite; see Run.diverged for its seed")
        return action, memory

    def _respond_all(
        self,
        env: Environment,
        key: PRNGKeyArray,
        memory: Memory,
        state: State,
        seen: TimeStep,
        *,
        stochastic: bool,
        phase: Int[Array, ""] | None,
    ) -> tuple[Array, Memory]:
        timetable = self.detector is None and not is_random(env.schedule)
        policy = self.replace(network=dataclasses.replace(self.network, timetable=timetable))
        decide = _decider(policy, phase, dwell_table(env.schedule), key if stochastic else None)
        action, _, memory = remembering(policy, decide, seen, memory)
        return action, memory

    def _is_finite(self) -> Bool[Array, ""]:
        return jnp.isfinite(ravel_pytree(self._weights)[0]).all()

    def _check(self, env: Environment, name: str) -> None:
        trained = self.network
        offered = Network.for_environment(env, trained.architecture, trained.hidden)
        if trained.reads_budget != offered.reads_budget:
            side = "under" if trained.reads_budget else "without"
            raise ValueError(f"the {name} was trained {side} a shield, so it must be evaluated {side} one")
        self._check_hidden(env.schedule, name)
        uses_phase = trained.reads_phase or trained.specialised or self.detector is not None
        fields = (
            ["space", "obs_size", "players"]
            + ["phases"] * uses_phase
            + ["occurrences"] * trained.reads("occurrence")
        )
        for field in fields:
            if getattr(trained, field) != getattr(offered, field):
                raise ValueError(
                    f"the {name} was trained with {field}={getattr(trained, field)}, but this environment "
                    f"has {field}={getattr(offered, field)}"
                )

    def _check_hidden(self, schedule: Schedule, name: str) -> None:
        if is_hidden(schedule) and self._needs_phase:
            raise ValueError(
                f"the {name} needs the phase or the clock, and this schedule is hidden; train "
                "Shared(phase=False, clock=False), the same with memory=32, or Detected(...)"
            )


def outputs(policy: Policy, index: Any, seen: TimeStep, dwells: Dwells) -> tuple[Array, Array | None]:
    """Network `index`'s means or logits, and its log-std, for the time steps of each player."""
    if policy._memory_size:
        raise ValueError(
            "this needs a policy that acts on the present state alone, and this one has a memory"
        )
    return _outputs(policy, index, seen, dwells, None)[:2]


def remembering(
    policy: Policy, decide: Callable[[TimeStep, Memory], Decision], seen: TimeStep, memory: Memory
) -> Decision:
    """`decide`, which is given the networks' part of the memory, and the phase as a detector has it."""
    network, detector = policy.network, policy.detector
    if memory is None:
        return decide(seen, None)
    own = memory[..., -network.memory_size :] if network.memory_size else None
    if detector is not None:
        trail = detector.see(detector.trail(memory), seen.obs)
        seen = seen.replace(phase=trail.phase, clock=trail.clock, occurrence=jnp.zeros_like(trail.phase))
    if own is not None and network.specialised:
        # The mark names the specialist, since one cannot read another's memory.
        mark = (1 + seen.phase).astype(jnp.float32).reshape(-1, *[1] * (own.ndim - 1))
        action, sound, own = decide(seen, jnp.where(own[..., -1:] == mark, own, 0))
        own = jnp.where(np.arange(network.memory_size) + 1 == network.memory_size, mark, 1) * jnp.asarray(own)
    else:
        action, sound, own = decide(seen, own)
    if detector is None:
        return action, sound, own
    trail = trail._replace(action=recurrent.encoded(network.space, action))
    return action, sound & jnp.isfinite(trail.belief).all(-1), with_memory(jnp.concatenate(trail, -1), own)


def _outputs(
    policy: Policy, index: Any, seen: TimeStep, dwells: Dwells, memory: Memory
) -> tuple[Array, Array | None, Array]:
    """Also what the networks read."""
    network = policy.network

    def of_player(params: Params, moments: Moments | None, seen: TimeStep, memory: Memory) -> Any:
        features = network.features(seen, dwells)
        features = network.recall(
            params, with_memory(moments.standardize(features) if moments else features, memory)
        )
        return network.actor(params, features, seen.phase, recalled=True), params.get("log_std"), features

    params, moments = take((policy.params, policy.obs_moments), index if network.specialised else 0)
    return each(network.players, of_player)(params, moments, seen, memory)


def _decider(policy: Policy, phase: Any, dwells: Dwells, key: PRNGKeyArray | None) -> Callable[..., Decision]:
    """`phase` is the one that a whole batch is known to be in, or None."""
    if policy.network.specialised and (phase is None or policy.detector is not None):
        return functools.partial(_routed, policy, dwells, key)
    return functools.partial(_decide, policy, phase, dwells, key)


def _routed(
    policy: Policy, dwells: Dwells, key: PRNGKeyArray | None, seen: TimeStep, memory: Memory
) -> Decision:
    """`_decide` for specialists in a batch of mixed phases, each by the network of its own."""
    phases = jnp.arange(policy.network.phases)

    def by(index: Any) -> Decision:
        return _decide(policy, index, dwells, key, seen, memory)

    if not devices.on_cpu():
        return take(jax.vmap(by)(phases), (seen.phase, jnp.arange(len(seen.phase))))

    def serve(decided: Any, index: Int[Array, ""]) -> tuple[Any, None]:
        own = seen.phase == index
        return loops.if_needed(own, lambda: select(own, by(index), decided), decided), None

    return jax.lax.scan(serve, jax.tree.map(jnp.zeros_like, jax.eval_shape(by, 0)), phases)[0]


def _decide(
    policy: Policy, index: Any, dwells: Dwells, key: PRNGKeyArray | None, seen: TimeStep, memory: Memory
) -> Decision:
    """By network `index`. There are grounds for an action if the numbers behind it are finite."""
    network = policy.network
    players, space = network.players, network.space
    swapped = functools.partial(jax.tree.map, functools.partial(by_environment, players))
    seen = by_player(players, seen)
    noise = None if key is None else distributions.draw_noise(space, key, seen.phase.shape)
    choose = each(players, lambda *parts: distributions.choose(space, *parts))
    scores, log_std, recalled = _outputs(policy, index, seen, dwells, swapped(memory))
    action = distributions.playable(space, choose(scores, log_std, seen.action_mask, noise))
    finite = jnp.isfinite(scores).all(-1) & jnp.isfinite(seen.obs).all(-1)
    return swapped((action, finite, each(players, network.memory_after)(recalled, action)))


def _switched(policy: Policy, seen: TimeStep, memory: Memory) -> Decision:
    """`_routed` for a batch of one. Each specialist's weights are then constants, which no row copies."""
    network, learned = dataclasses.replace(policy.network, unsplit=True), (policy.params, policy.obs_moments)
    branches = [
        functools.partial(
            _decide,
            policy.replace(params=params, obs_moments=moments, network=network),
            0,
            policy.dwells,
            None,
        )
        for params, moments in (take(learned, np.array([phase])) for phase in range(network.phases))
    ]
    return jax.lax.switch(seen.phase[0], branches, seen, memory)


@jax.jit(static_argnames="exported")
def grounded_actions(
    policy: Policy,
    obs: Array,
    phase: Any,
    clock: Any,
    occurrence: Any,
    mask: Any,
    budget: Any,
    key: Any,
    memory: Memory = None,
    *,
    exported: bool = False,
) -> tuple[Array, Bool[Array, ""], Memory]:
    """The actions, whether there are grounds for them all, and the memory, which a row with none keeps."""
    network = policy.network
    players = () if network.players is None else (network.players,)
    batch = obs.shape[: obs.ndim - len(players) - 1]

    def rows(value: Any, *shape: int) -> Any:
        return (
            None if value is None else jnp.broadcast_to(jnp.asarray(value), batch + shape).reshape(-1, *shape)
        )

    seen = TimeStep(
        obs=rows(obs, *players, network.obs_size),
        reward=rows(0.0, *players),
        terminated=rows(False),
        truncated=rows(False),
        phase=rows(phase),
        clock=rows(clock),
        occurrence=rows(occurrence),
        action_mask=rows(mask, *players, distributions.output_size(network.space)),
        budget=rows(None if budget is None else jnp.asarray(budget, jnp.float32), *players),
        info={},
    )
    decide = _decider(policy, None if jnp.ndim(phase) else phase, policy.dwells, key)
    if exported and network.specialised:
        decide = functools.partial(_switched, policy)
    before = rows(memory, *players, policy._memory_size)
    action, sound, after = remembering(policy, decide, seen, before)
    # These are refused sooner unless they are traced.
    for read, index, count in (
        (network.reads_phase or network.specialised, seen.phase, network.phases),
        (network.reads("occurrence"), seen.occurrence, network.occurrences),
    ):
        if read and policy.detector is None:
            sound &= ((index >= 0) & (index < count)).reshape(-1, *[1] * len(players))
    if seen.action_mask is not None:
        sound &= leaves_a_choice(network.space, seen.action_mask)
    action = select(sound, action, jnp.full_like(action, jnp.nan if action.dtype.kind == "f" else NO_ACTION))
    if memory is not None:
        after = select(sound, jnp.asarray(after), before).reshape(memory.shape)
    return action.reshape(batch + action.shape[1:]), sound.all(), after


def _implied_occurrence(policy: Policy, phase: Any, clock: Any) -> Any:
    """An occurrence that gives the same action as every block in which this phase and clock can fall."""
    network = policy.network
    reads_clock, reads_occurrence = network.reads("clock"), network.reads("occurrence")
    if network.occurrences == 1 or not (reads_clock or reads_occurrence):
        return 0
    if not is_traced(policy.dwells):
        any_phase = network.phases > 1 and (phase is None or is_traced(phase))
        dwells = np.asarray(policy.dwells)[... if any_phase else phase if network.phases > 1 else 0]
        placed = reads_clock and not any_phase and not is_traced(clock)
        elapsed = np.asarray(clock)[..., None] if placed else 0
        possible = dwells > elapsed
        # A clock that has overrun every block rules none out.
        possible = np.where(possible.any(-1, keepdims=True), possible, dwells > 0)
        if reads_occurrence:
            doubt = possible.sum(-1) > 1
        else:
            lengths = np.ma.masked_where(~possible, np.broadcast_to(dwells, possible.shape))
            # Every block's clock starts at the same angle, but not at the same count down.
            angle = placed and not overrides(network.architecture, "clock_features")
            doubt = (lengths.min(-1) < lengths.max(-1)) & (np.asarray(clock) > 0 if angle else True)
        if not np.any(doubt):
            return possible.argmax(-1) if placed else 0
    raise TypeError(
        "this policy needs occurrence=, as the environment's time step gives it: the schedule repeats a "
        "phase, and the action depends on which of its blocks this is"
    )


def _index(name: str, value: Any, most: int | None) -> Any:
    if isinstance(value, jax.core.Tracer):
        return value
    indices = np.asarray(0 if value is None else value)
    for index in np.unique(indices):
        checks.whole(name, index, least=0, most=most)
    return indices.astype(np.int32)


def _checked_mask(network: Network, mask: Any) -> Bool[Array, "*batch options"]:
    if isinstance(network.space, Box):
        raise ValueError("a Box action takes no action_mask")
    options = sum(network.space.sizes)
    traced = is_traced(mask)
    mask = jnp.asarray(mask) if traced else np.asarray(mask)
    if mask.shape[-1:] != (options,):
        raise ValueError(f"action_mask must end in shape ({options},), but has shape {mask.shape}")
    if not traced:
        # Read as flags, a mask that is added to logits would allow just what it forbids.
        if not np.all(mask >= 0):
            raise ValueError(f"action_mask must be True where legal and False elsewhere, not {mask.min()}")
        if not leaves_a_choice(network.space, mask).all():
            raise ValueError("action_mask leaves a choice with no legal option")
    return mask.astype(bool)
