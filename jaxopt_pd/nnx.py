"""In place of `flax.nnx.grad`: `from jaxopt_pd import nnx`. It needs Flax."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
from flax import nnx

import jaxopt_pd as jpd

__all__ = ["grad", "value_and_grad"]


def value_and_grad(
    fun: Callable[..., Any],
    has_aux: bool = False,
    *,
    tables: object = None,
    row_axis: Hashable | None = None,
) -> Callable[..., tuple[Any, nnx.State]]:
    """Like `flax.nnx.value_and_grad`, but a table's gradient is a `SparseRows`.

    See `grad` for the arguments.

    Returns:
        A function that gives `(value, grads)`, or `((value, aux), grads)`.
    """
    if not isinstance(has_aux, bool):
        raise TypeError(
            f"has_aux must be True or False, got {has_aux!r}. There is no argnums, so"
            " pass the module to differentiate as the first argument."
        )

    @functools.wraps(fun)
    def wrapped(
        model: nnx.Module, /, *args: object, **kwargs: object
    ) -> tuple[object, nnx.State]:
        # The arguments may hold modules too, and share variables with the model.
        arguments = model, args, kwargs
        graph, params, rest = nnx.split(arguments, _is_trained, ...)

        def loss(
            own: nnx.State, rest: nnx.State
        ) -> tuple[object, tuple[object, nnx.State]]:
            copies = nnx.merge(graph, nnx.State({0: own}), rest, copy=True)
            before = {path: _arrays(x) for path, x in _variables(copies)}
            result = fun(copies[0], *copies[1], **copies[2])
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(
                    f"With has_aux, fun must return a pair, got {result}. Return"
                    " (loss, aux), or leave has_aux out."
                )
            value, aux = result if has_aux else (result, None)
            # What has not changed stays out of aux, where it would be read whole.
            changed = [
                (path, x)
                for path, x in _variables(copies)
                if list(map(id, _arrays(x))) != list(map(id, before.get(path, ())))
            ]
            return value, (aux, nnx.from_flat_state(changed))

        differentiate = jpd.value_and_grad(loss, True, tables=tables, row_axis=row_axis)
        (value, (aux, changed)), grads = differentiate(
            params.get(0, nnx.State({})), rest
        )
        nnx.update(arguments, changed)
        return ((value, aux) if has_aux else value), grads

    return wrapped


def grad(
    fun: Callable[..., Any],
    has_aux: bool = False,
    *,
    tables: object = None,
    row_axis: Hashable | None = None,
) -> Callable[..., Any]:
    """Like `flax.nnx.grad`, but a table's gradient is a `SparseRows`.

    Variables that `fun` changes, such as batch statistics and the counts of random
    streams, are changed in the caller's modules, in every argument. There is no
    `microbatches`.

    Args:
        fun: Takes a module first, and returns a scalar.
        has_aux: Whether `fun` returns `(loss, aux)`.
        tables: As for `jaxopt_pd.grad`, whose params are `nnx.state(model, nnx.Param)`.
        row_axis: As for `jaxopt_pd.grad`.

    Returns:
        A function with the arguments of `fun` that gives `grads`, or `(grads, aux)`.
        The gradient is by the `nnx.Param` variables, for `nnx.Optimizer.update`.
    """
    both = value_and_grad(fun, has_aux, tables=tables, row_axis=row_axis)

    @functools.wraps(fun)
    def wrapped(model: nnx.Module, /, *args: object, **kwargs: object) -> object:
        value, grads = both(model, *args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return wrapped


def _is_trained(path: tuple[object, ...], variable: object) -> bool:
    return path[0] == 0 and isinstance(variable, nnx.Param)


def _variables(node: object) -> list[tuple[tuple[Any, ...], nnx.Variable]]:
    return list(nnx.to_flat_state(nnx.state(node, nnx.Variable)))


def _arrays(variable: nnx.Variable) -> list[jax.Array]:
    return jax.tree.leaves(variable)
