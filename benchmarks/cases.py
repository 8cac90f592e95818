"""Who races whom. Within a case, times are divided by that of the first contender."""

import functools
import pathlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks.race import ROUNDS, Contender

MILLION = 10**6
OTHER, PLAIN = ", other checkout", ", plain JAX"
ROWWISE = "FBGEMM row-wise AdaGrad"


class Case(NamedTuple):
    title: str
    contenders: dict[str, Contender]
    checked_steps: int = 0  # Steps after which the contenders' weights must agree.
    rounds: int = ROUNDS

    def entrants(
        self, peers: tuple[str, ...], other: pathlib.Path | None
    ) -> dict[str, Contender]:
        """Ours, each with its twin from `other`, and the peers of these modules."""
        chosen = {}
        for name, contender in self.contenders.items():
            if not contender.is_peer or contender.function.startswith(peers):
                chosen[name] = contender
            if other and not contender.is_peer:
                chosen[name + OTHER] = contender._replace(checkout=other.resolve())
        return chosen


def _ours(function: str, **settings: Any) -> Contender:
    return Contender(f"in_jax.{function}", settings)


def _peer(function: str, **settings: Any) -> Contender:
    return Contender(function, settings, is_peer=True)


def _model(function: str, rule: str, **settings: Any) -> Contender:
    contender = _ours(function, rule=rule, **settings)
    return contender._replace(is_peer=rule.startswith("optax."))


def _table(rule: str, rows: int = MILLION, **settings: Any) -> Contender:
    return _model("table", rule, rows=rows, **settings)


def _click(rule: str, rows: int, model: str = "click_model") -> Contender:
    return _model(model, rule, rows=rows)


def _both_paths(name: str, ours: Contender) -> dict[str, Contender]:
    return {name: ours, name + PLAIN: ours._replace(is_plain=True)}


def _rowwise(function: str, **sizes: Any) -> dict[str, Contender]:
    peer = functools.partial(_peer, f"in_fbgemm.{function}", **sizes)
    return {
        f"{ROWWISE}, {name}": peer(rule="EXACT_ROWWISE_ADAGRAD", lifted=lifted)
        for name, lifted in (("as shipped", False), ("penalty lifted", True))
    }


def _elementwise(function: str, **sizes: Any) -> dict[str, Contender]:
    peer = _peer(f"in_fbgemm.{function}", rule="EXACT_ADAGRAD", **sizes)
    return {"FBGEMM AdaGrad": peer}


def _torch(function: str, rule: str, **sizes: Any) -> dict[str, Contender]:
    return {f"torch.optim.{rule}": _peer(f"in_torch.{function}", rule=rule, **sizes)}


def _against_peers(function: str, title: str, **sizes: Any) -> Iterator[Case]:
    # PyTorch's Adam corrects by the global step, so only its first step is ours, and
    # FBGEMM's element-wise AdaGrad adds to its accumulator first, unlike Paddle's.
    for rule, others, checked_steps in [
        ("rowwise_adagrad_v2", _rowwise(function, **sizes), 3),
        ("elementwise_adagrad", _elementwise(function, **sizes), 0),
        ("sparse_adam", _torch(function, "SparseAdam", **sizes), 1),
    ]:
        ours = _both_paths(rule, _model(function, rule, **sizes))
        yield Case(f"{rule}, {title}", ours | others, checked_steps)


def peers() -> Iterator[Case]:
    for distribution in ("zipf", "uniform"):
        sizes = {"rows": MILLION, "distribution": distribution}
        yield from _against_peers("table", f"{distribution} ids", **sizes)
        contenders = _both_paths("ftrl", _table("ftrl", **sizes))
        contenders["TensorFlow FTRL"] = _peer("in_tensorflow.ftrl", **sizes)
        yield Case(f"ftrl, {distribution} ids", contenders, 3)
    sizes = {"rows": MILLION, "tables": 26, "batch": 26 * 1024}
    yield next(_against_peers("table", "26 tables", **sizes))


