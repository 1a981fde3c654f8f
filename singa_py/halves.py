"""Floats of 16 bits, in which frozen weights may be stored. Each has an exact float32."""

import numpy as np

BFLOAT16 = np.dtype("V2")
"""NumPy has no such type. Opaque bytes stand for it, so that no arithmetic takes them."""


def is_half(array: np.ndarray) -> bool:
    return array.itemsize == 2 and array.dtype.kind in "fV"


def is_finite(array: np.ndarray) -> bool:
    """Whether every value is. Those of 16 bits need not be widened for that."""
    if not is_half(array):
        return bool(np.isfinite(array).all())
    exponent = 0x7F80 if array.dtype == BFLOAT16 else 0x7C00
    return bool((array.view(np.uint16) & exponent).max(initial=0) < exponent)


def widened(array: np.ndarray) -> np.ndarray:
    """A float32 copy of 16-bit floats. Any other array is returned as it is."""
    if array.dtype == BFLOAT16:
        return np.left_shift(array.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return array.astype(np.float32) if is_half(array) else array
