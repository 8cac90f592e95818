"""The leaf of a `SparseRows` that holds its ids.

It has a dtype of random keys, so JAX refuses arithmetic on it, and a stock
transformation fails where it would have scaled the ids. Ids are stored plus 1, so a
leaf of zeros lists no row.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxopt_pd._rows import guard

ADVICE = (
    "put optax transformations inside jaxopt_pd.sparse(...), and use"
    " jaxopt_pd.global_norm for a norm, jaxopt_pd.grad(microbatches=) to accumulate,"
    " jaxopt_pd.partition for a function of labels, jaxopt_pd.pmean over devices,"
    " optax.apply_updates to apply them, or .to_dense()"
)
_KEY_TYPE: Any = guard.refusing_key_type("SparseRows", ADVICE, num_words=3)


class Listing(NamedTuple):
    """What the leaf holds: three words for each entry.

    Attributes:
        ids: The row of each entry, or -1.
        seed: Decides how a 16-bit table is rounded when the rows are added to it. With
            0 it is rounded to the nearest.
        frozen_ids: For a show/click table, the ids of its `Impressions` that are
            frozen, in their places, and otherwise -1.
    """

    ids: jax.Array
    seed: ArrayLike
    frozen_ids: ArrayLike

    def to_leaf(self) -> jax.Array:
        zeros = jnp.zeros_like(self.ids, jnp.uint32)
        fields = self.ids + 1, self.seed, jnp.add(self.frozen_ids, 1)
        words = [zeros + jnp.astype(x, jnp.uint32) for x in fields]
        return jax.random.wrap_key_data(jnp.stack(words, -1), impl=_KEY_TYPE)


@jax.jit
def from_leaf(leaf: jax.Array) -> Listing:
    ids, seeds, frozen = jnp.unstack(jax.random.key_data(leaf), axis=-1)
    ids, frozen = (x.astype(jnp.int32) - 1 for x in (ids, frozen))
    return Listing(ids, seeds.max(initial=0), frozen)
