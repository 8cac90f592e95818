"""A private run's budget, and the optimizers, batches and ids that keep to it."""

import dataclasses
import functools
from collections.abc import Collection, Hashable, Iterator
from typing import Any

import chex
import jax
import numpy as np
import optax
from jax.typing import ArrayLike

from jaxopt_pd import _checks
from jaxopt_pd._ids.vocabulary import Vocabulary
from jaxopt_pd.privacy import (
    _accounting,
    _data,
    _dpsgd,
    _keys,
    _lazy,
    _sampling,
    _selection,
)
from jaxopt_pd.privacy._budget import Budget
from jaxopt_pd.privacy._calibration import Settings
from jaxopt_pd.privacy._mechanism import Mechanism


@dataclasses.dataclass(frozen=True)
class Plan:
    """The settings of a private run, as `plan` returns them. One plan is one run.

    Settings whose noise would not give their epsilon are refused.
    """

    num_examples: int
    expected_batch_size: float
    steps: int
    epsilon: float
    delta: float
    noise_multiplier: float
    accountant: _accounting.Accountant = "pld"
    selection: float = 0.0

    def __post_init__(self) -> None:
        self._settings.check_noise(self.noise_multiplier)

    @property
    def sampling_rate(self) -> float:
        """The chance of each example to be in a batch."""
        return self.expected_batch_size / self.num_examples

    @property
    def selection_multiplier(self) -> float:
        """The noise multiplier of `select_ids`. Without a selection it is infinite."""
        return self._settings.selection_multiplier

    @property
    def _settings(self) -> Settings:
        return Settings(*(getattr(self, x.name) for x in dataclasses.fields(Settings)))

    @property
    def _budget(self) -> Budget:
        return Budget(self._settings.name, self.steps, self.noise_multiplier)

    @functools.cached_property
    def _selections(self) -> set[bytes]:
        return set()

    @functools.cached_property
    def _runs(self) -> set[bytes]:
        return set()

    def _mechanism(
        self,
        l2_norm_clip: ArrayLike,
        key: chex.PRNGKey | None,
        axis_name: Hashable | None,
        public: Collection[str],
    ) -> Mechanism:
        settings = l2_norm_clip, self.noise_multiplier, key, self.expected_batch_size
        return Mechanism(*settings, axis_name, public, self._budget)

    def privatize(
        self,
        l2_norm_clip: ArrayLike,
        key: chex.PRNGKey | None = None,
        *,
        axis_name: Hashable | None = None,
        public: Collection[str] = (),
    ) -> optax.GradientTransformationExtraArgs:
        """`jaxopt_pd.privatize`, with this plan's noise, batch size and end.

        It takes what `per_example_grad`, `per_user_grad` or `privacy.clipped_sum` give
        for the plan's batch of that step, and refuses all else. Under `jit` a wrong
        batch halts the run: it gives zeros from then on, and `spent` raises. It also
        gives zeros after `steps` updates. Another plan's state is refused.

        Args:
            l2_norm_clip: As for `jaxopt_pd.privatize`.
            key: By default each `init` draws a fresh secret, which all hosts share, so
                call it on all of them. Or one from `secret_key` or `insecure_key`. An
                `init` under `jit` holds no secret: it serves as a target for restoring,
                and no run starts from it.
            axis_name: As for `jaxopt_pd.privatize`.
            public: As for `jaxopt_pd.privatize`.
        """
        mechanism = self._mechanism(l2_norm_clip, key, axis_name, public)
        return _dpsgd.build_privatize(mechanism)

    def dpsgd(
        self,
        learning_rate: optax.ScalarOrSchedule,
        l2_norm_clip: ArrayLike,
        key: chex.PRNGKey | None = None,
        *,
        momentum: float | None = None,
        axis_name: Hashable | None = None,
        public: Collection[str] = (),
    ) -> optax.GradientTransformationExtraArgs:
        """`jaxopt_pd.dpsgd`, bound to this plan as `privatize` is."""
        mechanism = self._mechanism(l2_norm_clip, key, axis_name, public)
        return _dpsgd.build_dpsgd(mechanism, learning_rate, momentum)

    def lazy_dpsgd(
        self,
        learning_rate: optax.ScalarOrSchedule,
        l2_norm_clip: ArrayLike,
        key: chex.PRNGKey | None = None,
        *,
        axis_name: Hashable | None = None,
        public: Collection[str] = (),
        dense: optax.GradientTransformation | None = None,
    ) -> optax.GradientTransformationExtraArgs:
        """`jaxopt_pd.lazy_dpsgd`, bound to this plan as `privatize` is."""
        mechanism = self._mechanism(l2_norm_clip, key, axis_name, public)
        return _lazy.build_lazy_dpsgd(mechanism, learning_rate, dense)

    def spent(self, state: optax.OptState) -> float:
        """The epsilon used so far, at the plan's delta. Call it outside `jit`.

        It includes the selection, if the plan has one. It raises if the run has halted
        at a wrong batch.

        Args:
            state: That of one of this plan's optimizers, or of a chain that holds one.
        """
        progress = self._budget.progress(state)
        return self._settings.spend(progress.least_multiplier, progress.count)

    def _batches(
        self,
        key: object,
        start: int,
        multiple_of: int,
        data: object,
        users: _sampling.Users | None = None,
        most: int = 1,
    ) -> Iterator[tuple[Any, Any]]:
        units, budget = self.num_examples, self._budget
        sampler = _sampling.Sampler(
            budget.name, units, self.expected_batch_size, multiple_of
        )
        data = _data.checked(data, units if users is None else len(users.examples))
        key, steps = budget.resume(key, start)
        _keys.note_batches(key, self._runs)
        batches = sampler.batches(np.asarray(_sampling.key_of(key)), steps, users, most)
        return ((_data.rows(data, index), mask) for index, mask in batches)

    def batches(
        self,
        key: chex.PRNGKey | optax.OptState,
        *,
        start: int = 0,
        multiple_of: int = 8,
        data: object = None,
    ) -> Iterator[tuple[Any, Any]]:
        """Poisson batches: each example is in each batch independently.

        A batch is never cut short. It is padded to one of at most four lengths, so that
        a jitted step compiles at most four times.

        Guarantee:
            The accounting relies on the batches being secret. The plan's optimizers see
            to it that each is used once, at its own step.

        Args:
            key: The state of this plan's optimizer, which gives both the key and the
                step to go on from. Or the key that the optimizer was given.
            start: With a key, the steps already taken, to resume a run.
            multiple_of: Lengths are multiples of this, to split over devices or pieces.
            data: A tree of arrays, each with `num_examples` rows, which is checked. JAX
                would read the last row of shorter ones many times in a batch. A data
                frame becomes a matrix, or a dict if its columns differ in dtype.

        Returns:
            An iterator of `(index, mask)`, or with `data`, of its rows at the index and
            the mask. `index` holds positions, as for `iloc`, and is 0 where `mask` is
            False. Give `mask` to `per_example_grad`. It reads as a boolean array, and
            is a pytree that also tells which batch this is.

        Notes:
            The mask stays the plan's through slices, `reshape`, `np.stack`, `mask &
            keep`, `device_put` and `jax.tree.map`. After `asarray` it is plain
            booleans, which the plan refuses. Each entry of `keep` must depend on its
            own example alone, and not on its place in the batch.
        """
        return self._batches(key, start, multiple_of, data)

    def user_batches(
        self,
        key: chex.PRNGKey | optax.OptState,
        users: object,
        *,
        max_examples: int,
        start: int = 0,
        multiple_of: int = 8,
        data: object = None,
    ) -> Iterator[tuple[Any, Any]]:
        """Poisson batches of users, for a plan whose `num_examples` counts users.

        Guarantee:
            With `per_user_grad`, the plan's is for adding or removing a user with all
            their examples.

        Args:
            key: As for `batches`.
            users: The user of each example: strings or integers, as `hash_ids` takes.
            max_examples: A user who has more gives a fresh sample of so many. Choose it
                without looking at the data.
            start: As for `batches`.
            multiple_of: As for `batches`, for the number of users.
            data: As for `batches`, with a row for each entry of `users`, in order.

        Returns:
            As `batches` does, with an index and a mask of shape `(users,
            max_examples)`.

        References:
            Charles et al., Fine-Tuning Large Language Models with User-Level
            Differential Privacy, 2024.
        """
        most = _checks.integer("max_examples", max_examples, 1)
        groups = _sampling.Users.of(users, self.num_examples)
        _data.check_aligned(users, data)
        return self._batches(key, start, multiple_of, data, groups, most)

    def select_ids(
        self,
        key: jax.Array | None = None,
        packed: ArrayLike | None = None,
        *,
        min_count: float = 0,
        max_ids: int | None = None,
    ) -> tuple[Vocabulary, jax.Array]:
        """Chooses, privately, the ids that are frequent enough to get a row.

        A *unit* is an example or, in a run by user, a user. This counts the units that
        hold each id, and adds noise of deviation `selection_multiplier *
        sqrt(max_ids)`. An id is kept if its noisy count passes `min_count`, and a
        threshold that the ids of one unit alone are unlikely to pass.

        Guarantee:
            The plan covers one call and refuses a second, so pack all fields together.
            The result may be published. Use `find` on the data, since
            `Vocabulary.assign` is not private.

        Args:
            key: By default a fresh secret, which all hosts share. Or one from
                `secret_key` or `insecure_key`, which may be the optimizer's.
            packed: From `pack_ids`, with a row of ids for each unit.
            min_count: Raises the threshold, to keep fewer ids.
            max_ids: Only the first so many distinct ids of a row count. By default it
                is the length of a row, which must then not depend on the data: give
                `pack_ids` a `length`.

        Returns:
            `(vocabulary, noisy_counts)`, with a row for each id that is kept, in the
            order of their packed values, and a last row that belongs to no id. There is
            a count for each row: whole, float32, and 0 for the last.

        Notes:
            A unit adds 1 to at most `max_ids` counts, so for ids that others hold too,
            the noisy histogram is a Gaussian mechanism, which the accountant composes
            with the run. An id that one unit alone holds has a count of 1. The
            threshold is so high that any of those passes with a chance of at most a
            fifth of delta, which the plan sets aside. A plan that is made again after a
            restart knows nothing of an earlier choice, so save the vocabulary.

        References:
            Ghazi et al., Sparsity-Preserving Differentially Private Training of Large
            Embedding Models, 2023.
        """
        if packed is None:
            raise TypeError("packed must be given, got None. Call select_ids(packed=).")
        return _selection.select_ids(
            self._settings, self._selections, key, packed, min_count, max_ids
        )


