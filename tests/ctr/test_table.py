import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_pd as jpd
from tests.helpers import apply, assert_close, assert_identical, first_step, jit_apply

KEY = jax.random.key(0)
ROWS, DIM = 500, 8
EAGER = jpd.ctr_optimizer(KEY, threshold=0.0, initial_range=1.0)


def grads_of(ids):
    ids = np.asarray(ids)
    ones = np.ones((*ids.shape, DIM), np.float32)
    return jpd.FeatureTable(
        jpd.SparseRows(ids, ones[..., 0], ROWS), jpd.SparseRows(ids, ones, ROWS)
    )


def show(tx, ids, carry=None, clicks=1.0, **options):
    blank = jpd.FeatureTable.zeros(ROWS, DIM)
    table, state = carry or (blank, tx.init(blank))
    if np.ndim(ids) == 1 and len(ids) < 4:  # With padding, steps share one program.
        ids = [*ids] + [-1] * (4 - len(ids))
    seen = jpd.Impressions(ids, clicks, **options)
    return jit_apply(tx, grads_of(ids), state, table, impressions=seen)


@pytest.mark.parametrize(
    ("tx", "low"),
    [
        (EAGER, -1),
        (jpd.paddle.heter_ps(KEY, mf_create_thresholds=0, mf_initial_range=1), 0),
    ],
)
def test_new_vectors_are_uniform_and_independent(tx, low):
    vectors = np.asarray(show(tx, np.arange(ROWS))[0].embedding)
    unit = (vectors - low) / (1 - low)
    assert 0 < unit.min() and unit.max() <= 1
    assert_close(np.sort(unit, None), np.linspace(0, 1, unit.size), 0, atol=0.03)
    with_next_row = np.hstack([unit[1:], unit[:-1]])
    assert_close(np.corrcoef(with_next_row.T), np.eye(2 * DIM), 0, atol=0.18)


def test_a_vector_depends_on_the_key_the_table_and_the_id_alone():
    together = show(EAGER, [3, 9, 3, 7])[0].embedding
    assert_identical(show(EAGER, [7, 9], show(EAGER, [3]))[0].embedding, together)
    other = jpd.ctr_optimizer(jax.random.PRNGKey(1), threshold=0.0, initial_range=1.0)
    assert (show(other, [3])[0].embedding[3] != together[3]).all()


def test_a_tree_of_tables_beside_a_tower():
    groups = {"user": EAGER, "item": EAGER, "tower": optax.sgd(1.0, momentum=0.5)}
    tx = optax.partition(groups, {"a": "user", "b": "user", "c": "item", "w": "tower"})
    params = {name: jpd.FeatureTable.zeros(ROWS, DIM) for name in "abc"}
    params["w"] = jnp.zeros(ROWS)
    grads = {name: grads_of([4]) for name in "abc"} | {"w": jnp.ones(ROWS)}
    seen = {name: jpd.Impressions([4], 1, shows=n) for n, name in enumerate("abc", 1)}
    params, state = jit_apply(tx, grads, tx.init(params), params, impressions=seen)
    assert len({float(x) for name in "abc" for x in params[name].embedding[4]}) == 24
    stats = jpd.feature_stats(state)
    assert [stats[name].show[4] for name in "abc"] == [1, 2, 3]
    assert stats["w"] is None

    shrunk, after = jpd.shrink(tx, params, state, decay=1.0, delete_threshold=1.15)
    assert [bool(shrunk[name].embedding.any()) for name in "abc"] == [0, 0, 1]
    assert_identical(shrunk["w"], params["w"])
    assert_identical(after.inner_states["tower"], state.inner_states["tower"])


@pytest.mark.parametrize(
    "weight",
    [
        jpd.ftrl(0.1, initial_accumulator=0.5, warm_start=True),
        jpd.sparse(optax.adagrad(0.1)),
    ],
)
def test_an_evicted_row_is_as_if_never_seen(weight):
    rules = {"weight": weight, "embedding": jpd.sparse_adam()}
    tx = jpd.ctr_optimizer(KEY, **rules, threshold=1.0)
    first = show(tx, [5], slots=3)
    evicted = jpd.shrink(tx, *show(tx, [5], first), delete_threshold=9.0)
    blank = jpd.FeatureTable.zeros(ROWS, DIM)

    def visible(table, state):
        rules = jax.tree.leaves((state.weight, state.embedding))
        return table, jpd.feature_stats(state), [x for x in rules if x.ndim]

    assert_identical(visible(*evicted), visible(blank, tx.init(blank)))
    again = show(tx, [5], evicted, slots=3)
    assert_identical(visible(*again)[1:], visible(*first)[1:])
    assert (again[0].embedding[5] != first[0].embedding[5]).all()


