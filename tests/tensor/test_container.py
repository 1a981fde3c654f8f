import io
import struct

import numpy as np
import pytest

from singa_py.tensor import TensorContainer


def counting(*shape, pad=True):
    c = TensorContainer(shape, pad=pad)
    c[...] = np.arange(c.n_element).reshape(shape)
    return c


def test_shapes_are_in_numpy_order_and_rows_are_padded_to_16_bytes():
    c = TensorContainer((2, 3, 5), 1.5)
    assert (c.shape, c.pitch, c.strides, c.subdim, c.dev_cpu) == ((2, 3, 5), 8, (24, 8, 1), 2, True)
    assert c.tolist() == [[[1.5] * 5] * 3] * 2
    assert TensorContainer((2, 3, 5), pad=False).strides == (15, 5, 1)


@pytest.mark.parametrize(
    ("pad", "shape", "is_reused", "pitch"),
    [
        (True, (4, 8), True, 8),
        (True, (2, 1), True, 8),
        (True, (5, 1), False, 4),
        (True, (1, 9), False, 12),
        (False, (3, 2), True, 2),
        (False, (1, 6), False, 6),
    ],
)
def test_memory_is_reused_if_both_the_rows_and_their_length_fit(pad, shape, is_reused, pitch):
    c = TensorContainer((4, 5), 1, pad=pad)
    older = c[0]
    c.resize((1, 1))  # what counts is the allocation, not the last shape
    c.resize(shape, 2)
    assert (older[0], c.pitch, c.strides) == (2 if is_reused else 1, pitch, (pitch, 1))
    assert c.tolist() == np.full(shape, 2).tolist()


def test_set_pad_waits_for_the_next_resize():
    c = counting(2, 3)
    c.set_pad(False)
    assert (c.pitch, c[1, 0]) == (4, 3)
    c.resize((2, 3))
    assert c.pitch == 3


def test_the_rank_is_fixed():
    first_resized = TensorContainer()
    assert first_resized.n_element == 0
    first_resized.resize((2, 2))
    for c in first_resized, TensorContainer(rank=2), TensorContainer((1, 1)):
        with pytest.raises(ValueError, match="rank 2"):
            c.resize(4)


def test_rows_slices_and_the_flat_matrix_are_views():
    c = counting(3, 2, 3)
    c[0] += 100
    c.slice(1, 3)[1, 0] = -1
    c.flat_to_2d()[3] *= 2
    assert [row[0] for row in c.flat_to_2d()] == [100, 103, 6, 18, -1, 15]
    assert TensorContainer(5).flat_to_2d().shape == (1, 5)


def test_bounds_are_checked():
    c = counting(3, 2)
    for begin, end in (-1, 2), (2, 1), (0, 4):
        with pytest.raises(IndexError):
            c.slice(begin, end)
    with pytest.raises(IndexError):
        c[3]


def test_containers_follow_one_another_in_a_stream():
    stream, c = io.BytesIO(), TensorContainer(rank=3)
    counting(1, 2, 3).save_binary(stream)
    counting(2, 0, 1, pad=False).save_binary(stream)
    assert stream.getvalue() == struct.pack("<3I6f3I", 3, 2, 1, *range(6), 1, 0, 2)
    stream.seek(0)
    c.load_binary(stream)
    assert c.tolist() == [[[0, 1, 2], [3, 4, 5]]]
    c.load_binary(stream)
    assert c.shape == (2, 0, 1)


@pytest.mark.parametrize(
    "data", [b"", b"\1\0\0\0\1", struct.pack("<2I3f", 2, 2, 0, 0, 0), b"\xff" * 12]
)
def test_truncated_input_leaves_the_container_as_it_was(data):
    c = counting(1, 2)
    with pytest.raises(ValueError, match="truncated"):
        c.load_binary(io.BytesIO(data))
    assert c.tolist() == [[0, 1]]


def test_loading_needs_a_rank():
    with pytest.raises(ValueError, match="needs a rank"):
        TensorContainer().load_binary(io.BytesIO(bytes(8)))
