"""Winograd's convolution: its error, its stated order of sums, and when it is chosen."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file

import singa_py
from singa_py import graph as g
from singa_py.graph import Dim
from singa_py.graph.algorithms import fast_algorithms
from singa_py.graph.computation import separate_graph
from singa_py.kernels.nn.convolutions import winograd, winograd_steps
from singa_py.kernels.nn.windows import Window
from singa_py.kernels.runtime.program import Program
from singa_py.kernels.runtime.threads import set_threads
from tests.graph.ops.op_cases import Case
from tests.graph.ops.test_layer_ops import Model
from tests.graph.plan.test_plan import assert_plan_equals_eager
from tests.reference import assert_same_bits, normal, tree

# The images (N, H, W, C), the number of filters, the padding and the grain.
SHAPES = {
    "large tiles": ((3, 8, 12, 16), 16, (1, 1), 2),
    "small tiles": ((5, 3, 6, 32), 48, (1, 1), 1),
    "tiles over the edge, odd channels": ((3, 7, 11, 19), 35, (1, 1), 3),
    "other tiles in backward": ((2, 8, 8, 17), 21, (0, 0), 1),
    "padding wider than the filter": ((2, 4, 5, 25), 16, (3, 2), 2),
    "several bands": ((5, 40, 40, 16), 17, (1, 1), 3),
    "several blocks of the filters": ((2, 6, 6, 65), 130, (1, 1), 2),
    "several shares of kept points": ((2, 20, 20, 81), 66, (1, 1), 1),
    "too many points to keep": ((3, 8, 36, 130), 230, (1, 1), 3),
    "one tile": ((1, 4, 4, 16), 16, (1, 1), 1),
}


def operands(name):
    shape, count, padding, _ = SHAPES[name]
    window = Window((3, 3), (1, 1), padding)
    gradient = normal(3, shape[0], *window.positions(*shape[1:3]), count)
    return normal(0, *shape), normal(1, count, shape[3], 3, 3), normal(2, count), gradient, window


def passes(x, filters, bias, gradient, window, grain, sums=1, relu=False):
    """The result, the images' gradient, and that of the filters in `sums` rows."""
    program, shapes = Program(), (gradient.shape, x.shape, (sums, *filters.shape))
    out, of_x, of_filters = (np.full(shape, np.nan, np.float32) for shape in shapes)
    winograd.convolve(program, out, x, filters, window, bias, relu)
    winograd.image_gradient(program, of_x, gradient, filters, window)
    winograd.filter_gradient(program, of_filters, x, gradient, window, grain)
    program.run()
    return out, of_x, of_filters


def in_float64(x, filters, bias, gradient, window):
    x, filters, gradient = (array.astype(np.float64) for array in (x, filters, gradient))
    (top, left), (height, width) = window.padding, gradient.shape[1:3]
    padded = np.pad(x, [(0, 0), (top, top), (left, left), (0, 0)])
    windows, of_x = sliding_window_view(padded, (3, 3), (1, 2)), np.zeros_like(padded)
    for i, j in np.ndindex(3, 3):
        of_x[:, i : i + height, j : j + width] += gradient @ filters[:, :, i, j]
    return (
        np.tensordot(windows, filters, [(3, 4, 5), (1, 2, 3)]) + bias,
        of_x[:, top : top + x.shape[1], left : left + x.shape[2]],
        np.tensordot(gradient, windows, [(0, 1, 2)] * 2)[None],
    )


@pytest.mark.parametrize("name", SHAPES)
def test_all_passes_are_near_float64(name):
    arrays = operands(name)
    for ours, exact in zip(passes(*arrays, SHAPES[name][3]), in_float64(*arrays), strict=True):
        assert np.abs(ours - exact).max() < 2e-5 * np.abs(exact).max()


@pytest.mark.parametrize("name", SHAPES)
def test_the_steps_of_a_gpu_give_the_bits_of_any_threads(name, monkeypatch):
    arrays, results = (*operands(name), SHAPES[name][3]), []
    for threads in (1, 3):
        set_threads(threads)
        results.append(passes(*arrays, relu=True))
    monkeypatch.setattr(winograd, "winograd_blocks", winograd_steps)
    for stated, *others in zip(passes(*arrays, relu=True), *results, strict=True):
        for ours in others:
            assert_same_bits(ours, stated)


