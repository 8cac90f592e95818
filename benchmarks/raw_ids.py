"""Giving rows to raw ids, and loading a saved table. Peers are imported as needed."""

import itertools
import pathlib
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import workloads as w
from benchmarks.race import Runner


def _runner(
    batches: list[Any], assign: Callable[[Any], Any], forget: Callable[[], Any]
) -> Runner:
    """`forget` takes out the new ids, untimed, before the batches come round again."""
    now, numbers = {}, itertools.cycle(range(len(batches)))

    def prepare() -> None:
        now["number"] = next(numbers)
        if not now["number"]:
            forget()

    def step(_: int) -> None:
        now["rows"] = assign(batches[now["number"]])

    return Runner(step, lambda: [np.asarray(now["rows"])], prepare=prepare)


def vocabulary(rows: int, min_count: int = 1, only_find: bool = False) -> Runner:
    import jax

    import jaxopt_pd as jpd

    known, batches = w.raw_ids(rows)
    assign = jax.jit(lambda vocab, packed: vocab.assign(packed), donate_argnums=0)
    find = jax.jit(lambda vocab, packed: vocab.find(packed))
    vocab = jpd.Vocabulary.empty(rows + 1, min_count=min_count)
    _, vocab = assign(vocab, jpd.pack_ids(known.repeat(min_count)))
    counts = np.array(vocab.sketch)

    def step(packed: jax.Array) -> jax.Array:
        nonlocal vocab
        found, vocab = (
            (find(vocab, packed), vocab) if only_find else assign(vocab, packed)
        )
        return found.block_until_ready()

    def forget() -> None:
        nonlocal vocab
        vocab = vocab.remove(np.arange(len(known), rows))
        vocab = jax.block_until_ready(vocab._replace(sketch=jax.numpy.array(counts)))

    runner = _runner(list(jax.device_put(jpd.pack_ids(batches))), step, forget)
    runner.compiled = lambda: assign.lower(vocab, jpd.pack_ids(batches[0])).compile()
    runner.weights = runner.weights if min_count == 1 and not only_find else None
    return runner


def python_dict(rows: int) -> Runner:
    known, batches = w.raw_ids(rows)
    held = dict(zip(known.tolist(), itertools.count()))

    def assign(batch: np.ndarray) -> np.ndarray:
        found = [held.setdefault(key, len(held)) for key in batch.tolist()]
        return np.array(found, np.int32)

    def forget() -> None:
        while len(held) > len(known):
            held.popitem()

    return _runner(list(batches), assign, forget)


def pandas_index(rows: int) -> Runner:
    """It only finds: an index cannot take an id without building its table again."""
    import pandas as pd

    known, batches = w.raw_ids(rows)
    index = pd.Index(known)
    return Runner(lambda i: index.get_indexer(batches[i]))


def tensorflow_table(rows: int) -> Runner:
    import tensorflow as tf

    known, batches = w.raw_ids(rows)
    table = tf.lookup.experimental.DenseHashTable(
        tf.int64, tf.int32, -1, -1, -2, 1 << (2 * rows - 1).bit_length()
    )
    table.insert(known, np.arange(len(known), dtype=np.int32))
    new_keys = np.setdiff1d(batches, known)

    @tf.function
    def assign(keys: Any) -> Any:
        found = table.lookup(keys)
        places = tf.where(found < 0)
        distinct, owner = tf.unique(tf.gather_nd(keys, places))
        size = tf.cast(table.size(), tf.int32)
        table.insert(distinct, size + tf.range(tf.size(distinct)))
        return tf.tensor_scatter_nd_update(found, places, size + owner)

    batches = list(map(tf.constant, batches))
    graph = assign.get_concrete_function(batches[0])
    return _runner(batches, graph, lambda: table.remove(new_keys))


def torchrec_collisions(rows: int, interval: int) -> Runner:
    """A new id shares one spare row until the next eviction, every `interval` steps."""
    import torch
    from torchrec import JaggedTensor
    from torchrec.modules import mc_modules

    known, batches = w.raw_ids(rows)

    def features(keys: np.ndarray) -> dict[str, Any]:
        lengths = torch.ones(len(keys), dtype=torch.int32)
        return {"ids": JaggedTensor(torch.tensor(keys), lengths=lengths)}

    def module(interval: int) -> Any:
        policy = mc_modules.LRU_EvictionPolicy()
        return mc_modules.MCHManagedCollisionModule(
            rows + 1, torch.device("cpu"), policy, interval
        )

    filled, timed = module(1), module(interval)
    filled.profile(features(known))
    timed.load_state_dict(filled.state_dict())
    given = list(map(features, batches))

    def assign(batch: dict[str, Any]) -> Any:
        return timed.remap(timed.profile(batch))["ids"].values()

    runner = _runner(given, assign, lambda: timed.load_state_dict(filled.state_dict()))
    runner.weights = None
    counts = {1, torch.get_num_threads()}
    runner.variants = tuple(lambda n=n: torch.set_num_threads(n) for n in counts)
    return runner


def load_table(rows: int, suffix: str = "", rule: str = "rowwise_adagrad") -> Runner:
    """Every row has a vector of width 8. The files are in the page cache."""
    import jax

    import jaxopt_pd as jpd

    folder = tempfile.TemporaryDirectory()
    is_adam, keys = rule == "sparse_adam", w.raw_ids(rows + w.BATCHES * w.NEW_IDS)[0]
    for shard in range(100):
        part_keys = keys[keys % 100 == shard]
        part = np.empty((len(part_keys), 37 if is_adam else 17), object)
        part[:, 1:] = abs(w.normal(len(part), part.shape[1] - 1))
        part[:, 0], part[:, 1:3] = part_keys, (101, 0)
        part[:, 4] += part[:, 5]  # No more clicks than shows.
        if is_adam:
            part[:, 9:11] = part[:, -2:] = 0.9**7, 0.999**7
        name = pathlib.Path(folder.name, f"part-000-{shard:05}{suffix}")
        np.savetxt(name, part, ["%d"] + ["%g"] * (part.shape[1] - 1))
    optimizer = getattr(jpd, rule)()
    tx = jpd.ctr_optimizer(jax.random.key(0), weight=optimizer, embedding=optimizer)
    return Runner(
        lambda _: jax.block_until_ready(jpd.paddle.load_table(folder.name, tx, dim=8))
    )


def save_table(rows: int) -> Runner:
    """Every row has a vector of width 8, and no number is round."""
    import jax

    import jaxopt_pd as jpd

    tx = jpd.ctr_optimizer(jax.random.key(0))
    table = jpd.FeatureTable(w.normal(rows + 1, 1)[:, 0], w.normal(rows + 1, 8))
    state = jax.tree.map(
        lambda x: (
            x + abs(table.weight.reshape(-1, *[1] * (x.ndim - 1)))
            if x.dtype == "f4" and x.size > rows
            else x
        ),
        tx.init(table),
    )
    keys = w.raw_ids(rows + w.BATCHES * w.NEW_IDS)[0]
    _, vocab = jpd.Vocabulary.empty(rows + 1).assign(jpd.pack_ids(keys))

    def save(_: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            jpd.paddle.save_table(folder, tx, table, state, vocab, num_shards=100)

    return Runner(save)
