"""The computation graph, with reverse-mode gradients."""

from singa_py.graph import kernel_math, operators  # noqa: F401 (sets the operators of Expression)
from singa_py.graph.check.checker import check_op
from singa_py.graph.computation import ComputationGraph, Expression, current_graph
from singa_py.graph.ids import Ids
from singa_py.graph.leaves import Index
from singa_py.graph.lengths import Lengths
from singa_py.graph.op import Dim
from singa_py.graph.ops.linalg.linear import linear
from singa_py.graph.ops.linalg.matmul import matmul
from singa_py.graph.ops.nn.attention import attention
from singa_py.graph.ops.nn.batch_norm import batch_moments, batch_norm
from singa_py.graph.ops.nn.convolutions import conv1d, conv2d, conv_transpose1d, conv_transpose2d
from singa_py.graph.ops.nn.custom_gradients import stop_gradient
from singa_py.graph.ops.nn.images import avg_pool1d, avg_pool2d, max_pool1d, max_pool2d
from singa_py.graph.ops.nn.losses import (
    binary_cross_entropy,
    cross_entropy,
    huber_loss,
    is_correct,
    l1_loss,
)
from singa_py.graph.ops.nn.norms import group_norm, instance_norm, layer_norm, rms_norm
from singa_py.graph.ops.nn.recurrent import gru, lstm
from singa_py.graph.ops.nn.resizing import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    upsample,
)
from singa_py.graph.ops.nn.softmax import log_softmax, softmax
from singa_py.graph.ops.pointwise.activations import (
    abs,
    cos,
    elu,
    erf,
    exp,
    gelu,
    leaky_relu,
    log,
    relu,
    relu6,
    sigmoid,
    silu,
    sin,
    softplus,
    sqrt,
    tanh,
)
from singa_py.graph.ops.pointwise.arithmetic import add, div, mul, square, sub
from singa_py.graph.ops.pointwise.comparisons import (
    clamp,
    equal,
    greater,
    greater_equal,
    less,
    less_equal,
    maximum,
    minimum,
    not_equal,
    where,
)
from singa_py.graph.ops.shape.indexing import embedding, take
from singa_py.graph.ops.shape.padding import pad
from singa_py.graph.ops.shape.reductions import max, mean, mean_batch, min, sum, sum_batch
from singa_py.graph.ops.shape.running_sums import cumsum
from singa_py.graph.ops.shape.sequences import positions, repeat_over_time
from singa_py.graph.ops.shape.shapes import as_batch, concat, reshape, stack, transpose
from singa_py.graph.ops.user import define_op
from singa_py.graph.parameter import Parameter

__all__ = [
    "ComputationGraph",
    "Dim",
    "Expression",
    "Ids",
    "Index",
    "Lengths",
    "Parameter",
    "abs",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "add",
    "as_batch",
    "attention",
    "avg_pool1d",
    "avg_pool2d",
    "batch_moments",
    "batch_norm",
    "binary_cross_entropy",
    "check_op",
    "clamp",
    "concat",
    "conv1d",
    "conv2d",
    "conv_transpose1d",
    "conv_transpose2d",
    "cos",
    "cross_entropy",
    "cumsum",
    "current_graph",
    "define_op",
    "div",
    "elu",
    "embedding",
    "equal",
    "erf",
    "exp",
    "gelu",
    "greater",
    "greater_equal",
    "group_norm",
    "gru",
    "huber_loss",
    "instance_norm",
    "is_correct",
    "kernel_math",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "less",
    "less_equal",
    "linear",
    "log",
    "log_softmax",
    "lstm",
    "matmul",
    "max",
    "max_pool1d",
    "max_pool2d",
    "maximum",
    "mean",
    "mean_batch",
    "min",
    "minimum",
    "mul",
    "not_equal",
    "pad",
    "positions",
    "relu",
    "relu6",
    "repeat_over_time",
    "reshape",
    "rms_norm",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "softplus",
    "sqrt",
    "square",
    "stack",
    "stop_gradient",
    "sub",
    "sum",
    "sum_batch",
    "take",
    "tanh",
    "transpose",
    "upsample",
    "where",
]
