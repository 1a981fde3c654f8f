"""Floats of 16 bits."""

import numpy as np
import pytest

from singa_py.halves import BFLOAT16, is_finite, widened


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16])
def test_halves_are_finite_if_their_floats_are(dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    finite = np.isfinite(widened(every))
    assert is_finite(every[finite]) and is_finite(every[:0])
    assert not any(map(is_finite, every[~finite][:, None]))
