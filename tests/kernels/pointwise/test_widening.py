"""Floats of 16 bits become exactly the float32 that they stand for."""

import numpy as np
import pytest

from singa_py.halves import BFLOAT16, widened
from singa_py.kernels.matmul.product import product
from singa_py.kernels.pointwise.widening import as_float32, widen_rows
from singa_py.kernels.runtime.program import Program
from tests.reference import assert_same_bits, normal

pytestmark = pytest.mark.parametrize("dtype", [np.float16, BFLOAT16], ids=["float16", "bfloat16"])


def finite_values(dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    return every[np.isfinite(widened(every))]


def test_numpy_widens_as_pytorch_does(dtype):
    torch = pytest.importorskip("torch")
    values = finite_values(dtype)
    theirs = torch.from_numpy(values.view(np.int16))
    theirs = theirs.view(torch.float16 if dtype == np.float16 else torch.bfloat16)
    assert_same_bits(widened(values), theirs.float().numpy())


@pytest.mark.parametrize("columns", [1, 3, 16, 37])
def test_every_finite_value_in_rows_of_any_length(dtype, columns):
    values = finite_values(dtype)
    table = np.resize(values, (len(values) // columns + 1, columns))
    ids, out = np.arange(len(table))[::-1].copy(), np.empty(table.shape, np.float32)
    widen_rows(program := Program(), out, table, ids)
    program.run()
    assert_same_bits(out, widened(table)[ids])


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (1, 5, 1, 3), (1, 2, 3, 4)], ids=str)
def test_a_whole_tensor(dtype, shape):
    tensor = np.resize(finite_values(dtype)[::97], shape)
    out = as_float32(program := Program(), tensor)
    program.run()
    assert_same_bits(out, widened(tensor))


@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (1, 300), (5, 1), (37, 300), (301, 53)])
def test_a_product_has_the_bits_of_one_in_float32(dtype, depth, columns):
    usual = finite_values(dtype)[abs(widened(finite_values(dtype))) < 4]
    weight = np.random.default_rng(0).permutation(usual)[: depth * columns]
    a, bias = normal(0, 7, depth), normal(1, columns)
    layouts = [weight.reshape(depth, columns), weight.reshape(columns, depth).T]
    for b in (*layouts, layouts[0][::-1].copy()):  # the last has the layout of the first
        ours, expected = np.empty((2, 7, columns), np.float32)
        product(program := Program(), ours, a, b, bias, True)
        product(program, expected, a, widened(b), bias, True)
        program.run()
        assert_same_bits(ours, expected)
