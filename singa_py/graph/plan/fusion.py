"""A plan's optimisations, which replace ops by faster ones that give the same bits."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from singa_py.graph.leaves import Embedding
from singa_py.graph.nodes import Nodes
from singa_py.graph.op import Backward, Dim, Gradients, Identity, Op, Result, SameDim, WeightProduct
from singa_py.graph.ops.linalg.linear import Linear
from singa_py.graph.ops.nn.batch_norm import BatchNorm
from singa_py.graph.ops.nn.convolutions import Convolution
from singa_py.graph.ops.nn.images import MaxPool, channels_first, channels_last, pair
from singa_py.graph.ops.nn.recurrent import Recurrent
from singa_py.graph.ops.pointwise.activations import RELU, RELU6, FusedRelu, SavesSlopes
from singa_py.graph.ops.pointwise.arithmetic import ADD, MUL
from singa_py.graph.per_token import PerToken
from singa_py.kernels.nn import pooling
from singa_py.kernels.nn.recurrence import LookedUp
from singa_py.kernels.pointwise import elementwise, swiglu
from singa_py.kernels.pointwise.sums import add_by_tree
from singa_py.kernels.runtime import threads
from singa_py.kernels.runtime.program import Program, ceil_div

_FLOATS_PER_THREAD = 1 << 17  # of a piece
_LEAST_USES_OF_A_ROW = 4  # on average, for a product with the whole table to pay


@dataclass(frozen=True)
class _PooledConvolution(Op):
    """A convolution and the max pooling after it, computed a few images at a time.

    The convolution's value and gradient are a network's largest arrays. Here they exist only in
    pieces, which share one buffer and stay in the cache from one call to the next.
    """

    name: str
    conv: Convolution
    pool: MaxPool
    between: Dim

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        return self.pool.dim([self.conv.dim(inputs)])

    def _pieces(self, grain: int) -> list[slice]:
        """Slices of the batch. Each has a grain or more per thread, and is a node of the tree."""
        grains = threads.pool.threads * ceil_div(_FLOATS_PER_THREAD, grain * self.between.size)
        size = grain << (grains - 1).bit_length()
        return [slice(start, start + size) for start in range(0, self.between.batch, size)]

    def _piece_buffer(self, program: Program, count: int) -> np.ndarray:
        filters, *lengths = self.between.shape
        return program.buffer(count, *pair(lengths), filters)

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        images, filters, bias = self.conv.operands(program, inputs)
        shape = len(images), *pair(self.pool.positions([self.between])), len(filters)
        out, winners = program.buffer(*shape), program.buffer(*shape)
        for piece in self._pieces(grain=1):
            x = self._piece_buffer(program, len(out[piece]))
            self.conv.convolve(program, x, images[piece], filters, bias)
            window, relu = self.pool.window, self.pool.relu
            pooling.max_pool(program, out[piece], winners[piece], x, window, relu)
        return Result(channels_first(out, inputs[0]), (images, winners))

    def backward(self, back: Backward) -> Gradients:
        program, (images, winners), pieces = back.program, back.saved, self._pieces(back.grain)
        pooled = channels_last(program, back.gradient)
        of_images, *of_weights = out = self.conv.gradient_buffers(back)
        parts = [_Parts(program, x, len(pieces)) if x is not None else None for x in of_weights]
        for number, piece in enumerate(pieces):
            grains = slice(piece.start // back.grain, piece.stop // back.grain)
            own = [None if of_images is None else of_images[piece]]
            own += [None if x is None else x.place(number, grains) for x in parts]
            gradient = self._piece_buffer(program, len(pooled[piece]))
            pooling.max_pool_gradient(
                program, gradient, pooled[piece], winners[piece], self.pool.window
            )
            self.conv.write_gradients(back, own, gradient, images[piece])
        for x in filter(None, parts):
            x.add_up(program)
        return out


class _Parts:
    """Collects the pieces of a weight's gradient. `out` has a row for each grain, or their sum."""

    def __init__(self, program: Program, out: np.ndarray, pieces: int) -> None:
        self._out = out
        self._sums = program.buffer(pieces, *out.shape[1:]) if len(out) < pieces else None

    def place(self, number: int, grains: slice) -> np.ndarray:
        return self._out[grains] if self._sums is None else self._sums[number, None]

    def add_up(self, program: Program) -> None:
        if self._sums is not None:
            add_by_tree(program, self._out, self._sums)