def test_rows_that_are_not_shown_age():
    carry, alive = show(EAGER, [1, 2], clicks=9, shows=9), []
    for _ in range(4):
        carry = jpd.shrink(EAGER, *carry, max_unseen=2)
        alive.append(jpd.feature_stats(carry[1]).has_embedding[1:3].tolist())
        carry = show(EAGER, [1], carry)
    assert alive == [[True, True]] * 2 + [[True, False]] * 2


def test_counts_grow_past_2_to_the_24():
    carry = show(EAGER, [1], clicks=2**24, shows=2**24)
    for _ in range(6):
        carry = show(EAGER, [1], carry)
    stats = jpd.feature_stats(carry[1])
    assert int(stats.show[1]) == int(stats.click[1]) == 2**24 + 6


def test_slots_clicks_and_padding():
    ids = [[0, 1], [1, -1], [ROWS, 2]]
    carry = show(EAGER, ids, clicks=[1, 0, 1], slots=[7, 4])
    stats = jpd.feature_stats(show(EAGER, [0], carry, clicks=0)[1])
    assert [x[:3].tolist() for x in stats[:3]] == [[2, 2, 1], [1, 1, 1], [7, 7, 4]]
    assert stats.show.sum() == 5
    assert jpd.feature_stats(show(EAGER, [1], carry, slots=2)[1]).slot[1] == 2


def test_pretrained_vectors_count_as_earned():
    table = jpd.FeatureTable(jnp.zeros(ROWS), jnp.zeros((ROWS, DIM)).at[1].set(1.0))
    tx = jpd.ctr_optimizer(KEY)
    table, _ = show(tx, [1, 2], (table, tx.init(table)))
    assert_close(table.embedding[1:3, 0], np.array([0.95, 0]))


def test_bad_calls():
    table = jpd.FeatureTable.zeros(ROWS, DIM)
    state = EAGER.init(table)
    with pytest.raises(ValueError, match="impressions="):
        apply(EAGER, grads_of([1]), state, table)
    with pytest.raises(ValueError, match=r"clicks must have.*\(2, 3\)"):
        jpd.Impressions(np.zeros((2, 3), int), [1, 0, 1])
    with pytest.raises(ValueError, match="shows"):
        jpd.Impressions([1], 0, shows=-1)
    with pytest.raises(ValueError, match=r"optax\.partition"):
        EAGER.init({"table": table, "bias": jnp.zeros(())})
    with pytest.raises(TypeError, match="key must be"):
        jpd.ctr_optimizer(0)
    with pytest.raises(ValueError, match="decay"):
        jpd.shrink(EAGER, table, state, decay=2.0)
    with pytest.raises(ValueError, match="ctr_optimizer"):
        jpd.feature_stats(jpd.sparse_sgd().init(table))


def test_a_bad_count_counts_nothing():
    tx = jpd.ctr_optimizer(KEY, threshold=2.0, scale_by_show=True)
    step = jax.jit(lambda clicks, shows: show(tx, [3], clicks=clicks, shows=shows))
    for bad in (np.nan, np.inf, -5.0):
        for spoiled, clean in (((bad, 1.0), (0.0, 1.0)), ((1.0, bad), (1.0, 0.0))):
            assert_identical(step(*spoiled), step(*clean))
            carry = show(tx, [3, 3], step(*spoiled))
            assert jpd.feature_stats(carry[1]).has_embedding[3]


@pytest.mark.parametrize("part", ["weight", "embedding", "counts"])
def test_shrink_resets_a_row_that_is_not_finite(part):
    table, state = show(EAGER, [1, 2], clicks=9, shows=9)
    if part == "counts":  # as in a checkpoint from before bad counts were dropped
        counts = state.ledgers.counts.at[1, 1].set(np.nan)
        state = state._replace(ledgers=state.ledgers._replace(counts=counts))
    else:
        rule = getattr(state, part)
        spoiled = rule._replace(g2sum=rule.g2sum.at[1].set(np.nan))
        state = state._replace(**{part: spoiled})
    table, state = jpd.shrink(EAGER, table, state)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((table, state)))
    assert jpd.feature_stats(state).has_embedding[1:3].tolist() == [False, True]
    assert_close(show(EAGER, [1], (table, state))[0].weight[1], -0.05)


