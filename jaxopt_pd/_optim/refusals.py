"""Transformations that would give a wrong number if run on some rows alone."""

from collections.abc import Sequence

import numpy as np
import optax
from jax.extend import core

from jaxopt_pd import _borrowed, _checks
from jaxopt_pd._autodiff import dataflow
from jaxopt_pd._autodiff.dataflow import Labels
from jaxopt_pd._optim import layout

# Numbers of rows at which an update is traced: primes, which no other axis will have.
PROBED_ROWS = 7919, 7927

_DENSE = "Give it dense gradients (jax.grad), outside sparse(...)."
_ACCUMULATES = (
    "it would apply what it gathered over several steps to the last step's rows alone."
    " Accumulate with jaxopt_pd.grad(..., microbatches=), and update once."
)
_NOT_BY_ROW = f"it mixes rows. {_DENSE}"
_MOVES_ALL = f"it moves rows that the batch did not touch. {_DENSE}"
_EVALUATES = f"it evaluates the loss at other params, which needs all rows. {_DENSE}"
_RANDOM = (
    "its noise would reach the touched rows alone, which shows which they were. Use it"
    " outside sparse(...); lazy_dpsgd is private at the cost of the batch."
)
_PARTIAL_NORM = (
    "Inside sparse(...), tx takes a norm of the params or of its state over the touched"
    " rows alone, as lamb, lars, fromage and adaptive_grad_clip do. So its steps differ"
    " from optax's: with 1 row of 10,000 touched, by 100 times. For optax's steps, give"
    " it dense gradients (jax.grad), outside sparse(...)."
)

# By the name of the state, since a transformation itself is only a pair of functions.
_REASONS = {
    "MultiStepsState": _ACCUMULATES,
    "ApplyEvery": _ACCUMULATES,
    "AccumulateAvgUpdatesState": _ACCUMULATES,
    "ScheduleFreeState": _MOVES_ALL,
    "LookaheadState": _MOVES_ALL,
    "MechanicState": _MOVES_ALL,
    "FactoredState": _NOT_BY_ROW,
    "ScaleBySM3State": _NOT_BY_ROW,
    "ScaleByLBFGSState": _NOT_BY_ROW,
    "MuonState": _NOT_BY_ROW,
    "GaLoreState": _NOT_BY_ROW,
    "SAMState": _EVALUATES,
    "ScaleByBacktrackingLinesearchState": _EVALUATES,
    "ScaleByZoomLinesearchState": _EVALUATES,
    "SophiaState": _EVALUATES,
    "AddNoiseState": _RANDOM,
    "DifferentiallyPrivateAggregateState": _RANDOM,
    "PrivateState": _RANDOM,
    "PlannedState": _RANDOM,
    "MonitorState": "its state changes form. Chain it outside, on dense updates.",
    "FreezeRowsState": "its masks go by the table's rows. Chain it before sparse(...).",
    "CtrState": "it counts by the table's own ids. Chain it after sparse(...).",
}
# Their norms take in the gradient too, so the trace alone does not give them away.
_TAKE_NORMS = {"DAdaptAdamWState", "ProdigyState", "MomoState", "MomoAdamState"}

GRADIENT, STORED = Labels({"gradient"}), Labels({"stored"})
_ROUNDING = {"floor", "ceil", "round", "and", "shift_right_logical", "lt", "gt"}


def check_state(state: optax.OptState) -> None:
    for part in layout.named_tuples(state):
        name = type(part).__name__
        if reason := _REASONS.get(name):
            raise ValueError(f"sparse(tx) cannot run a tx that holds {name}: {reason}")
        if name in _TAKE_NORMS:
            _checks.warn(_PARTIAL_NORM)


def _label(eqn: core.JaxprEqn, operands: list[Labels]) -> Labels:
    """Passes labels on, and adds one where an operation is wrong on some rows alone."""
    name, labels = eqn.primitive.name, Labels().union(*operands)
    over_rows = any(n % PROBED_ROWS[0] == 0 for n in dataflow.reduced_lengths(eqn) if n)
    if over_rows and labels >= STORED and not labels >= GRADIENT:
        return labels | {"partial norm"}
    if name in ("svd", "qr", "geqrf") and PROBED_ROWS[0] in dataflow.operand_shape(eqn):
        return labels | {"mixed"}
    if name in _borrowed.DRAWS:
        return labels | {"random"}
    is_drawn = any("random" in x and not x >= GRADIENT for x in operands)
    if name in ("add", "sub") and is_drawn and labels >= GRADIENT:
        return labels | {"noise"}
    # Noise that only decides a rounding leaves a row without gradient as it is.
    return labels - {"noise"} if name in _ROUNDING else labels


def check_update(
    traces: Sequence[core.ClosedJaxpr], inputs: Sequence[Labels], num_steps: int
) -> None:
    """Judges an update by `traces` at `PROBED_ROWS`, which give the steps first."""
    few, more = (list(dataflow.literals(trace)) for trace in traces)
    if not np.array_equal(few, more, equal_nan=True):
        raise ValueError(
            "sparse(tx) cannot run a tx that averages over rows, as clip_by_block_rms"
            f" does: the mean would count padding and repeats. {_DENSE}"
        )
    found = Labels().union(*dataflow.propagate(traces[0], inputs, _label)[:num_steps])
    for label, reason in (("mixed", _NOT_BY_ROW), ("noise", _RANDOM)):
        if label in found:
            raise ValueError(f"sparse(tx) cannot run this tx: {reason}")
    if "partial norm" in found:
        _checks.warn(_PARTIAL_NORM)
