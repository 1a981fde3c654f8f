"""Counter-based random streams, which have no state to share or save."""

from singa_py.random.exponential import RandomExponentialParam, random_exponential, seed
from singa_py.random.sequential import Random
from singa_py.random.stream import Stream
from singa_py.tensor.context import Context, cpu, cpu_pinned, gpu

__all__ = [
    "Context",
    "Random",
    "RandomExponentialParam",
    "Stream",
    "cpu",
    "cpu_pinned",
    "gpu",
    "random_exponential",
    "seed",
]