def test_state_of_other_tables_is_refused():
    tx = jpd.ctr_optimizer(KEY, weight=jpd.sparse_sgd(), embedding=jpd.sparse_sgd())
    table = jpd.FeatureTable.zeros(ROWS, DIM)
    state = tx.init(jpd.FeatureTable.zeros(10, DIM))
    with pytest.raises(ValueError, match=r"\(10, 4\).*\(500, 4\)"):
        show(tx, [1], (table, state))
    with pytest.raises(ValueError, match=r"\(10, 4\).*\(500, 4\)"):
        jpd.shrink(tx, table, state)
    with pytest.raises(ValueError, match=r"\.c\..*\.b\."):
        seen = jpd.Impressions([1], 1)
        state = tx.init({"c": table})
        apply(tx, {"b": grads_of([1])}, state, {"b": table}, impressions=seen)


def test_state_that_starts_at_infinity_is_not_broken():
    least = optax.GradientTransformation(
        lambda w: jnp.full_like(w, jnp.inf), lambda g, state, _: (-g, state)
    )
    tx = jpd.ctr_optimizer(KEY, weight=jpd.sparse(least))
    assert jpd.shrink(tx, *show(tx, [1]))[0].weight[1] == -1


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_row_whose_gradient_is_not_finite_stays_as_it_is(bad):
    table, state = show(EAGER, [1, 2], clicks=9, shows=9)
    grads = jpd.FeatureTable(*(x * bad for x in grads_of([1, -1, -1, -1])))
    seen = jpd.Impressions([1, -1, -1, -1], 1.0)
    new, after = jit_apply(EAGER, grads, state, table, impressions=seen)
    assert_identical(new, table)
    assert_identical([x.g2sum for x in after[-2:]], [x.g2sum for x in state[-2:]])


@pytest.mark.parametrize("rule", [jpd.sparse_sgd(1.0), jpd.sparse(optax.adam(1.0))])
def test_scale_by_show_is_refused_where_no_rule_would_use_it(rule):
    tx = jpd.ctr_optimizer(KEY, weight=rule, embedding=rule, scale_by_show=True)
    with pytest.raises(ValueError, match=r"scale_by_show=True.*use_divisor=True"):
        tx.init(jpd.FeatureTable.zeros(ROWS, DIM))


def test_sgd_that_takes_the_divisor_is_scaled_by_show():
    rule = jpd.sparse_sgd(1.0, use_divisor=True)
    tx = jpd.ctr_optimizer(KEY, weight=rule, embedding=rule, scale_by_show=True)
    assert show(tx, [1], shows=4)[0].weight[1] == -0.25


def test_more_clicks_than_shows_are_refused_or_count_nothing():
    with pytest.raises(
        ValueError, match="clicks must be at most the shows, got 3 for 2"
    ):
        jpd.Impressions([4, 5], clicks=[1, 3], shows=2)
    seen = jax.jit(lambda clicks: jpd.Impressions([4, 5], clicks))(jnp.array([1, 3]))
    assert seen.clicks.tolist() == [1, 0]
    state = EAGER.init(jpd.FeatureTable.zeros(2, DIM))
    with pytest.raises(ValueError, match="click must be at most the shows"):
        jpd.with_feature_stats(state, show=[1, 1], click=[0, 2])


@pytest.mark.parametrize("grad", [jax.grad, jpd.grad])
@pytest.mark.parametrize(("read", "shows"), [(lambda t, i: t[i], 2), (jpd.lookup, 0)])
def test_the_last_row_earns_a_vector_if_the_model_reads_it_for_unknown_ids(
    grad, read, shows
):
    tx, rows = (
        jpd.ctr_optimizer(jax.random.key(0), threshold=2.0),
        jnp.array([-1, 0, -1]),
    )
    table = jpd.FeatureTable.zeros(4, 2)

    @jax.jit
    def step(table, rows):
        grads = grad(lambda t: sum(read(x, rows).sum() for x in t))(table)
        return first_step(tx, grads, table, impressions=jpd.Impressions(rows, 1))

    table, state = step(table, rows)
    assert jpd.feature_stats(state).show.tolist() == [1, 0, 0, shows]
    assert table.embedding[-1].any() == bool(shows)
