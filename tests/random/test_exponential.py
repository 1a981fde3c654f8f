import math

import numpy as np
import pytest

from singa_py.random import (
    RandomExponentialParam,
    Stream,
    cpu,
    cpu_pinned,
    gpu,
    random_exponential,
    seed,
)
from singa_py.tensor import Tensor, TensorContainer


def first_draw(shape, lam=1.0, dtype=np.float32):
    """Seeds `random_exponential`, and returns what it must give next."""
    seed(5)
    return Stream(5).split(0).exponential(shape, lam, dtype=dtype).tolist()


@pytest.mark.parametrize(
    "ctx", [None, "cpu(0)", "cpu(12)", "cpu_pinned(1)", cpu(), cpu(3), cpu_pinned(0)]
)
def test_every_cpu_gives_the_seeds_numbers_and_moves_on(ctx):
    expected = first_draw((2, 3), 4)
    result = random_exponential(4, (2, 3), ctx=ctx)
    assert isinstance(result, Tensor) and result.tolist() == expected
    assert random_exponential(4, (2, 3), ctx=ctx).tolist() != expected


def test_an_empty_shape_gives_a_scalar_and_a_zero_size_an_empty_tensor():
    expected = first_draw(())
    scalar = random_exponential(shape=())
    assert scalar.is_scalar and scalar.item() == expected
    for shape in ((0,), (2, 0, 3)):
        assert random_exponential(shape=shape).shape == shape


def test_an_infinite_rate_gives_zeros():
    assert np.asarray(random_exponential(math.inf, 9)).tobytes() == bytes(36)


@pytest.mark.parametrize(
    "out", [Tensor(2, 3, dtype="float16"), TensorContainer((2, 3)), np.empty((3, 2)).T]
)
def test_out_is_filled_and_returned(out):
    for agreeing in ({}, {"shape": (2, 3), "dtype": out.dtype.name}):
        expected = first_draw((2, 3), 2, out.dtype)
        assert random_exponential(2, out=out, **agreeing) is out
        assert out.tolist() == expected


def test_the_parameter_objects_setters_chain():
    param, out = RandomExponentialParam(), Tensor(4, dtype="float64")
    assert param.set_lam(3).set_shape(4).set_dtype("float64").set_ctx("cpu(0)") is param
    expected = first_draw(4, 3, np.float64)
    assert random_exponential(param).tolist() == expected
    assert random_exponential(param.set_out(out)) is out
    with pytest.raises(ValueError, match=r"gpu\(1\) is not available"):
        random_exponential(param.set_ctx(gpu(1)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *[({"lam": lam}, "lam is") for lam in (0, -1, math.nan, -math.inf, "2", None)],
        ({"lam": RandomExponentialParam()}, "not both"),
        ({"shape": None}, "needs a shape"),
        ({"shape": -1}, "size of a shape"),
        ({"dtype": "int32"}, "dtype is"),
        *[({"ctx": ctx}, "ctx is") for ctx in ("cpu", "cpu()", "cpu(-1)", "cpu(0) ", "", 0, cpu)],
        ({"ctx": "tpu(0)"}, "a device is"),
        *[({"ctx": ctx}, r"gpu\(0\) is not available") for ctx in ("gpu(0)", gpu())],
        ({"out": Tensor(1, 2)}, r"shape is 2, but out's is \(1, 2\)"),
        ({"out": Tensor(2), "dtype": "float64"}, "float64, but out's is float32"),
        ({"out": Tensor(2, dtype="int32")}, "dtype is"),
        ({"out": [0.0, 0.0]}, "a destination is"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        random_exponential(**{"shape": 2} | arguments)


def test_a_device_number_is_checked():
    with pytest.raises(ValueError, match="device's number"):
        cpu(-1)
