"""Trained models as ONNX files, and fine-tuned ones as folders for other libraries."""
