"""Holding a run to its plan, by the state that counts its steps."""

from typing import Any, NamedTuple, NoReturn

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_pd import _checks
from jaxopt_pd._optim import layout
from jaxopt_pd.privacy import _keys, _sampling
from jaxopt_pd.privacy._counter import Counter

# In place of the least multiplier, once a run has met a batch that was not its own.
_HALTED = -1.0
_WRONG_BATCH = (
    "Take batches from plan.batches(state), with the latest state, and use each once"
    " and in order. Clip each example once: put sampled negatives and several tasks"
    " inside its loss, keep a user's examples together for per_user_grad, and pass"
    " axis_name= if the batch is split over devices. Take the gradients at the latest"
    " params, and do no arithmetic on them or their sum."
)


class PlannedState(NamedTuple):
    """`plan` has one entry: the least multiplier so far, under the plan's name.

    A name is part of the tree, so another plan is refused even under `jit`.
    """

    key: jax.Array
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    plan: dict[str, jax.Array]

    __repr__ = _keys.hiding_the_key


class Progress(NamedTuple):
    key: np.ndarray
    count: int  # pyright: ignore[reportIncompatibleMethodOverride]
    least_multiplier: float


class Budget(Counter):
    """Takes a step only on the plan's batch for it, and none after the last."""

    steps: int

    def __init__(self, name: str, steps: int, noise_multiplier: float) -> None:
        self.name, self.noise_multiplier = name, noise_multiplier
        self.steps = steps  # pyright: ignore[reportIncompatibleVariableOverride]

    def check_key(self, key: Any) -> None:
        if key is not None:
            _keys.check_for_a_plan(key)

    def init(self, key: chex.PRNGKey | None) -> PlannedState:
        key = _keys.for_a_run(key)
        _keys.note_a_run(key)
        plan = {self.name: jnp.array(self.noise_multiplier, jnp.float32)}
        return PlannedState(key, jnp.zeros((), jnp.int32), plan)

    def object_to(self, message: str) -> NoReturn:
        raise ValueError(message)

    def check(self, state: Any, tag: jax.Array | None) -> None:
        self._check_name(state)
        if tag is None:
            raise ValueError(
                "grads must come unchanged from per_example_grad, per_user_grad or"
                " privacy.clipped_sum, with the mask that plan.batches gave, got"
                " plain arrays, no mask, or other booleans. Pass the mask as it is,"
                " or after reshape, a slice, mask & x or jax.tree.map, and never"
                " through asarray."
            )

    def _check_name(self, state: Any) -> None:
        names = list(state.plan) if isinstance(state, PlannedState) else ["no plan"]
        if names != [self.name]:
            raise ValueError(
                f"state must be that of this plan ({self.name}), got that of"
                f" {names[0]}. A run keeps the plan that it started with; account for"
                " several with privacy.epsilon."
            )

    def advance(
        self, state: PlannedState, tag: jax.Array | None = None
    ) -> tuple[jax.Array, PlannedState]:
        count, least = jnp.asarray(state.count), state.plan[self.name]
        own = _sampling.tags(_sampling.key_of(state.key), self.name, count)
        is_over = count >= self.steps
        # A halt is for good. Which later batches fit might tell of their examples.
        halts = (least == _HALTED) | (~is_over & (tag != own))
        if not _checks.is_traced(halts):
            self._check_goes_on(state.key, int(count), float(least))
            if halts:
                raise ValueError(
                    f"grads are not those of the plan's batch for step {count}."
                    f" {_WRONG_BATCH}"
                )
            self._warn_if_over(int(count) + 1)
        least = jnp.where(halts, _HALTED, jnp.minimum(least, self.noise_multiplier))
        count = jnp.where(halts, count, jnp.asarray(optax.safe_increment(count)))
        return ~halts & ~is_over, PlannedState(state.key, count, {self.name: least})

    def _check_goes_on(
        self, key: jax.Array | np.ndarray, count: int, least: float
    ) -> None:
        _keys.check_not_blank(key)
        if least == _HALTED:
            raise ValueError(
                f"The run halted at step {count}, where grads were not those of the"
                f" plan's batch, and has used no data since. {_WRONG_BATCH} Then start"
                " again, or from an earlier checkpoint."
            )

    def _warn_if_over(self, count: int) -> None:
        if count > self.steps:
            _checks.warn(
                f"The plan ended after {self.steps} steps, and the run is at step"
                f" {count}. Later updates are zero, and use no data."
            )

    def progress(self, state: optax.OptState) -> Progress:
        """Read on the host, from any state that holds one of this plan's."""
        found = [x for x in layout.named_tuples(state) if isinstance(x, PlannedState)]
        if len(found) != 1:
            raise ValueError(
                "state must be, or contain once, that of this plan's privatize, dpsgd"
                f" or lazy_dpsgd, got a {type(state).__name__} with {len(found)} of"
                " them. Pass the state that the plan's optimizer returned."
            )
        self._check_name(found[0])
        key, count, least = map(_of_one_replica, jax.tree.leaves(found[0]), (1, 0, 0))
        self._check_goes_on(key, int(count), float(least))
        self._warn_if_over(int(count))
        # A plan that is made again may find a slightly different multiplier.
        is_own = least >= np.float32(self.noise_multiplier)
        least = self.noise_multiplier if is_own else float(least)
        return Progress(key, min(int(count), self.steps), least)

    def resume(self, given: Any, start: object) -> tuple[np.ndarray, range]:
        """The key and the steps that are left, from a state or a key and a start."""
        if given is None or jax.tree_util.all_leaves([given]):
            _keys.check_for_a_plan(given)
            _keys.check_not_blank(key := np.asarray(given))
        else:
            key, count, _ = self.progress(given)
            if start not in (0, count):
                raise ValueError(
                    "start must be left out when you pass a state, which is at step"
                    f" {count}, got {start}. Call plan.batches(state)."
                )
            start = count
        start = _checks.integer("start", start, 0, self.steps)
        if start == self.steps:
            _checks.warn(
                f"The plan's {start} steps are done, so no batch is left. A plan has no"
                " epochs: give it the steps of the whole run, and loop over its batches"
                " once."
            )
        return key, range(start, self.steps)


def _of_one_replica(x: jax.Array | np.ndarray, rank: int) -> np.ndarray:
    """Under `pmap`, a state leads with the devices."""
    array = np.asarray(x)
    replicas = array.reshape(-1, *array.shape[array.ndim - rank :])
    if (replicas != replicas[:1]).any():
        raise ValueError(
            f"state must be that of one run, got {len(replicas)} that differ. Pass one"
            " replica, as in jax.tree.map(lambda x: x[0], state)."
        )
    return replicas[0]
