"""The table of rules. Each family's module adds its own."""

from singa_py.pytorch.importer.rules import (
    attention,
    images,
    indexing,
    losses,
    noise,
    norms,
    pointwise,
    products,
    recurrent,
    reductions,
    shapes,
)
from singa_py.pytorch.importer.rules.table import RULES

FAMILIES = shapes, pointwise, reductions, indexing, products, images, norms
FAMILIES += attention, recurrent, noise, losses  # type: ignore[assignment]

__all__ = ["FAMILIES", "RULES"]
