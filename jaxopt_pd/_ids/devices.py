"""The devices over which a vocabulary must gather a batch, to stay the same on all."""

from collections.abc import Hashable

import jax

from jaxopt_pd import _arrays


def batch_axes(
    vocab: object,
    packed: object,
    axis_name: Hashable | None,
    local_axes: Hashable | None,
) -> tuple[Hashable, ...]:
    """Those that are named, and those along which types show the batch to be split."""
    mesh = jax.sharding.get_abstract_mesh()
    named, local = _arrays.axis_names(axis_name), _arrays.axis_names(local_axes)
    if set(named) & set(local):
        raise ValueError(
            f"axis_name and local_axes must differ, got {axis_name!r} and"
            f" {local_axes!r}. Name each axis once."
        )
    alike, found = [], []
    for axis in mesh.manual_axes:
        is_tracked = _arrays.is_tracked(axis)
        if mesh.shape[axis] == 1 or axis in local:
            continue
        if is_tracked and axis not in _arrays.axes_of(packed):
            alike.append(axis)  # Gathering would count each id once for each device.
        elif axis in named:
            continue
        elif is_tracked and axis not in _arrays.axes_of(vocab):
            found.append(axis)
        else:
            raise ValueError(
                f"axis_name must name every axis that splits the batch, got"
                f" {axis_name!r}, and the devices along {axis!r} may build different"
                " vocabularies. Add that axis to axis_name; under pmap, give pmap that"
                " axis_name too. If those devices hold the same batch, or each has a"
                " vocabulary of its own, name it in local_axes."
            )
    axes = [axis for axis in (*named, *found) if axis not in alike]
    if found and set(axes) <= set(mesh.axis_names):
        axes.sort(key=mesh.axis_names.index)
    return tuple(axes)
