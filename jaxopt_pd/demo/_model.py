"""A factorization machine in plain JAX. It knows nothing of sparse gradients."""

import jax
import jax.numpy as jnp
import optax

import jaxopt_pd as jpd
from jaxopt_pd.demo._flights import Split, auc

Params = dict[str, jax.Array]


def init(
    key: jax.Array, num_rows: int, width: int = 8, initial_range: float = 0.02
) -> Params:
    return {
        "bias": jnp.zeros(()),
        "weight": jnp.zeros(num_rows),
        "embedding": jpd.uniform_rows(initial_range)(key, (num_rows, width)),
    }


@jax.jit
def logits(params: Params, ids: jax.Array) -> jax.Array:
    vectors = params["embedding"][ids]
    pairs = (vectors.sum(-2) ** 2 - (vectors**2).sum(-2)).sum(-1) / 2
    return params["bias"] + params["weight"][ids].sum(-1) + pairs


def loss(params: Params, ids: jax.Array, late: jax.Array) -> jax.Array:
    """The log loss summed over a batch, or that of one example."""
    return optax.sigmoid_binary_cross_entropy(logits(params, ids), late).sum()


def report(params: Params, split: Split) -> str:
    ids, late = map(jnp.asarray, split)
    log_loss = loss(params, ids, late) / len(late)
    return f"AUC {auc(late, logits(params, ids)):.3f}, log loss {log_loss:.4f}"
