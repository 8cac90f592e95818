"""DP-SGD with deferred noise."""

import dataclasses
from collections.abc import Collection, Hashable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _checks, _kernels, _random
from jaxopt_pd._rows import compensated, sparse_rows
from jaxopt_pd._rows.guard import Guarded
from jaxopt_pd._rows.merged import Merged
from jaxopt_pd._rows.sparse_rows import SparseRows
from jaxopt_pd.privacy import _conditions, _deferred
from jaxopt_pd.privacy._deferred import DeferredTable, Due, is_deferred
from jaxopt_pd.privacy._dpsgd import Mechanism, PrivateState, advance


@dataclasses.dataclass(repr=False, eq=False)
class Payment(
    Guarded,
    advice="nothing may be chained after lazy_dpsgd: momentum, weight decay and"
    " rescaling would miss the noise that is still owed. Use jaxopt_pd.dpsgd, or"
    " privatize, for those",
):
    """An update that sets some rows, whatever they held, and then adds to some."""

    sets: Merged
    adds: Merged | None = None
    is_live: ArrayLike = 1  # An update that optax has zeroed must set nothing.

    def __radd__(self, table: jax.Array) -> jax.Array:
        def put(table: jax.Array, chunk: Merged, _: None) -> tuple[jax.Array, None]:
            ids = jnp.where(self.is_live, chunk.ids, -1)
            return _kernels.put(table, ids, chunk.rows()), None

        table, _ = self.sets.in_chunks(put, jnp.asarray(table))
        return table if self.adds is None else self.adds.add_to(table, self.adds.ids)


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
        draws: jax.Array | None,
        due: Due | None,
        lr: ArrayLike,
        key: jax.Array,
    ) -> DeferredTable:
        if draws is None:
            raise ValueError(
                "grads of a deferred table must come from per_example_grad on the"
                " deferred params, which pays the noise of the rows that it reads."
            )
        if _deferred.split_axes(table) & mechanism.batch_axes:
            raise ValueError(
                f"A deferred table is split along axis_name={axis_name!r}, which must"
                " split the batch alone. Give the table a mesh axis of its own."
            )
        # Rows are summed first, since one example's step alone may round to nothing.
        merged = sparse_rows.merge(total)
        step = merged.scaled(lambda x: mechanism.mean(x) * -jnp.asarray(lr, x.dtype))
        count = None
        if due is None:
            count, table = merged.count, jax.tree.map(jnp.asarray, table)
            _, due = merged.in_chunks(
                lambda _, rows, __: (None, Due.of(table, rows.ids)), None
            )
            due = due._replace(ids=jnp.where(merged.ids < 0, -1, due.ids))
        # A read of older params must not undo what has been written since.
        ids = jnp.where(draws == table.draws, due.ids, -1)
        paid = _kernels.Pooled(
            jnp.zeros_like(ids), jnp.ones_like(ids, jnp.float32), table.variance[None]
        )
        high, low = table.variance
        variance = jnp.stack(compensated.add(high, low, deviation(lr) ** 2))
        return table._replace(
            unpaid=Payment(Merged(ids, due.rows, count, len(ids)), step),
            paid=Payment(Merged(ids, paid, count, len(ids))),
            variance=Payment(Merged(_arrays.positions(2), variance, None, 2)),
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
                steps.append(
                    step_table(
                        leaf, total.sums[i], total.draws[i], total.due[i], lr, key
                    )
                )
            else:
                mean = mechanism.noisy_mean(state, i, total.sums[i], leaf)
                steps.append(-jnp.asarray(lr, mean.dtype) * mean)
        return total.tree.unflatten(steps), advance(state)

    return optax.GradientTransformationExtraArgs(init, update)
