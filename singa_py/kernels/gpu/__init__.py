"""The CUDA back end. `runtime/devices.py` opens it, and a run on the CPU imports none of it."""
