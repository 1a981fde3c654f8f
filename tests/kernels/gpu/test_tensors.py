import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from singa_py import random, tensor
from singa_py.kernels import backends
from singa_py.kernels.runtime import devices
from singa_py.random import Random, cpu, cpu_pinned, gpu, random_exponential
from singa_py.tensor import Tensor
from tests.kernels.gpu.machine import needs_the_extra

pytestmark = [needs_the_extra, pytest.mark.usefixtures("simulated")]


@pytest.fixture
def launched():
    names, driver = [], backends.open_gpu(1).driver
    prepare = driver.prepare
    driver.prepare = lambda *call: names.append(call[0].name) or prepare(*call)
    return names


def test_a_tensor_knows_where_it_lies():
    there = Tensor([[1, 2, 3], [4, 5, 6]], ctx="gpu(1)")
    assert {x.ctx for x in (there, there.T, there[1], there.copy())} == {gpu(1)}
    assert not there.dev_cpu and np.shares_memory(Tensor(there, ctx=gpu(1)), there)
    for ctx in cpu(), cpu_pinned(1), gpu(0):
        moved = Tensor(there.T, ctx=ctx)
        assert (moved.ctx, moved.dev_cpu) == (ctx, ctx != gpu(0))
        assert moved.tolist() == [[1, 4], [2, 5], [3, 6]] and not np.shares_memory(moved, there)
    assert tensor.ones(2, dtype="int8", ctx="gpu(0)").tolist() == [1, 1]
    assert tensor.zeros(2, ctx="cpu_pinned(0)").tolist() == [0, 0]


def test_its_memory_is_freed_with_its_last_view():
    driver = backends.open_gpu(0).driver
    row = tensor.zeros(10, 10, ctx="gpu(0)")[3]
    assert driver.size - driver.free_bytes() == 400
    del row
    gc.collect()
    assert driver.free_bytes() == driver.size


def test_formulas_run_where_their_tensors_are(launched):
    values = np.random.default_rng(0).standard_normal((2, 3, 3), np.float32)
    results = []
    for ctx in "cpu(0)", "gpu(1)":
        a, b = Tensor(values[0].copy(), ctx=ctx), Tensor(values[1])
        a[...] = 2 - a.T / (b * a + 0.1)
        results.append((a.tolist(), Tensor(a * 3).tolist()))
    assert results[0] == results[1] and "elementwise.divide" in launched


def test_draws_are_the_cpus(launched):
    results = []
    for ctx in "cpu(0)", "cpu_pinned(0)", "gpu(1)":
        random.seed(3)
        draws = random_exponential(4, (2, 3), ctx=ctx), Random(3).gaussian(5, ctx)
        assert {str(x.ctx) for x in draws} == {ctx}
        results.append([x.tolist() for x in draws])
    assert results[0] == results[1] == results[2]
    assert launched == ["philox.words", "doubles.log", "normal.draw"]


def test_another_threads_draws_stay_on_the_cpu(launched):
    with devices.using(backends.open_gpu(1)), ThreadPoolExecutor() as others:
        others.submit(Random(3).gaussian, 5).result()
    assert not launched


def test_a_wrong_index():
    with pytest.raises(ValueError, match=r"gpu\(2\) is not available: this machine has 2 GPU"):
        tensor.zeros(0, ctx="gpu(2)")
