import numpy as np
import pytest
from PIL import Image

from singa_py.kernels.nn.pictures import resized, resized_middle


@pytest.mark.parametrize("old", [(1, 1), (7, 5), (32, 32), (301, 97)])
@pytest.mark.parametrize("new", [(1, 1), (7, 9), (32, 32), (64, 3)])
def test_resizing_is_pillows_bilinear_but_for_rounding(old, new):
    picture = np.random.default_rng(0).integers(0, 256, (*old, 3), np.uint8)
    expected = np.asarray(Image.fromarray(picture).resize(new[::-1], Image.BILINEAR), int)
    difference = resized(picture, *new) - expected
    assert abs(difference).max() <= 1
    assert abs(difference.mean()) < 0.1


def test_resizing_rounds_exact_means_half_up():
    assert resized(np.array([[[0], [255]]], np.uint8), 1, 1).item() == 128
    assert resized(np.array([[[0], [100]]], np.uint8), 1, 4).ravel().tolist() == [0, 25, 75, 100]


@pytest.mark.parametrize("filter", ["bilinear", "bicubic"])
@pytest.mark.parametrize("old", [(1, 1), (7, 5), (32, 32), (301, 97)])
@pytest.mark.parametrize(("size", "shape"), [((32, 32), (32, 32)), ((75, 20), (18, 17))])
def test_the_middle_of_a_resized_picture_is_pillows(filter, old, size, shape):
    picture = np.random.default_rng(0).integers(0, 256, (*old, 3), np.uint8)
    whole = np.asarray(
        Image.fromarray(picture).resize(size[::-1], Image.Resampling[filter.upper()])
    )
    top, left = np.subtract(size, shape) // 2
    expected = whole[top : top + shape[0], left : left + shape[1]]
    difference = resized_middle(picture, size, shape, filter) - expected.astype(int)
    # Pillow 13 takes the height of a tall picture first, and so rounds otherwise.
    assert abs(difference).max() <= (old[0] > 2 * old[1])
