"""Has Paddle read what `save_table` wrote.

Its argument is the Python of an environment with paddlepaddle 2.6.2.
"""

import pathlib
import subprocess
import sys
import tempfile

import jax
import numpy as np

import jaxopt_pd as jpd

ROWS, DIM, SHARDS = 256, 4, 12
PAIRS = [
    ("rowwise_adagrad", "rowwise_adagrad"),
    ("sparse_sgd", "elementwise_adagrad"),
    ("sparse_adam", "sparse_adam"),
    ("rowwise_adagrad", "rowwise_adam"),
]


def trained(rules: tuple[str, str]) -> jpd.TrainState:
    """Some of its ids have a vector, and some have none."""
    weight, embedding = (getattr(jpd, rule)() for rule in rules)
    tx = jpd.ctr_optimizer(
        jax.random.key(0), weight=weight, embedding=embedding, threshold=1.5
    )
    keyed = jpd.Keyed("id", jax.nn.initializers.zeros)
    state = jpd.TrainState.create(jpd.FeatureTable.zeros(ROWS, DIM), tx, keyed=keyed)

    @jax.jit
    def step(
        state: jpd.TrainState, packed: jax.Array, clicks: jax.Array
    ) -> jpd.TrainState:
        rows, state = state.assign({"id": packed})
        grads = jpd.grad(lambda p: sum(((x[rows["id"]] - 1) ** 2).sum() for x in p))
        seen = jpd.Impressions(rows["id"], clicks, slots=7)
        return state.apply_gradients(grads(state.params), impressions=seen)

    rng = np.random.default_rng(0)
    keys = rng.integers(2**64 - 1, size=200, dtype=np.uint64)
    for _ in range(10):
        state = step(
            state, jpd.pack_ids(rng.choice(keys, 64)), rng.integers(2, size=64)
        )
    return state


def parts(folder: pathlib.Path) -> dict[tuple[str, int], np.ndarray]:
    lines = ((x.name, line.split()) for x in folder.iterdir() for line in x.open())
    return {(name, int(key)): np.array(rest, float) for name, (key, *rest) in lines}


def check(python: str, rules: tuple[str, str], place: pathlib.Path) -> None:
    """Paddle saves again what it has loaded, to six digits."""
    state, folders = trained(rules), (place / "ours", place / "paddle")
    run = state.tx, state.params, state.opt_state, state.vocabularies["id"]
    jpd.paddle.save_table(folders[0] / "000", *run, num_shards=SHARDS)
    script = pathlib.Path(__file__).with_name("in_paddle.py")
    arguments = map(str, (script, *folders, SHARDS, DIM, *rules))
    subprocess.run([python, *arguments], check=True, capture_output=True, timeout=120)
    ours, theirs = (parts(folder / "000") for folder in folders)
    assert len({len(numbers) for numbers in ours.values()}) == 2
    assert ours.keys() == theirs.keys()
    for key, numbers in ours.items():
        np.testing.assert_allclose(theirs[key], numbers, rtol=1e-5)


if __name__ == "__main__":
    for pair in PAIRS:
        with tempfile.TemporaryDirectory() as folder:
            check(sys.argv[1], pair, pathlib.Path(folder))
        print(f"holds   save_table, with {pair[0]} and {pair[1]}", flush=True)
