"""Dense AdamW's step on a row, after the steps in which the row had no gradient.

In those steps a dense run decays the weights, ages both moments, and moves the row by
its fading momentum. All three have closed forms. The last is owed early in the gap,
before the row is next read. So a row spends at once what it would in a gap as long as
its last one, and settles the difference when it is next touched.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jaxopt_pd import _arrays
from jaxopt_pd._rows import compensated

_TINY = 1e-30  # in place of 0, as a divisor or under a logarithm
_QUANTILES = np.arange(1, 32, 2, dtype=np.float32) / 32


class Settings(NamedTuple):
    b1: ArrayLike
    b2: ArrayLike
    eps: ArrayLike
    eps_root: ArrayLike
    nesterov: bool


class Decay(NamedTuple):
    """The weight decay of this step, and the sum of `log(1 - rate * decay)`."""

    share: jax.Array  # rate * decay
    clock: jax.Array  # before this step
    next_clock: jax.Array

    @classmethod
    def after(cls, clock: jax.Array, share: jax.Array) -> "Decay":
        tick = jnp.maximum(jnp.log1p(-jnp.minimum(share, 1)), jnp.log(_TINY))
        words = compensated.add(clock[0], clock[1], tick.astype(clock.dtype))
        return cls(share, clock, jnp.stack(words))


class Now(NamedTuple):
    """What all rows share in one step.

    Attributes:
        step: The number of this step, from 1, in two words.
        rate: The learning rate.
        logs: Those of what an idle step keeps of `mu`, of `nu` and of the row's speed.
        fixes: The inverse bias corrections of `mu`, of `mu` one step on, and of `nu`.
        reach: How far all later idle steps take a row, over its present speed.
        decay: None for a leaf without weight decay.
    """

    step: jax.Array
    rate: jax.Array
    logs: jax.Array
    fixes: jax.Array
    reach: jax.Array
    decay: Decay | None = None

    @classmethod
    def at(
        cls, count: jax.Array, schedule: optax.Schedule, settings: Settings
    ) -> "Now":
        rate = jnp.asarray(schedule(count - 1), float)
        b1, b2 = (jnp.asarray(b, rate.dtype) for b in settings[:2])
        log1, log2 = (jnp.log(jnp.maximum(b, _TINY)) for b in (b1, b2))
        # Where b2 is far below b1, only eps keeps an idle row of dense Adam finite.
        fading = log1 - jnp.maximum(log1, log2) / 2
        t, steps = count.astype(rate.dtype), 1 / -jnp.expm1(fading)
        # The idle steps count less and less. Their mean lies so many `steps` on.
        later_rate = schedule(count - 1 + jnp.rint(steps).astype(count.dtype))
        later = t + 1 + jnp.floor(np.log(_QUANTILES) / fading)
        corrections = (jnp.sqrt(1 - b2**later) / (1 - b1**later)).mean()
        reach = (
            later_rate * (steps - 1) * corrections * (b1 if settings.nesterov else 1)
        )
        fixes = 1 / jnp.stack([1 - b1**t, 1 - b1 ** (t + 1), 1 - b2**t])
        logs = jnp.stack([log1, log2, fading])
        return cls(in_two_words(count), rate, logs, fixes, jnp.asarray(reach))


class Touch(NamedTuple):
    """What rows keep of their last touch, in one array so that it is one read.

    Attributes:
        step: The number of that step, in two words.
        clock: The decay's clock after it, in two words.
        momentum: The `reach` then, and the share of it that is not yet spent.
    """

    step: jax.Array
    clock: jax.Array
    momentum: jax.Array

    @classmethod
    def unpack(cls, packed: jax.Array) -> "Touch":
        return cls(*jnp.split(packed, 3, axis=-1))

    def packed_like(self, like: jax.Array) -> jax.Array:
        zeros = jnp.zeros_like(like[..., :2])
        words = (jnp.expand_dims(x, range(like.ndim - x.ndim)) for x in self)
        return jnp.concatenate([zeros + x.astype(like.dtype) for x in words], -1)


def in_two_words(count: jax.Array) -> jax.Array:
    """One float32 would stop counting at 2**24."""
    return jnp.stack([count & ~4095, count & 4095]).astype(jnp.float32)


class Rows(NamedTuple):
    """The state of some rows, as of their last touch."""

    mu: jax.Array
    nu: jax.Array
    last_touch: jax.Array


def step(
    g: jax.Array, w: jax.Array | None, old: Rows, now: Now, settings: Settings
) -> tuple[jax.Array, Rows]:
    """The change of the weights, and the new state."""
    b1, b2, eps, eps_root, nesterov = tuple[Any, ...](settings)
    fix1, next_fix1, fix2 = now.fixes

    def over(x: jax.Array) -> jax.Array:
        return _arrays.over_rows(x, g)

    def root(nu: jax.Array) -> jax.Array:
        return jnp.sqrt(nu * fix2 + eps_root) + eps

    last = Touch.unpack(old.last_touch)
    missed = jnp.maximum(compensated.since(now.step, last.step) - 1, 0).astype(g.dtype)
    kept = jnp.exp(missed[..., None] * jnp.expand_dims(now.logs, range(missed.ndim)))
    unspent, uncorrected = kept[..., 2], jnp.sqrt(fix2)
    owed = last.momentum[..., 0] * (last.momentum[..., 1] - unspent) * uncorrected
    change = -over(owed) * old.mu / jnp.maximum(root(old.nu), _TINY)

    mu = (1 - b1) * g + over(b1 * kept[..., 0]) * old.mu
    nu = (1 - b2) * g**2 + over(b2 * kept[..., 1]) * old.nu
    ahead = now.reach * (1 - unspent) * uncorrected
    pull = over(now.rate * (b1 * next_fix1 if nesterov else fix1) + ahead) * mu
    pull = pull + now.rate * (1 - b1) * fix1 * g if nesterov else pull

    clock = last.clock
    if now.decay is not None:
        assert w is not None
        lost = over(jnp.expm1(compensated.since(now.decay.clock, last.clock)))
        change += lost * (w + change)
        change -= now.decay.share * (w + change)
        clock = now.decay.next_clock
    momentum = jnp.stack([jnp.full_like(unspent, now.reach), unspent], -1)
    touch = Touch(now.step, clock, momentum).packed_like(old.last_touch)
    return change - pull / root(nu), Rows(mu, nu, touch)
