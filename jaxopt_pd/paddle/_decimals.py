"""Float32 numbers as text. Python's formatting would take most of a save's time."""

import numpy as np

WIDTH = 16
_POWERS = 10.0 ** (8 - np.arange(-46, 40))


def _texts(form: bytes, values: range) -> np.ndarray:
    return np.array([form % x for x in values], "S4").view(np.uint32)


_DIGITS, _EXPONENTS = _texts(b"%04d", range(10**4)), _texts(b"e%+03d", range(-46, 40))
_STARTS = np.concatenate([_texts(form, range(10)) for form in (b" %d.", b" -%d.")])


def as_text(numbers: np.ndarray) -> np.ndarray:
    """Each as a space and nine digits, which read back exactly.

    The result has `WIDTH` bytes for each number, among which zero bytes are padding.
    """
    is_plain = np.isfinite(numbers) & (numbers != 0)
    sizes = np.where(is_plain, abs(numbers), 1).astype(float)
    # Just below a power of ten, nine digits would round up to ten.
    places = np.floor(np.log10(sizes * (1 + 1e-9))).astype(np.int32) + 46
    first, rest = np.divmod(np.rint(sizes * _POWERS[places]).astype(np.int32), 10**8)
    starts = _STARTS[first + 10 * np.signbit(numbers)]
    words = [starts, *(_DIGITS[x] for x in np.divmod(rest, 10**4)), _EXPONENTS[places]]
    texts = np.stack(words, -1).view(f"S{WIDTH}")[..., 0]
    others, which = np.unique(numbers[~is_plain].view(np.uint32), return_inverse=True)
    names = [b" %g" % x for x in others.view(np.float32)]
    texts[~is_plain] = np.array(names, texts.dtype)[which]
    return texts
