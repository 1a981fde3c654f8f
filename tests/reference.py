"""Plain NumPy statements of the orders of operations that kernels promise."""

import numpy as np

from singa_py.kernels.runtime.program import Program


def fma(a, b, c):
    """a * b + c in float32 with one rounding. The float64 sum is first rounded to odd."""
    product, c = np.float64(a) * np.float64(b), np.float64(c)
    total = product + c
    moved = total - product
    lost = (product - (total - moved)) + (c - moved)
    inexact_and_even = (lost != 0) & (total.view(np.int64) % 2 == 0)
    odd = np.nextafter(total, np.where(lost > 0, np.inf, -np.inf))
    return np.where(inexact_and_even, odd, total).astype(np.float32)


def chain(a, b):
    total = np.zeros((len(a), b.shape[1]), np.float32)
    for k in range(len(b)):
        total = fma(a[:, k, None], b[None, k], total)
    return total


def tree(parts):
    if len(parts) == 1:
        return parts[0]
    half = 1
    while 2 * half < len(parts):
        half *= 2
    return tree(parts[:half]) + tree(parts[half:])


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def run(emit, *arguments, **options):
    program = Program()
    result = emit(program, *arguments, **options)
    program.run()
    return result


def assert_same_bits(ours, expected):
    assert ours.dtype == expected.dtype == np.float32
    np.testing.assert_array_equal(ours.view(np.uint32), expected.view(np.uint32), strict=True)
