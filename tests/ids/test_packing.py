import hypothesis
import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies as st

import jaxopt_pd as jpd
from tests.ids.formats import mix, text_word

ONES = 2**64 - 1
INTEGERS = st.lists(st.integers(0, ONES) | st.just(0x6D697373696E6721), max_size=9)


def pairs(words):
    return [[word % 2**32, word >> 32] for word in words]


@hypothesis.given(INTEGERS)
def test_an_integer_is_itself_however_it_is_held(values):
    unsigned = np.array(values, np.uint64)
    for held in (values, unsigned, unsigned.view(np.int64), list(map(str, values))):
        assert jpd.pack_ids(held).tolist() == pairs(values)


@hypothesis.given(INTEGERS, st.text(min_size=1))
def test_a_field_is_mixed_in_as_documented_and_can_be_undone(values, field):
    packed = jpd.pack_ids(values, field=field)
    salt = text_word(f"field {field}".encode())
    assert packed.tolist() == pairs(x if x == ONES else mix(x) ^ salt for x in values)
    assert jpd.unpack_ids(packed, field=field).tolist() == values


def test_the_value_that_would_be_mixed_into_padding_takes_the_word_of_minus_one():
    spare = mix(ONES) ^ text_word(b"field user")
    (value,) = jpd.unpack_ids(np.uint32(pairs([spare])), field="user").tolist()
    assert mix(value) ^ text_word(b"field user") == ONES
    assert jpd.pack_ids([value], field="user").tolist() == pairs([spare])


@pytest.mark.parametrize("field", ["", "user"])
def test_missing_values_and_minus_one_are_padding(field):
    for values in ([None, -1, 0], pd.array([pd.NA, -1, 0], "Int64"), [np.nan, -1.0, 0]):
        packed = jpd.pack_ids(values, field=field)
        assert (packed == 2**32 - 1).all(-1).tolist() == [True, True, False]


def test_text_and_shapes():
    assert jpd.pack_ids([["JFK"]]).tolist() == [pairs([text_word(b"JFK")])]
    assert jpd.pack_ids(5).shape == (2,)
    assert jpd.unpack_ids(jax.numpy.asarray(jpd.pack_ids(5))) == 5
    assert jpd.pack_ids(np.zeros((0, 3), int), field="a").shape == (0, 3, 2)
