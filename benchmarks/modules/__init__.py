"""PyTorch modules on singa-py, beside the same layer lists and beside PyTorch."""
