"""Counter-based random streams: a draw has an address, so there is no state to share or save."""

from singa_py.random.stream import Stream

__all__ = ["Stream"]
