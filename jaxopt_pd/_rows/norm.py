"""The norm of a tree that holds `SparseRows`."""

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath, keystr

from jaxopt_pd import _arrays
from jaxopt_pd._rows import sparse_rows
from jaxopt_pd._rows.guard import is_guarded
from jaxopt_pd._rows.sparse_rows import SparseRows


def global_norm(tree: object) -> jax.Array:
    """`optax.tree.norm` of the dense tree, at the cost of the rows that it lists.

    Repeated ids are summed first, and padding is left out.

    Args:
        tree: Gradients or updates: any pytree of arrays and `SparseRows`.

    Returns:
        A scalar of at least float32.

    Examples:
        >>> float(jpd.global_norm(jpd.SparseRows([0, 0], jnp.array([3.0, 3.0]), 5)))
        6.0
    """
    named = jax.tree.leaves_with_path(tree, is_leaf=is_guarded)
    leaves = sparse_rows.with_repeats([leaf for _, leaf in named])
    squares = map(_sum_of_squares, (path for path, _ in named), leaves)
    return jnp.sqrt(sum(squares, jnp.float32(0)))


def _sum_of_squares(path: KeyPath, leaf: jax.Array | SparseRows) -> jax.Array:
    if isinstance(leaf, SparseRows):
        ids, _, squares = sparse_rows.terms_of(leaf).update(
            lambda _, sums, *__: ([], jax.vmap(_squared_norm)(sums)),
            [],
            num_rows=leaf.shape[0],
        )
        return jnp.where(ids >= 0, squares, 0).sum()
    if is_guarded(leaf):
        raise TypeError(
            f"tree{keystr(path)} must be an array or a SparseRows, got {type(leaf)}."
            " Pass the gradients of jaxopt_pd.grad, or the updates."
        )
    return _squared_norm(_arrays.widen(leaf))


def _squared_norm(x: jax.Array) -> jax.Array:
    return (x * x.conj()).real.sum()
