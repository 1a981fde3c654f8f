"""A worker: it is sent parameters and a span of grains, and sends back their gradient."""
