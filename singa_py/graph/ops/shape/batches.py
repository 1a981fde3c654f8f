"""Making a batch from single examples."""

from collections.abc import Sequence

from singa_py.graph.computation import apply
from singa_py.graph.expression import Expression
from singa_py.graph.op import Dim, Identity


class _AsBatch(Identity):
    name = "as_batch"
    crosses_examples = True
    joins_operands = True

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        if not inputs:
            raise ValueError("as_batch needs at least one expression")
        distinct = list(dict.fromkeys(inputs))
        if len(distinct) > 1 or inputs[0].batch > 1:
            raise self.misfit(distinct, "each must have the same shape, and batch 1")
        return Dim(inputs[0].shape, len(inputs))


def as_batch(examples: Sequence[Expression]) -> Expression:
    """One batch of these expressions, which have the same shape and batch 1.

    `sum_batch(as_batch(losses))` adds any number of losses in two calls.
    """
    return apply(_AsBatch(), *examples)
