"""From params, state and a vocabulary to the part files of a table."""

import collections
import itertools
import os
import pathlib
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_pd import _arrays, _checks, _kernels
from jaxopt_pd._ctr import counts, stats
from jaxopt_pd._ctr.table import FeatureTable, Impressions, is_table
from jaxopt_pd._ids import sharded
from jaxopt_pd._ids.packing import unpack_ids
from jaxopt_pd._ids.vocabulary import Vocabulary
from jaxopt_pd._optim import matching
from jaxopt_pd._rows.sparse_rows import SparseRows
from jaxopt_pd._rules.adam import AdamState
from jaxopt_pd.paddle import _decimals, _lines

_MOST_SHARDS = 10**5  # Paddle sorts the names as text, and they have five digits.


def save_table(
    folder: str | os.PathLike[str],
    tx: optax.GradientTransformation,
    params: optax.Params,
    state: optax.OptState,
    vocabulary: sharded.AnyVocabulary,
    *,
    num_shards: int,
) -> None:
    """Writes a show/click table as a checkpoint of Paddle's `MemorySparseTable`.

    The lines are those of `CtrCommonAccessor` and `SparseAccessor`, with ids, weights,
    vectors, slots, counts, ages and the rules' state. Float32 numbers read back
    exactly. Each `delta_score` is 0, and the last row, which has no id, is left out.
    The folder appears only once it is whole. It needs about 40 bytes of memory a row.
    If the table is split over processes, all call this, and the first writes.

    Args:
        folder: The table's own, such as `model/000`. It must be new or empty.
        tx: A `ctr_optimizer` with rules that Paddle's table has, or a chain or a
            partition that holds one.
        params: Its params, among which is one `FeatureTable`.
        state: Its state.
        vocabulary: That of the table. A key in the files is `unpack_ids` of an id, so
            it is the raw id if that was packed without a field.
        num_shards: Paddle's `shard_num`, at most 100,000. Paddle finds no key in a
            table that has another.
    """
    num_shards = _checks.integer("num_shards", num_shards, 1, _MOST_SHARDS)
    folder = pathlib.Path(folder).resolve()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise FileExistsError(
            f"folder must be new or empty, got {str(folder)!r}. Paddle takes every file"
            " in it for a part. Choose another, or delete it."
        )
    state = matching.checked(state, jax.eval_shape(tx.init, params))
    table = _one_table(params, sharded.parts_of(vocabulary))
    rules = [_lines.rule_state(state, part) for part in FeatureTable._fields]
    betas = np.zeros((2, 2))
    if any(isinstance(rule, AdamState) for rule in rules):
        betas = np.array(jax.jit(lambda: _betas(tx, params))(), float)
    scalar = _lines.Rule("weight", rules[0], tuple(betas[0]), _lines.WEIGHT + 1)
    vector = _lines.Rule(
        "embedding", rules[1], tuple(betas[1]), scalar.stop + table.embedding.shape[1]
    )
    ledger = counts.Ledger(*jax.tree.leaves(stats.ctr_states(state)[0].ledgers))
    keys = unpack_ids(_arrays.on_host(vocabulary.ids))

    def lines(rows: np.ndarray) -> list[bytes]:
        weight, vectors, totals, tags = (
            _kernels.to_host(x, rows) for x in (*table, *ledger)
        )
        slot, has_embedding, unseen, _ = tags.T
        columns = [
            totals[:, :2],
            weight,
            *scalar.written(rows),
            vectors,
            *vector.written(rows),
        ]
        numbers = np.column_stack([x.astype(np.float32) for x in columns])
        is_long = (has_embedding != 0) | (vectors != 0).any(axis=1)
        lengths = np.where(is_long, vector.stop, scalar.stop) - _lines.SHOW
        texts = _decimals.as_text(numbers).view(
            f"S{numbers.shape[1] * _decimals.WIDTH}"
        )
        each = (x.tolist() for x in (keys[rows], slot, unseen, texts[:, 0], lengths))
        return [
            b"%d %d %d 0%s\n"
            % (key, a, b, text[: n * _decimals.WIDTH].translate(None, b"\0"))
            for key, a, b, text, n in zip(*each, strict=True)
        ]

    rows = np.flatnonzero(_arrays.on_host(vocabulary.is_held))
    shards = (keys[rows] % np.uint64(num_shards)).astype(np.int32)
    sizes, rows = (
        np.bincount(shards, minlength=num_shards),
        rows[shards.argsort(kind="stable")],
    )
    length = -(-_lines.NUMBERS_AT_ONCE // vector.stop)
    blocks = (lines(rows[i : i + length]) for i in range(0, len(rows), length))
    if jax.process_index() and not getattr(table.weight, "is_fully_addressable", True):
        collections.deque(blocks, 0)  # It only helps to gather the rows.
        return
    _write_parts(folder, itertools.chain.from_iterable(blocks), sizes.tolist())


def _one_table(params: optax.Params, vocabulary: Vocabulary) -> FeatureTable:
    tables = list(filter(is_table, jax.tree.leaves(params, is_table)))
    if (lengths := [len(x.weight) for x in tables]) != [len(vocabulary.ids)]:
        raise ValueError(
            f"params must hold one FeatureTable, with the vocabulary's"
            f" {len(vocabulary.ids)} rows, got tables of the lengths {lengths}. Pass"
            " one table, with its own ctr_optimizer, state and vocabulary."
        )
    return tables[0]


def _betas(tx: optax.GradientTransformation, params: optax.Params) -> list[list[Any]]:
    """Each rule's `b1` and `b2`: what a step of no gradient leaves of moments of 1."""

    def with_table(make: Callable[[FeatureTable], FeatureTable]) -> optax.Params:
        return jax.tree.map(
            lambda x: (
                make(x) if is_table(x) else jnp.zeros(jnp.shape(x), jnp.result_type(x))
            ),
            params,
            is_leaf=is_table,
        )

    def one_row(table: FeatureTable) -> FeatureTable:
        return FeatureTable(*(jnp.ones((1, *x.shape[1:])) for x in table))

    def no_gradient(table: FeatureTable) -> FeatureTable:
        return FeatureTable(*(SparseRows([0], 0 * x, 1) for x in one_row(table)))

    def with_ones(node: object) -> object:
        return optax.tree.ones_like(node) if isinstance(node, AdamState) else node

    small = with_table(one_row)
    state = jax.tree.map(with_ones, tx.init(small), is_leaf=_lines.is_rule)
    _, state = optax.with_extra_args_support(tx).update(
        with_table(no_gradient), state, small, impressions=Impressions([0], 0)
    )
    return [
        [
            _lines.field(rule, x).max() if isinstance(rule, AdamState) else 0
            for x in ("mu", "nu")
        ]
        for rule in (_lines.rule_state(state, part) for part in FeatureTable._fields)
    ]


def _write_parts(
    folder: pathlib.Path, lines: Iterator[bytes], sizes: list[int]
) -> None:
    """What a kill leaves behind has no first part, so nothing loads it."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder.parent) as place:
        draft = pathlib.Path(place, "table")
        draft.mkdir()
        for shard, size in enumerate(sizes):
            with open(draft / str(shard), "wb") as file:
                file.writelines(itertools.islice(lines, size))
                file.flush()
                os.fsync(file.fileno())
        for shard in reversed(range(len(sizes))):
            (draft / str(shard)).rename(draft / f"part-000-{shard:05}")
        draft.rename(folder)
