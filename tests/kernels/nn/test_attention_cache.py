import itertools

import numpy as np
import pytest

from singa_py.kernels.nn.attention import Attention
from singa_py.kernels.nn.attention_cache import KeyValueCache
from singa_py.kernels.nn.rotary import angles_for, frequencies_for
from singa_py.kernels.runtime import Program

TIME, ROWS = 75, 40


@pytest.mark.parametrize(("heads", "key_heads", "size", "base"), [(6, 2, 40, 1e4), (3, 3, 6, None)])
def test_tokens_in_pieces_get_the_bits_of_the_whole_text(heads, key_heads, size, base):
    draw = np.random.default_rng(0).standard_normal
    whole = [draw((TIME, n, size), np.float32) for n in (heads, key_heads, key_heads)]
    angles = base and angles_for(frequencies_for(base, size), TIME)
    expected, starts, program = np.empty_like(whole[0]), np.array([0, TIME]), Program()
    Attention(*whole, starts, starts, (TIME, TIME), 0.3, True, angles).forward(program, expected)
    program.run()

    pieces = [np.full((ROWS, *x.shape[1:]), np.nan, np.float32) for x in whole]
    out, span, program = np.empty_like(pieces[0]), np.zeros(2, np.int64), Program()
    KeyValueCache(key_heads, size, TIME).attend(program, out, pieces, span, 0.3, angles)
    for start, stop in itertools.pairwise([0, 1, 34, 35, 74, TIME]):
        span[:] = start, stop
        for piece, x in zip(pieces, whole, strict=True):
            piece[: stop - start] = x[start:stop]
        program.run()
        assert out[: stop - start].tobytes() == expected[start:stop].tobytes()
