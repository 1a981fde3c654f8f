"""A network's parameters, laid end to end so that they can be cut into shards."""

import math
from collections.abc import Mapping

import numpy as np

from singa_py.graph import Parameter
from singa_py.kernels.program import aligned
from singa_py.nn.network import Network


class Weights:
    """Two flat buffers, `trained` and `frozen`, and each parameter as a view of one."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self.trained, self.frozen = (
            aligned((sum(network.sizes(frozen).values()),)) for frozen in (False, True)
        )
        views = self.name(self.trained) | self.name(self.frozen, frozen=True)
        self.parameters = {name: Parameter._over(views[name]) for name in network.declarations}

    def name(self, flat: np.ndarray, frozen: bool = False) -> dict[str, np.ndarray]:
        """A view for each tensor of a buffer that is laid out like `trained`, or like `frozen`."""
        views, start = {}, 0
        for name, declaration in self._network.declarations.items():
            if declaration.frozen == frozen:
                stop = start + math.prod(declaration.shape)
                views[name], start = flat[start:stop].reshape(declaration.shape), stop
        return views

    def load(self, tensors: Mapping[str, np.ndarray]) -> None:
        """Take the given tensors, and draw initial values for the others."""
        for name, parameter in self.parameters.items():
            parameter.value = (
                tensors[name] if name in tensors else self._network.initial_value(name)
            )

    def tensors(self) -> dict[str, np.ndarray]:
        return {name: parameter.value for name, parameter in self.parameters.items()}
