"""What a line of a saved table holds, after its key."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
import optax

from jaxopt_pd import _kernels
from jaxopt_pd._ctr import stats
from jaxopt_pd._optim import layout
from jaxopt_pd._rules.adagrad import AdagradState
from jaxopt_pd._rules.adam import AdamState
from jaxopt_pd._rules.ftrl import FtrlState
from jaxopt_pd._rules.sgd import SgdState
from jaxopt_pd.paddle import _parts

SLOT, UNSEEN, DELTA_SCORE, SHOW, CLICK, WEIGHT = range(6)
# The state of each rule, in the order of the file. Adam's two powers follow.
_FIELDS = {SgdState: (), AdagradState: ("g2sum",), AdamState: ("mu", "nu")}
NUMBERS_AT_ONCE = 2**18
ACCESSORS = (
    "Only tables of CtrCommonAccessor and SparseAccessor can be loaded, and with"
    ' accessor="dymf" those of CtrDymfAccessor.'
)


def is_rule(node: object) -> bool:
    return isinstance(node, (*_FIELDS, FtrlState))


def rule_state(state: optax.OptState, part: str) -> Any:
    tables = [x for x in layout.named_tuples(state) if stats.is_ctr(x)]
    if len(tables) != 1:
        raise ValueError(
            "tx must be a ctr_optimizer, or a chain that holds one, got an optimizer"
            f" whose state is a {type(state).__name__}. Pass ctr_optimizer(key), with"
            " the optimizers of Paddle's table."
        )
    found = list(filter(is_rule, layout.named_tuples(getattr(tables[0], part))))
    if len(found) != 1 or type(found[0]) not in _FIELDS:
        raise ValueError(
            f"The {part} optimizer of tx must be one of the rules that Paddle's table"
            " has (sparse_sgd, an AdaGrad or an Adam of jaxopt_pd), got the states"
            f" {[type(x).__name__ for x in found]}. To change rules, call the other"
            " optimizer's init on the table, and then with_feature_stats."
        )
    return found[0]


def field(state: object, name: str) -> jax.Array:
    """The one table's array, wherever the params hold that table."""
    (array,) = jax.tree.leaves(getattr(state, name))
    return array


@dataclasses.dataclass(frozen=True)
class Rule:
    """Where a rule's state is in a line. `blank` has the shapes of that state."""

    part: str
    blank: Any
    betas: tuple[float, float]
    start: int

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        names = _FIELDS[type(self.blank)]
        return {name: field(self.blank, name).shape[1:] for name in names}

    @property
    def stop(self) -> int:
        powers = 2 if isinstance(self.blank, AdamState) else 0
        return self.start + sum(map(math.prod, self.shapes.values())) + powers

    def read(
        self, block: _parts.Lines, numbers: np.ndarray, is_stored: np.ndarray
    ) -> dict[str, np.ndarray]:
        fields, at = {}, self.start
        for name, shape in self.shapes.items():
            stop = at + math.prod(shape)
            fields[name], at = numbers[:, at:stop].reshape(-1, *shape), stop
            if name != "mu":  # The others sum squares. Paddle lets those become NaN.
                squares = fields[name].reshape(len(numbers), -1)
                require(
                    block,
                    ~(squares < 0),
                    squares,
                    f"the {self.part}'s sums of squares to be 0 or more",
                )
        if isinstance(self.blank, AdamState):
            powers = np.where(is_stored[:, None], numbers[:, at : at + 2], self.betas)
            fields["row_count"] = self._steps(block, powers)
        return fields

    def written(self, rows: np.ndarray) -> list[np.ndarray]:
        """The columns of some rows, if `blank` is the state itself."""
        columns = [_kernels.to_host(field(self.blank, x), rows) for x in self.shapes]
        if isinstance(self.blank, AdamState):
            steps = _kernels.to_host(field(self.blank, "row_count"), rows)
            columns.append(np.power([self.betas], steps[:, None] + 1.0))
        return columns

    def _steps(self, block: _parts.Lines, powers: np.ndarray) -> np.ndarray:
        """After t steps Paddle holds each beta to the power t + 1, or about 0."""
        betas, tiny = (
            np.array(self.betas, np.float32).astype(float),
            np.finfo(np.float32).tiny,
        )
        slowest = np.maximum(powers[:, betas.argmax()], tiny)
        exponents = np.rint(np.log(slowest) / np.log(max(betas.max(), tiny))).clip(
            1, 2**30
        )
        fits = (abs(betas[None] ** exponents[:, None] - powers) < 1e-4).all(axis=1)
        if not fits.all():
            raise block.error(
                fits.argmin(),
                f"expected the {self.part}'s Adam to hold like powers of"
                f" b1={self.betas[0]} and b2={self.betas[1]}, got"
                f" {powers[fits.argmin()].round(6).tolist()}. Give the rule in tx, and"
                " load_table too, the table's b1 and b2.",
            )
        return exponents.astype(np.int32) - 1


def require(
    block: _parts.Lines, fits: np.ndarray, numbers: np.ndarray, expected: str
) -> None:
    """Refuses the first line of which not all `numbers` fit."""
    if not fits.all():
        at = fits.all(axis=1).argmin()
        raise block.error(
            at,
            f"expected {expected}, got {numbers[at].tolist()}. Give the table's dim and"
            f" rules, or copy the file again. {ACCESSORS}",
        )


def from_dymf(
    block: _parts.Lines, parsed: _parts.Block, scalar: Rule, dim: int
) -> _parts.Block:
    """Puts the numbers of `CtrDymfAccessor` in the order of the other accessors."""
    head, slot, width, state, vector = np.split(
        parsed.numbers, [scalar.stop - 1, scalar.stop, scalar.stop + 1, -dim], axis=1
    )
    fits = (width == dim) | (
        ~parsed.is_long[:, None] & (width == np.rint(width)) & (width >= 0)
    )
    require(block, fits, width, f"an mf_dim of {dim} after the slot")
    return parsed._replace(numbers=np.hstack([slot, head, vector, state]))
