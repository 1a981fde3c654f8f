"""Convolution, pooling and resizing"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from singa_py.pytorch.importer.problems import MixesExamples, Unsupported
from singa_py.pytorch.importer.rules.indexing import gathered, indexed
from singa_py.pytorch.importer.rules.reductions import first_position, largest
from singa_py.pytorch.importer.rules.shapes import padded
from singa_py.pytorch.importer.rules.table import AtenCall, rule
from singa_py.pytorch.importer.values.layout import has_batch, per_example
from singa_py.pytorch.importer.values.tensors import LazyTensor, constant
from singa_py.pytorch.importer.values.writer import Emitted


def _per_axis(sizes: Sequence[int], axes: int) -> list[int]:
    return list(sizes) * (axes // len(sizes))


def weights_of(*tensors: LazyTensor | None) -> list[Emitted | None]:
    if any(x is not None and x.batch_axis is not None for x in tensors):
        raise MixesExamples("uses the examples as the weights of a layer")
    return [x.dense() if x else None for x in tensors]


def each_in_example(
    x: LazyTensor, rank: int, function: Callable[[int, Emitted], Emitted]
) -> Emitted:
    """Applies an op that takes one item of `rank` axes, where an example may have several, as it
    has after `view(batch * frames, ...)`. The function also gets the item's number."""
    count, shape = per_example(math.prod(x.shape[:-rank])), x.shape[-rank:]
    if count == 1:
        return function(0, x.dense(shape))
    items = x.dense([count, *shape])
    results = [function(i, items.sliced(0, i, i + 1).reshaped(shape)) for i in range(count)]
    return x.writer.emit("concat", *results, axis=0)


def _convolved(
    call: AtenCall,
    op: str,
    x: LazyTensor,
    weight: LazyTensor,
    bias: LazyTensor | None,
    groups: int,
    **window: Any,
) -> LazyTensor:
    axes = weight.ndim - 2
    if any(map(has_batch, x.shape[-axes - 1 :])):
        raise MixesExamples("convolves along the batch axis")
    window = {k: n if isinstance(n, str) else _per_axis(n, axes) for k, n in window.items()}
    count = per_example(math.prod(x.shape[: -axes - 1]))
    if axes == 1 and count > 1:
        # An example's signals become the rows of one image, with a filter of one row.
        for key, sizes in window.items():
            window[key] = sizes if isinstance(sizes, str) else [int("padding" not in key), *sizes]
        image = x.permute(1, 0, 2).dense([x.shape[1], count, x.shape[2]])
        result = image.then(op, *weights_of(weight.unsqueeze(2), bias), groups=groups, **window)
        return x.like(result, [call.shape[1], x.shape[0], call.shape[2]]).permute(1, 0, 2)
    weights = weights_of(weight, bias)
    result = each_in_example(
        x, axes + 1, lambda _, y: y.then(op, *weights, groups=groups, **window)
    )
    return x.like(result, call.shape)


@rule("conv1d conv2d")
def _conv(
    call: AtenCall, x: LazyTensor, weight: LazyTensor, bias: LazyTensor | None, *options: Any
) -> LazyTensor:
    stride, padding, dilation, groups = options
    return _convolved(
        call, "conv", x, weight, bias, groups, stride=stride, padding=padding, dilation=dilation
    )


@rule("conv_transpose1d conv_transpose2d")
def _conv_transpose(
    call: AtenCall, x: LazyTensor, weight: LazyTensor, bias: LazyTensor | None, *options: Any
) -> LazyTensor:
    window = dict(
        zip(("stride", "padding", "output_padding", "groups", "dilation"), options, strict=True)
    )
    return _convolved(call, "conv_transpose", x, weight, bias, **window)


def _over_planes(x: LazyTensor, lengths: Sequence[int], op: str, **settings: Any) -> LazyTensor:
    """An op on the last axes, which brings them to `lengths`. All others count as channels."""
    leading, own = x.shape[: -len(lengths)], x.shape[-len(lengths) :]
    if any(map(has_batch, own)):
        raise MixesExamples("pools or resizes along the batch axis")
    planes = x.dense([per_example(math.prod(leading)), *own])
    return x.like(planes.then(op, **settings), [*leading, *lengths])


class _Windows:
    """Those of a pooling. With `ceil_mode`, the last ones may pass the end of the padding."""

    def __init__(self, x: LazyTensor, lengths: Sequence[int], *sizes: Sequence[int]) -> None:
        kernel, stride, padding, dilation = sizes
        self.x, self.lengths, axes = x, lengths, len(lengths)
        self.kernel, self.stride = _per_axis(kernel, axes), _per_axis(stride or kernel, axes)
        self.padding = _per_axis(padding, axes)
        options = lengths, self.kernel, self.stride, self.padding, _per_axis(dilation, axes)
        self.taps = [
            step * np.arange(count)[:, None] + gap * np.arange(size) - before
            for count, size, step, before, gap in zip(*options, strict=True)
        ]
        """For each axis, the positions that each window reads."""
        ends = zip(self.taps, x.shape[-axes:], self.padding, strict=True)
        self.after = [max(before, int(taps.max()) + 1 - length) for taps, length, before in ends]

    def padded(self, value: float) -> LazyTensor:
        sides = zip(self.padding[::-1], self.after[::-1], strict=True)
        return padded(self.x, [width for pair in sides for width in pair], value=value)

    def pooled(self, kind: str, value: float) -> LazyTensor:
        x, padding = self.x, self.padding
        if self.after != padding:
            x, padding = self.padded(value), [0] * len(padding)
        window = {"kernel": self.kernel, "stride": self.stride, "padding": padding}
        return _over_planes(x, self.lengths, "pool", kind=kind, **window)


