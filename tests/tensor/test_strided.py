"""Dense tensors: constructors, views, files, and exchange with other libraries."""

import itertools
import json
import math
import pickle
from collections import Counter

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from singa_py import tensor
from singa_py.random import Stream
from singa_py.tensor import Table, Tensor


def test_empty_and_scalar_both_have_rank_0():
    empty, word = Tensor(), tensor.scalar("word")
    assert (empty.shape, empty.n_element, empty.is_scalar) == ((), 0, False)
    assert (word.shape, word.n_element, word.item()) == ((), 1, "word")
    assert Tensor(empty).shape == empty.copy().shape == ()
    assert (tensor.scalar(2).item(), tensor.scalar(2).dtype) == (2, np.float32)


@pytest.mark.parametrize("dtype", [None, "float16", "float64", "int32", "uint8", "bool"])
def test_sizes_come_separately_or_together(dtype):
    for t in (
        Tensor(2, 3, dtype=dtype),
        Tensor((2, 3), dtype=dtype),
        tensor.zeros([2, 3], dtype=dtype),
    ):
        assert (t.tolist(), t.strides, t.dtype) == ([[0] * 3] * 2, (3, 1), dtype or "float32")
    ones = tensor.ones(1, 2, dtype=dtype)
    assert (ones.tolist(), ones.dtype) == ([[1, 1]], dtype or "float32")


def test_nested_tables_count_from_0():
    t = Tensor(Table([Table([1.5, 2]), Table({1: 4, 0: 3})]), dtype="int32")
    assert (t.tolist(), t[0, 0], t[-1, 0]) == ([[1, 2], [3, 4]], 1, 3)


@pytest.mark.parametrize("order", "CF")
def test_an_array_in_either_order_is_shared(order):
    array = np.array([[1, 2, 3], [4, 5, 6]], np.float64, order=order)
    t = Tensor(array)
    t[0, 2] = 9
    assert (array[0, 2], t[1, 0], t.dtype) == (9, 4, np.float64)
    assert np.asarray(t) is array
    assert t.storage.tolist() == array.ravel(order).tolist()
    assert not np.shares_memory(np.array(t), array)


def test_views_share_one_storage():
    storage = np.arange(12.0)
    t = tensor.from_data(storage, (3, 4))
    for view, offset in (
        (Tensor(t), 0),
        (t[1], 4),
        (t.T[2], 2),
        (t[1:, 1::2], 5),
        (t.slice(2, 3), 8),
    ):
        assert view.storage is storage
        assert view.offset == offset


@given(st.integers(0, 13), st.lists(st.tuples(st.integers(1, 3), st.integers(0, 4)), max_size=3))
def test_a_view_follows_its_strides_or_is_refused(offset, axes):
    size, stride = [n for n, _ in axes], [step for _, step in axes]
    places = {at: offset + int(np.dot(at, stride)) for at in np.ndindex(*size)}
    if max(places.values()) >= 12:
        with pytest.raises(ValueError, match="a storage of 12"):
            tensor.from_storage(np.arange(12), offset, size, stride)
    else:
        view = tensor.from_storage(np.arange(12), offset, size, stride)
        assert {at: view[at] for at in places} == places


def test_an_omitted_size_is_the_rest_of_the_storage():
    assert tensor.from_storage([1, 2, 3]).tolist() == [1, 2, 3]
    assert tensor.from_storage([1, 2, 3], 1).tolist() == [2, 3]


def test_expand_leaves_its_argument_alone():
    t = tensor.range(0, 5).slice(2, 4).flat_to_2d()
    wide = tensor.expand_as(t, Tensor(3, 2))
    t[0, 1] = 7
    assert (t.shape, wide.strides, wide.tolist()) == ((1, 2), (0, 1), [[2, 7]] * 3)


def test_repeat_is_a_contiguous_copy():
    t = Tensor([[1, 2], [3, 4]]).T
    once = tensor.repeat_tensor(t, 1, 1)
    assert (once.tolist(), once.strides) == ([[1, 3], [2, 4]], (2, 1))
    assert not np.shares_memory(once, t)


def test_randperm_is_decided_by_its_seed():
    order = tensor.randperm(50).tolist()
    assert sorted(order) == list(range(50))
    assert order == tensor.randperm(50).tolist() != tensor.randperm(50, 1).tolist()
    seed = 2**40 + 3
    assert tensor.randperm(50, seed).tolist() == tensor.randperm(50, Stream(seed)).tolist()
    counts = Counter(tuple(tensor.randperm(3, seed)) for seed in range(600))
    assert all(65 < counts[order] < 135 for order in itertools.permutations(range(3)))


