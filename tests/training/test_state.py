import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import jaxopt_pd as jpd
from tests.conformance.test_devices import mesh_of
from tests.helpers import REFERENCE, assert_close, assert_identical, temp_bytes
from tests.training import runs
from tests.training.runs import ADAMW, CTR, NORMAL, batch, by_id, create, train

CHAIN = optax.apply_if_finite(
    optax.chain(jpd.sparse(optax.adagrad(0.1)), jpd.average_weights(0.9)), 3
)
each_optimizer = pytest.mark.parametrize(
    "tx", [ADAMW, CTR, CHAIN], ids=["adamw", "ctr", "chain"]
)


@each_optimizer
def test_a_small_vocabulary_that_grows_trains_as_a_large_one(tx):
    small, large = create(tx, 17), create(tx, 64)
    # Ids that came and went give the others other rows.
    _, large = large.assign({"item": jpd.pack_ids(range(1, 6))})
    small, large = train(small, [0]), train(large, [0]).evict(max_idle=9)
    small, large = (
        train(x, range(1, 4)).evict(max_idle=2) for x in (small.grow("item", 64), large)
    )
    assert not np.array_equal(*(x.vocabularies["item"].ids for x in (small, large)))
    small, large = (train(x, range(4, 8)) for x in (small, large))
    assert_identical(by_id(small), by_id(large))
    assert by_id(small)[1][1].any()


def test_first_rows_depend_on_the_key_the_leaf_and_the_id():
    def first(key):
        params = dict.fromkeys("ab", np.zeros((2001, 4), "f4"))
        keyed = jpd.Keyed("item", NORMAL)
        state = jpd.TrainState.create(
            params, ADAMW, keyed=keyed, key=jax.random.key(key)
        )
        ids = np.concatenate([np.arange(1000), np.arange(1, 1001) << 32])
        params = state.assign({"item": jpd.pack_ids(ids)})[1].params
        return [np.asarray(x)[:2000] for x in params.values()]

    rows = np.concatenate([*first(0), *first(1)])
    assert len(np.unique(rows, axis=0)) == 8000
    assert_close((rows.mean(), rows.std()), (0, 0.1), atol=0.002)


def test_an_initializer_may_split_and_fold_its_key():
    def init(key, shape, dtype):
        keys = key, jax.random.fold_in(key, 0), *jax.random.split(key)
        return jnp.stack([jax.random.uniform(x, shape[:1], dtype) for x in keys], 1)

    params, keyed = jnp.zeros((4001, 4)), jpd.Keyed("item", init)
    state = jpd.TrainState.create(params, ADAMW, keyed=keyed)
    rows = np.asarray(state.assign({"item": jpd.pack_ids(range(4000))})[1].params)[:-1]
    assert_close(np.cov(rows.T), np.eye(4) / 12, atol=0.005)


@pytest.mark.optimized
@each_optimizer
@pytest.mark.parametrize("prefetches", [False, True])
def test_temporary_memory_does_not_grow_with_the_table(tx, prefetches):
    def ahead(state, rows, packed, y):
        grads = jpd.grad(runs.loss)(state.params, rows, y)
        state = state.apply_gradients(grads, impressions=jpd.Impressions(rows, y))
        return state.assign({"item": packed})

    state, given = jax.eval_shape(lambda: create(tx, 10**6)), batch(0)
    given = (np.zeros((8, 2), "i4"), *given) if prefetches else given
    step = ahead if prefetches else runs.plain_step
    assert temp_bytes(step, state, *given, donate=0) < 200_000


@pytest.mark.optimized
def test_eviction_needs_the_memory_of_no_second_table():
    params = jax.eval_shape(lambda: jpd.FeatureTable.zeros(10**5, 64))
    keyed = jpd.Keyed("item", NORMAL)
    state = jax.eval_shape(lambda x: jpd.TrainState.create(x, CTR, keyed=keyed), params)
    assert temp_bytes(lambda x: x.shrink(), state, donate=0) < params.embedding.size * 2
    state = create()
    assert state.evict(keep=1).params is state.params


def test_a_table_that_assign_has_written_is_read_by_the_kernel():
    def text(step, *given):
        return jax.jit(step).lower(*given).as_text().count("jaxopt_pd_read")

    grad = jpd.grad(lambda params, rows: (params.embedding[rows] ** 2).sum())

    def assigned(state, packed):
        rows, state = state.assign({"item": packed})
        return grad(state.params, rows["item"]).embedding

    state, (packed, _) = create(num_rows=10**5), batch(0)
    alone = text(
        lambda *given: grad(*given).embedding, state.params, packed[..., 0].astype("i4")
    )
    assert text(assigned, state, packed) == alone


