"""Giving groups of leaves their own optimizers."""

from collections.abc import Hashable, Mapping

import jax
import optax

from jaxopt_pd._optim import layout
from jaxopt_pd._rows.guard import is_guarded


def partition(
    transforms: Mapping[Hashable, optax.GradientTransformation],
    labels: object,
    *,
    mask_compatible_extra_args: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`optax.partition`, with the same state, whose labels may be a function of params.

    optax calls that function on the gradients, where it walks into each `SparseRows`.

    Args:
        transforms: A transformation for each label.
        labels: A tree of labels like params, or a prefix of it, or a function of the
            params that gives one. It may read paths, shapes and dtypes. If `update` has
            no params, it gets the shapes of the gradients.
        mask_compatible_extra_args: As for `optax.partition`.

    Returns:
        A transformation that takes dense or `SparseRows` gradients.

    Examples:
        >>> label = lambda w: "rows" if len(w) > 100 else "dense"
        >>> tx = jpd.partition(
        ...     {"rows": jpd.rowwise_adagrad(), "dense": optax.adam(1e-3)},
        ...     lambda params: jax.tree.map(label, params),
        ... )
        >>> state = tx.init({"table": jnp.zeros((1000, 4)), "tower": jnp.zeros(4)})
    """
    # An Equinox module of labels is callable, yet is the tree itself.
    is_function = any(map(callable, jax.tree.leaves(labels)))

    def for_params(params: optax.Params) -> optax.GradientTransformationExtraArgs:
        tree = labels(params) if callable(labels) and is_function else labels
        return optax.partition(
            transforms,
            lambda _: tree,
            mask_compatible_extra_args=mask_compatible_extra_args,
        )

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, optax.OptState]:
        like = params
        if like is None:
            like = jax.tree.map(layout.shape_of, updates, is_leaf=is_guarded)
        return for_params(like).update(updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(
        lambda params: for_params(params).init(params), update
    )
