"""What an action costs, and how the risk left is shared among successors, in float32 rounded toward danger.

Every bound here holds in exact arithmetic for the unrounded model, in whatever order the device sums. None
uses a matrix product, so reduced-precision matrix units play no part.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from phasejax.shields.runtime.kernel import MAX_WIDTH, TINY, Successors

Values = Float[Array, "#levels width"]
"""The bound at each successor of some rows, and 0 past a row's end."""

_UNDERFLOW = 4 * TINY * MAX_WIDTH**2
"""Pays for products that underflow, and for probabilities that were raised to TINY."""
COIN_FACES = 1 << 24


def level_costs(rows: Successors, values: Values, near: Float[Array, ""]) -> Float[Array, " levels"]:
    """Upper bounds on σ_r(P_l, V), whose error is relative to the distance of the values from `near`.

    For any τ up to max V, σ_r(p, V) ≤ Σ p_i max(V_i, τ) + r (max V − τ), and the r-quantile of V attains
    it. So an error in the quantile can only loosen the bound.
    """
    worst, moved = _worst(rows, values), jnp.float32(0)
    if rows.radius is not None:
        dearest, quantile = values.max(axis=-1), _quantile(values, rows.probability, rows.radius)
        values, moved = jnp.maximum(values, quantile[:, None]), rows.radius * (dearest - quantile)
    terms = rows.probability * (values - near)
    excess = (terms + rows.roundoff * jnp.abs(terms)).sum(axis=-1) + (1 + 2 * rows.roundoff) * moved
    excess += rows.roundoff / 2 * jnp.abs(excess) + _UNDERFLOW
    cost = jnp.nextafter(near + excess, jnp.float32(2))
    return jnp.fmin(jnp.where(excess <= 0, jnp.minimum(cost, near), cost), worst)


def slack(
    rows: Successors, values: Values, retained: Bool[Array, " levels"], budget: Float[Array, ""]
) -> Float[Array, ""]:
    """The egalitarian fill: the largest λ with σ_r(P_l, min(1, V + λ)) ≤ `budget` at every retained level.

    With the tilted row p̃ and any set U, σ_r ≤ Σ_U p̃_i (V_i + λ) + Σ p̃_i elsewhere, and the successors still
    below 1 attain it. Newton's method goes through those sets, and every λ on its way is safe. Each sum has
    terms of one sign, so a relative cut in the budget pays for all rounding. The action must be admissible,
    which makes λ = 0 safe.
    """
    # A surely safe row, and a budget of 1, need no arithmetic and so lose nothing.
    binds = retained & (_worst(rows, values) > 0) & (budget < 1)
    tilted, values = _tilt(rows, values)

    def newton(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        uncapped = values + carry[0] < 1
        mass = jnp.where(uncapped, tilted, 0).sum(axis=-1)
        spent = (tilted * jnp.where(uncapped, values, 1)).sum(axis=-1)
        room = budget * (1 - rows.roundoff) - _UNDERFLOW - spent
        each = jnp.where((mass > 0) & (room > 0), jnp.minimum(room / mass, budget), 0)
        least = jnp.maximum(jnp.where(binds, each, budget).min(), carry[0])
        return least, jnp.any(uncapped & (values + least >= 1))

    least, _ = jax.lax.while_loop(lambda carry: carry[1], newton, (jnp.float32(0), jnp.bool(True)))
    return jnp.where(least >= TINY, least, 0)


def commit(bound: Float[ArrayLike, "*shape"], slack: Float[ArrayLike, "*shape"]) -> Float[Array, "*shape"]:
    """The remaining risk W = min(1, V + λ) that a successor inherits."""
    return jnp.minimum(jnp.add(bound, slack), 1)


def mixing(
    wanted: Float[Array, " levels"],
    fallback: Float[Array, " levels"],
    retained: Bool[Array, " levels"],
    budget: Float[Array, ""],
) -> Float[Array, ""]:
    """The largest x with x·wanted + (1 − x)·fallback ≤ `budget` at every retained level, given their costs.

    It is rounded down to a multiple of 1 / COIN_FACES, which a coin can realise exactly. The fallback must
    be admissible. Unless x is 1 it spends the whole budget at some level, so the fill has λ = 0.
    """
    fallback = jnp.minimum(fallback, budget)
    share = (budget - fallback) / (wanted - fallback) * (1 - 2.0**-20)
    return jnp.floor(jnp.where(retained & (wanted > budget), share, 1).min() * COIN_FACES) / COIN_FACES


def round_up(values: ArrayLike) -> Float[np.ndarray, "*shape"]:
    """The least float32 that is no smaller, and is 0 or at least TINY. On the host."""
    exact = np.asarray(values, np.float64)
    single = np.where(exact > 0, np.maximum(exact, TINY), 0).astype(np.float32)
    return np.where(single < exact, np.nextafter(single, np.float32(2)), single)


def round_down(values: ArrayLike) -> Float[np.ndarray, "*shape"]:
    """The greatest float32 that is no larger, and is 0 or at least TINY. On the host."""
    exact = np.asarray(values, np.float64)
    single = np.where(exact >= TINY, exact, 0).astype(np.float32)
    return np.where(single > exact, np.nextafter(single, np.float32(0)), single)


def _worst(rows: Successors, values: Values) -> Float[Array, " levels"]:
    """The largest value that each level can reach. Being exact, it holds the bound still in a loop."""
    impossible = rows.probability == 0
    if rows.radius is not None:
        impossible &= rows.radius[:, None] == 0
    return jnp.where(impossible, 0, values).max(axis=-1)


def _mass_up_to(
    values: Values, probability: Float[Array, "levels width"], limit: Float[Array, " levels"]
) -> Float[Array, " levels"]:
    return jnp.where(values <= limit[:, None], probability, 0).sum(axis=-1)


def _quantile(
    values: Values, probability: Float[Array, "levels width"], radius: Float[Array, " levels"]
) -> Float[Array, " levels"]:
    """The least τ with mass `radius` at or below it. Few values lie under a radius, so this beats a sort."""

    def climb(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        limit = carry[0]
        above = jnp.where(values > limit[:, None], values, jnp.inf).min(axis=-1)
        short = (_mass_up_to(values, probability, limit) < radius) & (above <= 1)
        return jnp.where(short, above, limit), short.any()

    return jax.lax.while_loop(lambda carry: carry[1], climb, (jnp.zeros_like(radius), jnp.bool(True)))[0]


def _tilt(rows: Successors, values: Values) -> tuple[Float[Array, "levels entries"], Values]:
    """Each row, and its values, with mass r moved from the cheapest successors to the dearest."""
    if rows.radius is None:
        return rows.probability, values
    values = jnp.broadcast_to(values, rows.probability.shape)
    quantile = _quantile(values, rows.probability, rows.radius)
    left = _mass_up_to(values, rows.probability, quantile) * (1 + rows.roundoff) - rows.radius
    untouched = jnp.where(values > quantile[:, None], rows.probability, 0)
    return (
        jnp.column_stack([untouched, jnp.maximum(left, 0), rows.radius]),
        jnp.column_stack([values, quantile, values.max(axis=-1)]),
    )
