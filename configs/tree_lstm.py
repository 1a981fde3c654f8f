"""A binary Tree-LSTM (Tai, Socher and Manning, 2015) for the Stanford Sentiment Treebank.

The model is written for one tree node at a time. The graph batches the nodes of a grain's trees.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from singa_py import graph as g
from singa_py import nn
from singa_py.graph import Expression
from singa_py.tensor import Table

Tree = tuple[Any, ...]  # (label, word) or (label, left, right)

CLASSES = 5
UNKNOWN = 0  # the row for words that the training set lacks


def parse(line: str, number_of: Callable[[str], int]) -> Tree:
    """Read a tree such as `(3 (2 quite) (4 good))`."""
    open_nodes: list[list[Any]] = [[]]
    # Only plain spaces separate: a few words have a no-break space inside.
    for token in re.findall(r"[()]|[^() ]+", line):
        if token == "(":
            open_nodes.append([])
        elif token == ")":
            node = tuple(open_nodes.pop())
            open_nodes[-1].append(node)
        else:
            open_nodes[-1].append(number_of(token.lower()) if open_nodes[-1] else int(token))
    tree: Tree = open_nodes[0][0]
    return tree


def load(root: Path) -> dict[str, Any]:
    words: dict[str, int] = {}

    def read(name: str, number_of: Callable[[str], int]) -> dict[str, list[Tree]]:
        lines = (root / name).read_text(encoding="utf-8").splitlines()
        return {"tree": [parse(line, number_of) for line in lines]}

    return {
        "train": read("train.txt", lambda word: words.setdefault(word, len(words) + 1)),
        "validation": read("dev.txt", lambda word: words.get(word, UNKNOWN)),
        "test": read("test.txt", lambda word: words.get(word, UNKNOWN)),
        "facts": {"words": len(words) + 1},
    }


def model(batch: Table, scope: nn.Scope, size: int, dropout: float) -> dict[str, Any]:
    def layer(name: str, inputs: int, outputs: int) -> Callable[[Expression], Expression]:
        weight = scope.parameter(f"{name}.weight", (outputs, inputs), nn.Uniform(0.08))
        bias = scope.parameter(f"{name}.bias", (outputs,), nn.Constant(0.0))
        return lambda x: g.linear(x, weight, bias)

    words = scope.table("words.weight", (scope.facts["words"], size), nn.Uniform(0.05), sparse=True)
    leaf_memory, leaf_output = layer("leaf.memory", size, size), layer("leaf.output", size, size)
    update, output = layer("branch.update", 2 * size, size), layer("branch.output", 2 * size, size)
    keep = layer("branch.keep", 2 * size, 3 * size)  # the input gate, and each child's forget gate
    classify = layer("classify", size, CLASSES)
    graph, losses = g.current_graph(), []

    def encode(tree: Tree, example: int) -> tuple[Expression, Expression, Expression]:
        """The state, memory and class scores of a tree's top node."""
        if len(tree) == 2:
            x = scope.dropout(graph.add_lookup(words, tree[1]), dropout, example=example)
            memory, gate = leaf_memory(x), leaf_output(x)
        else:
            left, left_memory, _ = encode(tree[1], example)
            right, right_memory, _ = encode(tree[2], example)
            x = g.concat([left, right])
            kept = g.sigmoid(keep(x)) * g.concat([g.tanh(update(x)), left_memory, right_memory])
            memory, gate = g.sum(g.reshape(kept, (3, size)), axis=0), output(x)
        state = g.sigmoid(gate) * g.tanh(memory)
        scores = classify(state)
        losses.append(g.cross_entropy(scores, tree[0]))
        return state, memory, scores

    hits = [g.is_correct(encode(tree, i)[2], tree[0]) for i, tree in enumerate(batch["tree"])]
    return {"loss": losses, "accuracy": hits}