@pytest.mark.parametrize("name", ["large tiles", "small tiles", "several bands"])
def test_a_grain_has_the_same_bits_alone(name):
    (x, filters, bias, gradient, window), grain = operands(name), SHAPES[name][3]
    grains = [slice(start, start + grain) for start in range(0, len(x), grain)]
    alone = [passes(x[own], filters, bias, gradient[own], window, len(x[own])) for own in grains]
    together = passes(x, filters, bias, gradient, window, grain, len(grains))
    for ours, parts in zip(together, zip(*alone, strict=True), strict=True):
        assert_same_bits(ours, np.concatenate(parts))
    assert_same_bits(passes(x, filters, bias, gradient, window, grain)[2][0], tree(together[2]))


@pytest.mark.parametrize("pools", [False, True])
def test_a_plan_equals_eager_evaluation(pools):
    def layer(x, filters, bias):
        x = g.relu(g.conv2d(x, filters, bias, padding=1))
        return g.max_pool2d(x, 2) if pools else x

    case = Case("", [(7, 17, 8, 7), (1, 18, 17, 3, 3), (1, 18)], layer, None)
    set_threads(2)
    with fast_algorithms(True):
        assert_plan_equals_eager(Model(case), normal(0, *case.shapes[0]), 2)


def is_winograd(image, filters, allowed=True, **options):
    with separate_graph() as cg, fast_algorithms(allowed):
        x, weights = (cg.add_input(shape, np.zeros(shape)) for shape in (image, filters))
        g.conv2d(x, weights, **{"padding": 1} | options)
        return cg._nodes.ops[-1].is_winograd


def test_it_is_chosen_only_where_it_is_allowed_and_halves_the_work():
    assert is_winograd((16, 8, 8), (16, 16, 3, 3))
    assert is_winograd((16, 3, 3), (16, 16, 3, 3), padding="same")
    assert not is_winograd((16, 8, 8), (16, 16, 3, 3), allowed=False)
    for image, filters in [
        ((16, 2, 2), (16, 16, 3, 3)),
        ((16, 1, 64), (16, 16, 3, 3)),
        ((15, 8, 8), (16, 15, 3, 3)),
        ((16, 8, 8), (15, 16, 3, 3)),
        ((16, 8, 8), (16, 16, 3, 1)),
    ]:
        assert not is_winograd(image, filters)
    assert not is_winograd((32, 8, 8), (32, 16, 3, 3), groups=2)
    assert not is_winograd((16, 8, 8), (16, 16, 3, 3), stride=2)
    assert not is_winograd((16, 8, 8), (16, 16, 3, 3), dilation=2)


def test_an_image_that_is_too_small_is_refused_as_usual():
    with pytest.raises(ValueError, match="conv2d"):
        is_winograd((16, 1, 1), (16, 16, 3, 3), padding=0)


@pytest.mark.parametrize("is_fast", [False, True])
def test_a_run_predicts_by_the_algorithm_of_its_job(is_fast, tmp_path):
    x = normal(0, 4, 16, 4, 4)
    layers = [{"type": "conv2d", "filters": 16, "kernel": 3, "padding": 1, "bias": False}]
    job = {
        "data": {"train": {"x": x, "y": x}, "normalize": "none"},
        "model": {"layers": layers, "loss": "mse", "fast_algorithms": is_fast},
        "train": {"batch": 4, "steps": 1},
        "updater": {"type": "sgd", "lr": 0.1},
    }
    singa_py.train(job, tmp_path / "run", threads=1)
    run = singa_py.load(tmp_path / "run")
    weight = load_file(tmp_path / "run" / "model.safetensors")["0.weight"]
    for allowed in (False, True):
        with separate_graph() as cg, fast_algorithms(allowed):
            inputs = cg.add_input(Dim(x.shape[1:], len(x)), x), cg.add_input(weight.shape, weight)
            value = cg.get_value(g.conv2d(*inputs, padding=1))
        assert np.array_equal(run.predict(x, layer=0), value) == (allowed == is_fast)
