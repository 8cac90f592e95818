"""A table that keeps track of the noise that its rows are owed."""

from collections.abc import Hashable
from typing import NamedTuple, NoReturn

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import keystr
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _checks, _kernels, _random, _trees, _xla
from jaxopt_pd._optim import resetting
from jaxopt_pd._rows import compensated
from jaxopt_pd._rows.guard import Advising
from jaxopt_pd.privacy import _keys, _noise

# One float32 normal takes few enough values that a row noised by a single draw could be
# told from one noised by several, which would show that it was never read.
_RELEASE_DRAWS = 4
# Noise is stored once its deviation is this many times the spacing of a row's floats.
# Rounding then changes its variance by less than 1 part in 3,000.
_LEAST_PAYMENT = 16


class _Fields(NamedTuple):
    unpaid: jax.Array  # The rows, short of the noise that they are owed.
    paid: jax.Array  # For each row, the value of `variance` when it was last paid.
    variance: jax.Array  # Of all noise since the last release, as a compensated sum.
    key: jax.Array
    draws: jax.Array  # Counts steps and releases, so that no two share a draw.


class DeferredTable(_Fields, metaclass=Advising):
    """It refuses to be read. As a named tuple, it fits any checkpoint format."""

    __slots__ = ()
    advice = (
        "this table is still owed noise, and only per_example_grad may read it. For"
        " plain arrays call model, params = jaxopt_pd.privacy.release(params). Nothing"
        " may be chained after lazy_dpsgd, since it would miss that noise"
    )

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"DeferredTable: {self.advice}.")

    __array__ = __jax_array__ = __getitem__ = _refuse
    __add__ = __radd__ = __mul__ = __rmul__ = __matmul__ = __rmatmul__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"DeferredTable has no {name}: {self.advice}.")

    def _stored_rows(self) -> jax.Array:
        return jnp.asarray(checked(self).unpaid)

    def _with_rows(self, rows: jax.Array, values: jax.Array) -> "DeferredTable":
        """For `reset_rows`. Under `dpsgd` the values would replace past noise too."""
        settled = jnp.broadcast_to(self.variance, (len(rows), 2))
        return self._replace(
            unpaid=resetting.set_rows(self.unpaid, rows, values),
            paid=resetting.set_rows(self.paid, rows, settled),
            draws=self.draws + 1,  # A read from before must not be stored over them.
        )

    def __repr__(self) -> str:
        shape = getattr(self.unpaid, "shape", None)
        return f"DeferredTable(shape={shape}; see jaxopt_pd.privacy.release)"


def is_deferred(node: object) -> bool:
    return isinstance(node, DeferredTable)


def checked(table: DeferredTable, *, may_be_a_stack: bool = False) -> DeferredTable:
    if _is_retired(table):
        raise ValueError(
            "These params have been released. Going on from them would draw their noise"
            " again, and let it be averaged away. Use the params that privacy.release"
            " returned, or privacy.defer its model."
        )
    dtypes = [jnp.result_type(x) for x in (table.variance, table.key, table.draws)]
    if dtypes != [jnp.float32, jnp.uint32, jnp.int32]:
        raise TypeError(
            "A deferred table was scaled or cast, which spoils its count of noise."
            " Only the updates of lazy_dpsgd may change it; call privacy.release first."
        )
    axis = jnp.ndim(table.draws)
    if axis and not may_be_a_stack:
        raise ValueError(
            f"A deferred table must be that of one device, got a stack of"
            f" {len(table.variance)}. Take one replica, or make the call under pmap."
        )
    rows, debts = (jnp.shape(x)[axis] for x in (table.unpaid, table.paid))
    if rows != debts:
        raise ValueError(
            f"A deferred table has {rows} rows, but keeps count of the noise of"
            f" {debts}. To resize a table, release it and defer it again."
        )
    return table


def _retire(table: DeferredTable) -> None:
    """Spoils the key, without which no step or release runs. The rows stay."""
    key: jax.Array | np.ndarray = table.key
    if isinstance(key, np.ndarray):  # It cannot be deleted, but a trace sees its shape.
        key.resize((*key.shape, 1), refcheck=False)
    elif not _checks.is_traced(key) and not key.is_deleted():
        key.delete()


def _is_retired(table: DeferredTable) -> bool:
    key = table.key
    if isinstance(key, jax.Array) and not _checks.is_traced(key) and key.is_deleted():
        return True
    return jnp.ndim(key) > jnp.ndim(table.variance)


def split_axes(table: DeferredTable) -> frozenset[Hashable]:
    """The `shard_map` axes along which devices hold other rows, but the same key."""
    return _arrays.axes_of(table.unpaid) - _arrays.axes_of(table.key)


def _key(
    table: DeferredTable, stream: _random.Stream, index: ArrayLike = 0
) -> jax.Array:
    key = _random.derive(table.key, stream, table.draws, index)
    return _random.for_shard(key, split_axes(table))


