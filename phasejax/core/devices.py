"""How independent items of work, such as learners, are laid over cores, devices and hosts.

On one CPU device an item is a batch of its own, and each core runs one at a time. Elsewhere, items of one
shape form batches that fit in memory and are sharded over the local devices. Hosts take equal shares.
"""

import functools
import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

MEMORY_SHARE = 0.8
_AXIS = "items"
_SCALAR_TYPES = {bool: np.bool_, int: np.int32, float: np.float32}

Tree = Any


def local_devices() -> tuple[Any, ...]:
    """All of this host's devices, or the one that `jax.default_device` names."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return tuple(jax.local_devices(backend=chosen)) if isinstance(chosen, str | None) else (chosen,)


def on_cpu() -> bool:
    return local_devices()[0].platform == "cpu"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def workers() -> int:
    """How many batches run at once."""
    return cores() if _one_at_a_time() else 1


def across(function: Callable[..., Tree], *trees: Tree) -> Tree:
    """Map over the leading axis: in turn on a CPU, where batched products are slow, and at once elsewhere."""
    if len(jax.tree.leaves(trees)[0]) == 1:
        return jax.tree.map(lambda leaf: leaf[None], function(*jax.tree.map(lambda leaf: leaf[0], trees)))
    return jax.lax.map(lambda item: function(*item), trees) if on_cpu() else jax.vmap(function)(*trees)


def to_host(tree: Tree) -> Tree:
    """NumPy leaves. Python numbers get fixed types, as weak ones would compile everything twice."""
    return jax.tree.map(lambda leaf: np.asarray(leaf, _SCALAR_TYPES.get(type(leaf))), tree)


def stack(trees: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def unstack(tree: Tree) -> list[Tree]:
    leaves, structure = jax.tree.flatten(to_host(tree))
    return [jax.tree.unflatten(structure, row) for row in zip(*leaves, strict=True)]


def signature(tree: Tree) -> Any:
    """Trees with equal signatures share a compiled program."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


@dataclass(frozen=True)
class Batch:
    """Items that one call of `compiled` serves, repeated where need be to fill `size` places."""

    rows: list[int]
    size: int
    compiled: Any
    sharding: NamedSharding

    def put(self, items: Sequence[Tree]) -> Tree:
        return jax.device_put(stack([items[row] for row in np.resize(self.rows, self.size)]), self.sharding)

    def get(self, result: Tree) -> dict[int, Tree]:
        return dict(zip(self.rows, unstack(result), strict=False))


def batches(function: Callable[..., Tree], items: Sequence[tuple[Tree, ...]]) -> list[Batch]:
    """Compile `function` for this host's share of `items`, each a tuple of its arguments on the host."""
    groups = defaultdict(list)
    for row in range(jax.process_index(), len(items), jax.process_count()):
        groups[signature(items[row])].append(row)
    devices = local_devices()
    sharding = NamedSharding(Mesh(np.array(devices), (_AXIS,)), PartitionSpec(_AXIS))

    def lower(rows: list[int], size: int) -> Any:
        def place(leaf: np.ndarray) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((size, *leaf.shape), leaf.dtype, sharding=sharding)

        return _mapped(function, sharding).lower(*jax.tree.map(place, items[rows[0]]))

    def rounded(count: float) -> int:
        return math.ceil(count / len(devices)) * len(devices)

    sizes = [1 if _one_at_a_time() else rounded(len(rows)) for rows in groups.values()]
    found = []
    with ThreadPoolExecutor(cores()) as pool:
        # Tracing stays in the caller's thread, where its JAX settings hold.
        pending = [pool.submit(lower(*group).compile) for group in zip(groups.values(), sizes, strict=True)]
        for rows, size, future in zip(groups.values(), sizes, pending, strict=True):
            compiled = future.result()
            while size > len(devices) and (excess := _bytes_needed(compiled) / _bytes_free(devices[0])) > 1:
                size = min(size - len(devices), rounded(size / math.ceil(excess)))
                compiled = lower(rows, size).compile()
            found += [
                Batch(rows[at : at + size], size, compiled, sharding) for at in range(0, len(rows), size)
            ]
    return found


def run_each(function: Callable[..., Tree], items: Sequence[tuple[Tree, ...]]) -> list[Tree]:
    """`function(*item)` for every item, on the host."""
    items = [to_host(item) for item in items]
    results: dict[int, Tree] = {}
    with ThreadPoolExecutor(workers()) as pool:
        for part in pool.map(
            lambda batch: batch.get(batch.compiled(*batch.put(items))), batches(function, items)
        ):
            results |= part
    return gather(results, len(items), lambda row: jax.eval_shape(function, *items[row]))


def gather(mine: dict[int, Tree], count: int, shape_of: Callable[[int], Tree]) -> list[Tree]:
    """Every host's results, on every host."""
    hosts = jax.process_count()

    def shared(row: int) -> Tree:
        if row in mine:
            return to_host(multihost_utils.broadcast_one_to_all(mine[row], is_source=True))
        blank = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shape_of(row))
        return to_host(multihost_utils.broadcast_one_to_all(blank, is_source=False))

    return [mine[row] if hosts == 1 else shared(row) for row in range(count)]


def _one_at_a_time() -> bool:
    return on_cpu() and len(local_devices()) == 1


@functools.lru_cache(maxsize=64)
def _mapped(function: Callable[..., Tree], sharding: NamedSharding) -> Any:
    mapped = functools.partial(across, function)
    if sharding.mesh.size > 1:
        spec = sharding.spec
        return jax.jit(
            jax.shard_map(mapped, mesh=sharding.mesh, in_specs=spec, out_specs=spec, check_vma=False)
        )
    return jax.jit(mapped, out_shardings=sharding)


def _bytes_needed(compiled: Any) -> int:
    use = compiled.memory_analysis()
    return 2 * use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes


def _bytes_free(device: Any) -> float:
    stats = device.memory_stats()
    return MEMORY_SHARE * (stats["bytes_limit"] - stats["bytes_in_use"]) if stats else math.inf
