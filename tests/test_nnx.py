import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxopt_pd as jpd
from jaxopt_pd import nnx as sparse_nnx
from tests.conformance.test_wrappers import LARGE, MANY, RULE, SMALL
from tests.helpers import apply, assert_close, assert_identical, is_rows, temp_bytes

BATCHES = np.random.default_rng(0).integers(0, 30, (3, 8))


class Model(nnx.Module):
    def __init__(self, rngs, rows=500):
        self.embed = nnx.Embed(rows, 4, rngs=rngs)
        self.frozen = nnx.Variable(jnp.ones((rows, 4)))
        self.norm, self.dropout = (
            nnx.BatchNorm(4, rngs=rngs),
            nnx.Dropout(0.5, rngs=rngs),
        )
        self.head = nnx.Linear(4, 2, rngs=rngs)

    def __call__(self, ids):
        return self.head(self.dropout(self.norm(self.embed(ids) + self.frozen[ids])))


def loss(model, ids, rngs, *, metric, teacher, mode):
    assert mode == "train"
    outputs = model(ids)
    model.seen = nnx.Intermediate(outputs.sum())
    metric.update(values=outputs)
    noise = jax.random.normal(rngs(), outputs.shape)
    return ((outputs + noise - teacher(outputs)) ** 2).sum(), outputs


@pytest.mark.parametrize("wrap", [nnx.jit, lambda f: f], ids=["jit", "eager"])
def test_every_argument_changes_as_under_flaxs_own(wrap):
    def run(module, wrap):
        model, rngs, metric = Model(nnx.Rngs(0)), nnx.Rngs(1), nnx.metrics.Average()
        optimizer = nnx.Optimizer(model, jpd.rowwise_adagrad(), wrt=nnx.Param)
        objects = model, optimizer, rngs, metric, nnx.Linear(2, 2, rngs=nnx.Rngs(2))

        @wrap
        def step(model, optimizer, rngs, metric, teacher, ids):
            def flaxs(model, ids, rngs, metric, teacher):
                return loss(
                    model, ids, rngs, metric=metric, teacher=teacher, mode="train"
                )

            if module is nnx:
                both = nnx.value_and_grad(flaxs, has_aux=True)
                value, grads = both(model, ids, rngs, metric, teacher)
            else:
                both = module.value_and_grad(loss, has_aux=True)
                value, grads = both(
                    model, ids, rngs, metric=metric, teacher=teacher, mode="train"
                )
                assert is_rows(grads["embed"]["embedding"].get_value())
            optimizer.update(model, grads)
            return value

        values = [step(*objects, ids) for ids in BATCHES]
        assert model.dropout.rngs.count[...] == 3
        return values, model.seen, nnx.state(objects, nnx.Not(nnx.RngKey))

    assert_close(run(sparse_nnx, wrap), run(nnx, nnx.jit), 1e-4)


@pytest.mark.optimized
def test_no_table_is_copied():
    def make():
        model = Model(nnx.Rngs(0), 10**6)
        return model, nnx.Optimizer(model, jpd.sparse_adam(), wrt=nnx.Param)

    graph, state = nnx.split(nnx.eval_shape(make))

    def step(state, ids):
        model, optimizer = nnx.merge(graph, state)
        optimizer.update(model, sparse_nnx.grad(lambda m: jnp.sin(m(ids)).sum())(model))
        return nnx.state((model, optimizer))

    assert temp_bytes(step, state, BATCHES[0], donate=0) < 10**5


def test_tables_and_bad_arguments():
    model = nnx.Embed(500, 4, rngs=nnx.Rngs(0))
    doubled = lambda m: ((2 * m.embedding[...])[BATCHES[0]].sum(), "aux")
    grads, aux = sparse_nnx.grad(doubled, True, tables=True)(model)
    assert (grads["embedding"].get_value().values == 2).all()
    assert aux == "aux"
    with pytest.raises(TypeError, match="There is no argnums"):
        sparse_nnx.grad(doubled, 0)
    with pytest.raises(TypeError, match="must return a pair"):
        sparse_nnx.grad(lambda m: doubled(m)[0], True)(model)


class Clicks(nnx.Module):
    def __init__(self):
        self.table = nnx.Param(jpd.FeatureTable.zeros(40, 4))
        self.tower = nnx.Param(jnp.ones(4))


def click_loss(table, tower, ids):
    return jnp.sin(table.weight[ids] + table.embedding[ids] @ tower + 1).sum()


def test_the_show_click_table_under_an_nnx_optimizer():
    ctr = jpd.ctr_optimizer(jax.random.key(0), threshold=1.5, initial_range=0.0)
    groups = jpd.partition(
        {0: ctr, 1: optax.adam(0.1)},
        lambda params: jax.tree.map_with_path(
            lambda path, _: int(path[0].key == "tower"), params
        ),
    )
    tx, model = optax.chain(groups, jpd.average_weights(0.5)), Clicks()
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    params = nnx.to_pure_dict(nnx.state(model))
    state = tx.init(params)

    @nnx.jit
    def step(model, optimizer, ids):
        loss = lambda m: click_loss(m.table.get_value(), m.tower[...], ids)
        seen = jpd.Impressions(ids, jnp.ones(8))
        optimizer.update(model, sparse_nnx.grad(loss)(model), impressions=seen)

    @jax.jit
    def plain_step(params, state, ids):
        grads = jpd.grad(lambda p: click_loss(**p, ids=ids))(params)
        seen = jpd.Impressions(ids, np.ones(8))
        return apply(tx, grads, state, params, impressions=seen)

    def both(act):
        new = act(nnx.state(model, nnx.Param), optimizer.opt_state)
        nnx.update(model, new[0])
        optimizer.opt_state = new[1]
        return act(params, state)

    shows = {"table": np.arange(40.0), "tower": None}
    for ids, act in zip(
        BATCHES,
        (
            lambda p, s: jpd.shrink(tx, p, s, delete_threshold=1.5),
            lambda p, s: (p, jpd.with_feature_stats(s, show=shows)),
            lambda p, s: jpd.reset_rows(
                tx, p, s, BATCHES[2, :2], {"table": 0, "tower": None}
            ),
        ),
        strict=True,
    ):
        step(model, optimizer, ids)
        params, state = plain_step(params, state, ids)
        stats = jpd.feature_stats(optimizer.opt_state)["table"]
        assert_identical(stats.show, jpd.feature_stats(state)["table"].show)
        params, state = both(act)
        ours = nnx.state(model, nnx.Param)
        assert_close(ours, params)
        assert_close(
            jpd.averaged(ours, optimizer.opt_state), jpd.averaged(params, state)
        )


def test_a_step_on_bags_stays_small():
    def make():
        model = nnx.Embed(*LARGE.shape, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, RULE, wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, bags):
        grads = sparse_nnx.grad(lambda model: jnp.sin(model(bags).sum(1)).sum())(model)
        optimizer.update(model, grads)

    compiled = step.lower(*nnx.eval_shape(make), MANY).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < SMALL