def _debt(table: DeferredTable, paid: jax.Array) -> jax.Array:
    """The variance that has built up since `paid`."""
    return compensated.since(table.variance, paid)


def _owed(table: DeferredTable, paid: jax.Array, noise: jax.Array) -> jax.Array:
    """Scales standard `noise` to the variance that has built up since `paid`."""
    deviation = jnp.sqrt(jnp.maximum(_debt(table, paid), 0)).astype(noise.dtype)
    return _arrays.over_rows(deviation, noise) * noise


def read(
    table: DeferredTable,
    route: _kernels.Route | None,
    unpaid: jax.Array,
    ids: jax.Array,
) -> jax.Array:
    """Rows with the noise that they are owed. Within a step, an id has one value."""
    table = jax.tree.map(lambda x: _arrays.on_mesh_of(unpaid, x), table)
    rows, paid = (
        _kernels.routed.fetch(x, ids, route, fill=0 if route else None)
        for x in (unpaid, table.paid)
    )
    return _noised(table, ids, rows, paid)


def _noised(
    table: DeferredTable, ids: jax.Array, rows: jax.Array, paid: jax.Array
) -> jax.Array:
    noise = _noise.normal(_key(table, _random.Stream.READ), rows, ids)
    return rows + _xla.compute_once(_owed(table, paid, noise), rows)


class NoisedRows(NamedTuple):
    """Rows as they were read, to be stored. Those that stay owed have the id -1."""

    ids: jax.Array
    rows: jax.Array

    @classmethod
    def of(cls, table: DeferredTable, ids: jax.Array) -> "NoisedRows":
        stored, paid = (_kernels.gather(x, ids) for x in (table.unpaid, table.paid))
        return cls._of_stored(table, ids, stored, paid)

    @classmethod
    def of_distinct(
        cls, table: DeferredTable, ids: jax.Array, route: _kernels.Route | None
    ) -> "NoisedRows":
        """It draws nothing for padding, of which merged bags have much."""
        listed, _, noised = _kernels.update_rows(
            lambda ids, _, rows, __: ([None, None], cls._of_stored(table, ids, *rows)),
            ids,
            None,
            [table.unpaid, table.paid],
            num_rows=len(table.unpaid),
            repeats=_kernels.Repeats.of_distinct(ids),
            route=route,
        )
        return noised._replace(ids=jnp.where(listed < 0, -1, noised.ids))

    @classmethod
    def _of_stored(
        cls, table: DeferredTable, ids: jax.Array, stored: jax.Array, paid: jax.Array
    ) -> "NoisedRows":
        """Noise is due once there is so much that rounding will not lose it."""
        largest = abs(stored).max(tuple(range(ids.ndim, stored.ndim)), initial=0)
        least = _LEAST_PAYMENT * jnp.finfo(stored.dtype).eps * largest
        rows = _noised(table, ids, stored, paid).reshape(
            ids.size, *table.unpaid.shape[1:]
        )
        return cls(jnp.where(_debt(table, paid) >= least**2, ids, -1).ravel(), rows)


def check_noise_is_kept(
    path: jax.tree_util.KeyPath,
    table: DeferredTable,
    deviation: ArrayLike,
    what: str,
    fix: str,
) -> None:
    """Only outside `jit`, where the numbers are known."""
    if not isinstance(table.unpaid, jax.Array | np.ndarray):
        return
    rows = jnp.asarray(table.unpaid)
    spacing = _largest(rows) * jnp.finfo(rows.dtype).eps
    if _checks.is_traced(spacing) or _checks.is_traced(deviation):
        return
    if 0 < (deviation := float(np.asarray(deviation))) < spacing:
        raise ValueError(
            f"The floats of params{keystr(path)} are up to {spacing:.1e} apart, and the"
            f" noise that {what} has a deviation of only {deviation:.1e}, too little to"
            f" hide how steps are rounded. {fix}"
        )


@jax.jit
def _largest(rows: jax.Array) -> jax.Array:
    return abs(rows).max(initial=0)


