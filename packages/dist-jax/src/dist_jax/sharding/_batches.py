"""Gives each device its rows of a global batch, whatever the row count."""

from typing import Any, final

import jax
import numpy as np
from dist_common.contract import Tree
from jax.sharding import NamedSharding, PartitionSpec

from .._transfers import put


@final
class DataSharding:
    def __init__(self, distribution: Any | None) -> None:
        #: None on a single device, where `jax.jit` takes host arrays quickest by itself.
        self.replicated: NamedSharding | None = None
        if distribution is not None:
            self._mesh = distribution.device_mesh.backend_mesh
            self._axis = distribution.batch_dim_name
            self.replicated = NamedSharding(self._mesh, PartitionSpec())

    def replicate(self, tree: Tree) -> Tree:
        if self.replicated is None:
            return jax.device_put(tree)
        return jax.tree.map(lambda array: put(array, self.replicated), tree)

    def send_part(self, batch: Tree, row_axis: int) -> Tree:
        """The global batch of which this process has only its own rows."""
        rows = self._by_rows(row_axis)
        return jax.tree.map(
            lambda a: jax.make_array_from_process_local_data(rows, np.asarray(a)), batch
        )

    def send(self, tree: Tree, row_axis: int = 0) -> Tree:
        """An array that does not divide evenly goes whole to every device, for `split` to cut."""
        if self.replicated is None:
            return tree

        def send_one(array: Any) -> Any:
            if isinstance(array, np.ndarray | jax.Array) and self._divides(array, row_axis):
                return put(array, self._by_rows(row_axis))
            return self.replicate(array)

        return jax.tree.map(send_one, tree, is_leaf=_is_sparse)

    def split(self, batch: Tree) -> Tree:
        """Inside a compiled step XLA splits any row count, and masks what it pads."""
        if self.replicated is None:
            return batch

        def constrain(array: Any) -> Any:
            if _is_sparse(array) or not array.ndim:
                return array
            return jax.lax.with_sharding_constraint(array, self._by_rows(0))

        return jax.tree.map(constrain, batch, is_leaf=_is_sparse)

    def in_parts(self, results: Tree, row_axis: int) -> Tree:
        """Left to itself, XLA would split 6 rows over 2 of 4 devices, which JAX cannot express."""

        def constrain(array: Any) -> Any:
            sharding = (
                self._by_rows(row_axis) if self._divides(array, row_axis) else self.replicated
            )
            return jax.lax.with_sharding_constraint(array, sharding)

        return jax.tree.map(constrain, results)

    def _divides(self, array: Any, row_axis: int) -> bool:
        return array.ndim > row_axis and not array.shape[row_axis] % self._mesh.shape[self._axis]

    def _by_rows(self, row_axis: int) -> NamedSharding:
        return NamedSharding(self._mesh, PartitionSpec(*[None] * row_axis, self._axis))


def _is_sparse(array: object) -> bool:
    return hasattr(array, "todense")
