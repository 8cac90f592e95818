"""A DeepFM on raw ids, which learns from Parquet files day by day.

    python examples/deepfm.py --days days --out run

Each file of `--days` has a column `late` and one of raw ids for each field. If there is
no such folder, it is filled with a year of flights. Each day ends with a delta for
serving and a checkpoint, so kill it and run it again, and it goes on. With `--store`,
the table holds about one day's ids, and the others wait on disk. It needs Flax, tqdm
and `jaxopt-pd[store,streaming]`.
"""

import argparse
import contextlib
import functools
import itertools
import pathlib
import tempfile
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pyarrow as pa
import pyarrow.parquet as pq
import tqdm
from flax.traverse_util import flatten_dict

import jaxopt_pd as jpd
from jaxopt_pd.demo import auc, load_days

BATCH_SIZE, WIDTH, FIRST_ROWS = 128, 8, 2048
TOWER = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(1)])


def write_flights(folder: pathlib.Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as place:
        (draft := pathlib.Path(place, "days")).mkdir()
        for day, (columns, late) in enumerate(load_days()):
            pq.write_table(
                pa.table(columns | {"late": late}), draft / f"{day:03}.parquet"
            )
        draft.rename(folder)


def read_day(file: pathlib.Path) -> tuple[np.ndarray, np.ndarray]:
    """The packed ids, `(examples, fields, 2)`, and the labels."""
    day = pq.read_table(file)
    fields = sorted(set(day.column_names) - {"late"})
    packed = np.stack([jpd.pack_ids(day[name], field=name) for name in fields], 1)
    return packed, np.float32(day["late"])


def in_batches(x: np.ndarray, padding: Any) -> np.ndarray:
    more = np.full((-len(x) % BATCH_SIZE, *x.shape[1:]), padding, x.dtype)
    return np.concatenate([x, more]).reshape(-1, BATCH_SIZE, *x.shape[1:])


def logits(params: Any, rows: jax.Array) -> jax.Array:
    weights, vectors = (jpd.lookup(x, rows) for x in params["table"])
    pairs = (vectors.sum(1) ** 2 - (vectors**2).sum(1)).sum(1) / 2
    deep = TOWER.apply(params["tower"], vectors.reshape(len(rows), -1))
    return weights.sum(1) + pairs + deep[:, 0]


def loss(params: Any, rows: jax.Array, late: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Padding has the label -1."""
    scores = logits(params, rows)
    return optax.sigmoid_binary_cross_entropy(scores, late).sum(where=late >= 0), scores


@functools.partial(jax.jit, donate_argnums=0)
def step(
    state: jpd.TrainState, packed: jax.Array, late: jax.Array
) -> tuple[jpd.TrainState, jax.Array]:
    rows, state = state.assign({"feature": packed})
    grads, scores = jpd.grad(loss, has_aux=True)(state.params, rows["feature"], late)
    seen = jpd.Impressions(rows["feature"], late > 0)
    return state.apply_gradients(grads, impressions=seen), scores


def start(num_fields: int) -> jpd.TrainState:
    keys = jax.random.split(jax.random.key(0))
    params = {
        "table": jpd.FeatureTable.zeros(FIRST_ROWS, WIDTH),
        "tower": TOWER.init(keys[0], jnp.zeros((1, num_fields * WIDTH))),
    }
    groups = {
        "table": jpd.ctr_optimizer(keys[1], threshold=5.0, initial_range=0.02),
        "tower": optax.adam(1e-3),
    }
    tx = jpd.partition(groups, {name: name for name in groups})
    keyed = {"table": jpd.Keyed("feature", nn.initializers.zeros)}
    return jpd.TrainState.create(params, tx, keyed=keyed)


def make_room(state: jpd.TrainState) -> jpd.TrainState:
    vocab = state.vocabularies["feature"]
    if state.refused["feature"] or vocab.size > 0.8 * len(vocab.ids):
        return state.grow("feature", 2 * len(vocab.ids))
    return state


def export(state: jpd.TrainState, file: pathlib.Path) -> jpd.TrainState:
    """The delta appears last and whole, so whoever sees it finds the tower too."""
    delta, state = state.take_changes()
    file.parent.mkdir(parents=True, exist_ok=True)
    draft, tower = file.with_suffix(".tmp"), state.params["tower"]["params"]
    with draft.open("wb") as opened:
        np.savez(opened, **flatten_dict(tower, sep="/"))
    draft.replace(file.with_suffix(".npz"))
    pq.write_table(delta["feature"], draft)
    draft.replace(file)
    return state


def fetch(
    store: jpd.RowStore, state: jpd.TrainState, packed: np.ndarray
) -> jpd.TrainState:
    """The table grows only if one day's ids do not fit."""
    needed = len(np.unique(jpd.unpack_ids(packed)))
    if needed >= len(state.vocabularies["feature"].ids):
        state = state.grow("feature", 2 * needed)
    return store.fetch(state, {"feature": packed})


def train(
    files: list[pathlib.Path], out: pathlib.Path, store: jpd.RowStore | None = None
) -> jpd.TrainState:
    state = start(len(pq.read_schema(files[0])) - 1)
    with contextlib.suppress(FileNotFoundError):
        state = store.restore(state) if store else state.restore(out / "checkpoint")
    steps = [-(-pq.read_metadata(file).num_rows // BATCH_SIZE) for file in files]
    done = int(np.searchsorted(np.cumsum(steps), state.step, "right"))
    progress = tqdm.tqdm(files[done:], initial=done, total=len(files), unit="day")
    days = itertools.pairwise(itertools.chain(map(read_day, files[done:]), [None]))
    for file, ((packed, late), tomorrow) in zip(progress, days, strict=True):
        if store:
            state = fetch(store, state, packed)
        if store and tomorrow:  # Its rows are read while today's train.
            store.prefetch(state, {"feature": tomorrow[0]})
        scores = []
        for batch in zip(
            in_batches(packed, jpd.pack_ids(None)), in_batches(late, -1), strict=True
        ):
            state, before_the_step = step(state, *batch)
            scores.append(before_the_step)
        progress.set_postfix(
            {"hit_rate": store.last_fetch.hit_rate}
            if store
            else {"refused": state.refused["feature"]},
            auc=auc(late, np.ravel(scores)[: len(late)]),
            ids=int(state.vocabularies["feature"].size),
        )
        state = state.shrink(delete_threshold=0.05, max_unseen=30)
        # A kill between the delta and the checkpoint repeats a delta, and skips none.
        state = export(state, out / "deltas" / file.name)
        if store:
            store.commit(state)
        else:
            state = make_room(state)
            state.save(out / "checkpoint")
    return state


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--days", type=pathlib.Path, default="days")
    parser.add_argument("--out", type=pathlib.Path, default="run")
    parser.add_argument("--first", type=int, help="trains on so many days only")
    parser.add_argument("--store", action="store_true", help="keeps idle ids on disk")
    options = parser.parse_args(arguments)
    if not options.days.exists():
        write_flights(options.days)
    if not (files := sorted(options.days.glob("*.parquet"))[: options.first]):
        parser.error(f"--days must hold Parquet files, got {options.days}")
    with (
        jpd.RowStore(options.out / "store")
        if options.store
        else contextlib.nullcontext() as store
    ):
        print(train(files, options.out, store))


if __name__ == "__main__":
    main()
