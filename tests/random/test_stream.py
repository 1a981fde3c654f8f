import collections
import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from singa_py.kernels.random import philox
from singa_py.random import Stream
from tests.reference import assert_same_bits, fma, run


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
def test_a_draw_is_the_word_at_its_counter(seed, step, first):
    out, key = np.empty((3, 6), np.float32), Stream(seed).key
    run(philox.uniform, out, key, np.array([step, first]))
    for (row, position), value in np.ndenumerate(out):
        word = philox_block([position // 4, 0, first + row, step], key)[position % 4]
        assert value == (word >> 8) / 2**24


@given(st.integers(0, 2**32 - 1), st.integers(0, 2**32 - 1), st.integers(0, 2**60))
def test_a_stream_reads_the_same_counters(step, example, start):
    stream, counter = Stream(2**40 + 7), {"step": step, "example": example, "start": start}

    def word(number):
        block, place = divmod(number, 4)
        return philox_block([block % 2**32, block >> 32, example, step], stream.key)[place]

    positions = range(start, start + 6)
    assert stream.uniform(6, **counter).tolist() == [(word(p) >> 8) / 2**24 for p in positions]
    doubles = [(word(2 * p) << 21 | word(2 * p + 1) >> 11) / 2**53 for p in positions]
    assert stream.uniform(6, dtype=np.float64, **counter).tolist() == doubles


@pytest.mark.parametrize("bound", [0.1, 784**-0.5, 3.0])
def test_uniform_is_one_fused_multiply_add_of_dropouts_draw(bound):
    unit = np.empty((3, 20_000), np.float32)
    run(philox.uniform, unit, Stream(1).key, np.array([5, 2]))
    ours = Stream(1).uniform(20_000, -bound, bound, step=5, example=range(2, 5))
    assert_same_bits(ours, fma(unit, np.float32(2 * bound), np.float32(-bound)))


DRAWS = {
    "uniform16": lambda shape, **at: Stream(1).uniform(shape, -1, 2, dtype=np.float16, **at),
    "uniform32": Stream(1).uniform,
    "uniform64": lambda shape, **at: Stream(1).uniform(shape, dtype=np.float64, **at),
    "normal": Stream(1).normal,
    "exponential": Stream(1).exponential,
    "bernoulli": Stream(1).bernoulli,
    "integers": lambda shape, **at: Stream(1).integers(shape, -7, 10**15, **at),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_any_slice_of_a_draw_can_be_made_alone(draw):
    whole = draw((201, 199), step=3, example=4)
    for start, stop in [(0, 1), (1, 8), (7, 7), (16_381, 16_390), (2, 39_999)]:
        part = draw(stop - start, step=3, example=4, start=start)
        np.testing.assert_array_equal(part, whole.ravel()[start:stop], strict=True)
    columns = draw(150, step=3, example=4, start=np.arange(201) * 199 + 10)
    np.testing.assert_array_equal(columns, whole[:, 10:160], strict=True)
    grid = draw((2, 199), step=[[3], [0]], example=[9, 4, 1])
    assert grid.shape == (2, 3, 2, 199)
    np.testing.assert_array_equal(grid[0, 1], whole[:2], strict=True)
    assert draw((), step=3, example=4) == whole[0, 0]
    assert draw((3, 0)).shape == (3, 0) and draw(3, example=[]).shape == (0, 3)


def test_the_bits_are_the_same_on_every_cpu():
    stream = Stream(1).split("golden").split(2)
    draws = [draw(5000) for draw in DRAWS.values()]
    draws += [draw(5000, 3, dtype=np.float64) for draw in (stream.normal, stream.exponential)]
    digest = hashlib.sha256(b"".join(values.tobytes() for values in draws))
    assert digest.hexdigest()[:16] == "e0a4b14fa0f0989f"


def test_a_permutation_may_be_empty_or_vast_and_differs_by_example():
    assert Stream(1).permutation(0).tolist() == []
    places = Stream(1).permutation(2**63 - 1, 2**62, 2**62 + 100)
    assert len(set(places)) == 100 and places.min() >= 0
    orders = {tuple(Stream(1).permutation(20, step=s, example=e)) for s in (0, 1) for e in (0, 1)}
    assert len(orders) == 4


@pytest.mark.parametrize(
    ("name", "value"), [("size", -1), ("start", 6), ("stop", 6), ("step", 2**32), ("example", -1)]
)
def test_a_permutation_refuses_what_is_out_of_range(name, value):
    with pytest.raises(ValueError, match=f"{name} is a whole number"):
        Stream(1).permutation(**{"size": 5, name: value})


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
    purposes = ("a", "b", "", "0", "\0" * 8, 0, 1, 2**64 - 1)
    keys = {Stream(seed).split(purpose).key for seed in (0, 1, 2**32) for purpose in purposes}
    assert len(keys) == 24
    assert Stream(np.int64(1)).split(np.uint8(2)).key == Stream(1).split(2).key


@pytest.mark.parametrize("number", [-1, 2**64, 1.5, None])
def test_a_bad_seed_or_index_is_refused(number):
    with pytest.raises(ValueError, match="a seed is"):
        Stream(number)
    with pytest.raises(ValueError, match="index is"):
        Stream(0).split(number)
