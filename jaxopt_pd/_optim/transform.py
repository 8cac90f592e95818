"""Running a transformation on the touched rows."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from jaxopt_pd import _arrays
from jaxopt_pd._autodiff.dataflow import Labels
from jaxopt_pd._optim import layout, refusals
from jaxopt_pd._optim.block import BlockInfo, Infos, Leaf, leaves_of, tell_of_blocks
from jaxopt_pd._rows.merged import Merged
from jaxopt_pd._rows.sparse_rows import SparseRows, is_merged

# The gradients, the state and the params on the blocks, as lists, and what is told.
Inputs = tuple[list[jax.Array], list[jax.Array], list[jax.Array] | None, Infos]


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
        A transformation whose state is that of `tx` on params of at least float32, and
        whose updates have the form of the gradients.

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
    inner = optax.with_extra_args_support(tx)

    @jax.jit
    def sharded_init(params: optax.Params) -> optax.OptState:
        return layout.init_by_row(inner.init, jax.tree.map(_widen_floats, params))

    def init(params: optax.Params) -> optax.OptState:
        refusals.check_state(jax.eval_shape(inner.init, params))
        return sharded_init(params)

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        *,
        grad_divisor: object = None,
        blocks: Infos | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, optax.OptState]:
        leaves, tree = leaves_of(updates, params, grad_divisor, blocks)
        refusals.check_state(state)
        shapes = [leaf.shape for leaf in leaves]
        followed = layout.tables_of_state(inner.init, tree, shapes, state)
        arrays, state_tree = jax.tree.flatten(state)

        def run(inputs: Inputs) -> tuple[optax.Updates, optax.OptState]:
            grads, state, rows, infos = inputs
            given = (
                tree.unflatten(grads),
                state_tree.unflatten(state),
                rows and tree.unflatten(rows),
            )
            return tell_of_blocks(
                functools.partial(inner.update, *given, **extra_args), infos
            )

        inputs = (
            [_gradient(leaf) for leaf in leaves],
            [
                x if i is None else _gather(leaves[i], x)
                for x, i in zip(arrays, followed, strict=True)
            ],
            None
            if params is None
            else [_gather(leaf, jnp.asarray(leaf.param)) for leaf in leaves],
            {leaf.name: BlockInfo(leaf.block.touched, leaf.divisor) for leaf in leaves},
        )
        _check(run, inputs, leaves, followed)
        steps, new_state = run(inputs)
        new_state = state_tree.unflatten(
            new if i is None else leaves[i].block.scatter(old, new)
            for old, new, i in zip(
                arrays, state_tree.flatten_up_to(new_state), followed, strict=True
            )
        )
        steps = map(Leaf.to_update, leaves, tree.flatten_up_to(steps))
        return tree.unflatten(steps), new_state

    return optax.GradientTransformationExtraArgs(init, update)


def _widen_floats(x: jax.Array) -> jax.Array:
    return _arrays.widen(x) if jnp.issubdtype(x.dtype, jnp.floating) else x


# Rows that are not real are zero, so that they add nothing to a norm.
def _gather(leaf: Leaf, table: jax.Array) -> jax.Array:
    return _arrays.where_rows(leaf.block.touched, leaf.block.gather(table))


def _gradient(leaf: Leaf) -> jax.Array:
    if not isinstance(leaf.gradient, Merged):
        return leaf.gradient
    is_new = isinstance(leaf.source, SparseRows) and not is_merged(leaf.source)
    if is_new and leaf.gradient.count is None:  # Sums that nothing was added to are 0.
        return leaf.gradient.rows()
    return _arrays.where_rows(leaf.block.touched, leaf.gradient.rows())


def _check(
    run: Callable[[Inputs], object],
    inputs: Inputs,
    leaves: list[Leaf],
    followed: list[int | None],
) -> None:
    """Traces the update on blocks of other lengths, to see what it does with them."""
    grads, state, rows, infos = inputs

    def with_rows(count: int) -> Inputs:
        def resize(x: jax.Array) -> jax.ShapeDtypeStruct:
            return layout.with_rows(x, count) if jnp.ndim(x) else layout.shape_of(x)

        resized = jax.tree.map(resize, (grads, rows, infos))
        of_state = [
            jax.tree.map(resize, x) if i is not None and grads[i].ndim else x
            for x, i in zip(state, followed, strict=True)
        ]
        return resized[0], of_state, *resized[1:]

    # Beside tables, a dense leaf is a tower, whose rows are all touched.
    is_table = [isinstance(leaf.gradient, Merged) for leaf in leaves]
    stored = [
        refusals.STORED if flag or not any(is_table) else Labels() for flag in is_table
    ]
    labels = [refusals.GRADIENT] * len(grads)
    labels += [Labels() if i is None else stored[i] for i in followed]
    labels += (stored if rows else []) + [Labels()] * len(jax.tree.leaves(infos))
    traces = [jax.make_jaxpr(run)(with_rows(count)) for count in refusals.PROBED_ROWS]
    refusals.check_update(traces, labels, len(grads))
