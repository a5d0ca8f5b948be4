"""How much the phases share. An architecture only chooses the inputs of the one rollout and update."""

from collections.abc import Sequence
from dataclasses import dataclass

from phasejax.agents.ppo.network import Network
from phasejax.agents.ppo.options import NetworkOptions
from phasejax.agents.ppo.stage import Stage


@dataclass(frozen=True, kw_only=True)
class Architecture(NetworkOptions):
    """The base of every architecture and method.

    A subclass is a frozen dataclass. It may override `features`, for what the networks read, and `stages`,
    for how they are trained; see docs/how-to/own-method.md.

    To combine two methods, inherit from both. Where both have an option, such as `clock`, the first one's
    default holds. The result has specialists if either parent has. A combination that would lose one of its
    methods, as `PCGrad` with `CAGrad` would, is refused. Order can matter, since the first parent divides the
    last stage of the second: `(HandoffAware, WarmStart)` works, and the reverse does not.

    Every subclass takes these arguments, and they hold in all of its stages.

    Args:
        clock: observe the sine and cosine of the share of the block that has passed. It is on by default in
            `Shared`, and off in `Multihead` and `Multipolicy`.
        occurrence: observe which of a repeated phase's blocks this is, one-hot.
        hidden: layer widths for this architecture alone, in place of `PPO.hidden`.
        body: your own network in place of the tanh layers, such as a Flax module: anything hashable with
            `init(key, x)` and `apply({"params": ...}, x)`, and no state but its parameters. The actor and the
            critic each get a copy. `load` needs it again.
        memory: the size of a recurrent state, a GRU, which the networks read beside their other inputs. It
            sees those inputs and the last action, but no reward, and starts afresh with each episode. A
            specialist's starts afresh whenever it takes over. Gradients reach back up to 32 steps. On a
            hidden schedule it is also trained to tell the phase. A method that makes its own batches or
            gradients, such as `PCGrad`, refuses it. A subclass with its own field `memory` has none.

    Raises:
        TypeError: if `body` is a class, lacks those methods, or is not hashable.
        ValueError: if both `hidden` and `body` are given.
    """

    def stages(self, plain: Stage) -> Sequence[Stage]:
        """The stages that spend the steps, in order. `plain` would spend them all on plain PPO.

        Each stage goes on from the weights and normalisers of the one before, with a new optimiser.
        Specialists that follow a single network start as copies of it, and the last stage's networks are the
        policy. This runs in Python, before anything is compiled.

        The steps are rounded up to whole passes of one rollout for each phase, and each stage gets at least
        one pass. Too few steps are refused, with the least that would do.
        """
        return [plain]

    def _check_plan(self, stages: Sequence[Stage]) -> None:
        """Refuse the stages, as all its parents together made them, if they leave this method out."""

    def _why_no_trial(self, network: Network) -> str | None:
        """For `Run.splits`, where a run held no trial. None if this architecture never holds one."""
        return None


@dataclass(frozen=True, kw_only=True)
class Shared(Architecture):
    """One network for all phases. With `phase=False, clock=False` it is blind to the schedule.

    Args:
        phase: observe the phase, one-hot.
        clock, occurrence, hidden, body, memory: as in `Architecture`.
    """

    phase: bool = True
    clock: bool = True


@dataclass(frozen=True, kw_only=True)
class Multihead(Architecture):
    """One body and one critic, which observe the phase, with a linear action head for each phase.

    The heads share their log-std. Under Adam, a head with no sample in a minibatch does not move.

    Args:
        clock, occurrence, hidden, body, memory: as in `Architecture`.
    """

    phase = True
    head_per_phase = True


@dataclass(frozen=True, kw_only=True)
class Multipolicy(Architecture):
    """A specialist for each phase: a whole learner, trained on that phase alone.

    Each has its own optimiser, KL stop and normalisers, and an equal share of the steps. Its episodes are one
    block long, start from the environment's reset, and end in a truncation.

    Args:
        terminal: end those episodes in a termination, so that nothing is expected after them.
        clock, occurrence, hidden, body, memory: as in `Architecture`.
    """

    terminal: bool = False

    specialised = True


def defaults() -> dict[str, Architecture]:
    return {"shared": Shared(), "multihead": Multihead(), "multipolicy": Multipolicy()}