def plan(
    *,
    num_examples: int,
    expected_batch_size: float,
    steps: int,
    epsilon: float,
    delta: float,
    accountant: _accounting.Accountant = "pld",
    selection: float = 0.0,
) -> Plan:
    """Finds the least noise with which a run stays within `(epsilon, delta)`.

    Guarantee:
        A run of one of the plan's optimizers on its batches, together with its choice
        of ids, is (epsilon, delta)-private for adding or removing one example, or one
        user. `num_examples` is taken to be public, and checkpoints hold the key, so are
        secret.

    Args:
        num_examples: The size of the training set, or its number of users, below
            `2**31`.
        expected_batch_size: The mean number of those in a batch.
        steps: The number of updates in the whole run. An epoch takes `num_examples /
            expected_batch_size` of them.
        epsilon: Never exceeded. Since the noise multiplier is at least 0.25, a very
            large epsilon is not used up.
        delta: Above 0, and below `1 / num_examples`; better, far below.
        accountant: `"pld"` is tighter; `"rdp"` is faster.
        selection: For `select_ids`: sets aside a histogram that alone would spend this
            share of epsilon, and a fifth of delta. Composed with the run it costs less.

    Returns:
        A `Plan`, with the arguments and `noise_multiplier`.
    """
    asked = num_examples, expected_batch_size, steps, epsilon, delta
    noise = Settings(*asked, accountant, selection).least_noise()
    return Plan(*asked, noise, accountant, selection)
