"""Sparse gradients of unchanged models."""

import collections
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jaxopt_pd import _checks, _xla
from jaxopt_pd._autodiff.reads import Lookup
from jaxopt_pd._autodiff.tapped import Tap, TappedLoss
from jaxopt_pd._rows import entries, sparse_rows
from jaxopt_pd._rows.index import Index
from jaxopt_pd._rows.parts import Add, Bags
from jaxopt_pd._rows.sparse_rows import SparseRows


def value_and_grad(
    fun: Callable[..., object], has_aux: bool = False, *, tables: object = None
) -> Callable[..., tuple[Any, Any]]:
    """Like `jax.value_and_grad`, but a table's gradient is a `SparseRows`.

    See `grad` for the arguments.

    Returns:
        A function that gives `(value, grads)`, or `((value, aux), grads)`.
    """
    if not isinstance(has_aux, bool):
        raise TypeError(
            f"has_aux must be True or False, got {has_aux!r}. There is no argnums: the"
            " gradient is by the first argument."
        )

    @functools.wraps(fun)
    def wrapped(
        params: optax.Params, /, *args: object, **kwargs: object
    ) -> tuple[object, optax.Updates]:
        named, tree = jax.tree.flatten_with_path(params)
        leaves = [leaf for _, leaf in named]
        loss = TappedLoss(
            lambda leaves: fun(tree.unflatten(leaves), *args, **kwargs), leaves, has_aux
        )
        asked = (
            [None] * len(leaves)
            if tables is None
            else _checks.choice("tables", tables, params)
        )
        is_table = [
            _is_table(loss, i, jax.tree_util.keystr(path), leaf, asked[i])
            for i, (path, leaf) in enumerate(named)
        ]
        if any(is_table):
            refuse_wide_integers((args, kwargs))
        value, aux, gradients = loss.differentiate(is_table)
        token = _xla.token_of(value)
        indexes: dict[Hashable, Index] = collections.defaultdict(Index)

        def as_rows(i: int) -> SparseRows:
            listed = tuple(use.listed_ids for use in loss.uses[i] if use.read)
            found = as_parts(gradients[i], leaves[i])
            return sparse_rows.from_parts(found, len(leaves[i]), token, indexes[listed])

        grads = tree.unflatten(
            as_rows(i) if flag else gradients[i] for i, flag in enumerate(is_table)
        )
        return ((value, aux) if has_aux else value), grads

    return wrapped


def grad(
    fun: Callable[..., object], has_aux: bool = False, *, tables: object = None
) -> Callable[..., Any]:
    """Like `jax.grad` by the first argument, but a table's gradient is a `SparseRows`.

    A leaf that `fun` reads only through row lookups gets a `SparseRows`, and any other
    its dense gradient. Made dense, the result equals that of `jax.grad`. Under
    `shard_map` it is each device's own gradient, to be averaged with `pmean`.

    Args:
        fun: A function that `jax.jit` could trace, and that returns a scalar.
        has_aux: Whether `fun` returns `(loss, aux)`.
        tables: A tree of booleans, or a function of the params that gives one, to
            choose the sparse leaves. Reading a chosen leaf whole is then an error.
            Without it such a leaf is dense, with a warning if it is large.

    Returns:
        A function with the arguments of `fun` that gives `grads`, or `(grads, aux)`.

    Examples:
        >>> loss = lambda table, ids: table[ids].sum()
        >>> grads = jpd.grad(loss)(jnp.ones((1000, 4)), jnp.array([7, 3]))
        >>> grads.ids.tolist(), grads.values.shape
        ([7, 3], (2, 4))
    """
    both = value_and_grad(fun, has_aux, tables=tables)

    @functools.wraps(fun)
    def wrapped(params: optax.Params, /, *args: object, **kwargs: object) -> object:
        value, grads = both(params, *args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return wrapped


def _is_table(
    loss: TappedLoss, index: int, name: str, leaf: ArrayLike, asked: bool | None
) -> bool:
    whole = loss.whole_reads(index)
    if asked is None:
        if whole:
            loss.warn_if_large(index, name)
        return bool(loss.lookups(index)) and not whole
    if asked and (whole or not jnp.ndim(leaf)):
        raise ValueError(
            f"tables chooses params{name}, but fun reads all of it"
            f" ({whole or 'it is a scalar'}). Apply that use to the rows that were"
            " looked up, or leave the leaf out of tables."
        )
    return asked


def refuse_wide_integers(arguments: object) -> None:
    """Outside `jit` the arguments can still be seen before JAX cuts them."""
    if jax.dtypes.canonicalize_dtype(np.int64) == np.int64:
        return
    for leaf in jax.tree.leaves(arguments):
        if isinstance(leaf, np.ndarray) and leaf.dtype in (np.int64, np.uint64):
            _checks.fits_int32("The integer arguments of fun", leaf)


def as_parts(taps: list[Tap], table: jax.Array) -> list[Add | Bags]:
    _checks.num_rows(len(table), "the number of rows of a table")
    found = [
        t.read.as_part(t.gradient, t.record) for t in taps if isinstance(t.read, Lookup)
    ]
    return found or [entries.no_rows(table.shape, table.dtype)]
