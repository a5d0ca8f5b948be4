"""A trained policy, ready to act."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, UInt32

from phasejax.agents import distributions
from phasejax.agents.architectures import Architecture
from phasejax.agents.network import Dwells, Network, Params
from phasejax.agents.normalizer import Moments
from phasejax.agents.players import by_environment, by_player, each
from phasejax.core import checks
from phasejax.core.environment import Environment, TimeStep, check_environment
from phasejax.core.pytree import Frozen, static, take
from phasejax.core.spaces import Box


class Policy(Frozen):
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

    @property
    def architecture(self) -> Architecture:
        return self.network.architecture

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
        return f"Policy({self.architecture}, hidden={self.network.hidden}{seeds})"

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

    def act(
        self,
        obs: Float[ArrayLike, "*batch obs"],
        *,
        phase: Int[ArrayLike, "*#batch"] | None = None,
        clock: Int[ArrayLike, "*#batch"] | None = None,
        occurrence: Int[ArrayLike, "*#batch"] = 0,
        action_mask: Bool[ArrayLike, "*#batch options"] | None = None,
        budget: Float[ArrayLike, "*#batch"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Array:
        """The action for one observation or a batch: the most likely one, or with `key` a sample.

        `phase`, `clock` and `budget` are needed where the policy reads them. In a game, `obs`,
        `action_mask`, `budget` and the action have a player axis after any batch axes. It can be jitted.
        """
        if self.stream.ndim > 1:
            raise ValueError(f"this policy holds {len(self)} seeds; pick one first, as in policy[0].act(...)")
        network = self.network
        players = () if network.players is None else (network.players,)
        wanted = (*players, network.obs_size)
        obs = jnp.asarray(obs, jnp.float32)
        if obs.shape[-len(wanted) :] != wanted:
            raise ValueError(f"obs must end in shape {wanted}, but has shape {obs.shape}")
        needs = {
            "phase": (
                phase,
                network.phases > 1
                and (network.reads_phase or network.specialised or network.architecture.clock),
            ),
            "clock": (clock, network.architecture.clock),
            "budget": (budget, network.reads_budget),
        }
        for name, (value, needed) in needs.items():
            if needed and value is None:
                raise TypeError(f"this policy needs {name}=, as the environment's time step gives it")
        if action_mask is not None:
            action_mask = _checked_mask(network, action_mask)
        phase = _index("phase", phase, network.phases - 1)
        occurrence = _index("occurrence", occurrence, network.occurrences - 1)
        traced = any(isinstance(value, jax.core.Tracer) for value in (phase, occurrence, self.dwells))
        if not traced and not np.all(np.asarray(self.dwells)[phase, occurrence]):
            raise ValueError(f"the schedule has no occurrence {occurrence} of phase {phase}")
        return _act(self, obs, phase, _index("clock", clock, None), occurrence, action_mask, budget, key)


def outputs(policy: Policy, index: Any, seen: TimeStep, dwells: Dwells) -> tuple[Array, Array | None]:
    """Network `index`'s means or logits, and its log-std, for the time steps of each player."""
    network = policy.network

    def of_player(params: Params, moments: Moments | None, seen: TimeStep) -> tuple[Array, Array | None]:
        features = network.features(seen, dwells)
        features = moments.standardize(features) if moments else features
        return network.actor(params, features, seen.phase), params.get("log_std")

    params, moments = take((policy.params, policy.obs_moments), index if network.specialised else 0)
    return each(network.players, of_player)(params, moments, seen)


def decide(policy: Policy, index: Any, seen: TimeStep, dwells: Dwells, key: PRNGKeyArray | None) -> Array:
    """Network `index`'s actions in a batch of environments."""
    players, space = policy.network.players, policy.network.space
    seen = by_player(players, seen)
    noise = None if key is None else distributions.draw_noise(space, key, seen.phase.shape)
    choose = each(players, lambda *parts: distributions.choose(space, *parts))
    action = choose(*outputs(policy, index, seen, dwells), seen.action_mask, noise)
    return by_environment(players, distributions.playable(space, action))


@jax.jit
def _act(
    policy: Policy, obs: Array, phase: Any, clock: Any, occurrence: Any, mask: Any, budget: Any, key: Any
) -> Array:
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
    if network.specialised and jnp.ndim(phase):
        every = jax.lax.map(
            lambda index: decide(policy, index, seen, policy.dwells, key), jnp.arange(network.phases)
        )
        action = every[seen.phase, jnp.arange(len(seen.phase))]
    else:
        action = decide(policy, phase, seen, policy.dwells, key)
    return action.reshape(batch + action.shape[1:])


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
    sizes, mask = network.space.sizes, jnp.asarray(mask, bool)
    if mask.shape[-1:] != (sum(sizes),):
        raise ValueError(f"action_mask must end in shape ({sum(sizes)},), but has shape {mask.shape}")
    if not isinstance(mask, jax.core.Tracer):
        starts = np.cumsum(sizes) - sizes
        if not np.logical_or.reduceat(np.asarray(mask), starts, axis=-1).all():
            raise ValueError("action_mask leaves a choice with no legal option")
    return mask
