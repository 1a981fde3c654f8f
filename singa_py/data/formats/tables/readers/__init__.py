"""A table file of any format, as chunks of cells."""

from singa_py.data.formats.tables.readers.dialect import Hints
from singa_py.data.formats.tables.readers.opening import open_sheet

__all__ = ["Hints", "open_sheet"]
