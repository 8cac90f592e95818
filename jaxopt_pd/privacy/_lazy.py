"""DP-SGD with deferred noise."""

import dataclasses
from collections.abc import Collection, Hashable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _checks, _kernels, _random, _xla
from jaxopt_pd._rows import compensated
from jaxopt_pd._rows.guard import Opaque
from jaxopt_pd._rows.sparse_rows import SparseRows
from jaxopt_pd.privacy import _conditions, _deferred
from jaxopt_pd.privacy._deferred import DeferredTable, is_deferred
from jaxopt_pd.privacy._dpsgd import Mechanism, PrivateState, advance
from jaxopt_pd.privacy._forms import Reads


@dataclasses.dataclass(repr=False, eq=False)
class Overwrite(
    Opaque,
    advice="nothing may be chained after lazy_dpsgd: momentum, weight decay and"
    " rescaling would miss the noise that is still owed. Use jaxopt_pd.dpsgd, or"
    " privatize, for those",
):
    """An update by which `table + update` overwrites some rows."""

    numbers: jax.Array  # ids + 1, so that an update that optax has zeroed does nothing
    rows: jax.Array

    def __radd__(self, table: jax.Array) -> jax.Array:
        return _kernels.put(table, self.numbers - 1, self.rows)


def lazy_dpsgd(
    learning_rate: optax.ScalarOrSchedule,
    l2_norm_clip: ArrayLike,
    noise_multiplier: ArrayLike,
    key: chex.PRNGKey,
    *,
    expected_batch_size: ArrayLike,
    axis_name: Hashable | None = None,
    public: Collection[str] = (),
) -> optax.GradientTransformationExtraArgs:
    """`dpsgd` at the cost of the touched rows, for params from `privacy.defer`.

    A row of a deferred table gets all the noise that it is owed when it is next read,
    and `privacy.release` pays the rest. Other leaves get theirs at every step. Nothing
    may be chained before or after it. The arguments are those of `dpsgd`.

    Guarantee:
        The model from `privacy.release` has the distribution that `dpsgd` gives,
        and so the guarantee of `privatize`: one example is protected, on Poisson
        batches. Nothing else does. Params, updates and checkpoints hold keys and rows
        without noise, and are secret. JAX's generator is not cryptographic.

    References:
        Lim et al., LazyDP: Co-Designing Algorithm-Software for Scalable Training of
        Differentially Private Recommendation Models, 2024.
    """
    schedule = _checks.rate(learning_rate)
    mechanism = Mechanism(
        l2_norm_clip, noise_multiplier, key, expected_batch_size, axis_name, public
    )

    def deviation(lr: ArrayLike) -> jax.Array:
        """Of the noise that one step adds to a weight."""
        return jnp.float32(lr) * mechanism.mean(mechanism.deviation(jnp.float32))

    def init(params: optax.Params) -> PrivateState:
        for path, leaf in jax.tree.leaves_with_path(params, is_leaf=is_deferred):
            if is_deferred(leaf) and not callable(learning_rate):
                noise = deviation(learning_rate)
                _deferred.warn_if_noise_is_lost(path, leaf, noise, "a step adds")
        return mechanism.init(params)

    def step_table(
        table: DeferredTable,
        total: SparseRows,
        reads: Reads | None,
        lr: ArrayLike,
        key: jax.Array,
    ) -> DeferredTable:
        if reads is None:
            raise ValueError(
                "grads of a deferred table must come from per_example_grad on the"
                " deferred params, which pays the noise of the rows that it reads."
            )
        if _deferred.split_axes(table) & mechanism.batch_axes:
            raise ValueError(
                f"A deferred table is split along axis_name={axis_name!r}, which must"
                " split the batch alone. Give the table a mesh axis of its own."
            )
        # An entry of the sum has the id of the same entry of the reads, or none. Rows
        # are summed first, since one example's step alone may round to nothing.
        owner = _kernels.first_positions(reads.ids, total.num_rows)
        ids = _kernels.distinct(reads.ids, owner)
        segments = jnp.where(_arrays.replicated(total.ids) < 0, -1, owner)
        sums = _kernels.sum_by(total.values, segments, len(owner))
        step = mechanism.mean(sums) * -jnp.asarray(lr, sums.dtype)

        stored = _kernels.take(table.unpaid, ids, mode="clip")
        paid = _kernels.take(table.paid, ids, mode="clip")
        # A read of older params must not undo what has been written since.
        pays = (reads.draw == table.draws) & _deferred.is_due(table, paid, stored)
        rows = _arrays.where_rows(pays, reads.rows, stored) + step
        paid = _arrays.where_rows(~pays, paid, table.variance[None])
        # Both passes read the ledger, and `rows` come after both.
        ids = _xla.depend_on(jnp.isnan(rows.sum()), ids)
        high, low = table.variance
        variance = jnp.stack(compensated.add(high, low, deviation(lr) ** 2))
        return DeferredTable(
            unpaid=Overwrite(ids + 1, rows),
            paid=Overwrite(ids + 1, paid),
            variance=Overwrite(jnp.array([1, 2]), variance),
            # Added to the table's key, so that tables that had the same one part ways.
            key=_random.for_shard(key, mechanism.split_axes(table.key)),
            draws=jnp.ones_like(table.draws),
        )

    def update(
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        *,
        mask: ArrayLike | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, PrivateState]:
        _conditions.check_extra_args(extra_args, public, is_last=True)
        total, leaves = mechanism.clipped_sum(updates, params, mask)
        lr, steps = schedule(state.count), []
        for i, leaf in enumerate(leaves):
            if is_deferred(leaf):
                key = _random.derive(state.key, _random.Stream.REKEY, state.count, i)
                steps.append(step_table(leaf, total.sums[i], total.reads[i], lr, key))
            else:
                mean = mechanism.noisy_mean(state, i, total.sums[i], leaf)
                steps.append(-jnp.asarray(lr, mean.dtype) * mean)
        return total.tree.unflatten(steps), advance(state)

    return optax.GradientTransformationExtraArgs(init, update)
