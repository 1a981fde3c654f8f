"""`model.torch`: a PyTorch module is imported once and stored, and a job trains the stored form.

Only `importing.py` needs PyTorch.
"""
