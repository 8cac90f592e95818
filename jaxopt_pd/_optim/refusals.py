"""Transformations that would give a wrong number if run on some rows alone."""

import optax
from jax.extend import core

from jaxopt_pd._optim import dataflow, layout
from jaxopt_pd._optim.dataflow import Labels
from jaxopt_pd._rows import stages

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
    "it takes a norm of the params or of its state, as lamb, lars, fromage and"
    f" adaptive_grad_clip do, and would see only the touched rows. {_DENSE} Or give the"
    " tables another optimizer with jaxopt_pd.partition."
)
_GROWS = (
    "it adds weight decay after the learning rate, where it makes the weights grow."
    " Give the optimizer weight_decay=, or put add_decayed_weights before it."
)
FOLLOWS_LENGTH = (
    "what it does depends on the length of a table, and inside sparse(...) it would see"
    " only the touched rows. If it has a function for a mask or for labels, pass what"
    " that gives for the params, as in mask=function(params). If it averages over rows,"
    " as clip_by_block_rms does, give it dense gradients (jax.grad), outside"
    " sparse(...)."
)
_FOUND = {
    dataflow.MIXES_ROWS: _NOT_BY_ROW,
    dataflow.NOISE: _RANDOM,
    dataflow.PARTIAL_NORM: _PARTIAL_NORM,
    dataflow.GROWS: _GROWS,
}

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
    # Their norms take in the gradient too, so the trace alone does not give them away.
    **dict.fromkeys(
        ("DAdaptAdamWState", "ProdigyState", "MomoState", "MomoAdamState"),
        _PARTIAL_NORM,
    ),
}


def refusal(reason: str) -> ValueError:
    return ValueError(f"sparse(tx) cannot run this tx: {reason}")


def check_state(state: optax.OptState) -> None:
    for part in layout.named_tuples(state):
        name = type(part).__name__
        if reason := _REASONS.get(name):
            raise ValueError(f"sparse(tx) cannot run a tx that holds {name}: {reason}")


def check_findings(found: Labels) -> None:
    """Judges what `dataflow.findings` has found on the way to a step."""
    for label, reason in _FOUND.items():
        if label in found:
            raise refusal(reason)
    if dataflow.DESCENDS_LATE in found:
        raise stages.comes_too_early(next(x for x in stages.AFTER_A_RULE if x in found))


def check_alike(on_tables: core.ClosedJaxpr, on_blocks: core.ClosedJaxpr) -> None:
    """Refuses an update that is traced otherwise for the touched rows than for all."""
    if dataflow.ingredients(on_tables) != dataflow.ingredients(on_blocks):
        raise refusal(FOLLOWS_LENGTH)
