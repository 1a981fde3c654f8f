"""LIBSVM's sparse text format."""
