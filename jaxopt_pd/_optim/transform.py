"""Running a transformation on the touched rows."""

import contextvars
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import keystr

from jaxopt_pd import _arrays
from jaxopt_pd._optim import layout, refusals
from jaxopt_pd._optim.block import Block
from jaxopt_pd._rows.guard import Opaque, is_opaque
from jaxopt_pd._rows.sparse_rows import SparseRows


class BlockInfo(NamedTuple):
    """What `sparse` tells the transformations inside it about one leaf's block.

    They get these as `blocks=`, by the path of the leaf, which `optax.masked` keeps.
    """

    touched: jax.Array
    divisor: jax.Array | None


_ENCLOSING: contextvars.ContextVar[dict[str, BlockInfo] | None] = (
    contextvars.ContextVar("blocks", default=None)
)


def sparse(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs an optax transformation on the rows that a gradient touches.

    Repeated ids are summed, the rows of the params and of the state are gathered, `tx`
    runs on that block, and the result is scattered back. A `SparseRows` touches the
    rows that it lists, even with zeros; a dense gradient, its rows that are not all
    zero. Other rows and their state stay as they are, so momentum and weight decay act
    only when a row is touched. Counters, such as that of `optax.adam`, stay global.

    Args:
        tx: A transformation or chain that is element-wise, row-wise or based on norms
            of the gradient. One that would be wrong on some rows alone is refused:
            `MultiSteps`, schedule-free, Adafactor, GaLore, SAM, line searches, means
            over rows, noise and privacy. One that takes a norm of the params, as `lamb`
            does, takes it over the touched rows, and warns.

    Returns:
        A transformation whose state is exactly that of `tx`, and whose updates have the
        form of the gradients.

    Examples:
        >>> tx = jpd.sparse(optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.5)))
        >>> table = jnp.zeros(3)
        >>> grads = jpd.SparseRows([1, 1], jnp.array([3.0, 4.0]), 3)
        >>> updates, state = tx.update(grads, tx.init(table), table)
        >>> optax.apply_updates(table, updates).tolist()
        [0.0, -0.5, 0.0]
    """
    if not isinstance(tx, optax.GradientTransformation | optax.MultiSteps):
        raise TypeError(f"tx must be an optax.GradientTransformation, got {tx!r}.")
    return on_rows(tx, row_local=False)


def on_rows(tx: Any, *, row_local: bool) -> optax.GradientTransformationExtraArgs:
    """`sparse`. A `row_local` transformation never mixes rows, so needs no checks."""
    tx = optax.with_extra_args_support(tx)
    sharded_init = jax.jit(functools.partial(layout.init_by_row, tx.init))

    def init(params: optax.Params) -> optax.OptState:
        if not row_local:
            refusals.check_state(jax.eval_shape(tx.init, params))
        return sharded_init(params)

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        *,
        grad_divisor: Any = None,
        blocks: dict[str, BlockInfo] | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        named, tree = jax.tree.flatten_with_path(updates, is_leaf=is_opaque)
        tables = [None] * len(named) if params is None else tree.flatten_up_to(params)
        parts, infos, blocks = [], {}, blocks or _ENCLOSING.get()
        for (path, gradient), table in zip(named, tables, strict=True):
            if isinstance(gradient, Opaque) and not isinstance(gradient, SparseRows):
                raise TypeError(f"grads{keystr(path)} is {type(gradient)}.")
            refusals.check_gradient(path, gradient, table)
            outer = None if blocks is None else blocks[keystr(path)]
            block = Block.of(gradient, outer and outer.touched)
            parts.append(block)
            infos[keystr(path)] = outer or BlockInfo(
                block.touched, _divisor(grad_divisor, path, block)
            )

        if not row_local:
            refusals.check_state(state)
        shapes = [
            layout.shape_of(block.source if table is None else table)
            for block, table in zip(parts, tables, strict=True)
        ]
        owners = layout.tables_of_state(tx.init, tree, shapes, state)
        leaves, state_tree = jax.tree.flatten(state)

        def gather(block: Block, table: Any) -> jax.Array:
            rows = block.gather(table)
            # Rows that are not real must add nothing to a norm.
            return rows if row_local else _arrays.where_rows(block.touched, rows)

        def run(grads: Any, state: Any, rows: Any, infos: Any) -> tuple[Any, Any]:
            rows = rows and tree.unflatten(rows)
            grads, state = tree.unflatten(grads), state_tree.unflatten(state)
            return _call(tx, infos, grads, state, rows, **extra_args)

        inputs = (
            [block.gradient for block in parts],
            [
                x if i is None else gather(parts[i], x)
                for x, i in zip(leaves, owners, strict=True)
            ],
            None if params is None else list(map(gather, parts, tables)),
            infos,
        )
        if not row_local:
            traces = [
                jax.make_jaxpr(run)(*_resized(inputs, owners, count))
                for count in refusals.PROBED_ROWS
            ]
            # Beside tables, a dense leaf is a tower, whose rows are all touched.
            is_sparse = [isinstance(block.source, SparseRows) for block in parts]
            stored = [
                refusals.STORED if flag or not any(is_sparse) else frozenset()
                for flag in is_sparse
            ]
            of_state = [frozenset() if i is None else stored[i] for i in owners]
            labels = (
                refusals.GRADIENT,
                of_state,
                (params is not None and stored) or None,
                frozenset(),
            )
            labels = jax.tree.leaves(jax.tree.broadcast(labels, inputs))
            refusals.check_update(traces, labels, len(parts))
        steps, new_state = run(*inputs)
        new_state = state_tree.unflatten(
            new if i is None else parts[i].scatter(old, new)
            for old, new, i in zip(
                leaves, state_tree.flatten_up_to(new_state), owners, strict=True
            )
        )
        steps = map(Block.to_update, parts, tree.flatten_up_to(steps))
        return tree.unflatten(steps), new_state

    return optax.GradientTransformationExtraArgs(init, update)


def _call(
    tx: optax.GradientTransformationExtraArgs,
    infos: dict[str, BlockInfo],
    *args: Any,
    **extra_args: Any,
) -> tuple[optax.Updates, optax.OptState]:
    """Tells our transformations inside `tx` of the blocks.

    An argument is the way that passes through `jit`, but some transformations take no
    keyword that they do not know.
    """
    try:
        return tx.update(*args, blocks=infos, **extra_args)
    except TypeError as error:
        if "'blocks'" not in str(error):
            raise
    token = _ENCLOSING.set(infos)
    try:
        return tx.update(*args, **extra_args)
    finally:
        _ENCLOSING.reset(token)


def _resized(inputs: tuple[Any, ...], owners: list[int | None], count: int) -> Any:
    """The shapes of a step's inputs, had every block `count` rows."""

    def resize(x: Any) -> jax.ShapeDtypeStruct:
        return layout.with_rows(x, count) if jnp.ndim(x) else layout.shape_of(x)

    grads, state, rows, infos = inputs
    state = [
        resize(x) if i is not None and grads[i].ndim else x
        for x, i in zip(state, owners, strict=True)
    ]
    grads, rows, infos = jax.tree.map(resize, (grads, rows, infos))
    return grads, state, rows, infos


def _divisor(given: Any, path: Any, block: Block) -> jax.Array | None:
    """One leaf's part of `grad_divisor`: None, a scalar, or a number per block row."""
    entries = jax.tree.leaves_with_path(
        given, is_leaf=lambda x: x is None or is_opaque(x)
    )
    matches = [x for prefix, x in entries if path[: len(prefix)] == prefix]
    if not matches:
        raise ValueError(
            f"grad_divisor has no entry for params{keystr(path)}. Give a number, an"
            " array, a SparseRows, or a tree of them (or of None) shaped like params."
        )
    divisor, rows = matches[0], block.source.shape[:1]
    if divisor is None:
        return None
    shape = layout.shape_of(divisor).shape
    if shape not in ((), rows):
        raise ValueError(
            f"grad_divisor must be a scalar or have one number per row of"
            f" params{keystr(path)}, shape {rows}, got {shape}. For leaves of different"
            " lengths, give a tree shaped like params."
        )
    if isinstance(divisor, SparseRows):
        return block.align(divisor, default=1.0)
    return block.gather(divisor) if shape else jnp.asarray(divisor)