def bags() -> Iterator[Case]:
    for sizes in (
        {"tables": 8, "rows": 200_000, "width": 64, "batch": 1024, "length": 20},
        {"tables": 1, "rows": MILLION, "width": 128, "batch": 2048, "length": 40},
    ):
        shape = "{tables} x {rows:,} x {width}, {batch:,} bags of {length}"
        rowwise, *others = _against_peers("bags", shape.format(**sizes), **sizes)
        indexing = _model("bags", "rowwise_adagrad_v2", by_indexing=True, **sizes)
        rowwise.contenders["rowwise_adagrad_v2, table[ids].sum(1)"] = indexing
        rowwise.contenders["row_rule"] = _model("bags", "row_rule", **sizes)
        yield from (rowwise, *others)


def dlrm() -> Iterator[Case]:
    sizes = {"tables": 26, "rows": 200_000, "width": 64, "batch": 1024, "length": 40}
    ours = _both_paths("rowwise_adagrad_v2", _ours("dlrm", **sizes))
    yield Case("A whole DLRM step", ours | _rowwise("dlrm", **sizes), 1)
    yield Case(
        "The towers of the DLRM", {"JAX": _ours("dlrm", has_tables=False, **sizes)}
    )
    ours = _both_paths("padded bags", _ours("dlrm_tables", **sizes))
    ours["by offsets"] = _ours("dlrm_tables", by_offsets=True, **sizes)
    yield Case("The tables of the DLRM", ours | _rowwise("dlrm_tables", **sizes), 3)


def adamw() -> Iterator[Case]:
    for title, sizes in {
        "Zipf ids": {},
        "uniform ids": {"distribution": "uniform"},
        "width 64": {"width": 64},
    }.items():
        rules = "sparse_adam", "adamw", "adam"
        yield Case(title, {rule: _table(rule, **sizes) for rule in rules})
    sizes = {"tables": 8, "rows": 200_000, "width": 64, "batch": 1024, "length": 20}
    yield Case(
        "bags of 20", {x: _model("bags", x, **sizes) for x in ("sparse_adam", "adamw")}
    )
    yield Case("Click model", {x: _click(x, MILLION) for x in ("sparse_adam", "adamw")})


def chains() -> Iterator[Case]:
    rules = "rowwise_adagrad_v2", "chain of three", "chain of three in one sparse"
    yield Case("Clip, rule and renorm", {rule: _table(rule) for rule in rules})


def loop() -> Iterator[Case]:
    extras = "nothing", "weight_decay", "global_norm", "freeze_rows", "apply_if_finite"
    extras += "microbatches=4", "average_weights"
    contenders = {x: _ours("loop", extra=x, rows=MILLION) for x in extras}
    yield Case("rowwise_adagrad_v2, with", contenders)


def compiling() -> Iterator[Case]:
    rules = "optax.adam", "sparse_adam", "rowwise_adagrad_v2"
    contenders = {rule: _model("compiling", rule, tables=60) for rule in rules}
    yield Case("Compiling a step of 60 tables", contenders, rounds=3)


def click() -> Iterator[Case]:
    for rows in (1000, 8000, 65_000, 4 * MILLION):
        rules = "rowwise_adagrad", "optax.adagrad"
        yield Case(f"Click model, {rows:,} rows", {r: _click(r, rows) for r in rules})


def growth() -> Iterator[Case]:
    for rule in ("rowwise_adagrad", "ctr_optimizer", "lazy_dpsgd"):
        model = "feature_model" if rule == "ctr_optimizer" else "click_model"
        sizes = {f"{n:,} rows": _click(rule, n, model) for n in (100_000, 4 * MILLION)}
        yield Case(f"Click model, {rule}", sizes)


def ctr() -> Iterator[Case]:
    rules = "rowwise_adagrad", "ctr_optimizer"
    pair = {rule: _click(rule, MILLION, "feature_model") for rule in rules}
    yield Case("Click model on a FeatureTable", pair)


