"""What kernels are written in: pointers, vectors, their functions and the target CPU."""

from singa_py.kernels.lang.simd import LANES, Bytes, Doubles, Floats, Ints, Vector, inline
from singa_py.kernels.lang.target import WIDTH

__all__ = ["LANES", "WIDTH", "Bytes", "Doubles", "Floats", "Ints", "Vector", "inline"]
