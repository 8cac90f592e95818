"""Clipping each example, and summing."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _checks, _xla
from jaxopt_pd._rows.guard import is_guarded
from jaxopt_pd._rows.parts import Add
from jaxopt_pd._rows.sparse_rows import SparseRows
from jaxopt_pd.privacy import _mask, _norms
from jaxopt_pd.privacy._array_like import plain
from jaxopt_pd.privacy._clipped_sum import ClippedSum
from jaxopt_pd.privacy._forms import WITNESS, ExampleFactors, ExampleRows, Form
from jaxopt_pd.privacy._mask import Mask


def clipped_sum(
    grads: optax.Updates, l2_norm_clip: float, *, mask: ArrayLike | Mask | None = None
) -> ClippedSum:
    """Clips and sums one piece of a batch that is too large for memory.

    Add the pieces with `+`, and give the total to the private optimizer in place of the
    gradients. That is one update, with one draw of noise, and the same result as for
    the batch in one piece. `optax.MultiSteps` does not do this.

    Guarantee:
        One example moves the result by at most `l2_norm_clip`, provided that it is in
        one piece only, as a plan checks. Plain arrays, as from `vmap(grad)`, are taken
        on trust: nothing may have mixed their examples. The result has no noise yet and
        is not private.

    Args:
        grads: Per-example gradients, as `privatize` takes them.
        l2_norm_clip: The optimizer's clip, as a constant. Another value is refused.
        mask: False for padding, unless `per_example_grad` has had the mask.

    Returns:
        A pytree that can be added to others, inside or outside `jit`.

    Examples:
        >>> w, grads = jnp.zeros(2), jnp.array([[6.0, 8.0], [0.0, 1.0]])
        >>> tx = jpd.dpsgd(1.0, 5.0, 0.0, jax.random.key(0), expected_batch_size=1)
        >>> total = sum(jpd.privacy.clipped_sum(g[None], 5.0) for g in grads)
        >>> tx.update(total, tx.init(w), w)[0].round().tolist()
        [-3.0, -5.0]
    """
    if _checks.is_traced(l2_norm_clip):
        raise TypeError(
            "l2_norm_clip must be a Python number here, got a value that is traced."
            " Close over it, and do not pass it as an argument of jit."
        )
    _checks.number("l2_norm_clip", l2_norm_clip, above=0)
    total = clip_and_sum(grads, l2_norm_clip, mask)
    return dataclasses.replace(total, l2_norm_clip=float(l2_norm_clip))


def clip_and_sum(
    grads: optax.Updates,
    l2_norm_clip: ArrayLike,
    mask: ArrayLike | Mask | None,
    split_axes: frozenset[Hashable] = frozenset(),
) -> ClippedSum:
    """Along `split_axes`, each device holds a part of every example's gradient."""
    given, tree = jax.tree.flatten(grads, is_leaf=is_guarded)
    leaves = [_per_example(leaf) for leaf in given]
    shapes = [leaf.shape for leaf in leaves]
    if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
        raise not_per_example(f"leaves of shapes {shapes}")

    def over_shards(reduce: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
        axes = _arrays.axes_of(x) & split_axes
        return reduce(x, tuple(axes)) if axes else x

    parts = [_norms.measure(leaf) for leaf in leaves]
    dtype = functools.reduce(jnp.promote_types, (part.scale.dtype for part in parts))
    scales = [part.scale.astype(dtype) for part in parts]
    # The norm is largest * root. It is never formed, since it may overflow.
    largest = over_shards(lax.pmax, functools.reduce(jnp.maximum, scales))
    shares = [scale / largest for scale in scales]
    root = jnp.sqrt(
        sum(
            over_shards(lax.psum, share**2 * part.square.astype(dtype))
            for share, part in zip(shares, parts, strict=True)
        )
    )
    allowed = jnp.minimum(largest, jnp.asarray(l2_norm_clip, dtype) / root)
    counts = jnp.isfinite(root)
    if mask is not None:
        mask = _mask.checked(mask, root.shape)
        counts &= plain(mask)
    sums = [
        part.weighted_sum(jnp.where(counts, share * allowed, 0))
        for share, part in zip(shares, parts, strict=True)
    ]
    draws = [_oldest_draw(leaf, _xla.token_of(root)) for leaf in leaves]
    noised = [x.noised if isinstance(x, ExampleRows) else None for x in leaves]
    noised = jax.tree.map(lambda x: _arrays.replicated(lax.collapse(x, 0, 2)), noised)
    # A leaf that was taken without a mask, or is a plain array, has the one given here.
    masks = [x.mask if isinstance(x, Form) else None for x in given]
    masks = [mask if own is None else own for own in masks]
    tag = None if has_a_replaced_leaf(given) else _mask.tag_of(masks)
    is_masked, witness = all(m is not None for m in masks), WITNESS
    for form in (x for x in given if isinstance(x, Form)):
        witness = jnp.where(jnp.all(form.witness == WITNESS), witness, 0)
    return ClippedSum(sums, draws, noised, tag, witness, tree, is_masked)


def has_a_replaced_leaf(leaves: list[object]) -> bool:
    return len({isinstance(leaf, Form) for leaf in leaves}) > 1


def not_per_example(found: str) -> ValueError:
    return ValueError(
        f"grads must be per-example gradients, got {found}. A batch gradient cannot be"
        " made private: use jaxopt_pd.per_example_grad, or jax.vmap(jax.grad(loss))."
    )


def _per_example(leaf: Any) -> Any:
    if isinstance(leaf, SparseRows):  # as from vmap(jpd.grad)
        if leaf.ids.ndim != 2:
            raise not_per_example("the SparseRows of a batch")
        return ExampleRows((Add(leaf.ids, leaf.values),), leaf.num_rows)
    if isinstance(leaf, ExampleRows | ExampleFactors):
        return leaf
    return jnp.asarray(plain(leaf))


def _oldest_draw(leaf: object, token: jax.Array) -> jax.Array | None:
    """Under remat the way back reads a table too, so its write waits for `token`."""
    if not isinstance(leaf, ExampleRows) or leaf.draws is None:
        return None
    return _xla.depend_on(token, leaf.draws).min(initial=_checks.MAX_ROWS)
