"""The operations. Each keeps its shape rule, forward pass and backward pass together."""

from singa_py.graph.computation import Expression, apply
from singa_py.graph.op import Backward, Dim, Gradients, Op, Result
from singa_py.kernels.runtime.program import Program

__all__ = ["Backward", "Dim", "Expression", "Gradients", "Op", "Program", "Result", "apply"]
