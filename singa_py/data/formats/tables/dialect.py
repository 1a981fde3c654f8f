"""The former place of `Hints`."""

from singa_py.data.formats.tables.readers import Hints

__all__ = ["Hints"]
