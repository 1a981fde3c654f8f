import itertools

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from singa_py.kernels.matmul.product import batched_product, grain_product, product
from singa_py.kernels.runtime import Program
from singa_py.kernels.runtime.packed import PackedRows
from singa_py.kernels.runtime.threads import set_threads
from tests.reference import assert_same_bits, chain, fma, normal, run, tree

sizes = st.integers(1, 70)
threads = st.integers(1, 3)


def test_the_reference_rounds_once():
    # In float64 this sum is a tie between two floats, though the true sum lies just above it.
    a, b, c = np.float32([1 + 2**-12]), np.float32([1 + 2**-12]), np.float32([2**-80])
    assert fma(a, b, c) == np.float32(1 + 2**-11 + 2**-23)
    assert np.float32(np.float64(a) * b + c) == np.float32(1 + 2**-11)


@given(sizes, st.integers(1, 700), sizes, st.booleans(), st.booleans(), threads)
@example(300, 300, 210, True, True, 2)
@example(530, 600, 49, True, False, 3)
@example(530, 290, 200, False, False, 1)
@example(40, 1601, 150, False, True, 1)  # several blocks of k, on any CPU
@example(32, 300, 9, True, False, 2)  # made transposed
@example(7, 300, 541, False, True, 1)
@example(61, 520, 333, False, False, 2)  # several groups of panels, in tasks that taper
def test_an_element_is_one_chain(m, k, n, a_transposed, b_transposed, threads):
    set_threads(threads)
    a = normal(1, k, m).T if a_transposed else normal(1, m, k)
    b = normal(2, n, k).T if b_transposed else normal(2, k, n)
    framed = np.full((m + 2, n + 2), 7, np.float32)
    run(product, framed[1:-1, 1:-1], a, b)
    assert_same_bits(framed, np.pad(chain(a, b), 1, constant_values=7))


def _whole_numbers(seed, *shape):
    """Their sums are exact in any order, so NumPy's product is a quick reference."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


_EVERY_SIZE = {
    "rows": [(m, 801, 40) for m in range(1, 281)],
    "depth": [(13, k, 200) for k in range(1, 1701)],
    "columns": [(13, 801, n) for n in range(1, 281)],
}


@pytest.mark.parametrize("axis", _EVERY_SIZE)
@pytest.mark.parametrize("layout", ["contiguous", "packed", "scattered"])
def test_every_size_is_cut_into_blocks_and_groups_correctly(axis, layout):
    """Blocks of k differ in depth by one, and all must lay out a task's sums in the same way."""
    set_threads(1)
    left, right = _whole_numbers(1, 280, 3400), _whole_numbers(2, 1700, 280)
    left = {"contiguous": left, "packed": np.asfortranarray(left), "scattered": left[:, ::2]}[
        layout
    ]
    for m, k, n in _EVERY_SIZE[axis]:
        a, b, out = left[:m, :k], right[:k, :n], np.empty((1, m, n), np.float32)
        run(grain_product, out, a, b, 160 if layout == "packed" else k)
        assert np.array_equal(out[0], a @ b), (m, k, n)


@given(sizes, sizes, sizes)
def test_bias_and_relu_come_after_the_chain(m, k, n):
    a, b, bias, out = normal(1, m, k), normal(2, k, n), normal(3, n), normal(4, m, n)
    run(product, out, a, b, bias, True)
    assert_same_bits(out, np.maximum(chain(a, b) + bias, 0))


@given(sizes, sizes, sizes)
@example(14, 800, 61)
def test_an_addend_or_a_factor_comes_last(m, k, n):
    a, b, bias, other = normal(1, m, k), normal(2, k, n), normal(3, n), normal(4, m, n)
    added, multiplied = normal(5, 2, m, n)
    run(product, added, a, b, bias, True, other)
    run(product, multiplied, a, b, None, False, None, other)
    assert_same_bits(added, np.maximum(chain(a, b) + bias, 0) + other)
    assert_same_bits(multiplied, chain(a, b) * other)


@given(sizes, st.integers(1, 700), sizes, st.sampled_from([1, 3, 8, 32, 150, 300]), threads)
@example(7, 700, 17, 1, 1)
@example(40, 300, 3, 32, 2)
@example(270, 900, 150, 130, 2)  # a task adds seven grains, which cross the blocks of k
@example(260, 1536, 131, 128, 1)  # grains end with a block
def test_grains_are_chains_added_by_the_tree(m, k, n, grain, threads):
    set_threads(threads)
    a, b = normal(1, k, m).T, normal(2, k, n)
    parts = np.stack([chain(a[:, i : i + grain], b[i : i + grain]) for i in range(0, k, grain)])
    each, total = np.empty_like(parts), np.empty_like(parts[:1])
    run(grain_product, each, a, b, grain)
    run(grain_product, total, a, b, grain)
    assert_same_bits(each, parts)
    assert_same_bits(total[0], tree(parts))


@pytest.mark.parametrize(("m", "n"), [(5, 40), (270, 150)])
def test_grains_of_tokens_are_cut_where_the_lengths_say(m, n):
    rows = PackedRows(np.full(11, 50), 300, capacity=900)
    a, b, out = normal(1, 900, m).T, normal(2, 900, n), normal(3, 1, m, n)
    grain_product(rows.program(program := Program(), 1), out, a, b, 900)
    rows.refill(np.array([1, 300, 2, 30, 1, 1, 245, 7, 200, 3, 9]))
    program.run()
    parts = [chain(a[:, i:j], b[i:j]) for i, j in itertools.pairwise(rows.starts)]
    assert_same_bits(out[0], tree(np.stack(parts)))


def test_one_matrix_serves_a_whole_batch():
    a, b, out = normal(1, 1, 5, 9), normal(2, 3, 9, 4), normal(3, 3, 5, 4)
    run(batched_product, out, a, b)
    assert_same_bits(out, np.stack([chain(a[0], matrix) for matrix in b]))


def test_arrays_that_do_not_fit_never_reach_the_kernel():
    with pytest.raises(ValueError, match="product cannot work"):
        run(product, normal(0, 2, 3), normal(1, 2, 4), normal(2, 5, 3))
    with pytest.raises(TypeError, match="needs an array of float32"):
        run(product, normal(0, 2, 3), normal(1, 2, 4).view(np.int32), normal(2, 4, 3))
