"""A loss, traced once and differentiated by taps in place of chosen leaves."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _borrowed, _checks
from jaxopt_pd._autodiff import evaluate
from jaxopt_pd._autodiff.reads import Lookup, Product, Record
from jaxopt_pd._autodiff.survey import Use, survey
from jaxopt_pd._autodiff.views import Fetch, View
from jaxopt_pd._types import TreeDef

# From this many numbers up, a dense gradient is worth a warning.
_LARGE = 2**18


class Tap(NamedTuple):
    """What one use of a leaf gave. Loops around the use add leading axes."""

    read: Lookup | Product
    gradient: jax.Array
    record: Record


class TappedLoss:
    """Traces `fun(leaves)`, tells how it uses each leaf, and differentiates it."""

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
                    " Pass other arrays as later arguments."
                )

        # Under shard_map JAX would sum, over devices, the gradient of a leaf that they
        # share. For taps, which belong to different rows on each, that is meaningless.
        # Along an axis that splits the params, one loss is that of one model.
        split_axes = _arrays.axes_of(self._leaves)
        data_axes = _arrays.axes_of(self._traced.consts) - split_axes
        data_axes |= _borrowed.varying_axes(self._traced.out_avals[0])
        self._axes = data_axes - split_axes
        if data_axes:
            self._leaves = [_arrays.vary(leaf, data_axes) for leaf in self._leaves]
            self._trace()

        self.uses: list[list[Use]] = [[] for _ in leaves]
        for use in survey(self._traced):
            self.uses[use.leaf].append(use)

    def _trace(self) -> None:
        def flat(leaves: list[jax.Array]) -> list[object]:
            result = self._fun(leaves)
            if not self._has_aux:
                result = result, None
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError(f"With has_aux, fun must return a pair, got {result}.")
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

    def lookups(self, leaf: int) -> list[Use]:
        """The lookups of a leaf. Indexing by constants alone does not make a table."""
        found = [use for use in self.uses[leaf] if isinstance(use.read, Lookup)]
        constant = [
            use.read.is_constant for use in found if isinstance(use.read, Lookup)
        ]
        return [] if all(constant) else found

    def whole_reads(self, leaf: int, *, allow_frozen: bool = True) -> str:
        """Names the operations, other than lookups, that read a leaf."""
        names = {u.operation for u in self.uses[leaf] if not isinstance(u.read, Lookup)}
        return ", ".join(sorted(names - {"stop_gradient"} if allow_frozen else names))

    def warn_if_large(self, leaf: int, name: str) -> None:
        """For a leaf that gets a dense gradient although it is looked up."""
        shape = self._leaves[leaf].shape
        if self.lookups(leaf) and math.prod(shape) >= _LARGE:
            _checks.warn(
                f"params{name}, of shape {shape}, is looked up but also read whole by"
                f" {self.whole_reads(leaf)}, so its gradient is dense and a step costs"
                " the whole table. Apply that use to the rows that were looked up."
            )

    def _zero_tap(self, use: Use) -> jax.Array:
        assert use.read is not None
        zero = jnp.zeros(use.loops + use.read.tap.shape, use.read.tap.dtype)
        return _arrays.vary(_arrays.on_mesh_of(self._leaves[use.leaf], zero), use.axes)

    def differentiate(
        self, tapped: Sequence[bool], fetch: Mapping[int, Fetch] | None = None
    ) -> tuple[jax.Array, object, list[Any]]:
        """The loss, its aux, and for each leaf an array or, if tapped, a list of taps.

        `fetch` replaces the function that reads the rows of some leaves.
        """
        chosen = [i for i, flag in enumerate(tapped) if flag]
        uses = {u.path: u for i in chosen for u in self.uses[i] if u.read}
        views = {i: View(i, self._leaves[i]) for i in chosen}
        for i, function in (fetch or {}).items():
            views[i] = View(i, self._leaves[i], fetch=function)
        dense = {i: x for i, x in enumerate(self._leaves) if i not in views}
        zeros = {path: self._zero_tap(use) for path, use in uses.items()}

        located = uses | {u.gather_path: u for u in uses.values() if u.gather_path}

        def tapped_loss(
            dense: dict[int, jax.Array], taps: evaluate.Taps
        ) -> tuple[jax.Array, evaluate.Outcome]:
            inputs = [views.get(i) or dense[i] for i in range(len(self._leaves))]
            outputs, records = evaluate.run(self._traced, inputs, located, taps)
            # If the loss was averaged over devices, this keeps each device's gradient
            # at the scale that pmean expects.
            return _arrays.vary(outputs[0], self._axes), (outputs, records)

        gradient = jax.grad(tapped_loss, argnums=(0, 1), has_aux=True)
        (by_leaf, by_tap), ((loss, *computed), records) = gradient(dense, zeros)
        by_leaf |= {i: [] for i in chosen}
        for path, use in uses.items():
            assert use.read is not None
            by_leaf[use.leaf].append(Tap(use.read, by_tap[path], records[path]))

        remaining = iter(computed)
        aux = [next(remaining) if x is None else x for x in self._aux]
        gradients = [by_leaf[i] for i in range(len(self._leaves))]
        return jnp.asarray(loss), self._aux_tree.unflatten(aux), gradients
