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

from jaxopt_pd import _arrays, _borrowed, _checks, _xla
from jaxopt_pd._rows import collectives
from jaxopt_pd._rows.guard import Guarded, is_guarded
from jaxopt_pd._rows.parts import Add
from jaxopt_pd._rows.sparse_rows import SparseRows
from jaxopt_pd._types import TreeDef
from jaxopt_pd.privacy import _norms
from jaxopt_pd.privacy._deferred import Due
from jaxopt_pd.privacy._forms import UNKNOWN, ExampleArray, ExampleRows, Origin


@dataclasses.dataclass(frozen=True)
class Tally:
    """It takes no part in comparing trees, so that sums can be carried in a loop."""

    units: int = dataclasses.field(compare=False)  # with padding
    is_over_devices: bool = dataclasses.field(default=False, compare=False)


@dataclasses.dataclass(repr=False, eq=False)
class ClippedSum(
    Guarded,
    static=("tree", "l2_norm_clip", "origin", "tally"),
    advice="add pieces with +, and give their sum to jaxopt_pd.privatize, dpsgd or"
    " lazy_dpsgd, which add the noise",
):
    """The clipped gradients of some examples, summed: an array or rows per leaf."""

    sums: list[Any]
    draws: list[jax.Array | None]  # of a deferred table, when it was first read
    due: list[Due | None]
    tree: TreeDef
    l2_norm_clip: float | None
    origin: Origin
    tally: Tally

    def _children(self) -> dict[str, object]:
        is_summed = _borrowed.is_in_a_sum_over_devices()
        return {"tally": Tally(self.tally.units, True)} if is_summed else {}

    def __add__(self, other: object) -> "ClippedSum":
        if isinstance(other, int) and other == 0:  # how the built-in sum starts
            return self
        if not isinstance(other, ClippedSum) or other.tree != self.tree:
            raise TypeError(
                f"A clipped sum adds only to one like it, got {type(other)}."
            )
        other.check_clip(self.l2_norm_clip)
        draws = jax.tree.map(jnp.minimum, self.draws, other.draws)
        due = jax.tree.map(lambda *xs: jnp.concatenate(xs), self.due, other.due)
        sums = [a + b for a, b in zip(self.sums, other.sums, strict=True)]
        origin = Origin.of_all([self.origin, other.origin])
        is_over_devices = self.tally.is_over_devices or other.tally.is_over_devices
        tally = Tally(self.tally.units + other.tally.units, is_over_devices)
        return ClippedSum(sums, draws, due, self.tree, self.l2_norm_clip, origin, tally)

    __radd__ = __add__

    def check_clip(self, l2_norm_clip: Any) -> None:
        if _checks.is_traced(l2_norm_clip) or float(l2_norm_clip) != self.l2_norm_clip:
            raise ValueError(
                f"l2_norm_clip must be the constant {self.l2_norm_clip}, with which a"
                f" piece was clipped, got {l2_norm_clip}. Use one value throughout."
            )

    def check_is_final(
        self, mask: ArrayLike | None, split_axes: frozenset[Hashable]
    ) -> None:
        """Refuses what an update asks for, but only the clip could have done."""
        if mask is not None and not self.origin.is_masked:
            raise ValueError(
                "mask came too late: padding is already in the clipped sum. Give each"
                " piece's mask to per_example_grad or to privacy.clipped_sum."
            )
        if split_axes:
            raise ValueError(
                f"params are split along {set(split_axes)}, and privacy.clipped_sum"
                " clips each shard apart. Give update the per-example gradients."
            )

    def psum(self, axis_name: Hashable) -> "ClippedSum":
        if self.tally.is_over_devices:
            raise ValueError(
                f"grads were summed over devices, and axis_name={axis_name!r} would"
                " count each example again for every device. Leave out lax.psum."
            )
        tally = Tally(self.tally.units * lax.axis_size(axis_name), True)
        sums = [collectives.psum(x, axis_name) for x in self.sums]
        draws = lax.pmin(self.draws, axis_name)
        due = jax.tree.map(lambda x: collectives.all_gather(x, axis_name), self.due)
        return dataclasses.replace(self, sums=sums, draws=draws, due=due, tally=tally)


def clipped_sum(
    grads: optax.Updates, l2_norm_clip: float, *, mask: ArrayLike | None = None
) -> ClippedSum:
    """Clips and sums one piece of a batch that is too large for memory.

    Add the pieces with `+`, and give the total to the private optimizer in place of the
    gradients. That is one update, with one draw of noise, and the same result as for
    the batch in one piece. `optax.MultiSteps` does not do this.

    Guarantee:
        One example moves the result by at most `l2_norm_clip`, provided that it is in
        one piece only. The result has no noise yet and is not private.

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
        raise TypeError("l2_norm_clip must be a Python number here, got a tracer.")
    _checks.number("l2_norm_clip", l2_norm_clip, above=0)
    total = clip_and_sum(grads, l2_norm_clip, mask)
    return dataclasses.replace(total, l2_norm_clip=float(l2_norm_clip))


def is_form(node: object) -> bool:
    return is_guarded(node) or isinstance(node, ExampleArray)


def clip_and_sum(
    grads: optax.Updates,
    l2_norm_clip: ArrayLike,
    mask: ArrayLike | None,
    split_axes: frozenset[Hashable] = frozenset(),
) -> ClippedSum:
    """Along `split_axes`, each device holds a part of every example's gradient."""
    leaves, tree = jax.tree.flatten(grads, is_leaf=is_form)
    origins = [getattr(x, "origin", UNKNOWN) for x in leaves]
    leaves = [_per_example(leaf) for leaf in leaves]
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
        counts &= checked_mask(mask, len(root))
    sums = [
        part.weighted_sum(jnp.where(counts, share * allowed, 0))
        for share, part in zip(shares, parts, strict=True)
    ]
    draws = [_oldest_draw(leaf, _xla.token_of(root)) for leaf in leaves]
    due = [leaf.due if isinstance(leaf, ExampleRows) else None for leaf in leaves]
    due = jax.tree.map(lambda x: _arrays.replicated(lax.collapse(x, 0, 2)), due)
    origin = Origin.of_all(origins)
    origin = origin._replace(is_masked=origin.is_masked or mask is not None)
    return ClippedSum(sums, draws, due, tree, None, origin, Tally(len(root)))


def checked_mask(mask: ArrayLike, examples: int) -> jax.Array:
    mask = jnp.asarray(mask)
    if mask.dtype != bool or mask.shape != (examples,):
        raise ValueError(
            f"mask must be None or one boolean per example, shape {(examples,)}, got"
            f" {mask.dtype} of shape {mask.shape}."
        )
    return mask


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
    if isinstance(leaf, ExampleArray):
        return leaf.intact_array()
    return leaf if is_guarded(leaf) else jnp.asarray(leaf)


def _oldest_draw(leaf: object, token: jax.Array) -> jax.Array | None:
    """Under remat the way back reads a table too, so its write waits for `token`."""
    if not isinstance(leaf, ExampleRows) or leaf.draws is None:
        return None
    return _xla.depend_on(token, leaf.draws).min(initial=_checks.MAX_ROWS)