def test_the_out_of_gaussian1d_sets_the_width_too():
    out = Tensor(7, 2, dtype="float64")[:, 1]
    assert tensor.gaussian1d(size=100, out=out) is out
    expected = [math.exp(-0.5 * ((i - 3) / 1.75) ** 2) for i in range(7)]
    np.testing.assert_allclose(out, expected, rtol=1e-15)


REFUSED = {
    "ragged": (ValueError, lambda: Tensor([[1, 2], [3]])),
    "table from 1": (ValueError, lambda: Tensor(Table({1: 5, 2: 6}))),
    "not a number": (TypeError, lambda: Tensor([1, None])),
    "too large for the dtype": (ValueError, lambda: Tensor([300], dtype="uint8")),
    "complex": (TypeError, lambda: Tensor(np.zeros(2, complex))),
    "reversed array": (ValueError, lambda: Tensor(np.zeros(2)[::-1])),
    "unaligned array": (ValueError, lambda: Tensor(np.zeros(9, np.uint8)[1:].view(np.float32))),
    "negative size": (ValueError, lambda: Tensor(2, -1)),
    "scalar of a list": (ValueError, lambda: tensor.scalar([1])),
    "negative stride": (ValueError, lambda: tensor.from_storage([1, 2], 1, [2], [-1])),
    "too few strides": (ValueError, lambda: tensor.from_storage([1, 2], 0, [1, 2], [1])),
    "overrun": (ValueError, lambda: tensor.from_storage([1, 2], 1, [2])),
    "storage with gaps": (ValueError, lambda: tensor.from_storage(np.zeros(4)[::2])),
    "fractional step": (ValueError, lambda: tensor.range(0, 3, 1.5)),
    "endless range": (ValueError, lambda: tensor.range(0, math.inf)),
    "range that wraps": (ValueError, lambda: tensor.range(0, 256, dtype="uint8")),
    "negative seed": (ValueError, lambda: tensor.randperm(3, -1)),
    "sigma 0": (ValueError, lambda: tensor.gaussian1d(sigma=0)),
    "nothing to normalize": (ValueError, lambda: tensor.gaussian1d(amplitude=0, normalize=True)),
    "matrix out": (ValueError, lambda: tensor.gaussian1d(out=Tensor(2, 2))),
    "empty out": (ValueError, lambda: tensor.gaussian1d(out=Tensor())),
    "list out": (TypeError, lambda: tensor.gaussian1d(out=[0.0])),
    "zero repeats": (ValueError, lambda: tensor.repeat_tensor(Tensor(2), 0)),
    "position": (IndexError, lambda: Tensor(2, 3)[0, 3]),
    "list as index": (TypeError, lambda: Tensor(3)[[0, 1]]),
    "transposed vector": (ValueError, lambda: Tensor(3).T),
    "uneven rows": (ValueError, lambda: Tensor(2, 3, 4)[:, :2].flat_to_2d()),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    error, call = REFUSED[name]
    with pytest.raises(error):
        call()


def test_dlpack_shares_memory_both_ways():
    torch = pytest.importorskip("torch", reason="PyTorch is in the extra `peers`")
    ours, theirs = Tensor(2, 3), torch.zeros(2, 3, dtype=torch.int16)
    torch.from_dlpack(ours.T)[2, 1] = 5
    tensor.from_dlpack(theirs.T)[2, 1] = 7
    assert (ours[1, 2], theirs[1, 2]) == (5, 7)


SAVED = [
    Tensor(dtype="int8"),
    Tensor(0, 3),
    tensor.scalar(2.5, dtype="float16"),
    tensor.scalar("naïve"),
    tensor.scalar(""),
    Tensor([[1, 2, 3], [4, 5, 6]], dtype="int64").T,
    tensor.from_data([True], (2, 2), dtype="bool"),
    tensor.TensorContainer((2, 3), 1.5),
]


@pytest.mark.parametrize("t", SAVED)
def test_load_gives_what_was_saved(t, tmp_path):
    tensor.save(t, tmp_path / "t")
    back = tensor.load(tmp_path / "t")
    assert (back.shape, back.dtype, back.tolist()) == (t.shape, t.dtype, t.tolist())
    assert np.asarray(back).flags.writeable


def file_with(**header):
    return safetensors.numpy.save({"values": np.ones(4)}, {"singa_py_tensor": json.dumps(header)})


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (pickle.dumps(np.ones(4)), "header"),
        (file_with(version=1, kind="dense")[:-1], "header"),
        (file_with(version=2), "version 2"),
        (file_with(version=1, kind="sparse"), "not made of"),
        (safetensors.numpy.save({"values": np.ones(4)}), "not written by"),
    ],
    ids=["pickle", "truncated", "newer", "incomplete", "foreign"],
)
def test_load_refuses_other_files(content, reason, tmp_path):
    (tmp_path / "t").write_bytes(content)
    with pytest.raises(ValueError, match=f"cannot load a tensor from .*{reason}"):
        tensor.load(tmp_path / "t")
