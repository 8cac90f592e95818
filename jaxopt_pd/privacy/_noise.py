"""Gaussian noise that is a function of a key, a row and a column."""

import functools
import math
import statistics
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.scipy.special import ndtri
from jax.typing import ArrayLike
from numpy.polynomial import Chebyshev, Polynomial

from jaxopt_pd import _arrays, _checks, _kernels, _random, _xla

_DRAWS_A_BLOCK = 8
# In blocks of ChaCha20: what fills a vector of a kernel, and the two lengths of run in
# which XLA draws on a CPU, so that many leaves share their compiled code.
_VECTOR, _SHORT_RUN, _RUN = 16, 64, 4096
# A leaf up to this size draws as one flat list. A larger one may be sharded by row.
_SMALL = 2**20


def _quantile_polynomial() -> Polynomial:
    """`z / (1 - p)` where `P(|Z| > z) = p`, in `(9 - log(p * (2 - p))) ** -0.5`.

    That variable makes one polynomial good to 4e-7 for all `p` above 2**-64.
    """

    def ratio(variable: float) -> float:
        product = math.exp(9 - variable**-2)
        inside = math.sqrt(1 - product)
        return -statistics.NormalDist().inv_cdf(product / (1 + inside) / 2) / inside

    domain = 53**-0.5, 1 / 3
    series = Chebyshev.interpolate(np.vectorize(ratio), 16, domain)
    return series.convert(domain, Polynomial)


_QUANTILE = _quantile_polynomial()


@functools.partial(jax.jit, static_argnames="dtype")
def normal_of(high: jax.Array, low: jax.Array, dtype: np.dtype) -> jax.Array:
    """A sign, and the quantile of a 62-bit chance, which reaches 9.08 deviations.

    Where draws end, an update beyond their end would prove that an example was there.
    """
    top, rest = ((word >> 1).astype(jnp.int32).astype(dtype) for word in (high, low))
    chance = (top + (rest + 0.5) * 2.0**-31) * 2.0**-31
    if dtype == jnp.float64:
        size = -ndtri(chance / 2)
    else:  # ndtri makes the whole draw 1.4 times as slow.
        offset, scale = map(float, _QUANTILE.mapparms())
        t = offset + scale * lax.rsqrt(9 - jnp.log(chance * (2 - chance)))
        terms = _QUANTILE.coef[::-1].tolist()
        size = (1 - chance) * functools.reduce(lambda a, b: a * t + b, terms)
    return jnp.where(high & 1, size, -size)


