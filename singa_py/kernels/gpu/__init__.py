"""The CUDA back end. `kernels/backends.py` opens it, and a run on the CPU imports none of it."""
