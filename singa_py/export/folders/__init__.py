"""A fine-tuned model as a folder that transformers, peft or sentence-transformers loads."""
