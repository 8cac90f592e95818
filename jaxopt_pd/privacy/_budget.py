"""Holding a run to its plan, by the state that counts its steps."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_pd import _checks
from jaxopt_pd._optim import layout
from jaxopt_pd.privacy._clipping import ClippedSum


class PlannedState(NamedTuple):
    """`plan` has one entry: the least multiplier so far, under the plan's name.

    A name is part of the tree, so another plan is refused even under `jit`.
    """

    key: jax.Array
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    plan: dict[str, jax.Array]


@dataclasses.dataclass
class Served:
    """What a plan has given out in this process, by which it knows a misuse of it."""

    lengths: set[int] = dataclasses.field(default_factory=set)  # of its batches
    examples_a_user: set[int] = dataclasses.field(default_factory=set)
    selections: set[int] = dataclasses.field(default_factory=set)

    def check(self, total: ClippedSum) -> None:
        """Warns of gradients that cannot be those of a batch as it was given."""
        origin, units = total.origin, total.tally.units
        if not self.lengths:
            return
        if self.examples_a_user and origin.examples_a_user not in self.examples_a_user:
            _checks.warn(
                "The plan's batches are of users, and grads are not those of"
                " per_user_grad on all of each user's examples. Unless a user is"
                " clipped once, no user is protected. Split a batch along its users"
                " alone."
            )
        elif units not in self.lengths and (
            units > max(self.lengths)
            or any(units and not units % n for n in self.lengths)
        ):
            _checks.warn(
                f"grads are those of {units} units, and the plan's batches have"
                f" {sorted(self.lengths)}. A unit that is clipped twice, as with a line"
                " for each negative or each task, voids the guarantee. Do that work"
                " inside the loss of one example."
            )
        elif not origin.is_masked:
            _checks.warn(
                "grads have had no mask, and the plan's batches are padded: padding"
                " would count as example 0 many times, which voids the guarantee. Give"
                " the batch's mask to per_example_grad, or to update."
            )


class Progress(NamedTuple):
    key: jax.Array
    count: int  # pyright: ignore[reportIncompatibleMethodOverride]
    least_multiplier: float


@dataclasses.dataclass(frozen=True)
class Budget:
    """The `Counter` of a run that ends with its plan."""

    name: str
    steps: int
    noise_multiplier: float
    served: Served

    def init(self, key: jax.Array) -> PlannedState:
        plan = {self.name: jnp.array(self.noise_multiplier, jnp.float32)}
        return PlannedState(key, jnp.zeros((), jnp.int32), plan)

    def _check_name(self, state: Any) -> None:
        names = list(state.plan) if isinstance(state, PlannedState) else ["no plan"]
        if names != [self.name]:
            raise ValueError(
                f"state must be that of this plan ({self.name}), got that of"
                f" {names[0]}. A run keeps the plan that it started with; account for"
                " several with privacy.epsilon."
            )

    def check(self, state: Any, total: ClippedSum) -> None:
        self._check_name(state)
        if not _checks.is_traced(state.count):
            self._warn_if_over(int(state.count) + 1)
        self.served.check(total)

    def _warn_if_over(self, count: int) -> None:
        if count > self.steps:
            _checks.warn(
                f"The plan ended after {self.steps} steps, and the run is at step"
                f" {count}. Later updates are zero, and use no data."
            )

    def goes_on(self, state: PlannedState) -> jax.Array:
        return state.count < self.steps

    def advance(self, state: PlannedState) -> PlannedState:
        plan = jax.tree.map(lambda x: jnp.minimum(x, self.noise_multiplier), state.plan)
        count = jnp.asarray(optax.safe_increment(state.count))
        return PlannedState(state.key, count, plan)

    def progress(self, state: optax.OptState) -> Progress:
        """Read on the host, from any state that holds one of this plan's."""
        found = [x for x in layout.named_tuples(state) if isinstance(x, PlannedState)]
        if len(found) != 1:
            raise ValueError(
                "state must be, or contain once, that of this plan's privatize, dpsgd"
                f" or lazy_dpsgd, got a {type(state).__name__} with {len(found)} of"
                " them."
            )
        self._check_name(found[0])
        key, count, least = map(_of_one_replica, jax.tree.leaves(found[0]), (1, 0, 0))
        self._warn_if_over(int(count))
        # A plan that is made again may find a slightly different multiplier.
        is_own = least >= np.float32(self.noise_multiplier)
        least = self.noise_multiplier if is_own else float(least)
        return Progress(jnp.asarray(key), min(int(count), self.steps), least)


def _of_one_replica(x: jax.Array | np.ndarray, rank: int) -> np.ndarray:
    """Under `pmap`, a state leads with the devices."""
    array = np.asarray(x)
    replicas = array.reshape(-1, *array.shape[array.ndim - rank :])
    if (replicas != replicas[:1]).any():
        raise ValueError(
            f"state must be that of one run, got {len(replicas)} that differ. Pass one."
        )
    return replicas[0]
