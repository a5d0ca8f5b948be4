"""One state of any environment as a picture."""

import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.ticker import MaxNLocator

from phasejax import envs
from phasejax.certify.certificate import Certificate
from phasejax.certify.report import rounded
from phasejax.core.binding import Binding
from phasejax.core.environment import Environment, State, check_environment
from phasejax.core.figure import Figure
from phasejax.core.phase_graph import PhaseGraph
from phasejax.shields.runtime.shielded import Shielded, ShieldedState
from phasejax.studies.pictures import games, worlds
from phasejax.studies.pictures.board import BLUE, risk_scale

_WORLDS: dict[type, Callable[..., None]] = {
    envs.PhasePendulum: worlds.pendulum,
    envs.PhaseGridWorld: worlds.grid_world,
    envs.HAPS: worlds.platforms,
}
_GAMES: dict[type, Callable[..., None]] = {
    envs.Pursuit: games.pursuit,
    envs.Gathering: games.gathering,
    envs.StagHunt: games.stag_hunt,
    envs.MatrixGame: games.matrix,
    envs.Congestion: games.congestion,
}


def draw(
    env: Environment,
    state: State,
    *,
    certificate: Certificate | None = None,
    axes: Axes | None = None,
    path: str | os.PathLike[str] | None = None,
) -> Figure:
    """A picture of `state`, as `env.reset` or `env.step` returned it.

    The built-in environments have pictures of their own, and a shield adds each player's remaining risk. Any
    other is drawn by its method `draw(axes, physical, phase)`, or else shows its observation as bars.

    In that method, `physical` holds NumPy arrays and `phase` is an int. Fix the limits of the axes there, so
    that an animation stays still.

    Args:
        env: The environment.
        state: One state, not a batch.
        certificate: Put its bound for this state in the title, and colour a built-in game as a heat map. A
            cell shows the bound if the certified player stood there and all else stayed; in a matrix game,
            the bound after that round. Figures are rounded up, and a blank cell is not a state of the graph.
        axes: matplotlib axes to draw on, in place of a new figure.
        path: Also save the figure there.

    Returns:
        The figure. It does not use pyplot's state.

    Raises:
        ValueError: If `state` is a batch, or it or the certificate is for another environment.
    """
    scene = Scene(env, certificate, axes)
    if not isinstance(state, State):
        raise TypeError(
            f"state must be the first value that reset or step returns, not a {type(state).__name__}"
        )
    if np.ndim(state.block):
        raise ValueError("state holds a batch; pick one, as in jax.tree.map(lambda leaf: leaf[0], state)")
    expected = jax.eval_shape(lambda: scene.world.reset(jax.random.key(0))[0].physical)
    if _layout(expected) != _layout(state.physical):
        raise ValueError(
            f"state is not one of this {type(scene.world).__name__}; it has other fields or shapes"
        )
    scene.paint(jax.device_get(state))
    if path is not None:
        scene.figure.savefig(path, dpi=150)
    return scene.figure


