"""The user as the unit of privacy."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jaxopt_pd import _arrays
from jaxopt_pd.privacy import _mask
from jaxopt_pd.privacy._array_like import plain
from jaxopt_pd.privacy._mask import Mask
from jaxopt_pd.privacy._per_example import per_example_grad


def per_user_grad(
    fun: Callable[..., Any], has_aux: bool = False, *, row_axis: Hashable | None = None
) -> Callable[..., Any]:
    """The gradient of each user's mean loss, for the optimizers of `per_example_grad`.

    They clip it as one, so a user moves the sum by at most the clip, however many
    examples they have. Tables stay sparse.

    Guarantee:
        As for `per_example_grad`. All of a user's examples in a batch must be in one
        row of it, as `Plan.user_batches` gives them.

    Args:
        fun: `fun(params, *example)`, the scalar loss of one example.
        has_aux: Whether `fun` returns `(loss, aux)`.
        row_axis: As for `jaxopt_pd.grad`.

    Returns:
        A function `(params, *batch, mask)` that gives `grads`, or `(grads, aux)`. Every
        argument but the first, the mask and `aux` lead with users and then examples.
        `mask` is False for padding, or None if there is none.

    Examples:
        >>> loss = lambda table, id: table[id]
        >>> ids, mask = jnp.array([[4, 7], [9, 0]]), jnp.array([[1, 1], [1, 0]], bool)
        >>> jpd.per_user_grad(loss)(jnp.zeros(1000), ids, mask=mask).values.tolist()
        [[0.5, 0.5], [1.0, 0.0]]
    """

    def of_user(params: optax.Params, batch: Any, is_real: jax.Array) -> object:
        # Padding is another user's example, whose NaN would pass a weight of zero.
        def own(x: jax.Array) -> jax.Array:
            first = jax.lax.dynamic_index_in_dim(x, is_real.argmax())
            return jnp.where(_arrays.over_rows(is_real, x), x, first)

        result = jax.vmap(lambda args, kwargs: fun(params, *args, **kwargs))(
            *jax.tree.map(own, batch)
        )
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(
                f"With has_aux, fun must return a pair, got {result}. Return (loss,"
                " aux), or leave has_aux out."
            )
        losses, aux = result if has_aux else (result, None)
        if getattr(losses, "shape", None) != is_real.shape:
            raise TypeError(
                f"fun must return the scalar loss of one example, got {losses} for a"
                " user. Return anything else under has_aux=True."
            )
        total = jnp.where(is_real, _arrays.widen(jnp.asarray(losses)), 0).sum()
        mean = total / jnp.maximum(is_real.sum(), 1)
        return (mean, aux) if has_aux else mean

    def wrapped(
        params: optax.Params,
        /,
        *args: object,
        mask: ArrayLike | Mask | None,
        **kwargs: object,
    ) -> object:
        leaves = jax.tree.leaves((args, kwargs))
        shapes = [np.shape(leaf) for leaf in leaves]
        leading = {shape[:2] for shape in shapes}
        if len(leading) != 1 or len(shape := leading.pop()) != 2 or not shape[1]:
            raise ValueError(
                "Every argument after params must lead with the same users and"
                f" examples, got shapes {shapes}. Index the data by plan.user_batches."
            )
        if mask is None:
            is_real = jnp.ones_like(leaves[0][:, :, *[0] * (len(shapes[0]) - 2)], bool)
        else:
            given = _mask.checked(mask, shape)
            is_real, mask = plain(given), _mask.of_users(given)
        grad = per_example_grad(of_user, has_aux, row_axis=row_axis)
        return grad(params, (args, kwargs), is_real, mask=mask)

    return wrapped
