"""The kernels of layers, losses and updaters."""
