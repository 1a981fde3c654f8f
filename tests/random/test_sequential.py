from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from singa_py.random import Random, Stream
from singa_py.tensor import Tensor, TensorContainer
from tests.reference import assert_same_bits


def test_draw_n_is_split_n_and_seed_starts_again():
    random, stream = Random(7), Stream(7)
    for _ in range(2):
        assert_same_bits(np.asarray(random.uniform((2, 3))), stream.split(0).uniform((2, 3)))
        assert_same_bits(np.asarray(random.gaussian(5)), stream.split(1).normal(5))
        dst = np.empty(4)
        random.sample_gaussian(dst, mu=3, sigma=2)
        assert dst.tolist() == stream.split(2).normal(4, 3, 2, dtype=np.float64).tolist()
        random.seed(7)


def test_results_are_tensors_that_share_no_buffer():
    random = Random(1)
    results = [random.uniform(4), random.gaussian(4), random.uniform(4), random.gaussian(4)]
    assert all(isinstance(result, Tensor) for result in results)
    assert len({tuple(result.tolist()) for result in results}) == 4


def test_rows_are_filled_in_order_and_padding_is_skipped():
    expected = Stream(1).split(0).uniform((3, 5), 2, 4)
    padded = TensorContainer((3, 5))
    padded.storage[:] = -1
    for dst in (padded, Tensor(5, 3).T, np.empty((3, 10), np.float32)[::-1, ::2]):
        Random(1).sample_uniform(dst, a=2, b=4)
        assert_same_bits(np.asarray(dst), expected)
    assert (padded.storage.reshape(3, 8)[:, 5:] == -1).all()


@pytest.mark.parametrize("sigma", [0, -1, -np.inf])
def test_no_deviation_fills_in_the_mean_and_draws_nothing(sigma):
    random, dst = Random(1), Tensor(3)
    random.sample_gaussian(dst, 2.5, sigma)
    assert dst.tolist() == [2.5] * 3
    assert random.uniform(3).tolist() == Random(1).uniform(3).tolist()


@pytest.mark.parametrize(
    ("name", "dst", "settings", "message"),
    [
        ("sample_uniform", np.zeros(2), (1, 0), "no float64 lies"),
        ("sample_uniform", np.zeros(2, int), (), "dtype is"),
        ("sample_uniform", [0.0], (), "a destination is"),
        ("sample_uniform", np.broadcast_to(0.0, 2), (), "read-only"),
        ("sample_gaussian", np.zeros(2), (0, np.nan), "sigma is"),
        ("sample_gaussian", np.zeros(2), (np.nan, 0), "mean is"),
    ],
)
def test_a_refused_call_changes_nothing(name, dst, settings, message):
    random = Random(1)
    with pytest.raises(ValueError, match=message):
        getattr(random, name)(dst, *settings)
    assert not np.any(dst)
    assert random.uniform(3).tolist() == Random(1).uniform(3).tolist()


def test_threads_never_get_the_same_draw():
    random = Random(1)
    with ThreadPoolExecutor(4) as threads:
        firsts = [result[0] for result in threads.map(random.uniform, [5000] * 100)]
    assert sorted(firsts) == sorted(Stream(1).split(n).uniform(()) for n in range(100))
