"""The state of a private optimizer, and whether it takes a step."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxopt_pd import _checks
from jaxopt_pd.privacy import _keys


class PrivateState(NamedTuple):
    key: jax.Array
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]

    __repr__ = _keys.hiding_the_key


class Counter:
    """Counts the steps of a run that has no plan, and so no end and no promise.

    `Budget` is the counter of a plan. Either's state has a `key` and a `count`.
    """

    # The number of steps, if it is known.
    steps: int | None = None

    def check_key(self, key: Any) -> None:
        _keys.data_of(key)

    def init(self, key: chex.PRNGKey | Any) -> Any:
        return PrivateState(_keys.data_of(key), jnp.zeros((), jnp.int32))

    def object_to(self, message: str) -> None:
        """For a call that voids the guarantee, unless the caller knows better."""
        _checks.warn(message)

    def check(self, state: Any, tag: jax.Array | None) -> None:
        """Refuses what is wrong whatever the values are, and so under `jit` too."""
        if hasattr(state, "plan"):
            raise ValueError(
                "state is that of a plan's optimizer, got an optimizer that would not"
                " stop at the plan's last step. Go on with plan.dpsgd,"
                " plan.lazy_dpsgd or plan.privatize."
            )

    def advance(
        self, state: Any, tag: jax.Array | None = None
    ) -> tuple[jax.Array | None, Any]:
        """Whether the step is taken, or None if every step is, and the next state."""
        # A count that saturated, as optax's do, would repeat its noise; this one wraps.
        return None, PrivateState(state.key, state.count + 1)
