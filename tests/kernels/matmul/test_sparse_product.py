import numpy as np
import pytest

from singa_py.kernels.matmul.sparse_product import SparseBatch, sparse_grain_product, sparse_product
from singa_py.kernels.runtime.program import Program
from singa_py.tree import tree_sum


def batch_of(dense):
    rows, features = np.nonzero(dense)
    batch = SparseBatch(*dense.shape, len(rows))
    batch.fill(rows.searchsorted(np.arange(len(dense) + 1)), features, dense[rows, features])
    return batch


def gradient_of(dense, gradient, grain, parts=1):
    out, program = np.full((parts, gradient.shape[1], dense.shape[1]), np.nan, "f"), Program()
    sparse_grain_product(program, out, gradient, batch_of(dense), grain)
    program.run()
    return out


@pytest.mark.parametrize(
    ("rows", "grain", "units"), [(1, 1, 1), (37, 1, 3), (50, 4, 21), (64, 8, 16)]
)
@pytest.mark.parametrize("share", [0, 0.15, 1])
def test_products_are_the_dense_ones_and_grains_add_by_the_tree(rows, grain, units, share):
    random = np.random.default_rng(rows)
    x = (random.normal(size=(rows, 30)) * (random.random((rows, 30)) < share)).astype("f")
    weight, gradient = (random.normal(size=s).astype("f") for s in [(units, 30), (rows, units)])
    out, program = np.empty((rows, units), "f"), Program()
    sparse_product(program, out, batch_of(x), weight)
    program.run()
    np.testing.assert_allclose(out, x.astype(float) @ weight.T, atol=1e-5)

    (total,) = gradient_of(x, gradient, grain)
    np.testing.assert_allclose(total, gradient.T.astype(float) @ x, atol=1e-5)
    grains = [slice(start, start + grain) for start in range(0, rows, grain)]
    alone = [gradient_of(x[own], gradient[own], grain)[0] for own in grains]
    assert total.tobytes() == tree_sum(alone).tobytes()
    assert gradient_of(x, gradient, grain, len(grains)).tobytes() == np.stack(alone).tobytes()


def test_a_feature_outside_the_width_never_reaches_the_kernel():
    with pytest.raises(IndexError, match="outside 0 to 4"):
        SparseBatch(1, 5, 1).fill(np.array([0, 1]), np.array([5]), np.ones(1, "f"))
