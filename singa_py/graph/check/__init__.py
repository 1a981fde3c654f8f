"""`check_op`, which tests an op's gradient and its determinism."""
