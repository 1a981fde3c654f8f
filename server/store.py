"""One shard's weights and updater state, and the arithmetic of a step on them."""

import numpy as np

from singa_py.kernels.program import Program, aligned
from singa_py.kernels.sparse import Rows
from singa_py.kernels.update import NUMBERS, divide_and_square
from singa_py.optim.updaters import Updater
from singa_py.server.partition import Part, Piece
from singa_py.workers.nodes import Sums


class Store:
    def __init__(self, part: Part, trained: np.ndarray, updater: Updater) -> None:
        """`trained` is the whole model's buffer, of which only `part` is ever touched."""
        self._part, self._updater = part, updater
        self._buffers = [trained, *(aligned(trained.shape) for _ in updater.rule.states)]
        pieces = [*part.tensors, *part.tables]
        self._scales = np.ones((len(pieces), NUMBERS))
        for scales, piece in zip(self._scales, pieces, strict=True):
            scales[1:3] = piece.decay_scale, piece.lr_scale
        self._numbers = np.empty_like(self._scales)
        self._dense_update: tuple[int, Program] | None = None
        self.dense = trained[part.dense]

    def arrays(self) -> tuple[np.ndarray, ...]:
        return tuple(buffer[region] for buffer in self._buffers for region in self._part.regions)

    def rows(self, table: Piece, ids: np.ndarray | None = None) -> Rows:
        """A copy of some of this shard's rows of a table, or of all."""
        values = self._buffers[0][table.elements].reshape(-1, table.columns)
        ids = np.arange(len(values)) if ids is None else ids
        return Rows(ids, values[ids])

    def average(self, sums: Sums, weight: float) -> list[np.ndarray]:
        """Divide a batch's gradient in place. Returns the blocks' sums of squares, by region."""
        regions = [(sums.dense, self._part.edges)]
        for table, rows in zip(self._part.tables, sums.tables, strict=True):
            starts = np.flatnonzero(np.diff(rows.ids // table.block_rows, prepend=-1, append=-2))
            regions.append((rows.values, starts * table.columns))
        program, squares = Program(), [np.empty(len(edges) - 1) for _, edges in regions]
        for out, (values, edges) in zip(squares, regions, strict=True):
            divide_and_square(program, out, values, edges, weight)
        program.run()
        return squares

    def update(self, mean: Sums, clip: float, rate: float, step: int) -> None:
        updater, part = self._updater, self._part
        numbers = clip, updater.weight_decay, rate, *updater.coefficients(step + 1)
        np.multiply(self._scales[:, : len(numbers)], numbers, out=self._numbers[:, : len(numbers)])
        # The gradient usually lies where it did last step, and then the same calls serve.
        if self._dense_update is None or self._dense_update[0] != mean.dense.ctypes.data:
            self._dense_update = mean.dense.ctypes.data, Program()
            for tensor, own in zip(part.tensors, self._numbers, strict=False):
                start, stop = (
                    i - part.dense.start for i in (tensor.elements.start, tensor.elements.stop)
                )
                updater.rule(self._dense_update[1], self._of(tensor), mean.dense[start:stop], own)
        self._dense_update[1].run()
        for table, rows, own in zip(
            part.tables, mean.tables, self._numbers[len(part.tensors) :], strict=True
        ):
            if len(rows.ids):
                program = Program()
                updater.rule(program, self._of(table), rows, own)
                program.run()

    def _of(self, piece: Piece) -> list[np.ndarray]:
        return [buffer[piece.elements] for buffer in self._buffers]
