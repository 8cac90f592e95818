"""The update of a deferred table: noise that falls due, a step, and the new debt."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _kernels
from jaxopt_pd._rows import compensated
from jaxopt_pd._rows.guard import Guarded
from jaxopt_pd._rows.merged import Merged
from jaxopt_pd._rows.parts import Add
from jaxopt_pd.privacy._deferred import DeferredTable, NoisedRows


@dataclasses.dataclass(repr=False, eq=False)
class DeferredUpdate(
    Guarded,
    static=("route",),
    advice="nothing may be chained after lazy_dpsgd: momentum, weight decay and"
    " rescaling would miss the noise that is still owed. Use jaxopt_pd.dpsgd, or"
    " privatize, for those",
):
    """An update that sets some rows, whatever they held, and then adds to some."""

    sets: Add
    adds: Merged | None = None
    is_live: ArrayLike = 1  # An update that optax has zeroed must set nothing.
    route: _kernels.Route | None = None

    def __radd__(self, table: jax.Array) -> jax.Array:
        ids = jnp.where(self.is_live, self.sets.ids, -1)
        table = _kernels.routed.put(
            jnp.asarray(table), ids, self.sets.values, self.route
        )
        return (
            table
            if self.adds is None
            else self.adds.add_to(table, self.adds.ids, route=self.route)
        )


def of(
    table: DeferredTable,
    step: Merged,
    noised: NoisedRows | None,
    is_current: jax.Array,
    deviation: jax.Array,
    route: _kernels.Route | None,
) -> DeferredTable:
    """What `optax.apply_updates` adds to the rows of `table`, and to its debts.

    Args:
        table: As it was read.
        step: Without its noise. It lists every row that was read.
        noised: Those rows as they were read, unless they must be drawn again.
        is_current: Whether to store them.
        deviation: Of the noise that this step leaves every weight owed.
        route: That of the table.
    """
    if noised is None:
        noised = NoisedRows.of_distinct(
            jax.tree.map(jnp.asarray, table), step.ids, route
        )
    ids = jnp.where(is_current, noised.ids, -1)
    paid = jnp.zeros_like(ids, jnp.float32)[:, None] + jnp.expand_dims(
        table.variance, 0
    )
    high, low = table.variance
    variance = jnp.stack(compensated.add(high, low, deviation**2))
    return table._replace(
        unpaid=DeferredUpdate(Add(ids, noised.rows), step, route=route),
        paid=DeferredUpdate(Add(ids, paid), route=route),
        variance=DeferredUpdate(Add(_arrays.positions(2), variance)),
    )