@pytest.mark.slow
def test_under_scan_pmap_and_shard_map():
    expected = by_id(train(create(CTR), range(3)))
    batches = [np.stack(x) for x in zip(*map(batch, range(3)), strict=True)]
    scanned, _ = jax.lax.scan(
        lambda x, b: (runs.plain_step(x, *b), None), create(CTR), batches
    )
    assert_close(by_id(scanned), expected)

    step = functools.partial(runs.plain_step, axis_name="d")
    mapped = jax.pmap(step, "d", backend="cpu")
    state = jax.tree.map(lambda x: np.stack([x] * 4), create(CTR))
    for n in range(3):
        state = mapped(state, *(x.reshape(4, 2, *x.shape[1:]) for x in batch(n)))
    assert_close(by_id(jax.tree.map(lambda x: np.asarray(x)[3], state)), expected)
    with pytest.raises(ValueError, match="one replica"):
        state.evict(keep=1)

    with jax.set_mesh(mesh_of(AxisType.Auto)):
        specs = P(), P("d"), P("d")
        mapped, state = (
            jax.jit(jax.shard_map(step, in_specs=specs, out_specs=P())),
            create(CTR),
        )
        for n in range(3):
            state = mapped(state, *batch(n))
    assert_close(by_id(state), expected)


def test_shrink_spares_the_ids_of_a_batch_that_awaits_its_step():
    state = train(create(CTR), [0])
    rows, state = state.assign({"item": jpd.pack_ids([7, 9])})
    state = state.shrink(delete_threshold=np.inf)
    assert by_id(state)[0].tolist() == [7, 9]
    assert_identical(state.find({"item": jpd.pack_ids([7, 9])}), rows)


def test_a_sampled_row_that_is_evicted_trains_no_other_id():
    state = train(create(num_rows=64), [0, 1])
    _, state = state.assign({"item": jpd.pack_ids([7])})
    drawn = state.vocabularies["item"].sample(jax.random.key(0), 200)
    rows, _ = state.evict(max_idle=0).assign({"item": jpd.pack_ids([8, 9])})
    assert rows["item"].min() >= 0
    assert not np.isin(rows["item"], drawn).any()


def test_a_loaded_table_joins_a_larger_model():
    folder = REFERENCE / "table_ctr_adagrad/event22_save0"
    table, loaded, vocab = jpd.paddle.load_table(folder, CTR, dim=8, num_rows=40)
    params = {"table": table, "tower": jnp.ones(3)}
    tx = jpd.partition({"table": CTR, "tower": optax.adam(0.1)}, {x: x for x in params})
    options = {"vocabularies": {"item": vocab}, "opt_state": loaded, "min_count": 2}
    state = jpd.TrainState.create(params, tx, keyed={"table": KEYED}, **options)
    assert_identical(jpd.feature_stats(state.opt_state), jpd.feature_stats(loaded))
    rows, _ = state.assign({"item": jpd.pack_ids([43, 1, 2, 2])})
    assert (rows["item"] >= 0).tolist() == [True, False, True, True]


def test_a_stock_flax_model_with_a_dense_optimizer():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, rows):
            return nn.Dense(1)(
                nn.Embed(8, 2, param_dtype=jnp.bfloat16, name="item")(rows)
            ).sum()

    params = Model().init(jax.random.key(0), np.arange(2))
    keyed = {"params": {"item": jpd.Keyed("item", nn.linear.default_embed_init)}}
    state = jpd.TrainState.create(
        params, optax.sgd(1.0), keyed=keyed, min_count={"item": 2}
    )
    rows, state = state.assign({"item": jpd.pack_ids([5, 5, 6, 6, 7])})
    _, state = state.take_changes()
    rows = rows["item"][2:]
    state = state.apply_gradients(jax.grad(Model().apply)(state.params, rows))
    unknown = state.params["params"]["item"]["embedding"][-1]
    delta, state = state.grow("item", 12).take_changes()
    table = state.params["params"]["item"]["embedding"]
    assert rows.tolist() == [1, 1, -1]
    assert delta["item"].to_pylist() == [
        {"id": 6, "removed": False, "params/item/embedding": table[1].tolist()}
    ]
    assert_identical(table[-1], unknown)


