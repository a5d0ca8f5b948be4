"""The last, linear layer. Multihead has one for each phase, and a sample needs only its own."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from phasejax.agents.layers import product
from phasejax.agents.tiles import lay_out
from phasejax.core import devices

FEW_COLUMNS = 48
"""Up to this many outputs over all heads, computing every head is the quickest way."""
TILE = 16

Hidden = Float[Array, "batch width"]
Outputs = Float[Array, "batch outputs"]


def linear(layer: dict[str, Array], hidden: Hidden) -> Outputs:
    kernel = layer["kernel"]
    return (
        hidden @ kernel if kernel.shape[1] == 1 else product(hidden.astype(kernel.dtype), kernel)
    ) + layer["bias"]


def apply(layers: dict[str, Array], hidden: Hidden, phase: Int[Array, " batch"]) -> Outputs:
    kernel, bias = layers["kernel"], layers["bias"]
    heads, width, outputs = kernel.shape
    if heads == 1:
        return linear({"kernel": kernel[0], "bias": bias[0]}, hidden)
    if not devices.on_cpu() or heads * outputs <= FEW_COLUMNS:
        wide = {"kernel": kernel.swapaxes(0, 1).reshape(width, -1), "bias": bias.ravel()}
        every_head = linear(wide, hidden).reshape(-1, heads, outputs)
        return jnp.where(phase[:, None, None] == jnp.arange(heads)[:, None], every_head, 0).sum(1)
    if len(phase) <= heads:
        return jnp.einsum("bw,bwo->bo", hidden, kernel[phase]) + bias[phase]
    tiles = lay_out(phase, heads, TILE)
    owner = jax.nn.one_hot(tiles.row, heads, dtype=jnp.float32)
    kernels = product(owner, kernel.mT.reshape(heads, -1)).reshape(-1, outputs, width).mT
    tiled = _moved(hidden, tiles.samples.ravel(), tiles.place, None).reshape(-1, TILE, width)
    results = product(tiled, kernels) + (owner @ bias)[:, None]
    return _moved(results.reshape(-1, outputs), tiles.place, tiles.samples.ravel(), tiles.real.ravel())


@jax.custom_vjp
def _moved(
    values: Float[Array, "old columns"],
    source: Int[Array, " new"],
    target: Int[Array, " old"],
    kept: Bool[Array, " old"] | None,
) -> Float[Array, "new columns"]:
    """`values[source]`, where each `kept` row goes to `target` alone. So its derivative is a gather."""
    return values.at[source].get(mode="promise_in_bounds")


def _moved_back(saved: tuple[Array, Array | None], cotangent: Array) -> tuple[Array, None, None, None]:
    target, kept = saved
    rows = cotangent.at[target].get(mode="promise_in_bounds")
    return rows if kept is None else jnp.where(kept[:, None], rows, 0), None, None, None


_moved.defvjp(lambda values, source, target, kept: (values[source], (target, kept)), _moved_back)
