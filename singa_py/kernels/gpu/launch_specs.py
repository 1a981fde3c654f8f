"""How each kernel is launched on a GPU: its items of work, threads per item, and what it writes.

Most kernels keep the CPU's source, and each thread group takes a `share` of 1. See `vectors.py`.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from singa_py.errors import JobError
from singa_py.kernels.gpu import bodies, product
from singa_py.kernels.gpu.translation import Translator
from singa_py.kernels.lang import LANES
from singa_py.kernels.nn.windows import STRETCH
from singa_py.kernels.pointwise import running_sums
from singa_py.kernels.runtime import Kernel, ceil_div

_THREADS_IN_BLOCK = 128


class _Spec(NamedTuple):
    writes: str
    """The names of the arguments that the kernel writes, separated by spaces."""
    items: Callable[..., int]
    """Gives the number of items. Its parameters name arguments of the call, or `tasks`."""
    group_size: int = 1
    body: Callable[..., None] | None = None
    """A function to run instead of the CPU kernel's."""
    make_body: Callable[..., Callable[..., None]] | None = None
    """Builds such a function. Its parameters name variables in the CPU kernel's closure."""
    constants: Mapping[str, int] = {}


def _each(size: int) -> int:
    return size


def _rows(rows: int) -> int:
    return rows


def _stretches(images: int, rows: int, columns: int) -> int:
    return images * rows * ceil_div(columns, STRETCH)


# The key is a kernel's name, or else the class or function that makes a family of kernels.
_SPECS = {
    "attention.attend": _Spec(
        "scratch statistics out of_k of_v of_bias", lambda tasks: tasks, LANES
    ),
    "batch_norm.affine": _Spec("out", _rows, LANES),
    "batch_norm.affine_gradient": _Spec("out", _rows, LANES),
    "batch_norm.block_sums": _Spec("sums products", lambda blocks: blocks, LANES),
    "copies.matrices": _Spec(
        "out", lambda matrices, rows, columns: matrices * rows * columns, body=bodies.transpose
    ),
    "copies.rows": _Spec("out", _each, body=bodies.copy),
    "depthwise.band_sums": _Spec(
        "out", lambda images, rows, band: images * ceil_div(rows, band), LANES
    ),
    "depthwise.correlate": _Spec("out", _stretches, LANES),
    "distributions.softmax": _Spec("out", _rows, LANES),
    "distributions.softmax_gradient": _Spec("out", _rows, LANES),
    "doubles._Function": _Spec("out", _each),
    "elementwise.Elementwise": _Spec("out", _each, make_body=bodies.elementwise),
    "gaussian.transform": _Spec("out", _each),
    "group_norm.block_gradients": _Spec("sums products", lambda blocks: blocks, LANES),
    "group_norm.block_moments": _Spec("sums squares", lambda blocks: blocks, LANES),
    "group_norm.group_gradients": _Spec("of_weight of_bias slope offset", lambda groups: groups),
    "group_norm.input_gradient": _Spec("out", lambda blocks: blocks, LANES),
    "group_norm.normalise": _Spec("out", lambda blocks: blocks, LANES),
    "group_norm.statistics": _Spec("mean scale gain", lambda groups: groups),
    "layer_norm.backward": _Spec("out", _rows, LANES),
    "layer_norm.forward": _Spec("out standard scales", _rows, LANES),
    "losses.hits": _Spec("out", _rows),
    "losses.label_weights": _Spec("out", _rows, body=bodies.label_weights),
    "losses.softmax_loss": _Spec("losses slopes", _rows, LANES),
    "normal.draw": _Spec("out angles", _each),
    "philox.step_as_float": _Spec("out", lambda: 1),
    "philox.uniform": _Spec("out", lambda examples, positions: examples * ceil_div(positions, 4)),
    "philox.words": _Spec("out", lambda rows, count: rows * count, body=bodies.words),
    "picks.add_picked": _Spec(
        "out", lambda examples, group, outer: ceil_div(examples, group) * outer
    ),
    "picks.first_largest": _Spec("out", _rows),
    "picks.pick": _Spec("out", lambda examples, outer: examples * outer),
    "picks.to_ids": _Spec("out", _each),
    "pictures.crop_and_flip": _Spec("out", lambda out: out.size, body=bodies.crop_and_flip),
    "pooling.boxes": _Spec("out", lambda images, rows: images * rows, LANES),
    "pooling.maximum": _Spec("out winners", lambda images, rows: images * rows, LANES),
    "pooling.route": _Spec("out", lambda images, height: images * height, LANES),
    "product.large_tiles": _Spec("out", lambda tasks: tasks, product.LARGE_SIDE**2),
    "product.small_tiles": _Spec("out", lambda tasks: tasks, product.SMALL_SIDE**2),
    "recurrence._backward_kernel": _Spec(
        "carried of_input of_state",
        lambda batch, units: batch * units,
        make_body=bodies.recurrent_step_back,
    ),
    "recurrence._forward_kernel": _Spec(
        "records factors out", lambda batch, units: batch * units, make_body=bodies.recurrent_step
    ),
    "resampling.blend": _Spec("out", _stretches, LANES),
    "rows._gather_kernel": _Spec("out", lambda out: out.size, body=bodies.gather_scaled),
    "rows.add_rows": _Spec("tables", lambda tasks, columns: tasks * columns, body=bodies.add_rows),
    "rows.take_rows": _Spec("out", lambda count: count, LANES),
    "running_sums.along_lines": _Spec("out", lambda count: ceil_div(count, running_sums._LINES)),
    "slopes.WithSlope": _Spec("out slopes", _each),
    "sparse.add_runs": _Spec("out", lambda runs: runs, constants={"_STACK_FLOATS": 64}),
    "sparse_product.forward": _Spec("out", lambda out: out.size, body=bodies.sparse_product),
    "sparse_product.weight_gradient": _Spec(
        "out", lambda values, units: len(values) * units, body=bodies.sparse_weight_gradient
    ),
    "sums.along_rows": _Spec("out", _rows, LANES),
    "sums.down_grains": _Spec(
        "out", lambda rows, grain, columns: ceil_div(rows, grain) * columns, constants={"_STRIP": 1}
    ),
    "sums.metric_sums": _Spec("out", lambda out: out.size, body=bodies.metric_sums),
    "sums.tree": _Spec("out parts", lambda columns: columns, constants={"_STRIP": 1}),
    "update.Rule": _Spec("weights first second", _each),
    "update.divide_and_square": _Spec("x out", lambda blocks: blocks, LANES),
}


