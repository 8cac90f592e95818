"""How a table and a batch lie on a mesh."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import jax.core
import jax.numpy as jnp
from jax.sharding import AbstractMesh
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _checks

Tree = TypeVar("Tree")
Names = tuple[Hashable, ...]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Route:
    """A table is split by rows along some axes, and lists of entries along all.

    Attributes:
        mesh: The one on which the table lies.
        rows: The axes that split its rows. Along the others it has replicas.
    """

    mesh: AbstractMesh
    rows: Names

    @classmethod
    def of(cls, table: object, row_axis: Hashable | None = None) -> "Route | None":
        """From the table's type, or else from the axes that the user has named."""
        kind: Any = (
            table if isinstance(table, jax.core.ShapedArray) else jax.typeof(table)
        )
        mesh, spec = kind.sharding.mesh, kind.sharding.spec
        mesh = jax.sharding.get_abstract_mesh() if mesh.empty else mesh
        named = _arrays.axis_names(row_axis)
        if row_axis is not None and (
            mesh.manual_axes or not set(named) <= set(mesh.axis_names)
        ):
            raise ValueError(
                "row_axis must be among the axes of the tables' mesh,"
                f" {mesh.axis_names}, and outside shard_map, got {row_axis!r}. Place"
                " the tables on a mesh with jax.device_put, or leave row_axis out."
            )
        if mesh.manual_axes or not kind.ndim or any(spec[1:]):
            return None
        automatic = tuple(x for x in named if x not in mesh.explicit_axes)
        route = cls(mesh, _arrays.axis_names(spec[0]) or automatic)
        return route if route.owners > 1 and kind.shape[0] % route.owners == 0 else None

    @classmethod
    def as_placed(cls, table: jax.Array) -> "Route | None":
        """Outside `jit`, an array shows its split on automatic axes too."""
        sharding = None if _checks.is_traced(table) else table.sharding
        spec = tuple(sharding.spec) if isinstance(sharding, jax.NamedSharding) else ()
        return None if any(spec[1:]) else cls.of(table, *spec[:1])

    @property
    def owners(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.rows)

    @property
    def replicas(self) -> Names:
        return tuple(x for x in self.mesh.axis_names if x not in self.rows)

    def _mesh_in_force(self) -> AbstractMesh:
        """JAX looks up an explicit table under automatic axes."""
        mesh = jax.sharding.get_abstract_mesh()
        return self.mesh if mesh.empty else mesh

    def _placed(self, axes: Names, x: jax.Array) -> jax.Array:
        mesh = self._mesh_in_force()
        # Outside jit, and with no mesh in force, nothing says which devices are meant.
        is_adrift = jax.sharding.get_abstract_mesh().empty and not _checks.is_tracing()
        if is_adrift or not mesh.explicit_axes:
            return x
        explicit = tuple(x for x in axes if x in mesh.explicit_axes)
        spec = jax.P(explicit or None)
        return jax.sharding.reshard(x, jax.NamedSharding(mesh, spec))

    def spread(self, x: jax.Array) -> jax.Array:
        """`x`, with its first axis split over all devices if they divide it."""
        if not x.ndim:
            return x
        fits = x.shape[0] % self.mesh.size == 0
        return self._placed(self.mesh.axis_names if fits else (), x)

    def rounded(self, length: int) -> int:
        return max(-(-length // self.mesh.size), 1) * self.mesh.size

    def split(self, entries: Tree) -> Tree:
        """Arrays that lead with entries, padded so that each device has as many."""
        return jax.tree.map(
            lambda x: self.spread(_arrays.resize(x, self.rounded(len(x)))), entries
        )

    def flat(self, x: jax.Array, axes: int, fill: ArrayLike | None = None) -> jax.Array:
        """Joins so many leading axes into a list of entries."""
        x = self.spread(x) if axes else x
        x = x.reshape(math.prod(x.shape[:axes]), *x.shape[axes:])
        if fill is not None and (more := self.rounded(len(x)) - len(x)):
            x = jnp.concatenate([x, jnp.full((more, *x.shape[1:]), fill, x.dtype)])
        return self.split(x)

    def unflat(self, entries: jax.Array, kind: jax.core.ShapedArray) -> jax.Array:
        """The entries as an array of that type, without their padding."""
        axes = kind.ndim - entries.ndim + 1
        entries = _arrays.resize(entries, math.prod(kind.shape[:axes]))
        sharding = None
        if (mesh := self._mesh_in_force()).explicit_axes:
            sharding = jax.NamedSharding(mesh, kind.sharding.spec)
        return jnp.reshape(entries, kind.shape, out_sharding=sharding)

    def run(
        self,
        function: Callable[..., tuple[Any, Any]],
        tables: object,
        entries: object,
        *shared: object,
    ) -> tuple[Any, Any]:
        """Runs `(tables, entries, *shared) -> (tables, entries)` on each device."""
        if not _checks.is_tracing():  # Even an unused table says where to run.
            whole = jax.jit(functools.partial(self.run, function), keep_unused=True)
            return whole(tables, entries, *shared)
        specs = jax.P(self.rows), jax.P(self.mesh.axis_names)
        mapped = jax.shard_map(
            function,
            mesh=self._mesh_in_force(),
            in_specs=(*specs, *[jax.P()] * len(shared)),
            out_specs=specs,
            check_vma=False,
        )
        tables = jax.tree.map(lambda x: self._placed(self.rows, jnp.asarray(x)), tables)
        return mapped(tables, self.split(entries), *shared)

    def locally(self, function: Callable[[Any], Tree], entries: object) -> Tree:
        """Runs a function on each device's own entries."""
        return self.run(lambda _, own: (None, function(own)), None, entries)[1]
