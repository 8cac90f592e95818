"""Calls outside `jit` whose lengths vary share their programs."""

import logging

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_pd as jpd

ROWS = 3001  # No other test has compiled for this.


def test_a_new_length_compiles_nothing(caplog):
    tx, table = jpd.sparse_adam(), jnp.ones((ROWS, 2))
    state, empty = tx.init(table), jpd.Vocabulary.empty(ROWS)

    def run(count, holder):
        every, packed = np.arange(count), holder(jpd.pack_ids(np.arange(count)))
        rows, vocab = empty.assign(packed)
        assert rows.tolist() == vocab.find(packed).tolist() == every.tolist()
        assert vocab.remove(holder(every[1:])).size == min(count, 1)
        values = np.column_stack([every, -every])
        for chosen in (every, np.arange(ROWS) < count):
            new, _ = jpd.reset_rows(tx, table, state, holder(chosen), holder(values))
            assert np.array_equal(new, np.vstack([values, np.ones((ROWS - count, 2))]))

    def compilations(counts):
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            for count in counts:
                run(count, np.asarray)
                run(count, jax.device_put)
        return [x for x in caplog.messages if x.startswith("Compiling")]

    assert compilations([5, 2000])
    assert compilations([0, 1, 2, 77, 1000, 1500, 1777]) == []