@dataclass(frozen=True)
class _Fused(Identity):
    """The placeholder for an op that a neighbour computes, forward and backward."""

    name: str


def _fuse_pools(nodes: Nodes, uses: Counter[int]) -> None:
    for number, node in enumerate(nodes):
        if not isinstance(node.op, MaxPool):
            continue
        (source,) = node.inputs
        if nodes.ops[source] == FusedRelu(in_backward_too=True):
            (source,) = nodes[source].inputs
        if isinstance(conv := nodes.ops[source], Convolution) and uses[source] == 1:
            nodes.ops[source] = _PooledConvolution(conv.name, conv, node.op, nodes[source].dim)
            nodes.ops[number] = _Fused(node.op.name)


@dataclass(frozen=True)
class _FusedAdd(Op):
    """The placeholder for a sum that its operand at `position` already holds."""

    position: int
    name = "add"

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        return inputs[self.position]

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        return Result(inputs[self.position])

    def backward(self, back: Backward) -> Gradients:
        return [back.gradient, back.gradient]


def _op_of(nodes: Nodes, number: int) -> Op:
    op = nodes.ops[number]
    return op.op if isinstance(op, PerToken) else op


def _set_op(nodes: Nodes, number: int, op: Op) -> None:
    old = nodes.ops[number]
    nodes.ops[number] = PerToken(op, old.lengths) if isinstance(old, PerToken) else op


def _fuse_into_linears(nodes: Nodes, uses: Counter[int]) -> None:
    """A linear layer takes over a smooth activation before it, and a residual sum after it."""
    residuals: dict[int, int] = {}
    for number, (_, inputs, dim, _) in enumerate(nodes):
        op = _op_of(nodes, number)
        if isinstance(op, Linear):
            source, before = inputs[0], _op_of(nodes, inputs[0])
            is_trained = uses[source] == 1 and nodes[source].needs_gradient
            if isinstance(before, SavesSlopes) and before.with_slope and is_trained:
                _set_op(nodes, number, replace(op, activation=before.with_slope))
                _set_op(nodes, source, _Fused(before.name))
        elif op is ADD and all(nodes[i].dim == dim for i in inputs):
            residual, last = sorted(inputs)
            linear, is_shared = _op_of(nodes, last), nodes.groups[residual].is_shared
            if isinstance(linear, Linear) and uses[last] == 1 and not is_shared:
                residuals[last] = residual
                _set_op(nodes, last, replace(linear, has_residual=True))
                _set_op(nodes, number, _FusedAdd(inputs.index(last)))
    nodes.add_inputs(residuals)


@dataclass(frozen=True)
class _SwiGlu(SameDim):
    """A product that first applies silu to its operand at `gate`."""

    gate: int
    name = "mul"

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        return Result(swiglu.swiglu(program, inputs[self.gate], inputs[1 - self.gate]))

    def backward(self, back: Backward) -> Gradients:
        gate, x = back.inputs[self.gate], back.inputs[1 - self.gate]
        of_gate, of_x = swiglu.swiglu_gradients(back.program, back.gradient, gate, x)
        return [of_x, of_gate] if self.gate else [of_gate, of_x]


