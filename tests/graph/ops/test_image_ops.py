"""Convolutions and resizing in any geometry against PyTorch, and what they refuse."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from singa_py import graph as g
from tests.graph.ops.image_op_cases import conv_row, image_row
from tests.graph.ops.op_cases import Case
from tests.graph.ops.test_ops import assert_matches_pytorch, operands


def check(row):
    case = Case(*row)
    assert_matches_pytorch(case, operands(case))


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


# Groups, and each one's channels and filters: dense, grouped, depthwise, and in narrow groups.
groupings = st.sampled_from([(1, 2, 3), (2, 3, 2), (17, 1, 1), (8, 1, 2), (9, 3, 2)])


@settings(max_examples=80)
@given(groupings, pairs(1, 9), pairs(1, 3), pairs(1, 4), pairs(0, 4), pairs(1, 3))
def test_any_convolution(grouping, lengths, kernel, stride, padding, dilation):
    groups, channels, filters = grouping
    axes = zip(lengths, kernel, padding, dilation, strict=True)
    assume(all(n + 2 * pad > (size - 1) * gap for n, size, pad, gap in axes))
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    shapes = (groups * channels, *lengths), (groups * filters, channels, *kernel)
    check(conv_row(2, "conv2d", *shapes, **options))


@settings(max_examples=80)
@given(groupings, pairs(1, 5), pairs(1, 3), pairs(1, 4), pairs(0, 2), pairs(1, 3), pairs(0, 3))
def test_any_transposed_convolution(grouping, lengths, kernel, stride, padding, dilation, extra):
    groups, channels, filters = grouping
    extra = np.mod(extra, np.maximum(stride, dilation))
    reach = np.subtract(lengths, 1) * stride + np.subtract(kernel, 1) * dilation + extra
    assume(all(reach >= np.multiply(padding, 2)))
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    shapes = (groups * channels, *lengths), (groups * channels, filters, *kernel)
    check(conv_row(2, "conv_transpose2d", *shapes, output_padding=extra.tolist(), **options))


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
def test_same_padding_puts_the_odd_row_and_column_last():
    check(conv_row(2, "conv2d", (2, 4, 5), (3, 2, 2, 4), padding="same"))


def test_a_depthwise_gradient_of_several_bands():
    case = Case(*conv_row(2, "conv2d", (2, 19, 67), (2, 1, 3, 3), padding=1, groups=2))
    assert_matches_pytorch(case, [x / 4 for x in operands(case)])


@given(pairs(1, 12), pairs(1, 17), st.tuples(*[st.sampled_from([1, 1.1, 1.5, 2, 2.3, 3])] * 2))
def test_any_resizing(lengths, size, factors):
    image = (2, *lengths)
    for target in {"size": size}, {"scale_factor": factors}:
        check(image_row(2, "upsample", image, **target))
        for aligned in (False, True):
            check(image_row(2, "upsample", image, mode="bilinear", align_corners=aligned, **target))
    for kind in ("adaptive_avg_pool2d", "adaptive_max_pool2d"):
        check(image_row(2, kind, image, size))


@pytest.mark.parametrize(
    ("function", "shapes", "options", "message"),
    [
        (g.conv1d, [(3, 4, 4), (2, 3, 2)], {}, r"conv1d of \(3, 4, 4\).*\(channels, length\)"),
        (g.conv1d, [(3, 4), (2, 3, 2, 2)], {}, "the filters need three axes"),
        (g.conv1d, [(3, 4), (2, 3, 3)], {"dilation": 2}, "a dilated kernel of 5 is larger"),
        (g.conv1d, [(3, 4), (2, 3, 3)], {"stride": (1, 1)}, r"the stride must be .* not \(1, 1\)"),
        (g.conv2d, [(4, 4, 4), (3, 2, 1, 1)], {"groups": 2}, "cannot both be split into 2 groups"),
        (g.conv2d, [(4, 4, 4), (2, 4, 1, 1)], {"groups": 2}, "filters, of 2 channels"),
        (g.conv2d, [(4, 4, 4), (2, 4, 1, 1)], {"groups": 0}, "one or more groups"),
        (g.conv2d, [(4, 4, 4), (2, 4, 1, 1)], {"padding": "full"}, "padding must be .* 'full'"),
        (g.conv2d, [(4, 4, 4), (2, 4, 1, 1)], {"padding": "same", "stride": 2}, "a stride of 1"),
        (g.conv_transpose1d, [(4, 4), (2, 4, 1)], {}, "of 4 along their first axis"),
        (g.conv_transpose1d, [(4, 4), (4, 2, 1), (4,)], {}, "one vector of 2"),
        (g.conv_transpose1d, [(4, 4), (4, 2, 1)], {"output_padding": 1}, "below the stride"),
        (g.conv_transpose1d, [(4, 4), (4, 2, 1)], {"padding": 2}, "leaves nothing"),
        (g.pad, [(2, 3)], {"padding": (1, 1, 1)}, "two widths for each padded axis"),
        (g.pad, [(2, 3)], {"padding": (1, 1), "mode": "edge"}, "must be one of .* 'edge'"),
        (g.pad, [(2, 3)], {"padding": (3, 0), "mode": "reflect"}, "at most 2, not 3"),
        (g.pad, [(2, 3)], {"padding": (0, 4), "mode": "circular"}, "at most 3, not 4"),
        (g.pad, [(2, 3)], {"padding": (-1, 0), "mode": "replicate"}, "only constant padding"),
        (g.pad, [(2, 3)], {"padding": (-1, -2)}, "cuts away a whole axis"),
        (g.pad, [(2, 3)], {"padding": (1, 1), "value": 1e39}, "too large for a float32"),
        (g.upsample, [(3,)], {"size": 4}, r"needs examples of \(channels, length\) or"),
        (g.upsample, [(2, 3)], {}, "either a size or a scale_factor"),
        (g.upsample, [(2, 3)], {"scale_factor": 0.3}, "give sizes from 1"),
        (g.upsample, [(2, 3)], {"size": 4, "mode": "bilinear"}, "must be 'nearest' or 'linear'"),
        (g.upsample, [(2, 3)], {"size": 4, "align_corners": True}, "align_corners needs"),
        (g.adaptive_max_pool2d, [(2, 3)], {"size": 1}, r"\(channels, height, width\)"),
        (g.adaptive_avg_pool1d, [(2, 3)], {"size": 0}, "the size must be a whole number from 1"),
    ],
)
def test_a_misfit_is_refused_where_the_node_is_added(cg, function, shapes, options, message):
    inputs = [cg.add_input(shape, np.zeros(shape)) for shape in shapes]
    with pytest.raises(ValueError, match=message):
        function(*inputs, **options)