def defer(
    params: optax.Params, tables: object, key: chex.PRNGKey | None = None
) -> optax.Params:
    """Prepares tables for `lazy_dpsgd`. Call it before `tx.init`.

    Each chosen leaf becomes an object that holds its rows and a count of the noise
    that they are owed. `per_example_grad` can read it, and use as an array raises an
    error. `jax.tree.leaves` still reaches its rows.

    Guarantee:
        None for the result, or for any later params or checkpoint of the run: they hold
        keys and rows without noise, and are secret. Publish only what `release` gives.

    Args:
        params: The model's params.
        tables: A tree of booleans, whole or partial, or a function of the params that
            gives one. The model must read these leaves by lookups only, which may
            follow a function of each row. They are at least float32.
        key: By default a fresh secret, which all hosts share. Or the optimizer's key.
            Each step mixes that into the tables', so they are as secret as it is.

    Returns:
        Params for the private run.

    Examples:
        >>> params = {"table": jnp.zeros((1000, 8)), "bias": jnp.zeros(())}
        >>> tables = {"table": True, "bias": False}
        >>> jpd.privacy.defer(params, tables)["table"]
        DeferredTable(shape=(1000, 8); see jaxopt_pd.privacy.release)
    """
    named, tree = jax.tree.flatten_with_path(params, is_leaf=is_deferred)
    if any(is_deferred(leaf) for _, leaf in named):
        raise ValueError(
            "params are already deferred. Call"
            " privacy.defer only once, or on the model from privacy.release."
        )
    flags = _trees.choice("tables", tables, params, may_be_partial=True)
    key_data = _keys.for_a_run(key)

    def convert(
        index: int, path: jax.tree_util.KeyPath, leaf: jax.Array
    ) -> DeferredTable:
        leaf = jnp.asarray(leaf)
        if not leaf.ndim or not _arrays.has_full_precision(leaf.dtype):
            raise ValueError(
                f"tables chooses params{keystr(path)}, {leaf.dtype} of shape"
                f" {leaf.shape}, but a deferred table needs rows of at least float32:"
                " rounding would lose small noise, and show which rows were read."
                " Cast it to float32, or leave it out of tables."
            )
        table_key = _random.derive(key_data, _random.Stream.TABLES, index)
        return _settled(leaf, _random.to_store(table_key), jnp.zeros((), jnp.int32))

    return tree.unflatten(
        convert(index, *item) if flag else item[1]
        for index, (item, flag) in enumerate(zip(named, flags, strict=True))
    )


@jax.jit
def _settled(rows: jax.Array, key: jax.Array, draws: jax.Array) -> DeferredTable:
    """A table that is owed nothing, on copies of `rows` and `key`."""
    paid = _xla.shard_like(rows, jnp.zeros((len(rows), 2), jnp.float32))
    variance = jnp.zeros(2, jnp.float32)
    return DeferredTable(jnp.copy(rows), paid, variance, jnp.copy(key), draws)


def release(params: optax.Params) -> tuple[optax.Params, optax.Params]:
    """Adds all the noise that has been deferred. It costs the whole table.

    Guarantee:
        `model` has the distribution that `dpsgd` would have given it, and may be
        published under the guarantee of `privatize`. `params` stay secret.

    Args:
        params: Params from `defer` and the steps since, or under `pmap` their stack.
            They are used up, since going on from them would draw that noise again: a
            jitted step then says that an array has been deleted. So call it outside
            `jit`, unless the tables have JAX keys.

    Returns:
        `(model, params)`: plain arrays in buffers of their own, and deferred params
        that have all their noise, from which to train on.

    Notes:
        A row's noise is the sum of four Gaussians. A float32 Gaussian takes so few
        values that a row with a single one could be told from a row that was read.
    """
    named = jax.tree.leaves_with_path(params, is_leaf=is_deferred)
    tables = [(path, leaf) for path, leaf in named if is_deferred(leaf)]
    for path, table in tables:
        _check_release(path, table)
    params = jax.tree.map(
        lambda x: _pay(x) if is_deferred(x) else x, params, is_leaf=is_deferred
    )
    model = jax.tree.map(
        lambda x: jnp.copy(x.unpaid if is_deferred(x) else x),
        params,
        is_leaf=is_deferred,
    )
    # A failure, such as for lack of memory, must leave the old params whole.
    jax.block_until_ready(model)
    for _, table in tables:
        _retire(table)
    return model, params


def _check_release(path: jax.tree_util.KeyPath, table: DeferredTable) -> None:
    checked(table, may_be_a_stack=True)
    if _checks.is_traced(table.key) and table.key.shape[-1] == _random.SECRET_WORDS:
        raise ValueError(
            "release was called under jit or another transformation, where it cannot"
            " keep the old params from being used again. Call it outside, also on the"
            " stacked params of pmap, and pass the model in."
        )
    fix = "Train for more steps, or publish an earlier release."
    owed = table.variance[..., 0].min() ** 0.5
    check_noise_is_kept(path, table, owed, "it is owed", fix)


@jax.jit
def _pay(table: DeferredTable) -> DeferredTable:
    if table.draws.ndim:  # Replicas have one key, and so stay alike.
        return jax.vmap(_pay)(table)

    def draw(index: ArrayLike) -> jax.Array:
        return _noise.normal(_key(table, _random.Stream.RELEASE, index), table.unpaid)

    noise = jax.lax.fori_loop(1, _RELEASE_DRAWS, lambda i, x: x + draw(i), draw(0))
    noise /= _RELEASE_DRAWS**0.5
    rows = table.unpaid + _owed(table, table.paid, noise)
    return _settled(rows, table.key, table.draws + 1)
