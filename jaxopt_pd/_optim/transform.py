"""Running a transformation on the touched rows."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax

from jaxopt_pd import _arrays, _trees
from jaxopt_pd._optim import dataflow, layout, refusals
from jaxopt_pd._optim.block import BlockInfo, Infos, Leaf, leaves_of
from jaxopt_pd._optim.dataflow import Labels
from jaxopt_pd._optim.probe import Inputs, Probe
from jaxopt_pd._rows import half, sparse_rows, stages
from jaxopt_pd._rows.guard import is_guarded
from jaxopt_pd._rows.merged import Merged
from jaxopt_pd._rows.sparse_rows import SparseRows


def sparse(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs an optax transformation on the rows that a gradient touches.

    Repeated ids are summed, the rows of the params and of the state are gathered, `tx`
    runs on that block, and the result is scattered back. A `SparseRows` touches the
    rows that it lists, even with zeros; a dense gradient, its rows that are not all
    zero. Other rows and their state stay as they are, so momentum and weight decay act
    only when a row is touched. Counters, such as that of `optax.adam`, stay global.

    A 16-bit table is rounded without bias. The draws follow from the `count` in the
    state of `tx` or, where it has none, from the step and the weights themselves.

    Args:
        tx: A transformation or chain that is element-wise, row-wise or based on norms
            of the gradient. One that would be wrong on some rows alone is refused:
            `MultiSteps`, schedule-free, Adafactor, GaLore, SAM, line searches, means
            over rows, norms of the params, masks that depend on a table's length, noise
            and privacy.

    Returns:
        A transformation whose state is that of `tx` on params of at least float32, and
        whose updates have the form of the gradients.

    Notes:
        In place of `MultiSteps` and `apply_every`, use `grad(microbatches=)`. In place
        of added noise, use `lazy_dpsgd`. In place of a function for a mask, pass its
        result. Give dense gradients to the others that are refused. Lookahead, Mechanic
        and schedule-free move rows that were not touched. Adafactor, SM3, L-BFGS, Muon,
        GaLore and `clip_by_block_rms` mix rows. LAMB, LARS, Fromage, DoG, Prodigy and
        `adaptive_grad_clip` take norms of all params. SAM, Sophia and line searches
        evaluate the loss at other params. `add_decayed_weights` is refused after the
        learning rate.

        Not every transformation of your own can be checked. It sees only the touched
        rows, so `g[0]` is not the table's row 0, and weight decay before a clip enters
        the norm for those rows alone.

    Examples:
        >>> tx = jpd.sparse(optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.5)))
        >>> table = jnp.zeros(3)
        >>> grads = jpd.SparseRows([1, 1], jnp.array([3.0, 4.0]), 3)
        >>> updates, state = tx.update(grads, tx.init(table), table)
        >>> optax.apply_updates(table, updates).tolist()
        [0.0, -0.5, 0.0]
    """
    if not isinstance(tx, optax.GradientTransformation | optax.MultiSteps):
        raise TypeError(
            f"tx must be an optax.GradientTransformation, got {tx!r}. Call the"
            " function that makes it, as in optax.adam(1e-3)."
        )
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
            given = (
                tree.unflatten(inputs.grads),
                state_tree.unflatten(inputs.state),
                inputs.params and tree.unflatten(inputs.params),
            )
            return _update_of_blocks(inner, given, inputs.blocks, extra_args)

        is_table = [isinstance(leaf.gradient, Merged) for leaf in leaves]
        # Beside tables, a dense leaf is a tower, and a norm of it may cover all of it.
        is_tower = [any(is_table) and not flag for flag in is_table]

        def block_of(i: int, table: jax.Array) -> jax.Array:
            return jnp.asarray(table) if is_tower[i] else _gather(leaves[i], table)

        inputs = Inputs(
            [_gradient(leaf) for leaf in leaves],
            [
                x if i is None else block_of(i, x)
                for x, i in zip(arrays, followed, strict=True)
            ],
            None
            if params is None
            else [block_of(i, jnp.asarray(x.param)) for i, x in enumerate(leaves)],
            {
                leaf.name: BlockInfo(leaf.block.touched, leaf.divisor_of_block())
                for leaf in leaves
            },
        )
        before = list(map(stages.stage_of, jax.tree.leaves(updates, is_guarded)))
        found = Probe(run, inputs, leaves, followed).check(is_tower, before)
        steps, new_state = run(inputs)
        new_state = state_tree.unflatten(
            new if i is None else leaves[i].block.scatter(old, new)
            for old, new, i in zip(
                arrays, state_tree.flatten_up_to(new_state), followed, strict=True
            )
        )
        weights = inputs.params or [None] * len(leaves)
        to_update = functools.partial(_to_update, _count_in(state))
        steps = map(
            to_update, leaves, tree.flatten_up_to(steps), weights, found, before
        )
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
    is_new = isinstance(leaf.source, SparseRows) and not sparse_rows.is_merged(
        leaf.source
    )
    if is_new:  # Sums that nothing was added to are 0.
        return leaf.gradient.rows()
    return _arrays.where_rows(leaf.block.touched, leaf.gradient.rows())


def _update_of_blocks(
    tx: optax.GradientTransformationExtraArgs,
    given: tuple[optax.Updates, optax.OptState, optax.Params | None],
    blocks: Infos,
    extra_args: Mapping[str, object],
) -> tuple[optax.Updates, optax.OptState]:
    """Our own rules need `blocks`. Some transformations take no unknown keyword."""
    try:
        return tx.update(*given, blocks=blocks, **extra_args)
    except TypeError as error:
        if "'blocks'" not in str(error):
            raise
        modules = (type(x).__module__ for x in layout.named_tuples(given[1]))
        if any(name.startswith("jaxopt_pd.") for name in modules):
            raise TypeError(
                "In sparse(...) with an optimizer of jaxopt_pd, every update function"
                f" must take any keyword, got one that does not ({error}). Give it"
                " **extra_args."
            ) from error
    return tx.update(*given, **extra_args)


def _count_in(state: optax.OptState) -> jax.Array | None:
    named = jax.tree.leaves_with_path(state)
    counts = (x for path, x in named if _trees.name_of(path)[-1:] == ("count",))
    return next((x for x in counts if not jnp.ndim(x)), None)


def _to_update(
    count: jax.Array | None,
    leaf: Leaf,
    step: jax.Array,
    weights: jax.Array | None,
    found: Labels,
    stage_before: str | None,
) -> jax.Array | SparseRows:
    descends = dataflow.DESCENDS in found or stages.STEP in found
    seed = None
    # An array that is still a gradient must not be rounded as a step.
    if isinstance(leaf.source, SparseRows) or descends:
        if weights is None or half.is_half(weights):
            seed = leaf.seed(half.checksum(step, weights) if count is None else count)
    if isinstance(leaf.source, SparseRows) and seed is not None:
        seed += sparse_rows.shortcuts_of(leaf.source).seed
    elif stage_before == stages.STEP and seed is not None:  # Its draws must be new.
        seed += 2 * half.checksum(step)
    update = leaf.to_update(_arrays.widen(step), seed)
    later = [stage for stage in stages.AFTER_A_RULE if stage in found]
    if later or descends:
        return stages.marked(update, (*later, stages.STEP)[0])
    return (
        stages.marked(update, stage_before) if stage_before == stages.FROZEN else update
    )
