"""Which ids have changed or left since they were last exported."""

import functools
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_pd import _arrays, _kernels, _xla
from jaxopt_pd._ids import packing
from jaxopt_pd._ids.sharded import AnyVocabulary
from jaxopt_pd._rows import sparse_rows
from jaxopt_pd._rows.guard import is_guarded
from jaxopt_pd._rows.sparse_rows import SparseRows

if TYPE_CHECKING:
    import pyarrow as pa


class Changes(NamedTuple):
    """For each row, its id at the last export, and whether it was written since."""

    is_written: jax.Array
    exported: jax.Array

    @classmethod
    def before_any_export(cls, vocab: AnyVocabulary) -> "Changes":
        return cls(vocab.is_held, vocab.ids | packing.PADDING)

    def after_writing(self, rows: jax.Array, route: _kernels.Route | None) -> "Changes":
        """`rows` are indices, or a boolean for each row."""
        rows = rows if route else _arrays.replicated(rows)
        if rows.dtype == bool:
            return self._replace(is_written=self.is_written | rows)
        rows = route.flat(rows, rows.ndim) if route else rows.ravel()
        flags = _kernels.routed.put(
            self.is_written, rows, jnp.ones_like(rows, bool), route
        )
        return self._replace(is_written=flags)

    def after_update(
        self, update: jax.Array | SparseRows, route: _kernels.Route | None
    ) -> "Changes":
        if isinstance(update, SparseRows):
            written = [part.ids for part in sparse_rows.parts_of(update)]
        else:  # A deferred table is never exported.
            written = [] if is_guarded(update) else [_arrays.any_in_row(update)]
        return functools.reduce(
            lambda x, rows: x.after_writing(rows, route), written, self
        )


@jax.jit
def after_export(vocab: AnyVocabulary) -> Changes:
    is_held = vocab.is_held
    return Changes(
        _xla.shard_like(is_held, jnp.zeros_like(is_held)), jnp.copy(vocab.ids)
    )


@jax.jit
def _compare(
    changes: Changes, vocab: AnyVocabulary, is_full: bool
) -> tuple[jax.Array, jax.Array]:
    """The rows to export, and those whose exported id has left."""
    is_other = (vocab.ids[:, 0] != changes.exported[:, 0]) | (
        vocab.ids[:, 1] != changes.exported[:, 1]
    )
    return (
        vocab.is_held & (changes.is_written | is_full),
        packing.is_real(changes.exported) & is_other,
    )


def check_columns(names: Collection[str]) -> None:
    if taken := {"id", "removed"} & set(names):
        raise ValueError(
            f"A keyed leaf must not be named {taken.pop()!r}, which is a column of"
            " every delta. Rename it."
        )


def take(
    changes: Changes,
    vocab: AnyVocabulary,
    tables: Mapping[str, jax.Array],
    is_full: bool,
) -> "pa.Table":
    is_changed, has_left = _compare(changes, vocab, is_full)
    left = _kernels.to_host(changes.exported, np.flatnonzero(_arrays.on_host(has_left)))
    left = left[np.asarray(vocab.find(left)) < 0]  # Others are back, in another row.
    rows = np.flatnonzero(_arrays.on_host(is_changed))
    ids = packing.unpack_ids(np.concatenate([_kernels.to_host(vocab.ids, rows), left]))
    order = ids.argsort()
    rows = np.concatenate([rows, np.full(len(left), -1)])[order]
    weights = {name: _kernels.to_host(table, rows) for name, table in tables.items()}
    return as_table(ids[order], rows < 0, weights)


def as_table(
    ids: np.ndarray, is_removed: np.ndarray, weights: Mapping[str, np.ndarray]
) -> "pa.Table":
    import pyarrow as pa

    columns = {"id": pa.array(ids), "removed": pa.array(is_removed)}
    for name, values in weights.items():
        values = values.astype(np.float32) if values.itemsize < 4 else values
        columns[name] = pa.array(values.ravel())
        for length in values.shape[:0:-1]:
            columns[name] = pa.FixedSizeListArray.from_arrays(columns[name], length)
    return pa.table(columns)
