"""From the rows of a saved table to params, state and a vocabulary."""

import functools
import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_pd import _checks, _kernels
from jaxopt_pd._ctr import counts, stats
from jaxopt_pd._ctr.table import FeatureTable
from jaxopt_pd._ids.packing import pack_ids
from jaxopt_pd._ids.vocabulary import Vocabulary
from jaxopt_pd.paddle import _lines, _parts
from jaxopt_pd.paddle._shards import Shards

_DOUBLE_SHORT = 7  # The numbers in a line of CtrDoubleAccessor that has no vector.
Betas = float | tuple[float, float]


def load_table(
    folder: str | os.PathLike[str],
    tx: optax.GradientTransformation,
    *,
    dim: int,
    num_rows: int | None = None,
    b1: Betas = 0.9,
    b2: Betas = 0.999,
    num_shards: int | None = None,
    shards: Iterable[int] | None = None,
    accessor: Literal["ctr", "dymf"] | None = None,
) -> tuple[FeatureTable, optax.OptState, Vocabulary]:
    """Reads a table that Paddle's `MemorySparseTable` saved, in any mode.

    It loads ids, weights, vectors, slots, counts, ages and the rules' state. The files
    name neither their rules nor the rules' settings, so `tx` must. They hold no global
    step, so a schedule starts at 0. Memory is that of the result.

    Args:
        folder: Holds the plain or gzipped parts of one table, at any depth.
        tx: A `ctr_optimizer` with the table's rules, or a chain that holds one.
        dim: The width of the vectors, Paddle's `embedx_dim`.
        num_rows: Rows of the result. By default there is one for each id, and the last,
            which belongs to none.
        b1: The `b1` of the table's Adam rules, or a pair for the weight's and the
            embedding's. A row's count of steps is recovered from its stored powers.
        b2: Likewise.
        num_shards: Paddle's `shard_num`. By default the names of the parts give it, and
            the keys must bear it out.
        shards: The numbers of the shards to load. By default all must be there.
        accessor: `"ctr"` says that `CtrCommonAccessor` or `SparseAccessor` wrote the
            table, which by default the lines must show. `"dymf"` is the GPU server's
            `CtrDymfAccessor`, whose vectors must all have the width `dim`.

    Returns:
        `(params, state, vocabulary)`. Rows are in the order of the files, and the ids
        are those of `pack_ids` without a field.

    Raises:
        ValueError: If a part is missing, or the layout is in doubt. Also, naming the
            file and the line, if one is cut or malformed, repeats a key, or does not
            fit `tx` and `dim`.

    Notes:
        Optimizers whose state has the same layout, such as the two row-wise AdaGrads,
        cannot be told apart. Paddle writes six digits, and drops the vector of a row
        whose score has decayed below the threshold. Its saves of modes 1 and 2 hold
        only some rows, and load as a table of those. `delta_score` is dropped. A last
        line without a line break is refused, since it may be cut. The layout of
        `"dymf"` follows Paddle's source, and has not been tried on a file that Paddle
        wrote.
    """
    dim = _checks.integer("dim", dim, 1)
    if accessor not in (None, "ctr", "dymf"):
        raise ValueError(
            f'accessor must be "ctr", "dymf" or None, got {accessor!r}.'
            f" {_lines.ACCESSORS}"
        )
    parts = Shards.find(folder, num_shards, shards)
    try:
        blank = jax.eval_shape(lambda: tx.init(FeatureTable.zeros(1, dim)))
    except ValueError as error:
        raise ValueError(
            "tx must take a FeatureTable alone, got an optimizer that does not, as a"
            " partition of a whole model. Pass its ctr_optimizer, and give the rest of"
            " the model an optimizer and a state of its own."
        ) from error
    betas = zip(_pair("b1", b1), _pair("b2", b2), strict=True)
    scalar = _lines.Rule(
        "weight", _lines.rule_state(blank, "weight"), next(betas), _lines.WEIGHT + 1
    )
    vector_state = _lines.rule_state(blank, "embedding")
    vector = _lines.Rule("embedding", vector_state, next(betas), scalar.stop + dim)
    extra = int(accessor == "dymf")  # for its mf_dim
    expected = (
        f"That is {6 + extra}, {scalar.stop - scalar.start} of the weight's state,"
        f" dim={dim}, and {vector.stop - vector.start} of the embedding's state. Give"
        f" the table's dim and rules, or copy the file again. {_lines.ACCESSORS}"
    )
    if num_rows is None:
        num_rows = max(_count_ids(parts), 1) + 1

    params = FeatureTable.zeros(num_rows, dim)
    result = params, tx.init(params), Vocabulary.empty(num_rows)
    length = min(-(-_lines.NUMBERS_AT_ONCE // vector.stop), num_rows)
    unchecked, is_in_doubt = [], accessor is None and scalar.stop == _DOUBLE_SHORT
    for block in _parts.blocks(parts.files, length):
        if block.start + len(block.texts) >= num_rows:
            total = _count_ids(parts)
            raise ValueError(
                f"num_rows must be at least {total + 1}, for the table's {total} ids"
                f" and a last row that belongs to none, got {num_rows}. Raise it, or"
                " leave it out."
            )
        parsed = _parts.parse(block, scalar.stop + extra, vector.stop + extra, expected)
        if extra:
            parsed = _lines.from_dymf(block, parsed, scalar, dim)
        parts.check(block, parsed.keys)
        is_in_doubt = is_in_doubt and _fits_double_accessor(parsed.numbers)
        rows = _rows(block, parsed, scalar, vector)
        keys = np.pad(
            pack_ids(parsed.keys),
            ((0, length - len(block.texts)), (0, 0)),
            constant_values=2**32 - 1,
        )
        result, given = _store(
            result, keys, jax.tree.map(functools.partial(_pad, length), rows)
        )
        if unchecked:  # The device stores one block while the next is parsed.
            _check_keys(*unchecked.pop())
        unchecked.append((block, given))
    if not unchecked:
        _checks.warn(f"The parts in {folder} are empty, so no id was loaded.")
    else:
        _check_keys(*unchecked.pop())
        parts.check_whole()
        if is_in_doubt:
            raise ValueError(
                f"accessor must be given, got None: all lines in {folder} could also be"
                " CtrDoubleAccessor's, whose fields are in another order."
                f' {_lines.ACCESSORS} Pass accessor="ctr" if one of them wrote this.'
            )
    params, state, vocabulary = result
    return (
        params,
        state if stats.is_ctr(state) else _start_the_rest(tx.init, params, state),
        vocabulary._replace(
            calls=jnp.zeros_like(vocabulary.calls),
            last_seen=jnp.zeros_like(vocabulary.last_seen),
        ),
    )


def _count_ids(parts: Shards) -> int:
    return sum(1 for _ in _parts.texts(parts.files))


def _is_whole(x: np.ndarray) -> np.ndarray:
    return (x == np.rint(x)) & (abs(x) < 2**31)


def _fits_double_accessor(numbers: np.ndarray) -> bool:
    """Whether `CtrDoubleAccessor` could have written all of these lines."""
    unseen, _, show, click, _, g2sum, slot, vector_g2sum = numbers.T[:8]
    is_negative = (unseen < 0) | (g2sum < 0) | (vector_g2sum < 0)
    return bool((_is_whole(slot) & (click <= show) & ~is_negative).all())


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2, keep_unused=True)
def _start_the_rest(
    init: optax.TransformInitFn, params: FeatureTable, state: optax.OptState
) -> optax.OptState:
    """What else a chain holds, such as an average, starts from the loaded weights."""
    return jax.tree.map(
        lambda loaded, fresh: loaded if stats.is_ctr(loaded) else fresh,
        state,
        init(params),
        is_leaf=stats.is_ctr,
    )


def _pair(name: str, value: Betas) -> tuple[float, float]:
    pair = tuple(value) if isinstance(value, Sequence) else (value, value)
    if len(pair) != 2:
        raise ValueError(f"{name} must be a number or a pair of them, got {value!r}.")
    for beta in pair:
        _checks.number(name, beta, at_least=0, below=1)
    return pair[0], pair[1]


class _Rows(NamedTuple):
    """NumPy arrays, until they enter `jit`."""

    table: FeatureTable
    counts: Any
    slot: Any
    has_embedding: Any
    unseen: Any
    weight_state: dict[str, Any]
    embedding_state: dict[str, Any]


def _rows(
    block: _parts.Lines, parsed: _parts.Block, scalar: _lines.Rule, vector: _lines.Rule
) -> _Rows:
    numbers = parsed.numbers
    whole, seen = (
        numbers[:, [_lines.SLOT, _lines.UNSEEN]],
        numbers[:, [_lines.SHOW, _lines.CLICK]],
    )
    _lines.require(
        block,
        _is_whole(whole) & (whole[:, 1:] >= 0),
        whole,
        "a whole slot and a whole number of unseen days after the key",
    )
    is_count = np.isfinite(seen) & (seen >= 0)
    _lines.require(
        block, is_count, seen, "shows and clicks that are finite, and 0 or more"
    )
    slot, unseen = whole.astype(np.int32).T
    return _Rows(
        FeatureTable(numbers[:, _lines.WEIGHT], numbers[:, scalar.stop : vector.start]),
        np.pad(seen, ((0, 0), (0, 2))),
        slot,
        parsed.is_long.astype(np.int32),
        unseen,
        scalar.read(block, numbers, np.ones_like(parsed.is_long)),
        vector.read(block, numbers, parsed.is_long),
    )


def _pad(length: int, x: np.ndarray) -> np.ndarray:
    return np.pad(x, [(0, length - len(x))] + [(0, 0)] * (x.ndim - 1))


_Result = tuple[FeatureTable, optax.OptState, Vocabulary]


@functools.partial(jax.jit, donate_argnums=0)
def _store(
    result: _Result, packed: jax.Array, rows: _Rows
) -> tuple[_Result, jax.Array]:
    params, state, vocabulary = result
    ids, vocabulary = vocabulary.assign(packed)
    tags = counts.Tags(rows.slot, rows.has_embedding, rows.unseen, 0 * rows.slot)

    def put(old: Any, new: object) -> Any:
        return jax.tree.map(lambda x, y: _kernels.put(x, ids, y), old, new)

    def in_rule(state: optax.OptState, fields: dict[str, np.ndarray]) -> optax.OptState:
        def replace(node: Any) -> object:
            if not _lines.is_rule(node):
                return node
            return node._replace(
                **{k: put(getattr(node, k), x) for k, x in fields.items()}
            )

        return jax.tree.map(replace, state, is_leaf=_lines.is_rule)

    def in_table(node: Any) -> object:
        if not stats.is_ctr(node):
            return node
        return node._replace(
            ledgers=put(node.ledgers, counts.Ledger(rows.counts, tags.pack())),
            weight=in_rule(node.weight, rows.weight_state),
            embedding=in_rule(node.embedding, rows.embedding_state),
        )

    state = jax.tree.map(in_table, state, is_leaf=stats.is_ctr)
    return (put(params, rows.table), state, vocabulary), ids


def _check_keys(block: _parts.Lines, given: jax.Array) -> None:
    """Each new key takes the next row."""
    rows = np.asarray(given)[: len(block.texts)]
    is_new = rows == block.start + np.arange(len(rows))
    if is_new.all():
        return
    first = is_new.argmin()
    key = block.texts[first].split()[0].decode()
    raise block.error(
        first,
        f"expected a key other than {key}, which is padding. Delete the line."
        if rows[first] < 0
        else f"expected each key once, got {key} again. Copy the file again.",
    )
