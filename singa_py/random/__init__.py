"""Counter-based random streams: a draw has an address, so there is no state to share or save."""

# Stream comes first: the modules below import singa_py.tensor, which shuffles with it.
from singa_py.random.stream import Stream

# isort: split
from singa_py.random.context import Context, cpu, cpu_pinned, gpu
from singa_py.random.exponential import RandomExponentialParam, random_exponential, seed
from singa_py.random.sequential import Random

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
