"""The keys of private runs: where they come from, and that each serves one run."""

import dataclasses
import hashlib
import secrets
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.extend.core import get_opaque_trace_state

from jaxopt_pd import _checks, _random

_NOT_TRACED = get_opaque_trace_state()
# The first six words of every insecure key. The seed fills the other two.
_INSECURE = b"this key protects nobody"


@dataclasses.dataclass
class Uses:
    """What a key has served in this process. Only refusals rest on it."""

    has_a_run: bool = False
    selections: set[bytes] = dataclasses.field(default_factory=set)


_USES: dict[bytes, Uses] = {}  # for each result of secret_key, by its digest


def _is_traced() -> bool:
    return get_opaque_trace_state() != _NOT_TRACED


def check_not_traced(name: str) -> None:
    if _is_traced():
        raise RuntimeError(
            f"{name} was called under jit, vmap or another transformation, where it can"
            " draw no fresh secret. Call it outside, and pass its result in."
        )


def _from_the_system() -> np.ndarray:
    return np.frombuffer(secrets.token_bytes(4 * _random.SECRET_WORDS), np.uint32)


def digest(array: jax.Array | np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(array).data).digest()


def secret_key() -> jax.Array:
    """256 bits from the operating system, for noise and batches from ChaCha20.

    A plan draws its own if it is given none. The bare optimizers take it in place of a
    JAX key, whose 64 bits can be found by trying them against rows that were never
    read. Each use of one key draws apart from the others, so one key serves one whole
    run, and no other. On many hosts, give all the key of the first with
    `multihost_utils.broadcast_one_to_all`.

    Returns:
        Eight uint32 words. Whoever has them can take the noise away.
    """
    check_not_traced("secret_key")
    key = _from_the_system()
    _USES[digest(key)] = Uses()
    return jnp.array(key)


def insecure_key(seed: int) -> jax.Array:
    """A key for tests and papers, with which a run repeats. **It protects nobody.**

    Args:
        seed: From 0 to `2**64 - 1`.

    Returns:
        A key that serves wherever one from `secret_key` does.
    """
    last = _checks.integer("seed", seed, 0, 2**64 - 1).to_bytes(8, "little")
    return jnp.array(np.frombuffer(_INSECURE + last, "<u4"))


def _is_long(key: object) -> bool:
    is_words = getattr(key, "dtype", None) == np.uint32
    return is_words and getattr(key, "shape", None) == (_random.SECRET_WORDS,)


def _bad_key(key: object, wanted: str) -> TypeError:
    """Its message does not show the key."""
    found = getattr(key, "dtype", type(key).__name__), getattr(key, "shape", ())
    return TypeError(
        f"key must be {wanted}, got {found[0]} of shape {found[1]}. A plan needs none,"
        " so leave it out there."
    )


def data_of(key: chex.PRNGKey) -> jax.Array:
    """The words of a key of either kind, in a buffer of their own."""
    if _is_long(key):
        return jnp.array(key, copy=True)
    try:
        return _random.key_data(key)
    except TypeError:
        wanted = "from privacy.secret_key(), or one JAX random key"
        raise _bad_key(key, wanted) from None


def check_for_a_plan(key: object) -> None:
    if not _is_long(key):
        raise _bad_key(
            key,
            "from privacy.secret_key() or, in a test, privacy.insecure_key(seed), since"
            " a JAX key is short enough to be guessed",
        )


def for_a_run(key: chex.PRNGKey | None) -> jax.Array:
    """The words of `key`, or for None a fresh secret that all hosts share.

    A trace would write a secret into the compiled program, for each call to repeat. So
    there it gives zeros, on which no plan runs.
    """
    if _is_traced() and (key is None or _is_a_known_secret(key)):
        return jnp.zeros(_random.SECRET_WORDS, jnp.uint32)
    if key is not None:
        return data_of(key)
    words = _from_the_system()
    if jax.process_count() > 1:
        words = multihost_utils.broadcast_one_to_all(words)
    return jnp.array(words)


def _is_a_known_secret(key: chex.PRNGKey | np.ndarray) -> bool:
    if not _is_long(key) or _checks.is_traced(key):
        return False
    return not np.asarray(key, "<u4").tobytes().startswith(_INSECURE)


def note_batches(key: np.ndarray, earlier: set[bytes]) -> None:
    """`earlier` holds the digests of the secret keys that a plan has drawn for."""
    if not _is_a_known_secret(key) or digest(key) in earlier:
        return
    earlier.add(digest(key))
    if len(earlier) > 1:
        _checks.warn(
            "This plan has already given batches to a run from another tx.init. Each"
            " run spends the whole budget again, and plan.spent counts only one. To"
            " train longer, plan more steps and call tx.init once. For a separate"
            " experiment, make a new plan."
        )


def hiding_the_key(self: NamedTuple) -> str:
    """The repr of a state, which may end up in a log or a notebook."""
    shown = self._asdict() | {"key": "<hidden>"}
    fields = ", ".join(f"{name}={value}" for name, value in shown.items())
    return f"{type(self).__name__}({fields})"


def check_not_blank(key: jax.Array | np.ndarray) -> None:
    if not np.asarray(key).any():
        raise ValueError(
            "The key is blank, as tx.init leaves it under jit, pmap or another"
            " transformation, where a secret would be compiled in. No step has changed"
            " anything. Call tx.init outside, and then replicate or place its state."
        )


def uses_of(key: jax.Array | np.ndarray) -> Uses:
    """Of a key that `secret_key` did not make in this process, nothing is kept."""
    return Uses() if _checks.is_traced(key) else _USES.get(digest(key), Uses())


def note_a_run(key: jax.Array | np.ndarray) -> None:
    uses = uses_of(key)
    if uses.has_a_run:
        raise ValueError(
            "key has served another run: tx.init was called with it before. The two"
            " would have the same noise, and their difference none. Leave key out, and"
            " each tx.init draws its own. For the target of a restore, call"
            " jax.eval_shape(tx.init, params)."
        )
    uses.has_a_run = True
