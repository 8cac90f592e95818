"""What the results of a traced update are computed from, and by what operations."""

from collections.abc import Callable, Hashable, Sequence

import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxopt_pd import _borrowed, _checks
from jaxopt_pd._rows import stages

Labels = frozenset[Hashable]
Rule = Callable[[core.JaxprEqn, list[Labels]], Labels]

# The labels of inputs. Weights are stored too, and so is the state of their rows.
GRADIENT, STORED, WEIGHTS = "gradient", "stored", "weights"
# What `label` finds, besides the stages of a chain.
DESCENDS = "the gradient is multiplied by a negative number"
DESCENDS_LATE = "and only after what should act on the step"
GROWS = "a share of the weights is added to the step"
MIXES_ROWS = "rows are decomposed together"
NOISE = "random numbers are added to the gradient"
PARTIAL_NORM = "what is stored is summed over the rows"
_DECAY, _NEGATIVE, _RANDOM = "a share of the weights", "negative", "random"

# A number of rows at which an update is traced: a prime, which no other axis will have.
PROBED_ROWS = 7919
_KEEP_SIGN = {"mul", "div", "convert_element_type", "broadcast_in_dim", "copy"}
_ROUNDING = {"floor", "ceil", "round", "and", "shift_right_logical", "lt", "gt"}


def propagate(
    body: core.Jaxpr | core.ClosedJaxpr,
    inputs: Sequence[Labels],
    rule: Rule,
    of_constant: Callable[[float], Labels],
) -> list[Labels]:
    """The labels of the outputs. `rule` gives those of one operation's results."""
    jaxpr = body.jaxpr if isinstance(body, core.ClosedJaxpr) else body
    constants = body.consts if isinstance(body, core.ClosedJaxpr) else ()

    def of_value(value: object) -> Labels:
        is_known = not (_checks.is_traced(value) or np.ndim(value))  # pyright: ignore[reportArgumentType]
        is_float = is_known and jnp.issubdtype(jnp.result_type(value), jnp.floating)
        return of_constant(float(np.asarray(value))) if is_float else Labels()

    env = dict(zip(jaxpr.constvars, map(of_value, constants), strict=False))
    env.update(zip(jaxpr.invars, inputs, strict=True))

    def labels_of(atoms: Sequence[core.Var | core.Literal]) -> list[Labels]:
        return [
            env.get(a, Labels()) if isinstance(a, core.Var) else of_value(a.val)
            for a in atoms
        ]

    for eqn in jaxpr.eqns:
        given = labels_of(eqn.invars)
        results = [rule(eqn, given)] * len(eqn.outvars)
        if calls := list(core.jaxprs_in_params(eqn.params)):
            given = given[1:] if eqn.primitive.name == "cond" else given
            sizes = {(len(call.invars), len(call.outvars)) for call in calls}
            if sizes == {(len(given), len(results))}:
                each = (propagate(call, given, rule, of_constant) for call in calls)
                results = [Labels().union(*xs) for xs in zip(*each, strict=True)]
        env.update(zip(eqn.outvars, results, strict=True))
    return labels_of(jaxpr.outvars)


def ingredients(traced: core.ClosedJaxpr) -> list[Labels]:
    """For each output, the positions of the inputs and the constants that it needs."""
    inputs = [Labels({i}) for i in range(len(traced.in_avals))]
    return propagate(
        traced,
        inputs,
        lambda _, operands: Labels().union(*operands),
        # A sum over no rows, or a broadcast of one, may be spelled with these.
        lambda x: Labels() if x in (0, 1) else Labels({str(x)}),
    )


def findings(traced: core.ClosedJaxpr, inputs: Sequence[Labels]) -> list[Labels]:
    """For each output of an update on `PROBED_ROWS`, what was done on the way to it."""
    return propagate(
        traced, inputs, _label, lambda x: Labels({_NEGATIVE} if x < 0 else ())
    )


def _label(eqn: core.JaxprEqn, operands: list[Labels]) -> Labels:
    name, labels = eqn.primitive.name, Labels().union(*operands)
    if stage := stages.stage_set_by(eqn):  # What it did before was its own doing.
        if stage == stages.STEP:
            return (labels | {stage, DESCENDS}) - {GROWS}
        return (labels | {stage}) - {DESCENDS_LATE}
    found = {*_of_rows(eqn, labels), *_of_signs(name, operands)}
    if name in _borrowed.DRAWS:
        found.add(_RANDOM)
    is_drawn = any(_RANDOM in x and GRADIENT not in x for x in operands)
    if name in ("add", "sub") and is_drawn and GRADIENT in labels:
        found.add(NOISE)
    if name not in _KEEP_SIGN or GRADIENT in labels:
        labels -= {_NEGATIVE, _DECAY}
    # Noise that only decides a rounding leaves a row without gradient as it is.
    return (labels - {NOISE} if name in _ROUNDING else labels) | found


def _of_rows(eqn: core.JaxprEqn, labels: Labels) -> list[str]:
    name, aval = eqn.primitive.name, eqn.invars[0].aval if eqn.invars else None
    shape = aval.shape if isinstance(aval, jax.core.ShapedArray) else []
    if name in ("svd", "qr", "geqrf"):
        return [MIXES_ROWS] if PROBED_ROWS in shape else []
    axes: Sequence[int] = []
    if name == "dot_general":
        (axes, _), _ = eqn.params["dimension_numbers"]
    elif name in ("reduce_sum", "reduce_max"):
        axes = eqn.params["axes"]
    over_rows = any(shape[a] and shape[a] % PROBED_ROWS == 0 for a in axes)
    is_stored = STORED in labels and GRADIENT not in labels
    return [PARTIAL_NORM] if over_rows and is_stored else []


def _of_signs(name: str, operands: list[Labels]) -> list[str]:
    labels = Labels().union(*operands)
    if name == "add":
        has_step = any(DESCENDS in x or stages.STEP in x for x in operands)
        has_decay = any(_DECAY in x and _NEGATIVE not in x for x in operands)
        return [GROWS] if has_step and has_decay else []
    is_negated = name == "neg" or (name == "mul" and _NEGATIVE in labels)
    if is_negated and GRADIENT in labels:
        is_late = not labels.isdisjoint(stages.AFTER_A_RULE)
        return [DESCENDS, DESCENDS_LATE] if is_late else [DESCENDS]
    if is_negated:
        return [_NEGATIVE]
    is_share = name == "mul" and WEIGHTS in labels and GRADIENT not in labels
    return [_DECAY] if is_share else []
