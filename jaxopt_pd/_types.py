"""Type aliases that several parts of the package share."""

from collections.abc import Sequence
from typing import Any

from jax.typing import ArrayLike

TreeDef = Any  # JAX exports PyTreeDef as a variable, which type checkers refuse.
Integers = ArrayLike | Sequence["Integers"]
Numbers = ArrayLike | Sequence["Numbers"]
