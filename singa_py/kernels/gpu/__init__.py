"""The CUDA back end. `kernels/devices.py` is its door, and a run on the CPU imports none of it."""
