"""A loss, traced once and differentiated by perturbations in place of chosen leaves."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _borrowed, _checks, _kernels, _xla
from jaxopt_pd._autodiff import dataflow, dense_fallback, evaluate
from jaxopt_pd._autodiff.program import Program
from jaxopt_pd._autodiff.reads import DenseLookup, Lookup, Product, Residuals
from jaxopt_pd._autodiff.uses import Use
from jaxopt_pd._autodiff.views import Fetch, View
from jaxopt_pd._types import TreeDef


class Perturbation(NamedTuple):
    """What one use of a leaf gave. Loops around the use add leading axes."""

    read: Lookup | Product
    gradient: jax.Array
    residuals: Residuals
    listed_ids: Hashable  # Equal for perturbations that are sure to list the same ids.


class Derivative(NamedTuple):
    """A loss, with its aux and its gradients.

    Attributes:
        gradients: For each leaf an array, or a list of its perturbations.
        token: Cannot be known until the perturbed leaves have been read.
    """

    value: jax.Array
    aux: object
    gradients: list[Any]
    token: jax.Array


class PerturbedLoss:
    """Traces `fun(leaves)`, and differentiates `program`, or an equal one put there."""

    _aux_tree: TreeDef
    _aux: list[object]  # The leaves of aux, with None for those that are computed.

    def __init__(
        self,
        fun: Callable[[list[jax.Array]], object],
        leaves: Sequence[ArrayLike],
        has_aux: bool,
    ) -> None:
        self._fun, self._has_aux = fun, has_aux
        self._leaves = [jnp.asarray(leaf) for leaf in leaves]
        self._trace()
        for leaf in self._leaves:
            if not jnp.issubdtype(leaf.dtype, jnp.inexact):
                raise TypeError(
                    f"params must hold floating-point arrays only, got {leaf.dtype}."
                    " Pass other arrays as later arguments. For an NNX module, use"
                    " jaxopt_pd.nnx.grad."
                )

        # Under shard_map JAX would sum, over devices, the gradient of a leaf that they
        # share. For perturbations, which belong to other rows on each, that is wrong.
        # Along an axis that splits the params, one loss is that of one model.
        split_axes = _arrays.axes_of(self._leaves)
        data_axes = _arrays.axes_of(self._traced.consts) - split_axes
        data_axes |= _borrowed.varying_axes(self._traced.out_avals[0])
        self._axes = data_axes - split_axes
        if data_axes:
            self._leaves = [_arrays.vary(leaf, data_axes) for leaf in self._leaves]
            self._trace()

        self.program = Program(self._traced)

    def _trace(self) -> None:
        def flat(leaves: list[jax.Array]) -> list[object]:
            result = self._fun(leaves)
            if not self._has_aux:
                result = result, None
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError(
                    f"With has_aux, fun must return a pair, got {result}. Return"
                    " (loss, aux), or leave has_aux out."
                )
            loss, aux = result
            is_number = isinstance(loss, jax.Array | float) and not jnp.ndim(loss)
            if not is_number or not jnp.issubdtype(jnp.result_type(loss), jnp.floating):
                raise TypeError(
                    f"fun must return a floating-point scalar, got {loss}. Reduce the"
                    " loss to one number, and return anything else under has_aux=True."
                )
            parts, self._aux_tree = jax.tree.flatten(aux)
            self._aux = [None if _checks.is_traced(x) else x for x in parts]
            return [loss, *filter(_checks.is_traced, parts)]

        self._traced = jax.make_jaxpr(flat)(self._leaves)

    def _zero_perturbation(self, use: Use, route: _kernels.Route | None) -> jax.Array:
        assert use.read is not None
        zero = jnp.zeros(
            use.loops + use.read.perturbation.shape, use.read.perturbation.dtype
        )
        if route and not use.loops and getattr(use.read, "ids_shape", ()):
            zero = route.spread(zero)
        return _arrays.vary(_arrays.on_mesh_of(self._leaves[use.leaf], zero), use.axes)

    def differentiate(
        self,
        perturbed: Sequence[bool],
        fetch: Mapping[int, Fetch] | None = None,
        *,
        routes: Mapping[int, _kernels.Route | None],
        per_example: bool = False,
    ) -> Derivative:
        """`fetch` replaces the function that reads the rows of some leaves."""
        program, fetch = self.program, fetch or {}
        chosen = [i for i, flag in enumerate(perturbed) if flag]
        reads = {
            i: dense_fallback.dense_if_cheaper(program.uses[i], per_example=per_example)
            for i in chosen
        }
        uses = {use.path: use for i in chosen for use in reads[i]}
        located = uses | {u.gather_path: u for u in uses.values() if u.gather_path}
        views = {
            i: View(
                i,
                self._leaves[i],
                fetch=fetch.get(i),
                is_shared=per_example,
                route=routes.get(i),
            )
            for i in chosen
        }
        dense = {i: x for i, x in enumerate(self._leaves) if i not in views}
        for use in uses.values():
            if isinstance(use.read, DenseLookup):
                copy = dense.get(use.leaf)
                copy = views[use.leaf].every_row() if copy is None else copy
                dense[use.leaf] = _arrays.vary(copy, use.axes)

        def perturbed_loss(
            dense: dict[int, jax.Array], perturbations: evaluate.Perturbations
        ) -> tuple[jax.Array, evaluate.Evaluated]:
            inputs = [
                dataclasses.replace(views[i], copy=dense.get(i)) if flag else dense[i]
                for i, flag in enumerate(perturbed)
            ]
            outputs, saved = evaluate.run(
                program.traced, inputs, located, perturbations
            )
            # If the loss was averaged over devices, this keeps each device's gradient
            # at the scale that pmean expects.
            return _arrays.vary(outputs[0], self._axes), (outputs, saved)

        zeros = {
            path: self._zero_perturbation(
                use, None if per_example else routes.get(use.leaf)
            )
            for path, use in uses.items()
        }
        gradient = jax.grad(perturbed_loss, argnums=(0, 1), has_aux=True)
        (by_leaf, by_perturbation), ((loss, *computed), saved) = gradient(dense, zeros)

        reached = dataflow.reached_by_gradient(program.traced) if chosen else set()
        gradients: list[Any] = [by_leaf.get(i) for i in range(len(perturbed))]
        for i in chosen:
            perturbations = []
            for use in reads[i]:
                assert use.read is not None
                residuals = saved[use.path]
                if isinstance(use.read, Lookup) and use.path not in reached:
                    if i not in fetch:  # Rows that are fetched must be stored as read.
                        continue
                    residuals = residuals | {"ids": jnp.full_like(residuals["ids"], -1)}
                perturbations.append(
                    Perturbation(
                        use.read, by_perturbation[use.path], residuals, use.listed_ids
                    )
                )
            gradients[i] = _with_dense_lookups_joined(perturbations, gradients[i])

        every = (use for i in chosen for use in program.uses[i])
        loss, token = jnp.asarray(loss), _xla.token_of(loss)
        if not all(use.read and use.path in reached for use in every):
            computed, token = _read_in_time(loss, computed)
        if any(use.is_read_again for use in uses.values()):
            each = jax.tree.leaves((by_leaf, by_perturbation))
            axes = _arrays.axes_of(loss)
            token |= _xla.token_of(
                loss, *(x for x in each if _arrays.axes_of(x) <= axes)
            )
        remaining = iter(computed)
        aux = [next(remaining) if x is None else x for x in self._aux]
        return Derivative(loss, self._aux_tree.unflatten(aux), gradients, token)


def _with_dense_lookups_joined(
    perturbations: list[Perturbation], gradient: jax.Array | None
) -> list[Perturbation]:
    """The dense lookups of a leaf become one lookup, of every row that they touch."""
    saved = [
        perturbation.residuals
        for perturbation in perturbations
        if isinstance(perturbation.read, DenseLookup)
    ]
    if gradient is None or not saved:
        return perturbations
    read, residuals = dense_fallback.as_one_lookup(gradient, saved)
    others = [
        perturbation
        for perturbation in perturbations
        if not isinstance(perturbation.read, DenseLookup)
    ]
    return [*others, Perturbation(read, gradient, residuals, object())]


def _read_in_time(
    loss: jax.Array, aux: Sequence[jax.Array]
) -> tuple[list[jax.Array], jax.Array]:
    """`aux`, and a token that also waits for the rows that are read for it alone."""
    aux = [jnp.asarray(x) for x in aux]
    aux = [
        _xla.read_once(x) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in aux
    ]
    numbers = [x for x in aux if not jnp.issubdtype(x.dtype, jax.dtypes.extended)]
    alike = [x for x in numbers if _arrays.axes_of(x) <= _arrays.axes_of(loss)]
    return aux, _xla.token_of(loss, *alike)
