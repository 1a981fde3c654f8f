"""A BERT classifier in ONNX Runtime's fused ops, which its optimiser for transformers aims at.

That optimiser fuses only the patterns of exporters that it knows, so the graph is written here.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

_FUSED = "com.microsoft"


class _Graph:
    def __init__(self, folder: Path) -> None:
        self.config = json.loads((folder / "config.json").read_text())
        self._weights = load_file(folder / "model.safetensors")
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def add(self, op: str, *inputs: str | np.ndarray, domain: str = "", **keys: Any) -> str:
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        output = f"{op}_{len(self.nodes)}"
        outputs = [output, f"{output}_mask"] if op.startswith("Embed") else [output]
        self.nodes.append(helper.make_node(op, names, outputs, domain=domain, **keys))
        return output

    def _constant(self, values: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(values, f"constant_{len(self.constants)}"))
        return str(self.constants[-1].name)

    def weight(self, layer: str) -> np.ndarray:
        return self._weights[f"{layer}.weight"]

    def bias(self, layer: str) -> np.ndarray:
        return self._weights[f"{layer}.bias"]

    def product(self, x: str, layer: str) -> str:
        return self.add("MatMul", x, self.weight(layer).T)

    def linear(self, x: str, layer: str) -> str:
        return self.add("Gemm", x, self.weight(layer), self.bias(layer), transB=1)

    def normalised(self, op: str, block: str, *inputs: Any, last: Any) -> str:
        affine = self.weight(f"{block}.LayerNorm"), self.bias(f"{block}.LayerNorm")
        epsilon = self.config["layer_norm_eps"]
        return self.add(op, *inputs, *affine, last, domain=_FUSED, epsilon=epsilon)

    def embeddings(self, block: str) -> str:
        kinds = "word", "position", "token_type"
        tables = (self.weight(f"{block}.{kind}_embeddings") for kind in kinds)
        return self.normalised("EmbedLayerNormalization", block, "ids", "types", *tables, last="")

    def layer(self, x: str, block: str) -> str:
        parts = [f"{block}.attention.self.{name}" for name in ("query", "key", "value")]
        weight = np.concatenate([*map(self.weight, parts)]).T
        bias, heads = np.concatenate([*map(self.bias, parts)]), self.config["num_attention_heads"]
        mixed = self.add("Attention", x, weight, bias, "lengths", domain=_FUSED, num_heads=heads)
        x, inner = (
            self._output(mixed, x, f"{block}.attention.output"),
            f"{block}.intermediate.dense",
        )
        active = self.add("BiasGelu", self.product(x, inner), self.bias(inner), domain=_FUSED)
        return self._output(active, x, f"{block}.output")

    def _output(self, x: str, residual: str, block: str) -> str:
        x, bias = self.product(x, f"{block}.dense"), self.bias(f"{block}.dense")
        return self.normalised("SkipLayerNormalization", block, x, residual, last=bias)


def fused_classifier(folder: Path) -> bytes:
    """From a folder in transformers' format. It takes padded `ids`, their `types` and `lengths`."""
    graph = _Graph(folder)
    x = graph.embeddings("bert.embeddings")
    for number in range(graph.config["num_hidden_layers"]):
        x = graph.layer(x, f"bert.encoder.layer.{number}")
    first = graph.add("Gather", x, np.array(0), axis=1)
    pooled = graph.add("Tanh", graph.linear(first, "bert.pooler.dense"))
    chances = graph.add("Softmax", graph.linear(pooled, "classifier"))
    shapes = {"ids": ["batch", "time"], "types": ["batch", "time"], "lengths": ["batch"]}
    inputs = [helper.make_tensor_value_info(k, TensorProto.INT32, x) for k, x in shapes.items()]
    output = helper.make_tensor_value_info(chances, TensorProto.FLOAT, None)
    whole = helper.make_graph(graph.nodes, "bert", inputs, [output], graph.constants)
    sets = [helper.make_opsetid("", 17), helper.make_opsetid(_FUSED, 1)]
    return bytes(helper.make_model(whole, opset_imports=sets, ir_version=8).SerializeToString())
