"""Per-example gradients of unchanged models."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial, keystr
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _kernels, _xla
from jaxopt_pd._autodiff import advice
from jaxopt_pd._autodiff.grad import as_parts, refuse_wide_integers
from jaxopt_pd._autodiff.perturbed import Perturbation, PerturbedLoss
from jaxopt_pd._autodiff.program import Program
from jaxopt_pd._autodiff.reads import Product
from jaxopt_pd._rows import entries
from jaxopt_pd._rows.parts import Add, Bags
from jaxopt_pd.privacy import _deferred, _mask
from jaxopt_pd.privacy._array_like import plain
from jaxopt_pd.privacy._forms import ExampleDense, ExampleFactors, ExampleRows, Form
from jaxopt_pd.privacy._mask import Mask


def per_example_grad(
    fun: Callable[..., object],
    has_aux: bool = False,
    *,
    row_axis: Hashable | None = None,
) -> Callable[..., Any]:
    """The gradient of each example, without a table or a matrix for each.

    Every leaf comes in its smallest exact form: rows for a table, the two factors for a
    matrix product, and otherwise one that reads as an array, led by the examples. The
    result goes unchanged to `privatize`, `dpsgd`, `lazy_dpsgd` or
    `privacy.clipped_sum`.

    Guarantee:
        None by itself: gradients and `aux` are raw, and logging them is not private.
        `fun` must see one example only; one that closes over others voids the clip.

    Args:
        fun: `fun(params, *example)`, the scalar loss of one example.
        has_aux: Whether `fun` returns `(loss, aux)`.
        row_axis: As for `jaxopt_pd.grad`.

    Returns:
        A function `(params, *batch, mask)` that maps over the leading axis of every
        argument but the first, and gives `grads`, or `(grads, aux)`. `mask` is False
        for padding, or None if there is none. It is required, since a forgotten one
        would count padding as data.

    Notes:
        `jnp.asarray(leaf)` gives a `jax.Array` for a leaf that reads as an array. Each
        example costs the whole of a table that is read whole or stacked, and that is
        warned of from `2**25` numbers over all examples.

    Examples:
        >>> loss = lambda table, ids: table[ids].sum()
        >>> table, ids = jnp.zeros((10**6, 4)), jnp.array([[1, 2], [2, 3], [0, 0]])
        >>> jpd.per_example_grad(loss)(table, ids, mask=None).values.shape
        (3, 2, 4)
    """

    def wrapped(
        params: optax.Params,
        /,
        *args: object,
        mask: ArrayLike | Mask | None,
        **kwargs: object,
    ) -> object:
        examples = _count_examples((args, kwargs))
        mask = None if mask is None else _mask.checked(mask, (examples,))
        named, tree = jax.tree.flatten_with_path(params, is_leaf=_deferred.is_deferred)
        deferred = {
            i: _deferred.checked(leaf)
            for i, (_, leaf) in enumerate(named)
            if _deferred.is_deferred(leaf)
        }
        leaves = [
            jnp.asarray(deferred[i].unpaid if i in deferred else leaf)
            for i, (_, leaf) in enumerate(named)
        ]
        routes = {i: _kernels.Route.of(x, row_axis) for i, x in enumerate(leaves)}
        fetch = {
            i: Partial(_deferred.read, table, routes[i])
            for i, table in deferred.items()
        }

        def one(
            args: tuple[object, ...],
            kwargs: dict[str, object],
            mask: Any,
        ) -> tuple[list[Form], object]:
            loss = PerturbedLoss(
                lambda xs: fun(tree.unflatten(xs), *args, **kwargs), leaves, has_aux
            )
            loss.program = loss.program.hoisted_where_it_helps(range(len(leaves)))
            forms = [
                _choose_form(loss.program, i, keystr(path), examples, i in deferred)
                for i, (path, _) in enumerate(named)
            ]
            _, aux, found, token = loss.differentiate(
                [f is not None for f in forms], fetch, routes=routes, per_example=True
            )

            def real(x: jax.Array) -> jax.Array:
                return x if mask is None else _arrays.where_rows(plain(mask), x)

            for i, form in enumerate(forms):
                if form is ExampleRows:
                    parts = _parts(found[i], leaves[i], real, as_read=i in deferred)
                    draws = noised = None
                    if i in deferred:  # No row is written before the loss has read it.
                        draws = _xla.depend_on(token, deferred[i].draws)
                    if i in deferred and not routes[i]:  # Owners draw it again.
                        noised = _noised(found[i], deferred[i], parts)
                    found[i] = ExampleRows(
                        parts, len(leaves[i]), draws, noised, mask, routes[i]
                    )
                elif form is ExampleFactors:
                    left, right = map(real, _factors(found[i], leaves[i].shape))
                    found[i] = ExampleFactors(left, right, mask)
                else:
                    found[i] = ExampleDense(real(found[i]), mask)
            return found, aux

        grads, aux = jax.vmap(one)(args, kwargs, mask)
        return (tree.unflatten(grads), aux) if has_aux else tree.unflatten(grads)

    return wrapped


def _count_examples(batch: object) -> int:
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(batch)]
    leading = {shape[:1] for shape in shapes}
    if len(leading) != 1 or () in leading:
        raise ValueError(
            "Every argument after params must lead with the same number of examples,"
            f" got shapes {shapes}. Close over whatever the examples share."
        )
    refuse_wide_integers(batch)
    return shapes[0][0]


def _choose_form(
    program: Program, index: int, name: str, examples: int, is_deferred: bool
) -> type[ExampleRows | ExampleFactors] | None:
    if is_deferred and program.whole_reads(index, allow_frozen=False):
        whole = advice.obstacle(program, index, allow_frozen=False)
        raise ValueError(
            f"params{name} is deferred, but fun also reads all of it ({whole}), and"
            " would see rows before they have their noise. Leave it out of the tables"
            " given to privacy.defer."
        )
    uses = [use for use in program.uses[index] if use.operation != "stop_gradient"]
    shape = program.shape(index)
    if shape and shape[0] and not program.whole_reads(index):
        advice.warn_if_rows_are_long(program, index, name, examples)
        return ExampleRows
    if len(shape) == 2 and all(use.read for use in uses):
        terms = sum(math.prod(use.loops) * use.read.terms for use in uses if use.read)
        if terms * sum(shape) < math.prod(shape):
            return ExampleFactors
    advice.warn_if_dense(program, index, name, examples)
    return None


def _factors(
    perturbations: list[Perturbation], shape: tuple[int, ...]
) -> list[jax.Array]:
    sides: tuple[list[jax.Array], list[jax.Array]] = [], []
    for read, gradient, residuals, _ in perturbations:
        if not isinstance(read, Product):  # A lookup is a product with one-hot inputs.
            ids, values = read.as_part(gradient, residuals).entries()
            pair = jax.nn.one_hot(ids, shape[0], dtype=values.dtype), values
        elif read.contracts_rows:
            pair = residuals["inputs"], gradient
        else:
            pair = gradient, residuals["inputs"]
        for side, factor, width in zip(sides, pair, shape, strict=True):
            side.append(_arrays.widen(factor).reshape(-1, width))
    return [jnp.concatenate(side) for side in sides]


def _parts(
    perturbations: list[Perturbation],
    table: jax.Array,
    real: Callable[[jax.Array], jax.Array],
    *,
    as_read: bool,
) -> tuple[Add | Bags, ...]:
    """One example's rows. `as_read` adds, with zeros, rows that were only read."""
    parts = [
        x if isinstance(x, Bags) else x.entries()
        for x in as_parts(perturbations, table)
    ]
    for i, part in enumerate(parts):
        ids = part.ids
        if as_read and perturbations:
            ids = _arrays.replicated(perturbations[i].residuals["read_ids"]).reshape(
                ids.shape
            )
        is_kept = part.ids == ids
        if isinstance(part, Bags):
            weights = real(_arrays.where_rows(is_kept, part.weights))
            parts[i] = Bags(ids, weights, real(part.used_vectors()))
        else:
            values = (
                _arrays.where_rows(is_kept, part.values) if as_read else part.values
            )
            parts[i] = Add(ids, real(values))
    return entries.join_neighbours(parts)


def _noised(
    perturbations: list[Perturbation],
    table: _deferred.DeferredTable,
    parts: tuple[Add | Bags, ...],
) -> _deferred.NoisedRows | None:
    """It repeats the reads of the loss, so that XLA does them once for both."""
    if not perturbations or any(isinstance(part, Bags) for part in parts):
        return None
    table = jax.tree.map(jnp.asarray, table)
    each = [
        _deferred.NoisedRows.of(table, perturbation.residuals["read_ids"])
        for perturbation in perturbations
    ]
    return jax.tree.map(lambda *xs: _arrays.concatenate(list(xs)), *each)
