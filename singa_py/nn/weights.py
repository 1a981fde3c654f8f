"""A model's tensors, laid end to end so that they can be cut into shards."""

from collections.abc import Mapping

import numpy as np

from singa_py.kernels.program import aligned
from singa_py.nn.declarations import Kind
from singa_py.nn.model import Model

TRAINED: tuple[Kind, ...] = ("dense", "sparse")


class Weights:
    """Three flat buffers, and each parameter as a view of one."""

    def __init__(self, model: Model) -> None:
        self._model, self.declarations = model, model.declarations
        self.trained = aligned((self.declarations.size(*TRAINED),))
        self.frozen = aligned((self.declarations.size("frozen"),))
        self.running = aligned((self.declarations.size("running"),))
        views = self.tensors(self.trained, self.running)
        self.parameters = {
            name: found.over(views[name]) for name, found in self.declarations.items()
        }

    def tensors(self, trained: np.ndarray, running: np.ndarray) -> dict[str, np.ndarray]:
        """Every tensor by name, as views of these buffers and of the frozen one."""
        views = self.declarations.views
        return views(trained, *TRAINED) | views(self.frozen, "frozen") | views(running, "running")

    def load(self, tensors: Mapping[str, np.ndarray]) -> None:
        """Take the given tensors, and draw initial values for the others."""
        for name, parameter in self.parameters.items():
            parameter.value = tensors[name] if name in tensors else self._model.initial_value(name)
