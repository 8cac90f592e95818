"""`shrink` on the show/click tables of a `TrainState`, and on their vocabularies."""

import dataclasses
import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jaxopt_pd import _arrays
from jaxopt_pd._ctr import lifecycle
from jaxopt_pd._ctr.table import is_table
from jaxopt_pd._ids import sharded

if TYPE_CHECKING:
    from jaxopt_pd._training.state import TrainState


def vocabulary_of_each(state: "TrainState") -> list[str | None]:
    """A name for each keyed `FeatureTable`, which counts as one leaf of the params."""
    named = jax.tree.leaves_with_path(state.params, is_table)
    owners = {x.path[:-1]: name for name, tables in state._keyed for x in tables}
    return [owners.get(path) if is_table(leaf) else None for path, leaf in named]


@functools.partial(jax.jit, donate_argnums=0)
def shrink(state: "TrainState", settings: lifecycle.Settings) -> "TrainState":
    names = vocabulary_of_each(state)
    is_free = [None if x is None else ~state.vocabularies[x].is_held for x in names]
    params, opt_state, verdicts = lifecycle.shrink_tables(
        state.tx.init, state.params, state.opt_state, is_free, settings
    )
    state = dataclasses.replace(state, params=params, opt_state=opt_state)
    for name, vocab in state.vocabularies.items():
        pairs = zip(names, verdicts, strict=True)
        if each := [x.is_evicted for owner, x in pairs if x and owner == name]:
            backlog, route = state._backlogs[name], sharded.route_of(vocab)
            evicted = jnp.stack(each if route else list(map(_arrays.replicated, each)))
            vocab = backlog.forget(vocab, evicted.all(0) & ~backlog.may_use(vocab))
            state = state._with(
                name, vocab, state._changes[name].after_writing(evicted.any(0), route)
            )
    return state
