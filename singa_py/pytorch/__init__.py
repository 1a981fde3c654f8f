"""PyTorch modules as models. Only `importer` needs PyTorch; the rest runs what it has written."""