def _fuse_gates(nodes: Nodes, uses: Counter[int]) -> None:
    for number, (_, inputs, dim, _) in enumerate(nodes):
        if _op_of(nodes, number) is not MUL:
            continue
        if any(nodes[i].dim != dim or nodes.groups[i].is_shared for i in inputs):
            continue
        for position, source in enumerate(inputs):
            before = _op_of(nodes, source)
            is_silu = isinstance(before, SavesSlopes) and before.function is elementwise.silu
            if is_silu and uses[source] == 1:
                _set_op(nodes, number, _SwiGlu(position))
                _set_op(nodes, source, _Fused(before.name))
                break


_RECTIFIERS, _MAX_POOLS = {"relu", "relu6"}, {"max_pool1d", "max_pool2d"}
# The ops that pass on the zeros of their first input and of their gradient. Dropout is a mul.
_PASS_ON = {"reshape", "mul", *_MAX_POOLS}


def _expect_zeros(nodes: Nodes) -> None:
    """Tell each op whether to expect many zeros in its input or its gradient."""
    in_value: list[bool] = []
    for op, inputs, _, _ in nodes:
        in_value.append(op.name in _RECTIFIERS or (op.name in _PASS_ON and in_value[inputs[0]]))
    in_gradient = [True] * len(nodes)
    for number in reversed(range(len(nodes))):
        op, inputs, _, _ = nodes[number]
        leaves_zeros = op.name in _RECTIFIERS | _MAX_POOLS or (
            op.name in _PASS_ON and in_gradient[number]
        )
        for i in inputs:
            in_gradient[i] &= leaves_zeros
        if isinstance(op, WeightProduct):
            nodes.ops[number] = replace(
                op, zeros_in_input=in_value[inputs[0]], zeros_in_gradient=in_gradient[number]
            )


def _share_input_sums(nodes: Nodes) -> None:
    """A recurrence over the rows of a small table multiplies each row once, not each token."""
    for number, (op, inputs, dim, _) in enumerate(nodes):
        if not isinstance(op, Recurrent) or not isinstance(
            source := nodes.ops[inputs[0]], Embedding
        ):
            continue
        if source.parameter._sparse or nodes[inputs[0]].dim.batch != dim.batch:
            continue
        table, ids = source.parameter._stored, source.ids.array
        is_plain = table.ndim == 2 and table.dtype == np.float32 and table.flags.c_contiguous
        if is_plain and _LEAST_USES_OF_A_ROW * len(table) <= ids.size:
            nodes.ops[number] = replace(op, looked_up=LookedUp(table, ids))


def optimise(nodes: Nodes, kept: set[int], on_gpu: bool) -> None:
    """Replace ops in place. The nodes in `kept` are outputs, so their values must remain."""
    uses = Counter([*kept, *(i for node in nodes for i in node.inputs)])
    user = {i: number for number, node in enumerate(nodes) for i in node.inputs}
    for number, node in enumerate(nodes):
        if node.op is not RELU and node.op is not RELU6:
            continue
        source = node.inputs[0]
        before = nodes.ops[source] if uses[source] == 1 else None
        after = nodes.ops[user[number]] if uses[number] == 1 and number in user else None
        if node.op is RELU and isinstance(after, MaxPool):
            nodes.ops[user[number]] = replace(after, relu=True)
            nodes.ops[number] = FusedRelu(in_backward_too=True)
        elif node.op is RELU and isinstance(before, WeightProduct):
            nodes.ops[source] = replace(before, relu=True)
            nodes.ops[number] = FusedRelu(in_backward_too=False)
        elif isinstance(before, BatchNorm):
            nodes.ops[source] = replace(before, activation=node.op.name)
            nodes.ops[number] = FusedRelu(in_backward_too=True)
    if not on_gpu:  # these optimise for a CPU's branches and caches
        _share_input_sums(nodes)
        _expect_zeros(nodes)
        _fuse_pools(nodes, uses)
        if any(op.is_data for op in nodes.ops):  # else nodes may run in groups, under one op
            _fuse_gates(nodes, uses)
            _fuse_into_linears(nodes, uses)