@jax.jit
def normal(
    key: jax.Array, like: ArrayLike, ids: jax.Array | None = None, scale: ArrayLike = 1
) -> jax.Array:
    """In the shape of `like`, and at least float32: a bfloat16 draw has 128 values.

    `ids` names the rows of its leading axes. `scale` saves a pass over the result.
    """
    dtype = np.dtype("f8" if jnp.result_type(like) == jnp.float64 else "f4")
    scale, shape = jnp.asarray(scale, dtype), jnp.shape(like)
    if not _random.is_secret(key):
        words = _random.threefry(key, *_random.positions(like, ids))
        return scale * normal_of(*words, dtype)
    sharding, size = _arrays.explicit_sharding(like), math.prod(shape)
    if ids is not None:
        draws = _drawer(math.prod(shape[ids.ndim :]))(key, ids.astype(np.uint32), scale)
        sharding = sharding or _arrays.explicit_sharding(ids)
    elif size <= _SMALL:
        width = _VECTOR * _DRAWS_A_BLOCK
        rows = lax.iota(np.uint32, -(-size // width))
        draws = _by_row(key, rows, scale, width=width).ravel()[:size]
    else:
        by_row = sharding and sharding.update(spec=jax.P(sharding.spec[0]))
        rows = lax.broadcasted_iota(np.uint32, shape[:1], 0, out_sharding=by_row)
        draws = _by_row(key, rows, scale, width=math.prod(shape[1:]))
    return jnp.reshape(draws, shape, out_sharding=sharding)


def _blocks_in(width: int) -> int:
    return -(-width // _DRAWS_A_BLOCK)


def _at_once(
    key: jax.Array, rows: jax.Array, scale: jax.Array, *, width: int
) -> jax.Array:
    """Of shape `(*rows.shape, width)`."""

    def draws(a: jax.Array, b: jax.Array) -> jax.Array:
        """Each block's eight, on a first axis. Fused with the stack they are slow."""
        words = _random.block(key, a, b)
        pairs = jnp.stack(words[::2]), jnp.stack(words[1::2])
        return lax.map(lambda pair: scale * normal_of(*pair, scale.dtype), pairs)

    counters = lax.iota(np.uint32, _blocks_in(width))
    if rows.size * width <= _SMALL:
        each = draws(_arrays.over_rows(counters, rows[None]), rows[None]).swapaxes(0, 1)
    else:  # A block takes much room.
        each = lax.map(lambda a: draws(a, rows), counters)
    return jnp.moveaxis(lax.collapse(each, 0, 2)[:width], 0, -1)


def _in_runs(
    key: jax.Array,
    rows: jax.Array,
    scale: jax.Array,
    *,
    width: int,
    count: jax.Array | None = None,
) -> jax.Array:
    """On a CPU, a run stays in the cache. Rows from `count` on hold anything."""
    length, blocks = len(rows), max(_blocks_in(width), 1)
    if count is None and length * width > _SMALL and jax.device_count() > 1:
        return _at_once(key, rows, scale, width=width)  # A loop would gather the rows.
    size = max((_SHORT_RUN if length * blocks <= _SHORT_RUN else _RUN) // blocks, 1)
    rows = jnp.pad(rows, (0, -length % size))

    def turn(start: jax.Array, draws: jax.Array) -> jax.Array:
        run = _at_once(
            key, lax.dynamic_slice_in_dim(rows, start, size), scale, width=width
        )
        return lax.dynamic_update_slice_in_dim(draws, run, start, 0)

    blank = jnp.zeros((len(rows), width), scale.dtype)
    return _xla.in_steps(length if count is None else count, size, turn, blank)[:length]


def _each_once(
    key: jax.Array, rows: jax.Array, scale: jax.Array, *, width: int
) -> jax.Array:
    """In plain JAX a block is dear, so an id that repeats draws once."""
    if not _kernels.is_worth_chunks(len(rows), max(width, _DRAWS_A_BLOCK)):
        return _at_once(key, rows, scale, width=width)
    first = _kernels.find_repeats(rows.astype(np.int32).clip(0), _checks.MAX_ROWS).first
    is_first = first == _arrays.positions(len(rows))
    order, count = _kernels.compact(is_first, len(rows))
    drawn = _in_runs(key, _kernels.gather(rows, order), scale, width=width, count=count)
    return _kernels.gather(
        drawn, _kernels.gather(_kernels.running_count(is_first) - 1, first)
    )


def _by_kernel(
    key: jax.Array, rows: jax.Array, scale: jax.Array, *, width: int
) -> jax.Array:
    blocks = _blocks_in(width)
    size = max(_VECTOR // max(blocks, 1), 1)

    def on_some(rows: jax.Array, key: jax.Array, scale: jax.Array) -> list[jax.Array]:
        words = _random.block(key, lax.iota(np.uint32, blocks)[None], rows[:, None])
        pairs = zip(words[::2], words[1::2], strict=True)
        draws = jnp.stack([scale * normal_of(*pair, scale.dtype) for pair in pairs], -1)
        return [lax.collapse(draws, 1)[:, :width]]

    padded = jnp.pad(rows, (0, -len(rows) % size))
    (draws,) = _kernels.compiled_for_each_row(on_some, [padded], [key, scale], size)
    return draws[: len(rows)]


_by_row = _kernels.Operation(_at_once, compiled=_by_kernel, on_a_cpu=_in_runs)
_by_id = _kernels.Operation(_at_once, compiled=_by_kernel, on_a_cpu=_each_once)


@functools.cache
def _drawer(width: int) -> Callable[[jax.Array, jax.Array, jax.Array], jax.Array]:
    """Under `vmap`, the ids of all examples still make one list."""
    plain = functools.partial(_at_once, width=width)

    @custom_vmap
    def draw(key: jax.Array, ids: jax.Array, scale: jax.Array) -> jax.Array:
        draws = _by_id(key, _arrays.replicated(ids).ravel(), scale, width=width)
        sharding = _arrays.explicit_sharding(ids)
        return jnp.reshape(draws, (*ids.shape, width), out_sharding=sharding)

    @draw.def_vmap
    def _(
        size: int, is_mapped: list[bool], *given: jax.Array
    ) -> tuple[jax.Array, bool]:
        if is_mapped[0] or is_mapped[2]:
            return jax.vmap(plain, tuple(0 if x else None for x in is_mapped))(
                *given
            ), True
        return draw(*given), is_mapped[1]

    return draw
