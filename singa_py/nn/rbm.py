"""A restricted Boltzmann machine, and the Gibbs chain that trains it."""

import math

from singa_py import graph
from singa_py.graph import Expression
from singa_py.graph.ops.nn.custom_gradients import contrast
from singa_py.graph.ops.nn.noise import noise_like
from singa_py.nn.initial import Constant, Uniform
from singa_py.nn.layer import Layer, Size
from singa_py.nn.scope import Scope


class Rbm(Layer, tag="rbm", frozen=True):
    """A restricted Boltzmann machine on its flattened input. It gives the hidden units' means.

    Its tensors are `weight` and `bias`, as for `linear`, and `visible_bias`. As the last layer,
    it can be trained by the loss `contrastive_divergence`.
    """

    units: Size
    """The number of hidden units."""
    gaussian: bool = False
    """Hidden units are linear, with noise of variance 1, and not binary."""

    def _tensors(self, scope: Scope, visible: int) -> list[Expression]:
        return [
            scope.parameter("weight", [self.units, visible], Uniform(1 / math.sqrt(visible))),
            scope.parameter("visible_bias", [visible], Constant()),
            scope.parameter("bias", [self.units], Constant()),
        ]

    def _build(self, scope: Scope, x: Expression) -> Expression:
        weight, _, bias = self._tensors(scope, x.dim.size)
        sums = graph.linear(graph.reshape(x, [-1]), weight, bias)
        return sums if self.gaussian else graph.sigmoid(sums)

    def _sample(self, scope: Scope, means: Expression, step: int) -> Expression:
        """Sample the hidden units. Evaluation draws nothing, and returns the means."""
        if (counter := scope._call.counter) is None:
            return means
        noise = noise_like(means, scope._stream.split(f"hidden {step}"), counter, self.gaussian)
        return means + noise if self.gaussian else noise < means

    def divergence(self, scope: Scope, x: Expression, hidden: Expression, steps: int) -> Expression:
        """The squared error of the first reconstruction, with the gradient of `steps` Gibbs steps.

        `hidden` is what this layer made of `x`. Visible units are never sampled.
        """
        assert self.name is not None
        scope = scope.child(self.name)
        weight, visible_bias, _ = tensors = self._tensors(scope, x.dim.size)

        def reconstruct(means: Expression, step: int) -> Expression:
            sample = self._sample(scope, means, step)
            return graph.sigmoid(graph.matmul(sample, weight) + visible_bias)

        data, visible = graph.reshape(x, [-1]), reconstruct(hidden, 0)
        error = graph.sum(graph.square(data - visible))
        if not scope.training:
            return error
        for step in range(1, steps):
            visible = reconstruct(self._build(scope, visible), step)
        return contrast(error, [data, hidden, visible, self._build(scope, visible)], tensors)
