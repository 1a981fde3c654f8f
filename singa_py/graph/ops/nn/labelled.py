"""The tokens of a ragged value that have a label, as a ragged value of their own."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.graph.ids import Ids
from singa_py.graph.lengths import Lengths
from singa_py.graph.ops import Backward, Dim, Expression, Gradients, Op, Program, Result, apply
from singa_py.graph.ops.axes import dim_of
from singa_py.graph.ops.nn.losses import IGNORED
from singa_py.kernels.indexing.rows import take_rows
from singa_py.kernels.pointwise.copies import copy, row_major


def _kept_rows(labels: np.ndarray, lengths: Lengths) -> np.ndarray:
    """The rows that have a label. No sequence may be empty, so one without any keeps its last."""
    is_kept = labels[: lengths.tokens, 0] != IGNORED
    is_kept[lengths.lasts] |= ~np.logical_or.reduceat(is_kept, lengths.starts[:-1])
    return np.flatnonzero(is_kept)


class _KeptLengths(Lengths):
    """The lengths of the labelled tokens, and where those lie among all the tokens."""

    def __init__(self, labels: np.ndarray, source: Lengths) -> None:
        self.source, self._all_labels = source, labels
        counts = np.bincount(source.examples[_kept_rows(labels, source)])
        capacity = source.capacity if source.is_refilled else None
        super().__init__(counts, source.longest, f"labelled({source.name})", capacity)
        self.rows = np.zeros(self.capacity, np.int64)
        """Each token's row in the source."""
        self.places = np.zeros(source.capacity, np.int64)
        """The inverse of `rows`, with -1 for a token that is left out."""
        self.labels = np.zeros((self.capacity, 1), np.int64)
        self.follow_source()

    def follow_source(self) -> None:
        rows = _kept_rows(self._all_labels, self.source)
        self.refill(np.bincount(self.source.examples[rows]))
        self.rows[: len(rows)], self.labels[: len(rows)] = rows, self._all_labels[rows]
        self.places[:] = -1
        self.places[rows] = np.arange(len(rows))


@dataclass(frozen=True)
class _LabelledTokens(Op):
    lengths: _KeptLengths
    name = "labelled_tokens"
    reads_lengths = True
    is_data = True

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        return Dim.ragged(self.lengths, inputs[0].shape[1:])

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        kept = self.lengths
        if kept.is_refilled:
            program.pause(kept.follow_source)
        x = row_major(kept.source.program(program), inputs[0])
        out = program.buffer(kept.capacity, *x.shape[1:])
        take_rows(kept.program(program), out, x, kept.rows)
        return Result(out)

    def backward(self, back: Backward) -> Gradients:
        kept, out = self.lengths, back.buffer(0)
        gradient = row_major(kept.program(back.program), back.gradient)
        over_source = kept.source.program(back.program)
        copy(over_source, out, 0.0)
        take_rows(over_source, out, gradient, kept.places)
        return [out]


def labelled_tokens(x: Expression, labels: Ids) -> tuple[Expression, Ids]:
    """The tokens of ragged `x` whose label is not -100, and their labels.

    Layers after this cost nothing for the other tokens, such as a prompt's. An example that has no
    label keeps its last token, with the label -100.
    """
    lengths = dim_of(x).lengths
    if lengths is None or labels.dim != Dim.ragged(lengths, ()):
        reason = "it needs a ragged value, and one label for each token"
        raise ValueError(f"labelled_tokens of {x.dim} and {labels.dim}: {reason}")
    kept = _KeptLengths(labels.array, lengths)
    return apply(_LabelledTokens(kept), x), Ids(kept.labels, labels.extremes, lengths=kept)
