import numpy as np
import pytest

from singa_py.halves import BFLOAT16, widened
from singa_py.kernels.matmul.product import product
from singa_py.kernels.matmul.row_product import row_product, suits
from singa_py.kernels.runtime import Program

STORED = {
    "float32": lambda x: x,
    "float16": lambda x: x.astype(np.float16),
    "bfloat16": lambda x: (x.view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16),
}


@pytest.mark.parametrize("kind", STORED)
@pytest.mark.parametrize(
    ("rows", "depth", "has_bias", "order"),
    [(64, 1024, False, "C"), (701, 96, True, "C"), (720, 92, True, "F"), (16, 4096, False, "F")],
)
def test_one_row_has_the_bits_of_the_general_product(kind, rows, depth, has_bias, order):
    draw = np.random.default_rng(0).standard_normal
    x, bias = draw((1, depth), np.float32), draw(rows, np.float32) if has_bias else None
    weight = STORED[kind](draw((rows, depth), np.float32) / 1000)  # some float16 are subnormal
    weight = weight.copy(order)
    ours, general = np.full((2, 1, rows), np.nan, np.float32)
    row_product(program := Program(), ours, x, weight, bias)
    product(program, general, x, widened(weight).T, bias)
    program.run()
    assert ours.tobytes() == general.tobytes()
    exact = x.astype(np.float64) @ widened(weight).T + (0 if bias is None else bias)
    np.testing.assert_allclose(ours, exact, atol=1e-6)


@pytest.mark.parametrize(("x", "weight"), [((2, 256), (256, 256)), ((1, 257), (256, 257))])
def test_other_shapes_are_left_to_the_general_product(x, weight):
    assert not suits(Program(), np.zeros(x, np.float32), np.zeros(weight, np.float32))
