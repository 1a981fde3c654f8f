"""Compiling, caching and running kernels, on threads and devices."""