def _max_pool(axes: int) -> Callable[..., Any]:
    def apply(call: AtenCall, x: LazyTensor, *options: Any) -> list[LazyTensor | None]:
        windows = _Windows(x, call.shape[-axes:], *options[:4])
        if set(options[3]) == {1} and (len(call.results) == 1 or 1 in call.unused):
            return [windows.pooled("max", -math.inf), None][: len(call.results)]
        # Each window is gathered whole. A tap in the padding repeats one inside the same window.
        places = np.zeros((1, 1), np.int64)
        for taps, length in zip(windows.taps, x.shape[-axes:], strict=True):
            is_inside = (taps >= 0) & (taps < length)
            taps = np.where(
                is_inside, taps, np.take_along_axis(taps, is_inside.argmax(1)[:, None], 1)
            )
            places = places[:, None, :, None] * length + taps[None, :, None, :]
            places = places.reshape(-1, math.prod(places.shape[2:]))
        flat, table = x.reshape(*x.shape[:-axes], -1), constant(call.writer, places)
        values = indexed(flat, [*[None] * (flat.ndim - 1), table], "max pooling")
        best = largest(values, [-1])
        positions = gathered(
            table.expand(*values.shape), -1, first_position(values, best, -1), "max pooling"
        )
        return [y.reshape(*call.shape) for y in (best, positions)[: len(call.results)]]

    return apply


def _avg_pool(axes: int) -> Callable[..., Any]:
    def apply(call: AtenCall, x: LazyTensor, *options: Any) -> LazyTensor:
        kernel, stride, padding, _, counts_padding = options[:5]
        divisor = options[5] if axes == 2 else None
        windows = _Windows(x, call.shape[-axes:], kernel, stride, padding, [1])
        counts = np.ones((), np.int64)
        for taps, length, before in zip(
            windows.taps, x.shape[-axes:], windows.padding, strict=True
        ):
            margin = before if counts_padding else 0
            counts = np.multiply.outer(
                counts, ((taps >= -margin) & (taps < length + margin)).sum(1)
            )
        factors = math.prod(windows.kernel) / (np.array(divisor) if divisor else counts)
        mean = windows.pooled("avg", 0)
        return mean if (factors == 1).all() else mean * constant(call.writer, factors)

    return apply


def _adaptive_pool(kind: str) -> Callable[..., Any]:
    def apply(call: AtenCall, x: LazyTensor, size: list[int]) -> list[LazyTensor | None]:
        """Without the indices."""
        return [_over_planes(x, size, "adaptive_pool", kind=kind, size=size), None][
            : len(call.results)
        ]

    apply.__doc__ = apply.__doc__ if kind == "max" else None
    return apply


for _axes in (1, 2):
    rule(f"max_pool{_axes}d max_pool{_axes}d_with_indices")(_max_pool(_axes))
    rule(f"avg_pool{_axes}d")(_avg_pool(_axes))
for _kind in ("avg", "max"):
    rule(f"adaptive_{_kind}_pool1d adaptive_{_kind}_pool2d")(_adaptive_pool(_kind))


@rule("avg_pool3d")
def _avg_pool3d(
    call: AtenCall, x: LazyTensor, kernel: Any, stride: Any, padding: Any, *options: Any
) -> Any:
    """Along its first axis alone, as `LocalResponseNorm` uses it."""
    window = [_per_axis(sizes, 3) for sizes in (kernel, stride or kernel, padding)]
    if [sizes[1:] for sizes in window] != [[1, 1], [1, 1], [0, 0]]:
        raise Unsupported("pooling over three axes is not supported")
    flat = call._replace(shape_of=lambda _: (*call.shape[:-2], math.prod(call.shape[-2:])))
    planes = x.reshape(*x.shape[:-2], -1)
    return _avg_pool(2)(flat, planes, *(sizes[:2] for sizes in window), *options).reshape(
        *call.shape
    )


def _upsampled(
    call: AtenCall, x: LazyTensor, size: Any, factors: Any, **settings: Any
) -> LazyTensor:
    return _over_planes(x, call.shape[2:], "upsample", size=size, scale_factor=factors, **settings)


@rule("upsample_nearest1d.vec upsample_nearest2d.vec")
def _nearest(call: AtenCall, x: LazyTensor, size: Any, factors: Any) -> LazyTensor:
    return _upsampled(call, x, size, factors)


@rule("upsample_linear1d.vec upsample_bilinear2d.vec")
def _linear(call: AtenCall, x: LazyTensor, size: Any, aligned: bool, factors: Any) -> LazyTensor:
    mode = "linear" if x.ndim == 3 else "bilinear"
    return _upsampled(call, x, size, factors, mode=mode, align_corners=aligned)