def privacy() -> Iterator[Case]:
    mlp = "in_jax.private_mlp"
    yield Case(
        "Private MLP",
        {
            "dpsgd": _ours("private_mlp", library="jaxopt_pd"),
            "Opacus, ghost clipping": _peer("in_torch.private_mlp"),
            "optax.contrib.dpsgd": _peer(mlp, library="optax"),
            "jax_privacy": _peer(mlp, library="jax_privacy"),
        },
    )
    private = "lazy_dpsgd", "lazy_dpsgd, secret_key", "dpsgd", "dpsgd, secret_key"
    ours = {rule: _click(rule, MILLION) for rule in ("sparse_sgd", *private)}
    opacus = _peer("in_torch.private_click_model", rows=MILLION)
    yield Case("Private click model", ours | {"Opacus, ghost clipping": opacus})


def renorm() -> Iterator[Case]:
    for p in (2, 1, 2.5):
        for backward in (False, True):
            settings = {"p": p, "backward": backward}
            contenders = {
                "renorm": _ours("renorm", **settings),
                "torch.renorm": _peer("in_torch.renorm", **settings),
                "plain jnp": _peer("in_jax.renorm", plain=True, **settings),
            }
            passes = "forward and backward" if backward else "forward"
            yield Case(f"renorm, p = {p}, {passes}", contenders, 1)


def rows() -> Iterator[Case]:
    for count in (1000, 10_000, 100_000, MILLION, 10 * MILLION, 40 * MILLION):
        contenders = _both_paths(
            "rowwise_adagrad_v2", _table("rowwise_adagrad_v2", count)
        )
        contenders |= _rowwise("table", rows=count)
        if count <= 10 * MILLION:
            contenders["optax.adagrad"] = _table("optax.adagrad", count)
        yield Case(f"{count:,} rows", contenders)


def shapes() -> Iterator[Case]:
    variants: dict[str, dict[str, Any]] = {
        "width 16, 8,192 ids": {},
        "width 1": {"width": 1},
        "width 128": {"width": 128},
        "1,024 ids": {"batch": 1024},
        "26,624 ids": {"batch": 26 * 1024},
        "81,920 ids": {"batch": 81_920},
        "26 tables, 26,624 ids in all": {"tables": 26, "batch": 26 * 1024},
        "bfloat16": {"dtype": "bfloat16"},
    }
    ours = {name: _table("rowwise_adagrad_v2", **v) for name, v in variants.items()}
    ours |= _both_paths("bfloat16", ours["bfloat16"])
    yield Case("rowwise_adagrad_v2, other shapes", ours)


def hashing() -> Iterator[Case]:
    kinds = {"a list of strings": True, "an int64 array": False}
    ours = {name: _ours("hashing", strings=s) for name, s in kinds.items()}
    yield Case("hash_ids, a million values", ours)


def vocabulary() -> Iterator[Case]:
    def ours(rows: int = MILLION, **settings: Any) -> Contender:
        return Contender("raw_ids.vocabulary", {"rows": rows, **settings})

    def peer(function: str, **settings: Any) -> Contender:
        return _peer(f"raw_ids.{function}", rows=MILLION, **settings)

    pair = {"rowwise_adagrad_v2": _table("rowwise_adagrad_v2"), "assign": ours()}
    yield Case("assign beside a step", pair)
    sizes = {f"{rows:,} rows": ours(rows) for rows in (200_000, 10 * MILLION)}
    yield Case("assign by size", sizes)
    contenders = {
        "assign": ours(),
        "assign, min_count=2": ours(min_count=2),
        "find": ours(only_find=True),
        "Python dict": peer("python_dict"),
        "pandas get_indexer, which only finds": peer("pandas_index"),
        "TensorFlow DenseHashTable": peer("tensorflow_table"),
        "TorchRec, admitting at every step": peer("torchrec_collisions", interval=1),
        "TorchRec, between admissions": peer("torchrec_collisions", interval=100),
    }
    yield Case("assign and its peers", contenders, 3)


def train_state() -> Iterator[Case]:
    for rule in ("rowwise_adagrad_v2", "adamw", "ctr_optimizer"):
        settings = {"rows": MILLION, "rule": rule}
        ways = {"by hand": settings | {"by_hand": True}, "TrainState": settings}
        yield Case(
            f"A step, {rule}",
            {k: Contender("train_state.step", x) for k, x in ways.items()},
        )
    for method in ("take_changes", "evict", "shrink"):
        ours = Contender(
            "train_state.between_steps", {"rows": 10 * MILLION, "method": method}
        )
        yield Case(f"{method}, ten million rows", {method: ours}, rounds=3)


