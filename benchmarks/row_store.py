"""Passes through a `RowStore`, in turns with the same passes on resident tables.

    python -m benchmarks.row_store FOLDER

Each contender has a process of its own, and its turn is several passes in a row.
"""

import argparse
import concurrent.futures
import functools
import itertools
import multiprocessing
import pathlib
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_pd as jpd
from benchmarks import workloads as w

BATCHES, BATCH_SIZE, PASSES_IN_A_TURN = 100, 8192, 5
TOWER = w.WIDTH, 256, 128, 1


def _raw(numbers: np.ndarray) -> np.ndarray:
    """Distinct ids, in no order."""
    return jpd.pack_ids(numbers, field="item")


def _loss(params: dict[str, jax.Array], rows: jax.Array, has_tower: bool) -> jax.Array:
    x = params["table"][rows]
    for layer in params["tower"] if has_tower else ():
        x = jax.nn.relu(x) @ layer
    return ((x - 1) ** 2).sum() / 2


@functools.partial(jax.jit, donate_argnums=0, static_argnums=2)
def _step(state: jpd.TrainState, packed: jax.Array, has_tower: bool) -> jpd.TrainState:
    rows, state = state.assign({"id": packed})
    return state.apply_gradients(jpd.grad(_loss)(state.params, rows["id"], has_tower))


def _passes(ids: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    while True:
        yield _raw((rng.zipf(1.1, (BATCHES, BATCH_SIZE)) - 1) % ids)


def _own_megabytes() -> float:
    status = pathlib.Path("/proc/self/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) / 1024


class Trainer:
    """It has seen all ids, the rarest first. Without a folder they are all resident."""

    def __init__(self, ids: int, rows: int, folder: pathlib.Path | None) -> None:
        shapes = itertools.pairwise(TOWER)
        params = {
            "table": jnp.zeros((rows + 1, w.WIDTH)),
            "tower": [jnp.asarray(w.normal(*x, scale=0.05)) for x in shapes],
        }
        keyed = {"table": jpd.Keyed("id", jax.nn.initializers.normal(0.01))}
        self.state = jpd.TrainState.create(
            params, jpd.rowwise_adagrad(1e-4), keyed=keyed
        )
        self.store, self.passes = folder and jpd.RowStore(folder), _passes(ids)
        if self.store and folder and folder.exists():
            self.state = self.store.restore(self.state)
            return
        size = min(rows, BATCHES * BATCH_SIZE) // BATCH_SIZE * BATCH_SIZE
        for end in range(ids, 0, -size):
            packed = _raw(np.maximum(np.arange(end, end - size, -1) - 1, 0))
            self.run(packed.reshape(-1, BATCH_SIZE, 2), None, False)
        if self.store:
            self.store.commit(self.state)

    def run(self, packed: np.ndarray, coming: np.ndarray | None, tower: bool) -> None:
        if self.store:
            self.state = self.store.fetch(self.state, {"id": packed})
            if coming is not None:
                self.store.prefetch(self.state, {"id": coming})
        for batch in packed:
            self.state = _step(self.state, batch, tower)
        jax.block_until_ready(self.state)

    def wait(self) -> None:
        """For the store's thread, as any call does."""
        if self.store:
            self.state = self.store.fetch(self.state, {})

    def turn(self, has_tower: bool) -> dict[str, float]:
        """Seconds for a pass. The first's reads and the last's writes are timed too."""
        passes = [next(self.passes) for _ in range(PASSES_IN_A_TURN)]
        start = time.perf_counter()
        for packed, coming in zip(passes, [*passes[1:], None], strict=True):
            self.run(packed, coming, has_tower)
        self.wait()
        return {"seconds": (time.perf_counter() - start) / len(passes)}

    def moves(self) -> dict[str, float]:
        """One fetch with nothing beside it, and then a commit of all since the last."""
        if not self.store:
            return {"own MB": _own_megabytes()}
        packed, start = next(self.passes), time.perf_counter()
        self.state = self.store.fetch(self.state, {"id": packed})
        traffic = self.store.last_fetch
        self.wait()
        rate = (traffic.read + traffic.written) / (time.perf_counter() - start)
        self.run(packed, None, False)
        memory, start = _own_megabytes(), time.perf_counter()
        self.store.commit(self.state)
        return {
            "rows moved a second": rate,
            "hit rate": traffic.hit_rate,
            "own MB": memory,
            "commit seconds": time.perf_counter() - start,
        }


_trainer: list[Trainer] = []  # of a worker process


def _call(method: str, *arguments: object) -> dict[str, float]:
    if not _trainer:
        _trainer.append(Trainer(*arguments))
        return {}
    return getattr(_trainer[0], method)(*arguments)


def main(folder: pathlib.Path, ids: int, cache: int, rounds: int) -> None:
    """The last two differ tenfold in their ids, and both miss in their cache."""
    contenders = {
        f"{ids:,} resident": (ids, ids, None),
        f"{ids:,} through {cache:,}": (ids, cache, folder / "first"),
        f"{ids:,} through {cache // 5:,}": (ids, cache // 5, folder / "copy"),
        f"{ids // 10:,} through {cache // 5:,}": (
            ids // 10,
            cache // 5,
            folder / "few",
        ),
    }
    context, figures = multiprocessing.get_context("spawn"), {}
    workers = {
        x: concurrent.futures.ProcessPoolExecutor(1, context) for x in contenders
    }
    for name, worker in workers.items():
        if contenders[name][2] == folder / "copy":
            shutil.copytree(folder / "first", folder / "copy")
        worker.submit(_call, "start", *contenders[name]).result()
    calls = {"table: ": ("turn", False), "tower: ": ("turn", True), "": ("moves",)}
    for number in range(-1, rounds):  # The first round compiles.
        for prefix, call in calls.items():
            for name, worker in workers.items():
                for what, value in worker.submit(_call, *call).result().items():
                    if number >= 0:
                        figures.setdefault((name, prefix + what), []).append(value)
    for (name, what), values in sorted(figures.items()):
        spread = f"{min(values):,.2f} to {max(values):,.2f}"
        print(f"{name}, {what}: {statistics.median(values):,.2f} ({spread})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=pathlib.Path, help="on the disk to measure")
    parser.add_argument("--ids", type=int, default=20_000_000)
    parser.add_argument("--cache", type=int, default=2_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as place:
        main(pathlib.Path(place), options.ids, options.cache, options.rounds)
