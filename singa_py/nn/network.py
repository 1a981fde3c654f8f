"""A list of layers: its shapes, its parameters and its graph."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from singa_py.graph import Expression, Parameter, current_graph
from singa_py.graph.computation import apply, separate_graph
from singa_py.graph.leaves import Input
from singa_py.graph.op import Shape
from singa_py.nn.layers import Layer
from singa_py.nn.scope import Scope
from singa_py.random import Stream


class Declaration(NamedTuple):
    shape: Shape
    bound: float
    frozen: bool


class LayerMisfit(ValueError):
    def __init__(self, position: int, reason: str) -> None:
        super().__init__(reason)
        self.position = position


def _placeholder(*shape: int) -> np.ndarray:
    """Zeros that take no memory."""
    return np.broadcast_to(np.float32(0), shape)


class Network:
    """Building one checks every shape and allocates nothing."""

    def __init__(self, layers: Sequence[Layer], example_shape: Shape, seed: int) -> None:
        self.example_shape = example_shape
        self._layers: dict[str, Layer] = {}
        for position, layer in enumerate(layers):
            if (name := layer.name or str(position)) in self._layers:
                raise LayerMisfit(position, f"an earlier layer is also named {name!r}")
            self._layers[name] = layer
        self._stream = Stream(seed)
        self.declarations: dict[str, Declaration] = {}
        with separate_graph() as graph:
            x = apply(Input(_placeholder(2, *example_shape)))
            self.output_shape = self._build(x, self._declare, None).dim.shape
        self.nodes = graph._nodes
        self.floats_per_example = sum(node.dim.size for node in self.nodes if node.dim.batch > 1)

    def _declare(self, name: str, declaration: Declaration) -> Expression:
        self.declarations[name] = declaration
        return apply(Input(_placeholder(1, *declaration.shape)))

    def sizes(self, frozen: bool) -> dict[str, int]:
        """The number of elements in each frozen tensor, or in each trained one."""
        return {n: math.prod(d.shape) for n, d in self.declarations.items() if d.frozen == frozen}

    def initial_value(self, name: str) -> np.ndarray:
        shape, bound, _ = self.declarations[name]
        return self._stream.split("initial").split(name).uniform(shape, -bound, bound)

    def __call__(
        self, x: Expression, parameters: Mapping[str, Parameter], address: np.ndarray | None
    ) -> Expression:
        """Add the network to the current graph. `address` is None in evaluation; see `Scope`."""

        def read(name: str, declaration: Declaration) -> Expression:
            graph = current_graph()
            add = graph.add_const_parameters if declaration.frozen else graph.add_parameters
            return add(parameters[name])

        return self._build(x, read, address)

    def _build(
        self,
        x: Expression,
        read: Callable[[str, Declaration], Expression],
        address: np.ndarray | None,
    ) -> Expression:
        def parameter(layer: str, name: str, shape: Shape, bound: float) -> Expression:
            return read(f"{layer}.{name}", Declaration(shape, bound, self._layers[layer].frozen))

        for position, (name, layer) in enumerate(self._layers.items()):
            stream = self._stream.split("layers").split(name)
            try:
                x = layer(x, Scope(functools.partial(parameter, name), stream, address))
            except ValueError as error:
                raise LayerMisfit(position, str(error)) from error
        return x
