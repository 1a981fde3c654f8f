"""The computation graph, with reverse-mode gradients."""

from singa_py.graph.computation import ComputationGraph, current_graph
from singa_py.graph.expression import Expression
from singa_py.graph.leaves import Index
from singa_py.graph.op import Dim
from singa_py.graph.ops import indexing as indexing
from singa_py.graph.ops.activations import relu, sigmoid, tanh
from singa_py.graph.ops.arithmetic import add, mul, square, sub
from singa_py.graph.ops.attention import attention
from singa_py.graph.ops.batches import as_batch
from singa_py.graph.ops.embedding import embedding
from singa_py.graph.ops.images import avg_pool2d, conv2d, max_pool2d
from singa_py.graph.ops.losses import binary_cross_entropy, cross_entropy, is_correct
from singa_py.graph.ops.norms import batch_norm, layer_norm
from singa_py.graph.ops.products import linear, matmul
from singa_py.graph.ops.recurrent import gru, lstm
from singa_py.graph.ops.reductions import sum, sum_batch
from singa_py.graph.ops.shapes import concat, reshape, stack, transpose
from singa_py.graph.parameter import Parameter

__all__ = [
    "ComputationGraph",
    "Dim",
    "Expression",
    "Index",
    "Parameter",
    "add",
    "as_batch",
    "attention",
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy",
    "concat",
    "conv2d",
    "cross_entropy",
    "current_graph",
    "embedding",
    "gru",
    "is_correct",
    "layer_norm",
    "linear",
    "lstm",
    "matmul",
    "max_pool2d",
    "mul",
    "relu",
    "reshape",
    "sigmoid",
    "square",
    "stack",
    "sub",
    "sum",
    "sum_batch",
    "tanh",
    "transpose",
]
