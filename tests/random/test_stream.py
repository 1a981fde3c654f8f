import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from singa_py.kernels import philox
from singa_py.random import Stream
from tests.reference import run


def philox_block(counter, key):
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(10):
        (p_high, p_low), (q_high, q_low) = (
            divmod(0xD2511F53 * c0, 2**32),
            divmod(0xCD9E8D57 * c2, 2**32),
        )
        c0, c1, c2, c3 = q_high ^ c1 ^ k0, q_low, p_high ^ c3 ^ k1, p_low
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return [c0, c1, c2, c3]


def test_the_reference_gives_random123s_published_answer():
    counter, key = [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], [0xA4093822, 0x299F31D0]
    assert philox_block(counter, key) == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


@given(st.integers(0, 2**64 - 1), st.integers(0, 2**32 - 1), st.integers(0, 2**31))
def test_a_draw_is_the_word_at_its_address(seed, step, first):
    out, key = np.empty((3, 6), np.float32), Stream(seed).key
    run(philox.uniform, out, key, np.array([step, first]))
    for (row, position), value in np.ndenumerate(out):
        word = philox_block([position // 4, 0, first + row, step], key)[position % 4]
        assert value == (word >> 8) / 2**24


@given(st.integers(1, 5000), st.data())
def test_any_part_of_a_permutation_can_be_made_alone(size, data):
    whole = Stream(3).permutation(size, step=2)
    assert sorted(whole) == list(range(size))
    start = data.draw(st.integers(0, size - 1))
    assert Stream(3).permutation(size, start, size, step=2).tolist() == whole[start:].tolist()


def test_every_order_of_a_short_list_is_equally_likely():
    counts = collections.Counter(tuple(Stream(1).permutation(4, step=s)) for s in range(4800))
    assert len(counts) == 24
    assert sum((n - 200) ** 2 / 200 for n in counts.values()) < 49.7  # chi-square, p = 0.001


def test_a_long_shuffle_keeps_no_trace_of_the_order():
    order = Stream(1).permutation(60_000)
    for other in (np.arange(60_000), np.roll(order, 1), Stream(1).permutation(60_000, step=1)):
        assert abs(np.corrcoef(order, other)[0, 1]) < 0.015


def test_purposes_and_seeds_give_different_streams():
    keys = {Stream(seed).split(purpose).key for seed in (0, 1, 2**32) for purpose in ("a", "b")}
    assert len(keys) == 6
    with pytest.raises(ValueError, match="a seed is"):
        Stream(-1)
