"""A rule for each op of the graph, which writes it as ONNX nodes."""

from singa_py.export.rules import images, norms, pointwise, products, ragged, sequences, shapes
from singa_py.export.rules.call import OpCall, Rule

__all__ = ["RULES", "OpCall"]

RULES: dict[str, Rule] = {
    name: rule
    for family in (pointwise, shapes, products, norms, images, ragged, sequences)
    for name, rule in family.RULES.items()
}