class Scene:
    """Axes on which one environment's states are painted."""

    def __init__(self, env: Environment, certificate: Certificate | None, axes: Axes | None = None) -> None:
        check_environment(env)
        if axes is not None and not isinstance(axes, Axes):
            raise TypeError(f"axes must be one matplotlib Axes, not a {type(axes).__name__}")
        self.world: Any = env.env if isinstance(env, Shielded) else env
        self._host = jax.device_get(self.world)
        scripted = isinstance(self.world, envs.ScriptedOpponent) and not hasattr(self.world, "draw")
        self._subject = self._host.game if scripted else self._host
        self._certificate = certificate
        self._phased = isinstance(getattr(certificate, "graph", None), PhaseGraph)
        certified = self._host if self._phased else self._subject
        self._player = 0 if certificate is None else _certified_player(certified, certificate)
        self.axes = axes or Figure(figsize=(4.8, 5), layout="constrained").subplots()
        self.figure: Any = self.axes.figure
        if certificate is not None and not self._phased and _painter(_GAMES, self._subject):
            bar = self.figure.colorbar(ScalarMappable(**risk_scale()), ax=self.axes, shrink=0.7)
            bar.set_ticks([0, 0.01, 0.1, 0.5, 1], labels=["0", "0.01", "0.1", "0.5", "1"], fontsize=8)
            bar.set_label(f"bound on player {self._player}'s risk from each place", fontsize=8)

    def paint(self, state: State, *notes: str) -> None:
        """`state` is on the host. `notes` are further lines of the title."""
        subject, schedule, physical = self._subject, self._host.schedule, state.physical
        phase = int(schedule.order[state.block])
        # Of a longer episode this counts too few steps, which can only raise the risk of a hazard.
        time = int(state.time if isinstance(state, ShieldedState) else state.clock)
        if subject is not self._host:
            physical, time = physical.position, int(physical.played)
        name = subject._title + f", {schedule.label(phase)}" * (schedule.phases > 1 or bool(schedule.names))
        lines = [f"{name}, step {int(state.clock):,} of {int(self._host._stay(state)):,}", *notes]
        if isinstance(state, ShieldedState):
            lines += [
                f"player {p}'s remaining risk {float(held.budget):.3g}" for p, held in state.guards.items()
            ]
        risks = None
        if self._certificate is not None and self._phased:
            # The first cycle has the most steps left, so its bound holds in the later ones too.
            bound = self._certificate.upper[int(_graph_state(self.world, state))]
            horizon = self._certificate.horizon
            within = "" if horizon is None else f", up to step {horizon:,},"
            lines.append(f"risk from here{within} at most {rounded(bound, up=True, digits=3)}")
        elif self._certificate is not None:
            by_time = self._certificate.upper_by_time
            bound = self._certificate.upper if by_time is None else by_time[min(time, len(by_time) - 1)]
            here = int(_graph_state(subject, state.replace(physical=physical)))
            within = "" if by_time is None else f", up to step {len(by_time) - 1:,},"
            lines.append(f"risk from here{within} at most {rounded(bound[here], up=True, digits=3)}")
            risks = games.heat(subject, physical, self._player, bound)
        if hasattr(subject, "draw"):
            subject.draw(self.axes, physical, phase if subject is self._host else 0)
        elif painter := _painter(_WORLDS, subject):
            painter(subject, self.axes, physical, phase)
        elif painter := _painter(_GAMES, subject):
            painter(subject, self.axes, physical, risks)
        else:
            self._observation(np.ravel(_observe(self.world, state)))
        if not self.axes.get_title():
            self.axes.set_title("\n".join(lines), fontsize=10, parse_math=False)

    def _observation(self, values: np.ndarray) -> None:
        self.axes.stairs(values, np.arange(len(values) + 1) - 0.5, color=BLUE, fill=True)
        reach = max(1, np.abs(values[np.isfinite(values)]).max(initial=0))
        self.axes.set(xlabel="entry of the observation", ylim=(-1.05 * reach, 1.05 * reach))
        self.axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _painter(painters: dict[type, Callable[..., None]], env: Environment) -> Callable[..., None] | None:
    kinds = () if hasattr(env, "draw") else type(env).__mro__
    return next((painters[kind] for kind in kinds if kind in painters), None)


def _certified_player(env: Environment, certificate: Certificate) -> int:
    if not isinstance(certificate, Certificate):
        raise TypeError(f"certificate must come from certify.solve, and this is {type(certificate).__name__}")
    binding, name = certificate.graph.binding, type(env).__name__
    if binding is None:
        raise ValueError(
            f"the certificate's graph is bound to no environment, so it says nothing about {name}; "
            "pass environment= to Graph.from_edges"
        )
    if difference := binding.difference(Binding.of(env, binding.player)):
        raise ValueError(f"the certificate does not match: it is for {difference}")
    if not certificate.certificate_inductive:
        raise ValueError(f"the certificate's bounds did not validate: {certificate.reason}")
    if certificate.graph.memory is not None:
        raise ValueError("under a rule the risk depends on the past, so it cannot be drawn; leave it out")
    several = env.episode_steps > env.schedule.durations[0]
    if certificate.graph.goal is not None and certificate.horizon is not None and several:
        raise ValueError("the risk of missing a deadline can be drawn only for an episode of one block")
    if not hasattr(env, "graph_state"):
        raise TypeError(
            f"{name} needs a graph_state(state) method, to find a state in the certificate's graph"
        )
    return binding.player


def _layout(tree: Any) -> Any:
    return jax.tree.structure(tree), [np.shape(leaf) for leaf in jax.tree.leaves(tree)]


@jax.jit
def _graph_state(env: Any, state: State) -> Array:
    return env.graph_state(state)


@jax.jit
def _observe(env: Environment, state: State) -> Array:
    return env._call("observe", state, jax.random.key(0))
