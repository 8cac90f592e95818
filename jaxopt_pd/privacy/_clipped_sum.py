"""The sum of clipped gradients, which adds up over pieces and over devices."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxopt_pd import _checks
from jaxopt_pd._rows import collectives
from jaxopt_pd._rows.guard import Guarded
from jaxopt_pd._types import TreeDef
from jaxopt_pd.privacy._deferred import NoisedRows
from jaxopt_pd.privacy._forms import WITNESS


@dataclasses.dataclass(repr=False, eq=False)
class ClippedSum(
    Guarded,
    static=("tree", "l2_norm_clip", "is_masked"),
    advice="add pieces with +, and give their sum to jaxopt_pd.privatize, dpsgd or"
    " lazy_dpsgd, which add the noise",
):
    """The clipped gradients of some examples, summed: an array or rows per leaf."""

    sums: list[Any]
    draws: list[jax.Array | None]  # of a deferred table, when it was first read
    noised: list[NoisedRows | None]
    tag: jax.Array | None  # the sum of the shares of a plan's mask
    witness: ArrayLike
    tree: TreeDef
    is_masked: bool
    l2_norm_clip: float | None = None
    devices: Any = np.True_  # lax.psum turns this boolean into a count.

    def __add__(self, other: object) -> "ClippedSum":
        if isinstance(other, int) and other == 0:  # how the built-in sum starts
            return self
        if not isinstance(other, ClippedSum) or other.tree != self.tree:
            raise TypeError(
                f"A clipped sum adds only to one like it, got {type(other)}. Add only"
                " results of clipped_sum for the same params."
            )
        other.check_clip(self.l2_norm_clip)
        tags = [x.tag for x in (self, other) if x.tag is not None]
        pairs = self.noised, other.noised
        return dataclasses.replace(
            self,
            sums=[a + b for a, b in zip(self.sums, other.sums, strict=True)],
            draws=jax.tree.map(jnp.minimum, self.draws, other.draws),
            noised=jax.tree.map(lambda *xs: jnp.concatenate(xs), *pairs),
            tag=jnp.add(*tags) if len(tags) == 2 else None,
            witness=jnp.where(other.is_unchanged(), self.witness, 0),
            is_masked=self.is_masked and other.is_masked,
            devices=jnp.maximum(self.devices, other.devices),
        )

    __radd__ = __add__

    def is_unchanged(self) -> jax.Array:
        """Whether no arithmetic has acted on it, or on its examples' gradients."""
        return jnp.asarray(self.witness == WITNESS * jnp.float32(self.devices))

    def check_clip(self, l2_norm_clip: Any) -> None:
        if _checks.is_traced(l2_norm_clip) or float(l2_norm_clip) != self.l2_norm_clip:
            raise ValueError(
                f"l2_norm_clip must be the constant {self.l2_norm_clip}, with which a"
                f" piece was clipped, got {l2_norm_clip}. Use one value throughout."
            )

    def check_is_final(self, mask: object, split_axes: frozenset[Hashable]) -> None:
        """Refuses what an update asks for, but only the clip could have done."""
        if mask is not None and not self.is_masked:
            raise ValueError(
                "mask came too late: padding is already in the clipped sum. Give each"
                " piece's mask to per_example_grad or to privacy.clipped_sum."
            )
        if split_axes:
            raise ValueError(
                f"params are split along {set(split_axes)}, and privacy.clipped_sum"
                " clips each shard apart. Give update the per-example gradients."
            )

    def psum(self, axis_name: Hashable) -> "ClippedSum":
        if jnp.result_type(self.devices) != jnp.bool_:
            raise ValueError(
                f"grads were summed over devices, and axis_name={axis_name!r} would"
                " count each example again for every device. Leave out lax.psum."
            )
        gather = collectives.all_gather
        return dataclasses.replace(
            self,
            sums=[collectives.psum(x, axis_name) for x in self.sums],
            draws=lax.pmin(self.draws, axis_name),
            noised=jax.tree.map(lambda x: gather(x, axis_name), self.noised),
            tag=lax.psum(self.tag, axis_name),
        )
