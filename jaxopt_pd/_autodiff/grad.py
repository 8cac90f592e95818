"""Sparse gradients of unchanged models."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
import optax

from jaxopt_pd import _checks, _kernels, _trees
from jaxopt_pd._autodiff import advice
from jaxopt_pd._autodiff.microbatches import Arguments, Differentiated, mean_of_pieces
from jaxopt_pd._autodiff.perturbed import Perturbation, PerturbedLoss
from jaxopt_pd._autodiff.program import Program
from jaxopt_pd._autodiff.reads import Lookup
from jaxopt_pd._rows import entries, sparse_rows, stages
from jaxopt_pd._rows.guard import is_guarded
from jaxopt_pd._rows.parts import Add, Bags, Ragged


def value_and_grad(
    fun: Callable[..., Any],
    has_aux: bool = False,
    *,
    tables: object = None,
    microbatches: int = 1,
    row_axis: Hashable | None = None,
) -> Callable[..., tuple[Any, Any]]:
    """Like `jax.value_and_grad`, but a table's gradient is a `SparseRows`.

    See `grad` for the arguments.

    Returns:
        A function that gives `(value, grads)`, or `((value, aux), grads)`.
    """
    if not isinstance(has_aux, bool):
        raise TypeError(
            f"has_aux must be True or False, got {has_aux!r}. There is no argnums, so"
            " put the params to differentiate in the first argument."
        )
    microbatches = _checks.integer("microbatches", microbatches, 1)

    @functools.wraps(fun)
    def wrapped(
        params: optax.Params, /, *args: object, **kwargs: object
    ) -> tuple[object, optax.Updates]:
        differentiate = functools.partial(
            _differentiate, fun, has_aux, tables, row_axis, params
        )

        def aux_of(batch: Arguments) -> object:
            return fun(params, *batch[0], **batch[1])[1]

        if microbatches == 1:
            value, aux, grads = differentiate((args, kwargs))
        else:
            refuse_wide_integers((args, kwargs))
            value, aux, grads = mean_of_pieces(
                differentiate, aux_of, params, (args, kwargs), microbatches
            )
        mark = functools.partial(stages.marked, stage=stages.GRADIENT)
        grads = jax.tree.map(mark, grads, is_leaf=is_guarded)
        return ((value, aux) if has_aux else value), grads

    return wrapped


def _differentiate(
    fun: Callable[..., object],
    has_aux: bool,
    tables: object,
    row_axis: Hashable | None,
    params: optax.Params,
    batch: Arguments,
) -> Differentiated:
    (args, kwargs), (named, tree) = batch, jax.tree.flatten_with_path(params)
    leaves = [leaf for _, leaf in named]
    loss = PerturbedLoss(
        lambda leaves: fun(tree.unflatten(leaves), *args, **kwargs), leaves, has_aux
    )
    names = [jax.tree_util.keystr(path) for path, _ in named]
    if tables is None:
        loss.program, chosen = _found_tables(loss.program, names)
    else:
        flags = _trees.choice("tables", tables, params, may_be_partial=True)
        chosen = [i for i, flag in enumerate(flags) if flag]
        loss.program = loss.program.hoisted(chosen)
    is_table = [i in chosen for i in range(len(leaves))]
    for i in chosen:
        _check_table(loss.program, i, names[i])
    if chosen:
        refuse_wide_integers(batch)
    routes = {i: _kernels.Route.of(leaves[i], row_axis) for i in chosen}
    value, aux, gradients, token = loss.differentiate(is_table, routes=routes)
    keys = [()] * len(leaves)
    for i in chosen:
        keys[i] = tuple(perturbation.listed_ids for perturbation in gradients[i])
        found = as_parts(gradients[i], leaves[i])
        gradients[i] = sparse_rows.from_parts(found, len(leaves[i]), token, routes[i])
    return value, aux, tree.unflatten(sparse_rows.with_repeats(gradients, keys))


def grad(
    fun: Callable[..., Any],
    has_aux: bool = False,
    *,
    tables: object = None,
    microbatches: int = 1,
    row_axis: Hashable | None = None,
) -> Callable[..., Any]:
    """Like `jax.grad` by the first argument, but a table's gradient is a `SparseRows`.

    A leaf that `fun` reads only through row lookups gets a `SparseRows`, and any other
    its dense gradient. A lookup may follow a function of each row, as in
    `(2 * table)[ids]`. A large table whose gradient costs all of it gets a warning.

    Made dense, the result equals that of `jax.grad`. Under `shard_map` it is each
    device's own gradient, to be averaged with `pmean`.

    Args:
        fun: A function that `jax.jit` could trace, and that returns a scalar.
        has_aux: Whether `fun` returns `(loss, aux)`.
        tables: A tree of booleans, or a function of the params that gives one, to
            choose the sparse leaves yourself. It may name only those, as in
            `{"params": {"item": True}}`. Reading a chosen leaf whole is an error.
        microbatches: Splits the leading axis of every array after the params into so
            many pieces, runs them one at a time, and gives the mean of their losses and
            gradients. A scalar goes to each piece, and a key is split among them.
            Arrays of `aux` are joined if they have an axis of examples, and otherwise
            averaged.
        row_axis: The automatic mesh axis, or a tuple of them, that splits the rows of
            the tables. Each id then goes only to the device that owns its row. On
            explicit axes a table's type says so, and this is not needed.

    Returns:
        A function with the arguments of `fun` that gives `grads`, or `(grads, aux)`.

    Notes:
        The warning is given each time `fun` is traced, for a leaf of `2**18` numbers or
        more. `tables=False` makes every leaf dense, without warnings.

        A function of each row may be up to 100 operations deep, and may use other
        params. A small leaf that looks like a layer's, such as the bias in
        `logits[labels]`, stays dense unless `tables` chooses it. A NaN that `jax.grad`
        would get from a row that was not read does not arise. An id that is clamped on
        its way through a slice, a reshape or a concatenation touches the row that it
        reads.

        Where a row for each id would be far larger than the leaf, as for a position
        bias `b[heads, offsets]`, the gradient costs what that of `jax.grad` does, and
        lists each touched row once.

        With `microbatches`, a key that `fun` closes over is shared by the pieces, and
        flat ids with `offsets` cannot be split.

        On a sharded table, some lookups are right but send all rows to every device:
        those with `offsets`, those inside a loop, those in a table that is also sharded
        by columns, and on explicit axes those that follow a function of the table. Pad
        the bags, look up before the loop, or apply the function to the rows.

    Examples:
        >>> loss = lambda table, ids: table[ids].sum()
        >>> grads = jpd.grad(loss)(jnp.ones((1000, 4)), jnp.array([7, 3]))
        >>> grads.ids.tolist(), grads.values.shape
        ([7, 3], (2, 4))
    """
    both = value_and_grad(
        fun, has_aux, tables=tables, microbatches=microbatches, row_axis=row_axis
    )

    @functools.wraps(fun)
    def wrapped(params: optax.Params, /, *args: object, **kwargs: object) -> object:
        value, grads = both(params, *args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return wrapped


def _found_tables(program: Program, names: list[str]) -> tuple[Program, list[int]]:
    """The leaves that are tables, and a program that looks them up first."""
    leaves = range(len(names))
    likely = list(filter(program.is_likely_a_table, leaves))
    found = program.looked_up_alone(leaves)
    program = program.hoisted_where_it_helps(likely)
    found = program.looked_up_alone({*found, *likely})
    for i in leaves:
        if i not in found:
            advice.warn_if_dense(program, i, names[i])
    return program, sorted(found)


def _check_table(program: Program, leaf: int, name: str) -> None:
    if program.whole_reads(leaf) or not program.shape(leaf):
        cause = advice.obstacle(program, leaf) or "it is a scalar"
        raise ValueError(
            f"tables chooses params{name}, but fun reads all of it ({cause})."
            f" {advice.FIX} Or leave it out of tables."
        )
    advice.warn_if_rows_are_long(program, leaf, name)


def refuse_wide_integers(arguments: object) -> None:
    """Outside `jit` the arguments can still be seen before JAX cuts them."""
    if jax.dtypes.canonicalize_dtype(np.int64) == np.int64:
        return
    for leaf in jax.tree.leaves(arguments):
        if isinstance(leaf, np.ndarray) and leaf.dtype in (np.int64, np.uint64):
            _checks.fits_int32("The integer arguments of fun", leaf)


def as_parts(
    perturbations: list[Perturbation], table: jax.Array
) -> list[Add | Bags | Ragged]:
    _checks.num_rows(len(table), "the number of rows of a table")
    found = [
        t.read.as_part(t.gradient, t.residuals)
        for t in perturbations
        if isinstance(t.read, Lookup)
    ]
    return found or [entries.no_rows(table.shape, table.dtype)]