def _named(function: Callable[..., Any], values: Mapping[str, Any]) -> Any:
    code = function.__code__
    return function(*(values[name] for name in code.co_varnames[: code.co_argcount]))


class GpuKernel:
    def __init__(self, kernel: Kernel, spec: _Spec) -> None:
        self.name, self.symbol, self._spec = kernel.name, kernel.name.replace(".", "_"), spec
        # A group larger than LANES is a whole block, and can use the block's shared memory.
        self.threads_in_block = _THREADS_IN_BLOCK if spec.group_size <= LANES else spec.group_size
        self.group_size, self._body = spec.group_size, spec.body or kernel._body
        if spec.make_body:
            self._body = _named(spec.make_body, inspect.getclosurevars(kernel._body).nonlocals)
        self._given = list(inspect.signature(kernel._body).parameters)[1:]
        names = list(inspect.signature(self._body).parameters)[1:]
        self._leading = (1,) if self._body is kernel._body and names[0] == "share" else ()
        self.places = [self._given.index(name) for name in names[len(self._leading) :]]
        """For each argument of the GPU kernel, its index among the arguments of the call."""
        self.annotations = [kernel._annotations[place] for place in self.places]
        self.writes = [self._given[place] in spec.writes.split() for place in self.places]

    def entry(self, translator: Translator) -> Callable[..., None]:
        return translator.entry(self._body, self.group_size, self._spec.constants, self._leading)

    def items(self, tasks: int, arguments: tuple[Any, ...]) -> int:
        values = dict(zip(self._given, arguments, strict=True), tasks=tasks)
        return int(_named(self._spec.items, values))


@functools.cache
def gpu_kernel(kernel: Kernel) -> GpuKernel:
    if type(kernel) is Kernel:
        family = f"{kernel.name.partition('.')[0]}.{kernel._body.__qualname__.partition('.')[0]}"
        if spec := _SPECS.get(kernel.name) or _SPECS.get(family):
            return GpuKernel(kernel, spec)
    raise JobError(f'{kernel.name} runs only on the CPU. Leave it out, or use the device "cpu".')
