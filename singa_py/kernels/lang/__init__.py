"""What kernels are written in: pointers, vectors, their functions and the target CPU."""
