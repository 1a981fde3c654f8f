import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from singa_py import tensor
from singa_py.tensor import Tensor, dense, sparse


def entries(s):
    return s.shape, [axis.tolist() for axis in s.indices], s.values.tolist()


def test_sorted_arrays_are_shared_and_checked_again_when_used():
    rows, columns, values = np.array([0, 1], np.int32), np.array([2, 0]), np.array([5.0, 6.0])
    s = sparse([rows, columns], values, (2, 3))
    values[0] = 7
    assert (s.n_element, dense(s).tolist()) == (2, [[0, 0, 7], [6, 0, 0]])
    rows[0] = -1
    with pytest.raises(IndexError):
        dense(s)


def test_unsorted_entries_are_sorted_in_a_copy():
    rows, shape = np.array([2**40, 0, 0]), (2**41, 2**41)
    s = sparse([rows, [0, 2, 1]], [1, 2, 3], shape)
    assert entries(s) == (shape, [[0, 0, 2**40], [1, 2, 0]], [3, 2, 1])
    assert rows.tolist() == [2**40, 0, 0]


@pytest.mark.parametrize(
    ("error", "arguments"),
    [
        (ValueError, ([[1, 0, 1]], [1, 2, 3], [2])),
        (ValueError, ([[0, 1]], [1], [2])),
        (ValueError, ([[0]], [1], [2, 2])),
        (ValueError, ([[0]], [1], [2], 2)),
        (ValueError, ([[0]], [[1]], [2])),
        (IndexError, ([[2]], [1], [2])),
        (IndexError, ([[-1]], [1], [2])),
        (TypeError, ([[0.5]], [1], [2])),
        (ValueError, ([2, 2], -1)),
    ],
)
def test_refused(error, arguments):
    with pytest.raises(error):
        sparse(*arguments)


def test_reserved_entries_are_zeros_at_the_first_positions():
    assert entries(sparse([2, 2], 3)) == ((2, 2), [[0, 0, 1], [0, 1, 0]], [0, 0, 0])
    assert sparse([2, 2]).n_element == 1


@given(
    arrays(np.int16, array_shapes(min_dims=0, max_dims=4, min_side=0), elements=st.integers(0, 2))
)
def test_any_rank_goes_to_sparse_and_back(array):
    s = sparse(Tensor(array))
    assert s.values.tolist() == [value for value in array.flat if value]
    np.testing.assert_array_equal(np.asarray(dense(s)), array, strict=True)


def test_dense_zeroes_the_rest_of_out_even_if_the_values_lie_there():
    out = Tensor([1, 2, 3])
    assert dense(sparse([[2]], out[:1], [3]), out) is out
    assert out.tolist() == [0, 0, 1]
    with pytest.raises(ValueError, match=r"\(2,\) into shape \(3,\)"):
        dense(sparse([2]), out)


def test_a_dense_tensor_is_copied():
    t = Tensor([1, 2])
    copies = dense(t), dense(t, Tensor(2))
    t[0] = 9
    assert [copy.tolist() for copy in copies] == [[1, 2], [1, 2]]


@pytest.mark.parametrize(
    "s", [sparse([[0, 3], [1, 0]], [5, 6], (4, 2)), sparse([3], 0), sparse(())]
)
def test_load_gives_what_was_saved(s, tmp_path):
    tensor.save(s, tmp_path / "s")
    assert entries(tensor.load(tmp_path / "s")) == entries(s)


def test_scipy_both_ways():
    scipy = pytest.importorskip("scipy.sparse", reason="SciPy is in the extra `test`")
    repeats = scipy.coo_array(([1.0, 2.0, 4.0, 8.0], ([1, 0, 1, 1], [2, 1, 2, 2])), shape=(2, 3))
    for matrix in repeats, scipy.csc_matrix(repeats):
        s = tensor.from_scipy(matrix)
        assert entries(s) == ((2, 3), [[0, 1], [1, 2]], [2, 13])
        assert s.to_scipy().toarray().tolist() == [[0, 2, 0], [0, 0, 13]]
    assert repeats.data.tolist() == [1, 2, 4, 8]