def test_an_equinox_model():
    model = eqx.nn.Sequential(
        [eqx.nn.Embedding(8, 2, key=jax.random.key(0)), eqx.nn.Lambda(jnp.sum)]
    )
    params, rest = eqx.partition(model, eqx.is_array)
    keyed = {"layers": [jpd.Keyed("item", jax.nn.initializers.ones)]}
    state = jpd.TrainState.create(params, jpd.sparse_sgd(0.5), keyed=keyed)
    rows, state = state.assign({"item": jpd.pack_ids([5])})
    loss = lambda params: jax.vmap(eqx.combine(params, rest))(rows["item"]).sum()
    delta, _ = state.apply_gradients(jpd.grad(loss)(state.params)).take_changes()
    assert delta["item"]["layers/0/weight"].to_pylist() == [[0.5, 0.5]]


def test_a_private_run_finds_chosen_ids_and_assigns_none(tmp_path):
    plan = jpd.privacy.plan(
        num_examples=100, expected_batch_size=10, steps=2, epsilon=5, delta=1e-3
    )
    _, chosen = jpd.Vocabulary.empty(64).assign(batch(0)[0])
    table = jpd.privacy.defer(jpd.FeatureTable.zeros(64, 3), True)
    options = {"keyed": jpd.Keyed("item", NORMAL), "vocabularies": {"item": chosen}}
    state = jpd.TrainState.create(table, plan.lazy_dpsgd(0.1, 1.0), **options)

    @jax.jit
    def step(state, packed, y, mask):
        rows = state.find({"item": packed})["item"]
        return state.apply_gradients(
            jpd.per_example_grad(runs.loss)(state.params, rows, y, mask=mask)
        )

    with pytest.raises(ValueError, match=r"private optimizer.*vocabularies="):
        state.assign({"item": batch(0)[0]})
    with pytest.raises(ValueError, match="evict is refused"):
        state.evict(max_idle=2)
    for data, mask in plan.batches(state.opt_state, data=batch(0, 100)):
        state = step(state, *data, mask)
    state.save(tmp_path)
    assert plan.spent(state.restore(tmp_path).opt_state) == pytest.approx(5, 0.02)
    with pytest.raises(ValueError, match="noise is still deferred"):
        state.take_changes()


def test_a_full_vocabulary_says_so():
    rows, state = create(num_rows=3).assign({"item": jpd.pack_ids([1, 2, 3, 4, 4])})
    assert rows["item"].tolist() == [0, 1, -1, -1, -1]
    assert state.refused == {"item": 3}
    assert "3 refused" in repr(state)


PARAMS = {"a": np.zeros((4, 2)), "b": np.zeros(5), "c": np.zeros(())}
KEYED = jpd.Keyed("item", NORMAL)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keyed": {"x": KEYED}}, "an entry for 'x', which is not among"),
        ({"keyed": {"a": "item"}}, r"keyed\['a'\] must be Keyed"),
        ({"keyed": {"a": KEYED, "b": KEYED}}, "the same number of rows"),
        ({"keyed": {"c": KEYED}}, "the same number of rows"),
        ({"min_count": {"itme": 2}}, r"min_count must .*\['item'\], got \['itme'\]"),
        ({"vocabularies": {"item": jpd.Vocabulary.empty(5)}}, "Vocabulary of 4 rows"),
        ({"opt_state": jpd.sparse_adam().init(PARAMS)}, "another optimizer"),
    ],
)
def test_bad_arguments_of_create(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jpd.TrainState.create(PARAMS, ADAMW, **{"keyed": {"a": KEYED}} | options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.assign(jpd.pack_ids([1])), "packed must be a dict.*got ndarray"),
        (lambda x: x.find({"user": 1}), r"got \['user'\]"),
        (lambda x: x.evict(), "needs max_idle or keep"),
        (lambda x: x.evict(keep=-1), "keep must be at least 0, got -1"),
        (lambda x: x.grow("item", 5), "at least the present 64, got 5"),
        (lambda x: x.shrink(), "that of ctr_optimizer"),
        (jax.jit(lambda x: x.take_changes()), "Call it outside jit"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(create())


def test_an_initializer_that_was_not_made_is_refused():
    with pytest.raises(TypeError, match=r"normal\(0.01\), got 'item' and <function"):
        jpd.Keyed("item", jax.nn.initializers.normal)