def loading() -> Iterator[Case]:
    kinds = {"plain": {}, "gzip": {"suffix": ".gz"}, "Adam": {"rule": "sparse_adam"}}
    ours = {
        name: Contender("raw_ids.load_table", {"rows": MILLION, **settings})
        for name, settings in kinds.items()
    }
    ours["save_table"] = Contender("raw_ids.save_table", {"rows": MILLION})
    yield Case("load_table, a million rows of width 8", ours, rounds=3)


def _beside_optax_and_torch(function: str, title: str, **sizes: Any) -> Iterator[Case]:
    for ours, stock, theirs, checked_steps in [
        ("sparse_sgd", "optax.sgd", "SGD", 1),
        ("elementwise_adagrad", "optax.adagrad", "Adagrad", 0),
        ("sparse_adam", "optax.adam", "SparseAdam", 0),
    ]:
        contenders = {rule: _model(function, rule, **sizes) for rule in (ours, stock)}
        contenders |= _torch(function, theirs, **sizes)
        yield Case(f"{ours}, {title}", contenders, checked_steps, rounds=7)


def gpu() -> Iterator[Case]:
    """The peers that run on a card."""
    single = {"rows": 2 * MILLION, "width": 64, "batch": 26 * 1024}
    yield from _beside_optax_and_torch("table", "26,624 ids", **single)
    pooled = {"tables": 1, "rows": MILLION, "width": 128, "batch": 2048, "length": 40}
    yield from _beside_optax_and_torch("bags", "2,048 bags of 40", **pooled)


def tiny_gpu() -> Iterator[Case]:
    sizes = {"rows": 999, "width": 4, "batch": 8}
    *_, single = _beside_optax_and_torch("table", "8 ids", **sizes)
    pooled, *_ = _beside_optax_and_torch("bags", "8 bags", tables=1, length=3, **sizes)
    yield from (single, pooled)


def tiny() -> Iterator[Case]:
    """Each of our own functions once, so that they cannot rot."""
    sizes = {"tables": 2, "rows": 999, "width": 4, "batch": 8, "length": 3}
    contenders = {
        "table": _table("ftrl", 999, tables=2, batch=64),
        "click": _click("lazy_dpsgd", 999),
        "ctr": _click("ctr_optimizer", 999, "feature_model"),
        "mlp": _ours("private_mlp", library="jaxopt_pd"),
        "renorm": _ours("renorm", p=2, backward=True, rows=8),
        "hashing": _ours("hashing", strings=True, count=9),
        "vocabulary": Contender("raw_ids.vocabulary", {"rows": 50_000}),
        "train_state": Contender("train_state.step", {"rows": 50_000, "rule": "adamw"}),
        "saving": Contender("raw_ids.save_table", {"rows": 2000}),
        "loading": Contender("raw_ids.load_table", {"rows": 2000}),
        "bags": _model("bags", "rowwise_adagrad_v2", **sizes),
        "dlrm": _ours("dlrm", **sizes),
        "offsets": _ours("dlrm_tables", by_offsets=True, **sizes),
        "chain": _table("chain of three in one sparse", 999, batch=64),
        "loop": _ours("loop", extra="global_norm", rows=999, batch=64),
        "compile": _model("compiling", "sparse_sgd", tables=1),
    }
    yield Case("Tiny", contenders)


SUITES = {
    "peers": peers,
    "bags": bags,
    "dlrm": dlrm,
    "adamw": adamw,
    "chains": chains,
    "loop": loop,
    "click": click,
    "growth": growth,
    "ctr": ctr,
    "privacy": privacy,
    "renorm": renorm,
    "rows": rows,
    "shapes": shapes,
    "hashing": hashing,
    "vocabulary": vocabulary,
    "train_state": train_state,
    "loading": loading,
    "compile": compiling,
}
ON_REQUEST = {"gpu": gpu, "tiny": tiny, "tiny-gpu": tiny_gpu}
