"""A private run's budget, and the optimizers, batches and ids that keep to it."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Collection, Hashable, Iterator
from typing import Any

import chex
import jax
import numpy as np
import optax
from jax.typing import ArrayLike

from jaxopt_pd import _checks, _random
from jaxopt_pd._ids import packing
from jaxopt_pd._ids.vocabulary import Vocabulary
from jaxopt_pd.privacy import _accounting, _dpsgd, _lazy, _sampling, _selection
from jaxopt_pd.privacy._budget import Budget, Served
from jaxopt_pd.privacy._mechanism import Mechanism
from jaxopt_pd.privacy._rdp import Phase

# With a selection, this share of delta is the chance that an id of one unit is kept.
_THRESHOLD_SHARE = 0.2


@dataclasses.dataclass(frozen=True)
class Plan:
    """The settings of a private run, as `plan` returns them. One plan is one run."""

    num_examples: int
    expected_batch_size: float
    steps: int
    epsilon: float
    delta: float
    noise_multiplier: float
    accountant: _accounting.Accountant = "pld"
    selection: float = 0.0
    _calibrated: tuple[object, ...] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        if self._calibrated not in (None, dataclasses.astuple(self)[:-1]):
            _checks.warn(
                "This plan was changed after its noise was found, so it may spend more"
                " than its epsilon. Call privacy.plan with the new settings."
            )

    @property
    def sampling_rate(self) -> float:
        """The chance of each example to be in a batch."""
        return self.expected_batch_size / self.num_examples

    @functools.cached_property
    def selection_multiplier(self) -> float:
        """The noise multiplier of `select_ids`. Without a selection it is infinite."""
        if not self.selection:
            return math.inf
        return _accounting.calibrate(
            self.selection * self.epsilon,
            lambda noise: _accounting.spend([Phase(noise, 1, 1)], self.delta, "pld"),
        )

    def _spend(self, noise_multiplier: float, steps: int) -> float:
        phases, delta = [Phase(noise_multiplier, self.sampling_rate, steps)], self.delta
        if self.selection:
            phases.append(Phase(self.selection_multiplier, 1, 1))
            delta *= 1 - _THRESHOLD_SHARE
        return _accounting.spend(phases, delta, self.accountant)

    @functools.cached_property
    def _budget(self) -> Budget:
        names = "num_examples expected_batch_size steps epsilon delta selection".split()
        name = ",".join(f"{name}={getattr(self, name):.12g}" for name in names)
        return Budget(name, self.steps, self.noise_multiplier, Served())

    def _mechanism(
        self,
        l2_norm_clip: ArrayLike,
        key: chex.PRNGKey,
        axis_name: Hashable | None,
        public: Collection[str],
    ) -> Mechanism:
        settings = l2_norm_clip, self.noise_multiplier, key, self.expected_batch_size
        return _dpsgd.mechanism_of(*settings, axis_name, public, self._budget)

    def privatize(
        self,
        l2_norm_clip: ArrayLike,
        key: chex.PRNGKey,
        *,
        axis_name: Hashable | None = None,
        public: Collection[str] = (),
    ) -> optax.GradientTransformationExtraArgs:
        """`jaxopt_pd.privatize`, with this plan's noise, batch size and end.

        After `steps` updates it gives zeros, also after a restore. Another plan's state
        is refused.
        """
        mechanism = self._mechanism(l2_norm_clip, key, axis_name, public)
        return _dpsgd.build_privatize(mechanism, is_last=False)

    def dpsgd(
        self,
        learning_rate: optax.ScalarOrSchedule,
        l2_norm_clip: ArrayLike,
        key: chex.PRNGKey,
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
        key: chex.PRNGKey,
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

        It includes the selection, if the plan has one.

        Args:
            state: That of one of this plan's optimizers, or of a chain that holds one.
        """
        progress = self._budget.progress(state)
        return self._spend(progress.least_multiplier, progress.count)

    def _sampler(
        self, key: Any, start: object, multiple_of: int
    ) -> tuple[_sampling.Sampler, range]:
        """A sampler for this run, and the steps that are left."""
        if not jax.tree_util.all_leaves([key]):
            progress = self._budget.progress(key)
            if start not in (0, progress.count):
                raise ValueError(
                    f"start must be left out beside a state, which is at step"
                    f" {progress.count}, got {start}."
                )
            key, start = progress.key, progress.count
        sampler = _sampling.Sampler(
            _random.private_key_data(key),
            self.num_examples,
            self.expected_batch_size,
            _checks.integer("multiple_of", multiple_of, 1),
        )
        self._budget.served.lengths.update(sampler.lengths[:-1])
        start = _checks.integer("start", start, 0, self.steps)
        return sampler, range(start, self.steps)

    def batches(
        self,
        key: chex.PRNGKey | optax.OptState,
        *,
        start: int = 0,
        multiple_of: int = 8,
        data: object = None,
    ) -> Iterator[tuple[Any, np.ndarray]]:
        """Poisson batches: each example is in each batch independently.

        A batch is never cut short. It is padded to one of at most four lengths, so that
        a jitted step compiles at most four times.

        Guarantee:
            The accounting relies on the batches being secret, and on none being used
            twice. With a JAX key they come from NumPy's PCG64, which is not
            cryptographic.

        Args:
            key: The state of this plan's optimizer, which gives both the key and the
                step to go on from. Or a key.
            start: With a key, the steps already taken, to resume a run.
            multiple_of: Lengths are multiples of this, to split over devices or pieces.
            data: A tree of arrays, each with `num_examples` rows, which is checked. JAX
                would read the last row of shorter ones many times in a batch.

        Returns:
            An iterator of `(index, mask)`, or with `data`, of its rows at the index and
            the mask. `index` is 0 where `mask` is False. Give `mask` to
            `per_example_grad`.
        """
        sampler, steps = self._sampler(key, start, multiple_of)
        return _sampling.with_data(
            map(sampler.examples, steps), data, self.num_examples
        )

    def user_batches(
        self,
        key: chex.PRNGKey | optax.OptState,
        users: object,
        *,
        max_examples: int,
        start: int = 0,
        multiple_of: int = 8,
        data: object = None,
    ) -> Iterator[tuple[Any, np.ndarray]]:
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
            data: As for `batches`, with a row for each example.

        Returns:
            As `batches` does, with an index and a mask of shape `(users,
            max_examples)`.

        References:
            Charles et al., Fine-Tuning Large Language Models with User-Level
            Differential Privacy, 2024.
        """
        most = _checks.integer("max_examples", max_examples, 1)
        groups = _sampling.Users.of(users)
        if len(groups.counts) != self.num_examples:
            raise ValueError(
                f"users must hold as many users as the plan's num_examples,"
                f" {self.num_examples}, got {len(groups.counts)}. Plan with the number"
                " of users."
            )
        sampler, steps = self._sampler(key, start, multiple_of)
        self._budget.served.examples_a_user.add(most)
        batches = map(functools.partial(sampler.users, groups, most), steps)
        return _sampling.with_data(batches, data, len(groups.examples))

    def select_ids(
        self,
        key: chex.PRNGKey,
        packed: ArrayLike,
        *,
        min_count: float = 0,
        max_ids: int | None = None,
    ) -> tuple[Vocabulary, jax.Array]:
        """Chooses, privately, the ids that are frequent enough to get a row.

        It counts the units that hold each id, and adds noise of deviation
        `selection_multiplier * sqrt(max_ids)`. An id is kept if its noisy count passes
        `min_count`, and a threshold that the ids of one unit alone are unlikely to.

        Guarantee:
            The plan covers one call, so pack all fields together. The result may be
            published. Use `find` on the data, since `Vocabulary.assign` is not private.

        Args:
            key: From `secret_key`. It may be the optimizer's.
            packed: From `pack_ids`, with a line of ids for each unit of privacy: for
                each example or, in a run by user, for each user.
            min_count: Raises the threshold, to keep fewer ids.
            max_ids: Only the first so many distinct ids of a line count. By default it
                is the length of a line, which must then not depend on the data: give
                `pack_ids` a `length`.

        Returns:
            `(vocabulary, noisy_counts)`, with a row for each id that is kept, in the
            order of their packed values. Counts are whole, and float32.

        References:
            Ghazi et al., Sparsity-Preserving Differentially Private Training of Large
            Embedding Models, 2023.
        """
        if not self.selection:
            raise ValueError(
                "select_ids needs a share of the budget, got a plan with selection=0."
                " Give privacy.plan selection=0.2, say."
            )
        key, lines = _random.private_key_data(key), np.asarray(packing.checked(packed))
        if lines.ndim < 2 or len(lines) != self.num_examples or not lines.size:
            raise ValueError(
                "packed must have a line of ids for each of the plan's"
                f" {self.num_examples} units, got shape {lines.shape}. In a run by"
                " user, put all of a user's ids in one line."
            )
        lines = lines.reshape(len(lines), -1, 2)
        _checks.number("min_count", min_count, at_least=0)
        most = _checks.integer(
            "max_ids", lines.shape[1] if max_ids is None else max_ids, 1
        )
        calls = self._budget.served.selections
        calls.add(hash((zlib.crc32(lines.tobytes()), key.tobytes(), most)))
        if len(calls) > 1:
            _checks.warn(
                "This plan has chosen ids before, with another key or from other ids."
                " It covers one choice, so publishing both voids its guarantee. Pack"
                " all fields together."
            )
        # The same draws at two scales would show the true counts.
        key = _random.for_leaf(
            key, _random.Stream.SELECTION, f"{self._budget.name},{most}"
        )
        delta = self.delta * _THRESHOLD_SHARE
        return _selection.select(
            key, lines, most, self.selection_multiplier, delta, min_count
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
        user, on the conditions that `privatize` lists. `num_examples` is taken to be
        public.

    Args:
        num_examples: The size of the training set, or its number of users, below
            `2**31`.
        expected_batch_size: The mean number of those in a batch.
        steps: The number of updates.
        epsilon: Never exceeded. Since the noise multiplier is at least 0.25, a very
            large epsilon is not used up.
        delta: Above 0, and well below `1 / num_examples`.
        accountant: `"pld"` is tighter; `"rdp"` is faster.
        selection: For `select_ids`: sets aside a histogram that alone would spend this
            share of epsilon, and a fifth of delta. Composed with the run it costs less.

    Returns:
        A `Plan`, with the arguments and `noise_multiplier`.
    """
    num_examples = _checks.integer("num_examples", num_examples, 1, 2**31 - 1)
    steps = _checks.integer("steps", steps, 1, 2**31 - 2)
    _checks.number(
        "expected_batch_size", expected_batch_size, above=0, at_most=num_examples
    )
    _checks.number("epsilon", epsilon, above=0)
    _checks.number("delta", delta, above=0, below=1)
    _checks.number("selection", selection, at_least=0, below=1)
    settings = num_examples, expected_batch_size, steps, epsilon, delta
    draft = Plan(*settings, math.inf, accountant, selection)
    noise = _accounting.calibrate(epsilon, lambda noise: draft._spend(noise, steps))
    found = *settings, noise, accountant, selection
    return Plan(*found, found)
