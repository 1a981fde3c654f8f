"""Compiling, caching and running kernels, on threads and devices."""

from singa_py.kernels.runtime.compiler import Kernel, subroutine
from singa_py.kernels.runtime.program import Program, ceil_div, split
from singa_py.kernels.runtime.strides import contiguous, require

__all__ = ["Kernel", "Program", "ceil_div", "contiguous", "require", "split", "subroutine"]
