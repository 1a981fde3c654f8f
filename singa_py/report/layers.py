"""A model as a table, which `singa-py check` prints and a report shows."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from singa_py.graph.nodes import Node, Nodes
from singa_py.nn.declarations import TRAINED
from singa_py.nn.model import Model


@dataclass(frozen=True)
class LayerTable:
    HEADINGS: ClassVar = ["layer", "type", "output", "parameters", "multiply-adds", "operations"]
    NUMERIC: ClassVar = {3, 4}

    rows: list[list[str]]
    """The last row is the total."""
    remarks: list[str]


def multiply_adds(node: Node, nodes: Nodes) -> int:
    """Count only the matrix products of a node's forward pass, which dwarf the other work."""
    inputs = [nodes[i].dim for i in node.inputs]
    match node.op.name:
        case "linear" | "conv1d" | "conv2d":
            each = math.prod(inputs[1].shape[1:])
        case "conv_transpose1d" | "conv_transpose2d":
            return math.prod(inputs[1].shape[1:]) * inputs[0].size * node.dim.batch
        case "matmul":
            each = inputs[0].shape[-1]
        case "lstm" | "gru":
            each = (inputs[1].size + inputs[2].size) // node.dim.shape[-1]
        case "attention":
            keys = inputs[min(1, node.op.parts - 1)]  # type: ignore[attr-defined]
            each = 2 * (keys.lengths.tokens // keys.batch if keys.lengths else keys.shape[0])
        case _:
            each = 0
    return each * node.dim.floats


def tabulate_layers(model: Model, is_python: bool) -> LayerTable:
    declarations, nodes = model.declarations, model.sample_graph._nodes

    def work(numbers: Sequence[int]) -> list[str]:
        own = [nodes[i] for i in numbers]
        count = sum(multiply_adds(node, nodes) for node in own) // model.sample_rows
        ops = Counter(
            n.op.name for n in own if n.inputs or n.op.name.endswith(("lookup", "embedding"))
        )
        return [f"{count:,}", ", ".join(f"{op} x{n}" if n > 1 else op for op, n in ops.items())]

    rows, covered = [], set[int]()
    learned = declarations.of_kind(*TRAINED, "frozen")
    # A block gets one row, which covers the layers inside it.
    outermost = [
        v for v in model.visits if not any(v.name.startswith(f"{o.name}.") for o in model.visits)
    ]
    for name in dict.fromkeys(visit.name for visit in outermost):
        visits = [visit for visit in outermost if visit.name == name]
        numbers = [i for visit in visits for i in visit.nodes]
        own = [n for n in learned if n.startswith(f"{name}.") or n in visits[0].tensors]
        size = sum(learned.pop(n).size for n in own)
        rows.append([name, visits[0].kind, str(visits[0].dim.shape), f"{size:,}", *work(numbers)])
        covered.update(numbers)
    rows += [
        [name, f"{d.kind} {d.shape}", "", f"{d.size:,}", "", ""] for name, d in learned.items()
    ]
    rest = [i for i in range(len(nodes)) if i not in covered]
    rows.append(["(the rest)" if is_python else "(loss)", "", "", "", *work(rest)])
    total = declarations.size(*TRAINED, "frozen")
    rows.append(["total", "", "", f"{total:,}", work(range(len(nodes)))[0], ""])
    remarks = []
    if frozen := declarations.size("frozen"):
        remarks.append(f"{frozen:,} of the parameters are frozen.")
    remarks += [f"{alias} is tied to {name}." for alias, name in declarations.ties.items()]
    each = (
        "an example" if model.is_static else f"the mean of the first {model.sample_rows} examples"
    )
    if model.is_static and any(node.dim.lengths for node in nodes):
        each += " of about the mean length"
    return LayerTable(rows, [*remarks, f"Shapes and multiply-adds (forward) are for {each}."])
