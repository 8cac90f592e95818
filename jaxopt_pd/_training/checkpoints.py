"""A pytree on disk, by Orbax, as arrays under the names of their paths.

Each save is a new numbered folder, which Orbax renames into place before it deletes
the one before. So a whole one is there at every moment.
"""

import os
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from jaxopt_pd import _trees

if TYPE_CHECKING:
    import orbax.checkpoint as ocp

Folder = str | os.PathLike[str]
Shapes = Mapping[str, tuple[int, ...]]
Tree = TypeVar("Tree")
_LABEL = np.ones((), bool)
_FIX = "Use a TrainState of the same model, optimizer and keyed leaves."


def _manager(folder: Folder, **options: Any) -> "ocp.CheckpointManager":
    import orbax.checkpoint as ocp

    options |= {"step_prefix": "train_state", "enable_async_checkpointing": False}
    return ocp.CheckpointManager(
        folder if "://" in str(folder) else pathlib.Path(folder).absolute(),
        options=ocp.CheckpointManagerOptions(**options),
        item_handlers=ocp.StandardCheckpointHandler(),
    )


def _name(path: KeyPath) -> str:
    return _trees.dotted(path).lstrip("_")


def _arrays(tree: object) -> dict[str, Any]:
    """Orbax stores no empty array."""
    return {_name(path): x for path, x in jax.tree.leaves_with_path(tree) if x.size}


def is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def without_keys(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, tree)


def save(folder: Folder, tree: object, labels: Sequence[str]) -> None:
    """`labels` name facts about the tree that a restore must find to hold too."""
    import orbax.checkpoint as ocp

    with _manager(folder, max_to_keep=1, cleanup_tmp_directories=True) as manager:
        arrays = _arrays(without_keys(tree)) | dict.fromkeys(labels, _LABEL)
        manager.save(
            (manager.latest_step() or 0) + 1, args=ocp.args.StandardSave(arrays)
        )


def restore(
    folder: Folder, labels: Sequence[str], expect: Callable[[Shapes], tuple[Tree, Any]]
) -> tuple[Tree, Shapes]:
    """The stored tree, and its shapes by name.

    From those, `expect` gives the types that the tree must have, and a like tree of
    shardings. An array that its devices do not divide gets more rows, of zeros.
    """
    import orbax.checkpoint as ocp

    with _manager(folder, create=False) as manager:
        if (number := manager.latest_step()) is None:
            raise FileNotFoundError(
                f"folder must hold a checkpoint, got {str(folder)!r}, which has none."
                " Pass the folder that TrainState.save was given."
            )
        stored: Any = manager.item_metadata(number)
        shapes = {name: tuple(x.shape) for name, x in stored.tree.items()}
        like, shardings = expect(shapes)
        wanted = _arrays(jax.eval_shape(without_keys, like))
        _check(stored.tree, wanted | dict.fromkeys(labels, _LABEL))
        places = {_name(path): x for path, x in jax.tree.leaves_with_path(shardings)}
        target = {name: _placed(x, places[name]) for name, x in wanted.items()}
        request = ocp.args.StandardRestore(
            target | dict.fromkeys(labels, _LABEL), strict=False
        )
        arrays: Any = manager.restore(number, args=request)

    def leaf(path: KeyPath, old: Any) -> jax.Array:
        new = arrays[_name(path)] if old.size else jnp.zeros(old.shape, old.dtype)
        return jax.random.wrap_key_data(new, dtype=old.dtype) if is_key(old) else new

    return jax.tree.map_with_path(leaf, like), shapes


def _placed(
    x: jax.ShapeDtypeStruct, sharding: jax.sharding.Sharding
) -> jax.ShapeDtypeStruct:
    shape = x.shape
    if shape:
        length = len(sharding.device_set)
        pieces = length // sharding.shard_shape((length, *shape[1:]))[0]
        shape = -(-shape[0] // pieces) * pieces, *shape[1:]
    return jax.ShapeDtypeStruct(shape, x.dtype, sharding=sharding)


def _check(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    def described(arrays: Mapping[str, Any]) -> dict[str, str]:
        return {
            name: f"{np.dtype(x.dtype)}{list(x.shape)}" for name, x in arrays.items()
        }

    check_alike("checkpoint", described(stored), described(wanted))


def check_alike(
    kind: str, stored: Mapping[str, str], wanted: Mapping[str, str]
) -> None:
    """Both describe arrays by their names."""
    # The params come first, since a difference there explains the others.
    for name in sorted(
        {*stored, *wanted}, key=lambda x: (not x.startswith("params"), x)
    ):
        theirs, ours = stored.get(name, "nothing"), wanted.get(name, "nothing")
        if theirs != ours:
            raise ValueError(
                f"The {kind} has {theirs} for {name}, and this state needs {ours}."
                f" {_FIX}"
            )
