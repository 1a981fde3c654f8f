"""Some tokens of a ragged value as a ragged value of their own, so that the others cost nothing."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.graph.ids import Ids
from singa_py.graph.lengths import Lengths
from singa_py.graph.ops import Backward, Dim, Expression, Gradients, Op, Program, Result, apply
from singa_py.graph.ops.axes import dim_of
from singa_py.graph.ops.nn.losses import IGNORED
from singa_py.kernels.indexing.rows import add_rows, take_rows
from singa_py.kernels.matmul.twins import Twins
from singa_py.kernels.pointwise.copies import copy, row_major


class _KeptLengths(Lengths):
    """The lengths of the kept tokens, and where those lie among all the tokens."""

    def __init__(self, labels: Ids, source: Lengths, kind: str) -> None:
        self.source, self._all_labels = source, labels.array
        counts = np.bincount(source.examples[self._kept_rows()])
        capacity = source.capacity if source.is_refilled else None
        super().__init__(counts, source.longest, f"{kind}({source.name})", capacity)
        self.rows = np.zeros(self.capacity, np.int64)
        """Each token's row in the source."""
        self.places = np.zeros(source.capacity, np.int64)
        """The inverse of `rows`, with -1 for a token that is left out."""
        self.labels = Ids(np.zeros((self.capacity, 1), np.int64), labels.extremes, lengths=self)

    def _kept_rows(self) -> np.ndarray:
        """In order, with at least one of each example."""
        raise NotImplementedError

    def follow_source(self) -> None:
        rows = self._kept_rows()
        self.refill(np.bincount(self.source.examples[rows]))
        self.rows[: len(rows)], self.labels.array[: len(rows)] = rows, self._all_labels[rows]
        self.places[:] = -1
        self.places[rows] = np.arange(len(rows))


@dataclass(frozen=True)
class _KeptTokens(Op):
    name: str
    lengths: _KeptLengths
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


class _LabelledLengths(_KeptLengths):
    def __init__(self, labels: Ids, source: Lengths) -> None:
        super().__init__(labels, source, "labelled")
        self.follow_source()

    def _kept_rows(self) -> np.ndarray:
        source = self.source
        is_kept = self._all_labels[: source.tokens, 0] != IGNORED
        is_kept[source.lasts] |= ~np.logical_or.reduceat(is_kept, source.starts[:-1])
        return np.flatnonzero(is_kept)


def labelled_tokens(x: Expression, labels: Ids) -> tuple[Expression, Ids]:
    """The tokens of ragged `x` whose label is not -100, and their labels.

    Layers after this cost nothing for the other tokens, such as a prompt's. An example that has no
    label keeps its last token, with the label -100.
    """
    lengths = dim_of(x).lengths
    if lengths is None or labels.dim != Dim.ragged(lengths, ()):
        reason = "it needs a ragged value, and one label for each token"
        raise ValueError(f"labelled_tokens of {x.dim} and {labels.dim}: {reason}")
    kept = _LabelledLengths(labels, lengths)
    return apply(_KeptTokens("labelled_tokens", kept), x), kept.labels


class Suffixes(_KeptLengths):
    """Each example's tokens after the longest prefix that it shares with an earlier example.

    A causal model without dropout gives equal prefixes equal values, so it needs only these tokens.
    Examples share only within a `group` of consecutive ones. A prefix ends before the example's
    first label, and before its last token. Kept tokens that end equal prefixes are `twins`.
    """

    twins: Twins

    def __init__(self, ids: Ids, labels: Ids, group: int) -> None:
        source = ids.lengths
        if source is None or not ids.dim == labels.dim == Dim.ragged(source, ()):
            raise ValueError(f"suffixes need ragged ids and labels, not {ids.dim} and {labels.dim}")
        self._ids, self._group = ids.array, group
        self.stand_ins = np.zeros(source.capacity, np.int64)
        """For each token of the source, the row of the kept token that has its values."""
        self.repeats = np.zeros(source.capacity, np.int64)
        """The same, but -1 for a token that is itself kept."""
        super().__init__(labels, source, "suffixes")
        self.suffix_of, self.twins = source, Twins(self.capacity)
        positions = np.zeros((self.capacity, 1), np.int64)
        self.source_positions = Ids(positions, (0, source.longest - 1), lengths=self)
        """Each kept token's place in its whole example."""
        self.follow_source()

    def _kept_rows(self) -> np.ndarray:
        """Numbers the prefixes by a trie, and fills `stand_ins` and `_originals`."""
        source = self.source
        ids, is_needed = self._ids[:, 0].tolist(), self._all_labels[:, 0] != IGNORED
        is_needed[source.lasts] = True
        rows: list[int] = []
        self._originals: list[int] = []
        # A prefix goes by the number of the first kept token that ends it.
        longer: dict[tuple[int, int], int] = {}  # a prefix and an id, to the prefix with that id
        in_group: dict[int, int] = {}  # a prefix, to the group's first kept token that ends it
        for example, (start, stop) in enumerate(itertools.pairwise(source.starts.tolist())):
            if example % self._group == 0:
                in_group.clear()
            prefix, is_kept = -1, False
            for row in range(start, stop):
                number = len(rows)
                prefix = longer.setdefault((prefix, ids[row]), number)
                stand_in = in_group.setdefault(prefix, number)
                is_kept = is_kept or stand_in == number or is_needed[row]
                self.stand_ins[row] = number if is_kept else stand_in
                if is_kept:
                    rows.append(row)
                    self._originals.append(-1 if prefix == number else prefix)
        return np.array(rows)

    def follow_source(self) -> None:
        super().follow_source()
        self.twins.refill(np.array(self._originals))
        self.repeats[:] = np.where(self.places < 0, self.stand_ins, -1)
        self.source_positions.array[:, 0] = self.source.positions[self.rows]

    def pick(self, x: Expression) -> Expression:
        """The kept tokens of a value that has all. It must come before any other use of these."""
        return apply(_KeptTokens("suffixes", self), x)

    def with_prefixes(self, x: Expression) -> Expression:
        """All the tokens, from the kept ones. A token's gradient adds its repeats' in order."""
        return apply(_WithPrefixes(self), x)


@dataclass(frozen=True)
class _WithPrefixes(Op):
    suffixes: Suffixes
    name = "with_prefixes"
    reads_lengths = True
    is_data = True

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        return Dim.ragged(self.suffixes.source, inputs[0].shape[1:])

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        kept = self.suffixes
        x = row_major(kept.program(program), inputs[0])
        out = program.buffer(kept.source.capacity, *x.shape[1:])
        take_rows(kept.source.program(program), out, x, kept.stand_ins)
        return Result(out)

    def backward(self, back: Backward) -> Gradients:
        kept, out = self.suffixes, back.buffer(0)
        over_source = kept.source.program(back.program)
        gradient = row_major(over_source, back.gradient)
        take_rows(kept.program(back.program), out, gradient, kept.rows)
        add_rows(over_source, out[None], kept.repeats, gradient, len(gradient))
        return [out]
