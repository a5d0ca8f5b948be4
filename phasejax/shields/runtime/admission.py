"""From certificates to a shielded environment, refusing any that does not hold for it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from phasejax.certify.certificate import Certificate, first_bound
from phasejax.certify.inequality import broken_inequality
from phasejax.certify.report import rounded
from phasejax.certify.validator import validate
from phasejax.core import checks
from phasejax.core.binding import Binding
from phasejax.core.environment import Environment
from phasejax.core.graph import Graph
from phasejax.core.phase_graph import PhaseGraph
from phasejax.shields.runtime import fills
from phasejax.shields.runtime.coverage import check_holds_phases
from phasejax.shields.runtime.kernel import KernelBuilder, SparseKernel
from phasejax.shields.runtime.phased import PhaseTables
from phasejax.shields.runtime.shielded import MODES, Shielded, check_environment
from phasejax.shields.runtime.tables import ShieldTables
from phasejax.shields.runtime.tasks import TaskTables


def shield(
    env: Environment,
    certificate: Certificate | Sequence[Certificate],
    *,
    player: int | None = None,
    mode: str = "egalitarian",
) -> Shielded:
    """Mask the actions of `env` so that any policy stays within the certificate's risk limit.

    The claim is for each shielded player and one episode: an unsafe state is reached with probability at most
    `certificate.max_risk`. It holds only if the certificate's model of the game and the opponent does.
    `ts.budget` is the remaining risk, and a masked action is replaced by the safest one. A player with no
    shield keeps its own mask, and observes a remaining risk of 1.

    If the certificate's graph has a rule, the shield runs its automaton, and breaking the rule is unsafe. If
    it has a goal, the risk is that of not reaching one within the certificate's horizon, before any unsafe
    state. From the arrival on, nothing is masked and nothing is claimed.

    The policy does not observe the automaton's state. A missed goal or a broken rule is counted by
    `analysis.safety`, but not by the training metric "violation_rate". Tell a controller of one with
    `reset(violated=True)`. Specialists are refused if a block is shorter than a goal's horizon.

    A specialist's episode is one block, and is certified only if the bound of its first state fits the risk
    limit. Its shield still looks past the end of the block. At a limit of 0 it therefore hands over only
    states from which the rest can be played safely. Above 0 it may hand over a state with no safe way on,
    with a probability within the limit. `shield_violated` counts a handoff into an unsafe state.

    Each step's `info` has these entries, with one value a player:

    - `shield_action`: the action that was played.
    - `shield_replaced`, `shield_replacements`: whether the given action was replaced, and how many have been
      in this episode.
    - `shield_certified`: whether the bound has covered the episode so far. It is false without a shield.
      A true flag does not show that the model's probabilities are right.
    - `shield_violated`: whether the player has been in a state that the graph calls unsafe, in this episode.
      With a goal: whether it has failed, by that, by the deadline, or by an end of play short of a goal.
    - `shield_arrived`, only with a goal: whether the player has reached one safely and in time.
    - `shield_memory`, only with a rule: the number of the automaton's state.
    - `shield_budget`, `shield_slack`, `shield_floor`: the remaining risk before the step, the slack that each
      successor was given, and the lowest opponent level kept. The result's `commitment(ts.info, player)`
      gives the remaining risk that each state would have inherited.
    - `shield_mixing`: the probability with which the wanted action was played.

    `shield_state` and `shield_successor` (the graph's states before and after), `shield_time` (the steps
    before this one) and `shield_generation` (a learned shield's refreshes before this episode) have no player
    axis.

    A certificate is for episodes that start with the schedule. Where `PPO(stagger=True)` would start one
    later, in a state whose bound is over the risk limit or with less time left than a goal's horizon,
    it starts at the beginning instead.

    On a random schedule, `graph_state` must tell the phases apart (`state.block`), and also their ages
    (`state.clock`) unless the stays are geometric. A hidden schedule takes no shield.

    The shield computes in float32, and rounding can break the certificate's inequality. So the rounded bounds
    are raised until it holds again, and the validator checks them. Costs are rounded up, and the remaining
    risk down, by a few millionths of itself in each step that carries a risk. Risks under about 1e-21 count
    as that much.

    The tables grow with the graph's edges, and the time of a step with the most successors of any action. The
    limits are 16,384 successors of one action, as many opponent actions, and 2³¹ entries with every row
    counted as the widest.

    Args:
        env: An environment with `Discrete` actions and a `graph_state` method.
        certificate: From `certify.solve`, on `env.graph()` or another graph that is bound to `env`. A list
            shields several players.
        player: If given, it is checked against the player that the certificate names.
        mode: With "egalitarian_mixed", each player's action is a pair: a wanted action, which is played with
            the largest probability that the remaining risk allows, and an allowed fallback. The mask lists
            the options for the first and then those for the second. A player with no shield plays the first.

    Returns:
        The shielded environment. Its `replace(env=other)` keeps the shield and swaps the environment inside
        it. That checks nothing, and the bound need not hold.

    Raises:
        TypeError: If `env` cannot be shielded, or `certificate` is not one.
        ValueError: If a certificate is infeasible, if only in float32 (the message gives the smallest limit
            that works); is invalid or altered; is for another environment or player, or repeats a player; has
            `mixed=True`; or has a horizon shorter than an episode. With a goal it is the other way round: the
            horizon must be given, and be no longer than an episode. Also if `env` has a shield already.
    """
    actions, mode = check_environment(env), checks.choice("mode", mode, MODES)
    listed: list[Any] = list(certificate) if isinstance(certificate, list | tuple) else [certificate]
    if not listed:
        raise ValueError("the list of certificates is empty; give one for each player to shield")
    by_player: dict[int, Certificate] = {}
    for each in listed:
        owner = _owner(env, each, player)
        if owner in by_player:
            raise ValueError(f"two certificates are for player {owner}; solve each player's own graph")
        by_player[owner] = each
    return Shielded(
        env,
        {owner: _tables(env, each, owner, actions) for owner, each in sorted(by_player.items())},
        max_risk={owner: each.max_risk for owner, each in by_player.items()},
        mode=mode,
    )


def _owner(env: Environment, certificate: Certificate, player: int | None) -> int:
    """The player that a certificate shields, if it is of a kind that can shield `env`."""
    if not isinstance(certificate, Certificate):
        raise TypeError(f"certificate must come from certify.solve, and this is {type(certificate).__name__}")
    graph, name = certificate.graph, type(env).__name__
    if graph.binding is None:
        raise ValueError(
            f"the certificate's graph is bound to no environment, so it says nothing about {name}; "
            "pass environment= to Graph.from_edges"
        )
    owner = graph.binding.player if player is None else checks.whole("player", player, least=0)
    graph.binding.require(Binding.of(env, owner), "the certificate")
    if graph.num_actions > sum(env.action_space.sizes):  # type: ignore[union-attr]
        raise ValueError(f"the certificate's graph has action {graph.num_actions - 1}, which {name} lacks")
    if certificate.mixed:
        raise ValueError(
            "a mixed=True certificate needs a randomised shield, and pure actions cannot honour it; "
            "solve with mixed=False"
        )
    if graph.goal is not None:
        if not 1 <= (certificate.horizon or 0) <= env.episode_steps:
            raise ValueError(
                f"a shield can enforce a goal only within an episode, which in {name} lasts up to "
                f"{env.episode_steps:,} steps, and the certificate has horizon={certificate.horizon}; solve "
                f"with a horizon from 1 to {env.episode_steps}"
            )
    elif certificate.horizon is not None and certificate.horizon < env.episode_steps:
        raise ValueError(
            f"the certificate covers a horizon of {certificate.horizon:,} steps, and an episode of {name} "
            f"lasts up to {env.episode_steps:,}; solve with horizon={env.episode_steps}, or with none"
        )
    if not (validation := validate(graph, certificate)):
        raise ValueError(f"the certificate is invalid: {validation.reason}")
    if isinstance(graph, PhaseGraph):
        _check_times(env, graph)
    check_holds_phases(env, graph)
    return owner


def _check_times(env: Any, graph: PhaseGraph) -> None:
    """The shield reads the time from `graph_state`, and a wrong one would give it another step's bounds."""
    durations = np.asarray(env.schedule.durations)
    block, clock = np.arange(len(durations), dtype=np.int32).repeat(2), (durations - 1).repeat(2)
    clock[::2] = 0

    @jax.jit
    def numbers(env: Any) -> jax.Array:
        state = env.reset(jax.random.key(0))[0]
        return jax.vmap(lambda block, clock: env.graph_state(state.replace(block=block, clock=clock)))(
            block, clock
        )

    given, times = np.asarray(numbers(env)), (durations.cumsum() - durations)[block] + clock
    if (wrong := given // graph.physical_states != times).any():
        raise ValueError(
            f"{type(env).__name__}.graph_state gives {given[wrong][0]} at time {times[wrong][0]} of the "
            f"cycle; it must give schedule.elapsed(state.block, state.clock) * {graph.physical_states} plus "
            "the physical state's number"
        )


def _kernel(graph: Graph, certificate: Certificate, actions: int) -> SparseKernel:
    levels = certificate.levels
    return KernelBuilder(graph, arbitrary=levels is None, actions=actions).kernel(
        graph.probability,
        None if levels is None else levels[certificate.floor :],
        certificate.radius if np.any(certificate.radius) else None,
    )


def _tables(env: Environment, certificate: Certificate, player: int, actions: int) -> ShieldTables:
    """The certificate rounded up to float32, made inductive again, and validated."""
    graph, by_time = certificate.graph, certificate.upper_by_time
    start = certificate.upper[None] if by_time is None else by_time[: env.episode_steps + 1]
    if isinstance(graph, PhaseGraph):
        times = graph.time_in_cycle(np.arange(graph.period + 1 if by_time is None else len(start)))
        start = start.reshape(graph.period, -1)[times] if by_time is None else start
        tables: ShieldTables = PhaseTables.along(
            _kernel(graph.laws, certificate, actions),
            jnp.asarray(graph.law_at[times]),
            jnp.asarray(fills.round_up(start)),
            graph.loop if by_time is None else None,
        )
    else:
        goal = None if graph.goal is None else jnp.asarray(graph.is_goal)
        tables = ShieldTables.solve(
            _kernel(graph, certificate, actions), start=jnp.asarray(fills.round_up(start)), goal=goal
        )
        if goal is not None or graph.memory is not None:
            outlasts = goal is not None and len(start) - 1 > int(np.min(env.schedule.durations))
            memory = jax.tree.map(jnp.asarray, graph.memory)
            tables = TaskTables(**vars(tables), goal=goal, memory=memory, outlasts_block=outlasts)
    bound, safest = np.asarray(tables.bound[0], np.float64), np.asarray(tables.cost[0]).argmin(axis=-1)
    if by_time is None:
        single = dataclasses.replace(certificate, upper=bound[: len(safest)].ravel(), policy=safest.ravel())
    else:
        single = dataclasses.replace(
            certificate,
            upper=first_bound(graph, bound),
            upper_by_time=bound,
            policy=safest,
            horizon=len(safest),
        )
    if reason := broken_inequality(graph, single):
        raise RuntimeError(f"this device's float32 bound failed validation: {reason}")
    demand = float(bound[0, graph.initial].max())
    if demand > float(fills.round_down(certificate.max_risk)):
        verdict = "infeasible" if certificate.status == "infeasible" else "infeasible in float32"
        loose = "" if tables.converged.all() else " (the float32 bound ran out of sweeps, so this is loose)"
        if isinstance(graph, PhaseGraph) and by_time is None:
            loose += f". That is for endless play; for one episode, solve with horizon={env.episode_steps}"
        raise ValueError(
            f"max_risk={certificate.max_risk:g} is {verdict} for player {player}, whose demand is "
            f"{rounded(certificate.demand, up=True)}; the smallest risk limit that a shield can meet is "
            f"{rounded(demand, up=True)}{loose}"
        )
    return tables
