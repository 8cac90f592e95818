"""optax's Adam and AdamW, for a whole model whose tables cost the batch."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath
from jax.typing import ArrayLike, DTypeLike

from jaxopt_pd import _arrays, _checks, _kernels, _trees, _xla
from jaxopt_pd._optim import matching
from jaxopt_pd._optim.block import Infos, leaves_of
from jaxopt_pd._optim.row_step import RowStep
from jaxopt_pd._rows import stages
from jaxopt_pd._rows.guard import is_guarded
from jaxopt_pd._rules import catching_up
from jaxopt_pd._rules.adam import check_betas
from jaxopt_pd._rules.catching_up import Decay, Now, Rows, Settings, Touch


class AdamWState(NamedTuple):
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    clock: jax.Array
    mu: optax.Params
    nu: optax.Params
    last_touch: optax.Params

    def _started_late(
        self, running: "AdamWState", rows: Mapping[_trees.Name, jax.Array] | None = None
    ) -> "AdamWState":
        """All rows, or these, count as touched in the last step of `running`."""
        count = catching_up.in_two_words(running.count)
        touch = Touch(count, running.clock, jnp.zeros(2))

        def stamp(path: KeyPath, last: jax.Array) -> jax.Array:
            if rows is None:
                return touch.packed_like(last)
            ids = rows[_trees.name_of(path)]
            block = jnp.zeros((len(ids), last.shape[1]), last.dtype)
            return _kernels.put(last, ids, touch.packed_like(block))

        return self._replace(last_touch=jax.tree.map_with_path(stamp, self.last_touch))


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: object = None,
    *,
    nesterov: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`optax.adamw` for a whole model, with the settings that were tuned for that.

    A leaf with a dense gradient takes optax's step. With a `SparseRows`, a row catches
    up when it is next touched: exactly on its weight decay, under any schedule, and on
    the ageing of its moments, and nearly on the steps that its momentum would have
    taken. So a row that is idle has not yet had its decay, and is larger than it would
    be in a dense run.

    The catching up follows `learning_rate`, so put a schedule there, or change the rate
    with `optax.inject_hyperparams`. It cannot see a scaling later in the chain.

    The state is at least float32, and 16-bit weights are rounded stochastically.

    Args:
        learning_rate: A number or a schedule of the global step.
        b1: Decay of the first moment.
        b2: Decay of the second moment.
        eps: Added outside the root.
        eps_root: Added inside it.
        mu_dtype: The dtype in which the first moment is stored.
        weight_decay: A number or a schedule. It is multiplied by the learning rate.
        mask: Which leaves decay: a tree of booleans like params or a prefix of it, or a
            function of the params that gives one. By default all do.
        nesterov: Whether the momentum is Nesterov's.

    Returns:
        A transformation that takes dense or `SparseRows` gradients, and needs params.

    Examples:
        >>> tx, table = jpd.adamw(0.5, weight_decay=1.0), jnp.ones(2)
        >>> state = tx.init(table)
        >>> for row in (0, 0, 1):
        ...     grads = jpd.SparseRows([row], [0.0], 2)
        ...     updates, state = tx.update(grads, state, table)
        ...     table = optax.apply_updates(table, updates)
        >>> table.round(3).tolist()
        [0.25, 0.125]
    """
    settings = Settings(b1, b2, eps, eps_root, nesterov)
    decay = _checks.rate(weight_decay, "weight_decay")
    return _build(
        learning_rate, settings, mu_dtype, decay, True if mask is None else mask
    )


