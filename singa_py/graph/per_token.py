"""Runs an op on a ragged value, by showing it each token as an example of one time step."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from singa_py.graph.lengths import Lengths
from singa_py.graph.op import Backward, Dim, Gradients, Op, Result
from singa_py.kernels.pointwise.copies import row_major
from singa_py.kernels.runtime.program import Program

MIXES_TOKENS = "the axis of varying length must stay the first, with each token on its own"


class PerToken(Op):
    """Its operands are ragged, or the same for all examples."""

    reads_lengths = True

    def __init__(self, op: Op, lengths: Lengths) -> None:
        self.op, self.lengths = op, lengths
        self.name, self.is_differentiable = op.name, op.is_differentiable
        self.draws_by_place, self.takes_halves = op.draws_by_place, op.takes_halves
        self.adds_earlier = op.adds_earlier

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        if any(x.lengths not in (None, self.lengths) for x in inputs):
            raise self.misfit(inputs, "their examples must have the same lengths")
        tokens = [x.of_tokens for x in inputs]
        try:
            shape = self.op.dim(tokens).shape
        except ValueError as error:
            reason = str(error).removeprefix(str(self.misfit(tokens, "")))
            raise self.misfit(inputs, reason) from None
        if shape[0] != 1:
            raise self.misfit(inputs, MIXES_TOKENS)
        return Dim.ragged(self.lengths, shape[1:])

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        # The op could not copy a weight itself, as all its calls must go over the tokens. One that
        # it takes as it is stored is the op's own business.
        inputs = [
            row_major(program, x) if len(x) == 1 and i not in self.takes_halves else x
            for i, x in enumerate(inputs)
        ]
        return self.op.forward(self.lengths.program(program), inputs)

    def backward(self, back: Backward) -> Gradients:
        program = self.lengths.program(back.program, back.grain)
        return self.op.backward(replace(back, program=program, grain=self.lengths.capacity))

    def without_backward(self) -> Op:
        return PerToken(self.op.without_backward(), self.lengths)
