"""Models of the size that people fine-tune, beside PyTorch."""