def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`optax.adam` for a whole model: `adamw` without weight decay.

    Examples:
        >>> tx, table = jpd.adam(0.5), jnp.zeros(2)
        >>> updates, _ = tx.update(jpd.SparseRows([1], [3.0], 2), tx.init(table))
        >>> optax.apply_updates(table, updates).round(3).tolist()
        [0.0, -0.5]
    """
    settings = Settings(b1, b2, eps, eps_root, nesterov)
    return _build(learning_rate, settings, mu_dtype, None, False)


def _first_state(
    params: optax.Params,
    mu_dtype: DTypeLike | None,
    place: Callable[[jax.Array, jax.Array], jax.Array],
) -> AdamWState:
    _checks.real("params", params)

    def of_leaf(w: jax.Array) -> Rows:
        w, rows = _arrays.widen(w), jnp.shape(w)[:1]
        first = Rows(
            mu=jnp.zeros(w.shape, mu_dtype or w.dtype),
            nu=jnp.zeros(w.shape, w.dtype),
            last_touch=jnp.zeros((*rows, 6), jnp.float32),
        )
        return Rows(*(place(w, x) for x in first))

    leaves, tree = jax.tree.flatten(params)
    each = list(map(of_leaf, leaves))
    fields = (tree.unflatten(x[i] for x in each) for i in range(len(Rows._fields)))
    return AdamWState(jnp.zeros((), jnp.int32), jnp.zeros(2, jnp.float32), *fields)


def _build(
    learning_rate: optax.ScalarOrSchedule,
    settings: Settings,
    mu_dtype: DTypeLike | None,
    weight_decay: optax.Schedule | None,
    mask: object,
) -> optax.GradientTransformationExtraArgs:
    schedule = _checks.rate(learning_rate)
    check_betas(settings.b1, settings.b2)
    _checks.number("eps", settings.eps, at_least=0)
    _checks.number("eps_root", settings.eps_root, at_least=0)
    first_state = functools.partial(_first_state, mu_dtype=mu_dtype)

    def formula(
        g: jax.Array, w: jax.Array | None, _: object, now: Now, old: list[jax.Array]
    ) -> tuple[jax.Array, list[jax.Array]]:
        w = None if w is None else _arrays.widen(w)
        change, new = catching_up.step(g, w, Rows(*old), now, settings)
        return change, list(new)

    step_leaf = RowStep(formula)

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        *,
        blocks: Infos | None = None,
        **_: object,
    ) -> tuple[optax.Updates, optax.OptState]:
        if weight_decay is not None:
            _checks.params(params, "adamw")
        leaves, tree = leaves_of(updates, params, None, blocks)
        shapes = tree.unflatten(leaf.shape for leaf in leaves)
        own = matching.checked(
            state,
            jax.eval_shape(
                functools.partial(first_state, place=lambda _, x: x), shapes
            ),
        )
        count = jnp.asarray(optax.safe_increment(own.count))
        now, decay = Now.at(count, schedule, settings), None
        if weight_decay is not None:
            decay = Decay.after(own.clock, now.rate * weight_decay(own.count))
        decays = _trees.choice("mask", mask, shapes if params is None else params)
        results = []
        for leaf, gradient, is_decayed, *rows in zip(
            leaves,
            jax.tree.leaves(updates, is_guarded),
            decays,
            *map(jax.tree.leaves, own[2:]),
            strict=True,
        ):
            stages.check_before_a_rule(gradient)
            is_frozen = stages.stage_of(gradient) == stages.FROZEN
            if is_frozen and is_decayed and not leaf.is_inner:
                raise ValueError(
                    f"grads{leaf.name} must be a SparseRows after freeze_rows, got a"
                    " dense gradient, in which adamw would decay the frozen rows too."
                    " Write jaxopt_pd.sparse(jaxopt_pd.adamw(...)), or leave that leaf"
                    " out of mask."
                )
            leaf = dataclasses.replace(leaf, zeros_are_touched=True)
            setting = now._replace(decay=decay if is_decayed else None)
            results.append(step_leaf(leaf, setting, rows, leaf.seed(own.count)))
        fields = (tree.unflatten(x[i] for _, x in results) for i in range(len(own) - 2))
        new = AdamWState(
            count, own.clock if decay is None else decay.next_clock, *fields
        )
        steps = (stages.marked(step, stages.STEP) for step, _ in results)
        return tree.unflatten(steps), matching.recast(new, state)

    init = jax.jit(functools.partial(first_state, place=_xla.shard_like))
    return optax.GradientTransformationExtraArgs(init, update)
