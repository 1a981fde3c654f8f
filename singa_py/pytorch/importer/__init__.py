"""Translates an `nn.Module` into a program. See docs/internals/torch-import.md."""

from singa_py.pytorch.importer.importing import import_module
from singa_py.pytorch.importer.problems import ImportRefused
from singa_py.pytorch.importer.tracing.calling import columns_for, state_of

__all__ = ["ImportRefused", "columns_for", "import_module", "state_of"]
