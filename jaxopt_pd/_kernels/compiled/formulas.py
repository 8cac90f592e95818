"""How the inputs and outputs of a formula for one row meet the arrays of a call."""

import enum
from typing import NamedTuple

import jax.core
import numpy as np
from jax.extend import core

# In entries: how early a row is asked for. A loop reads so far past its lists.
AHEAD = 24


class Role(enum.Enum):
    ID = "the number of the row"
    SUM = "the sum of its terms"
    BY_ROW = "that row of an array"
    BY_PLACE = "the row of an array at which the id is first listed"
    SHARED = "all of an array"


class Port(NamedTuple):
    role: Role
    index: int = -1  # pyright: ignore[reportIncompatibleMethodOverride]


class Terms(NamedTuple):
    """The operand whose rows are summed, in float32 and after their `casts`."""

    index: int  # pyright: ignore[reportIncompatibleMethodOverride]
    like: jax.core.ShapedArray  # one row
    casts: tuple[np.dtype, ...]
    are_weighted: bool
    are_far: bool  # whether they are unlikely to be in the cache


class Loop(NamedTuple):
    """Ports name operands for the inputs, and results for the outputs.

    Unless it `is_listed`, the loop runs over a range of rows.
    """

    formula: core.ClosedJaxpr
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    terms: Terms | None
    is_listed: bool
