"""Fine-tuning pretrained models beside transformers."""
