"""Ways to call a private optimizer that would void its guarantee.

Where a call may be harmless, `object_to` warns of it, or under a plan refuses it.
"""

import inspect
import traceback
from collections.abc import Callable, Collection, Hashable, Mapping

import jax
import optax

from jaxopt_pd import _arrays

# The extra arguments of update that our transformations, and optax's, are known to use.
_USED = (
    "impressions",
    "grad_divisor",
    "value",
    "grad",
    "value_fn",
    "grad_fn",
    "obj_fn",
)
_WRAPPERS = {
    "optax.apply_if_finite: whether it skips a step depends on one example, and no"
    " noise hides that. Leave it out, since per-example gradients that are not finite"
    " count as zero": optax.apply_if_finite(optax.identity(), 1),
    "optax.MultiSteps: it would average the per-example gradients of different"
    " examples. Add up pieces with privacy.clipped_sum": optax.MultiSteps(
        optax.identity(), 2
    ),
    "optax.contrib.sam: it would step along gradients that have no noise. Put it after"
    " privatize": optax.contrib.sam(optax.identity(), optax.identity()),
}


def check_wrappers() -> None:
    """optax tells a transformation nothing of what surrounds it; the stack does."""
    frames = traceback.walk_stack(inspect.currentframe())
    running = {id(frame.f_code) for frame, _ in frames}
    for reason, wrapper in _WRAPPERS.items():
        functions = map(inspect.unwrap, (wrapper.init, wrapper.update))
        if any(id(function.__code__) in running for function in functions):
            raise ValueError(f"A private optimizer cannot run inside {reason}.")


def check_all_params(params: optax.Params) -> None:
    leaves = jax.tree.leaves(params, is_leaf=lambda x: isinstance(x, optax.MaskedNode))
    if any(isinstance(leaf, optax.MaskedNode) for leaf in leaves):
        raise ValueError(
            "A private optimizer must see all params, got some of them, as under"
            " optax.partition or optax.masked: each group would be clipped apart."
            " Use optax.chain(privatize(...), optax.partition(...))."
        )


def check_public(public: Collection[str]) -> None:
    names = None if isinstance(public, str) else public
    if not isinstance(names, Collection) or not all(isinstance(n, str) for n in names):
        raise TypeError(
            f'public must be a tuple of names, like ("impressions",), got {public!r}.'
        )


def check_extra_args(
    extra_args: Mapping[str, object],
    public: Collection[str],
    object_to: Callable[[str], None],
    *,
    is_last: bool,
) -> None:
    """A chain hands these to every later transformation, around the noise.

    A call is refused only if it is sure to leak. An optimizer that `is_last` in most
    chains, an unknown name or a plain number may be harmless, so is objected to.
    """
    for name, value in extra_args.items():
        leaves = jax.tree.leaves(value)
        has_data = not all(isinstance(x, int | float | str) for x in leaves)
        if name in public or not (has_data or (leaves and name in _USED)):
            continue
        message = (
            f"{name}= reaches later transformations without noise, which voids the"
            " guarantee if it comes from the private data. Leave it out or, if it comes"
            f' from public data alone, give the private optimizer public=("{name}",).'
        )
        if has_data and name in _USED and not is_last:
            raise ValueError(message)
        object_to(message)


def check_axes(
    batch_axes: frozenset[Hashable],
    params: list[optax.Params],
    sums: list[object],
    object_to: Callable[[str], None],
) -> None:
    """Each axis of devices must split the batch, split the params, or do neither."""
    mesh, each = jax.sharding.get_abstract_mesh(), list(map(_arrays.axes_of, params))
    for axis in (axis for axis in mesh.manual_axes if mesh.shape[axis] > 1):
        is_split = [axis in axes for axes in each]
        if axis in batch_axes and any(is_split):
            message = (
                f"params differ along axis_name={axis!r}, over which gradients are"
                " summed and noise is shared. Unless they are replicas, that voids the"
                " guarantee. Split tables along another mesh axis."
            )
            if not all(is_split):
                raise ValueError(message)
            object_to(message)
        elif axis not in batch_axes and not any(is_split):
            # Without check_vma, a shard looks like a replica.
            if axis in _arrays.axes_of(sums) or not _arrays.is_tracked(axis):
                object_to(
                    f"Devices along {axis!r} clip apart and draw the same noise, which"
                    " voids the guarantee unless they hold the same params and batch."
                    " If the batch is split, give the private optimizer axis_name=. If"
                    " params are, use jax.shard_map with check_vma=True."
                )
