"""Recurrent cells stepped through time, one call a step.

An item of work is a band of examples by a panel of units. It multiplies by that panel's weights,
which are packed once for all steps, and applies the gates while the sums are in the cache. Threads
divide the units before the examples, so each reads only its own part of the weights.

A step's *factors* are [state, 1, input, 1]. A bias is thus the last term of its product's chain,
which rounds as adding it would, and one product gives the gradients of both weights.
"""

from collections.abc import Callable

import numpy as np

from singa_py.kernels.lang import Floats, Ints, Vector, inline
from singa_py.kernels.lang.simd import load_panel, prefetch, stack_floats, store
from singa_py.kernels.lang.target import LINE, TILE_COLUMNS, TILE_ROWS
from singa_py.kernels.matmul.product import spaced_rows
from singa_py.kernels.matmul.tasks import MULTIPLY_ADDS_PER_FLOAT
from singa_py.kernels.matmul.tile import multiply_short_tile, multiply_tile, tile_height
from singa_py.kernels.nn import gates
from singa_py.kernels.pointwise.copies import copy, row_major
from singa_py.kernels.runtime import Kernel, Program, ceil_div, require, split
from singa_py.kernels.runtime.program import task_count
from singa_py.kernels.runtime.strides import offsets, step

_RECORD = gates.RECORD_ROWS * TILE_COLUMNS
_MOST_EXAMPLES = 64  # in a band
_SUMS = (_MOST_EXAMPLES + TILE_ROWS) * TILE_COLUMNS  # one gate's, with room for a tile's overhang


@inline
def _fetch(place: Floats, floats: int) -> None:
    for j in range(0, floats, LINE):
        prefetch(place + j)


@inline
def _multiply_band(
    sums: Floats, resume: bool, a: Floats, rows: Ints, count: int, columns: Ints,
    panel: Floats, depth: int, wanted: Floats, wanted_floats: int,
) -> None:  # fmt: skip
    """Multiply `count` rows of `a` by a panel. Between tiles, prefetch the next panel and
    `wanted_floats` of `wanted` for each row."""
    following, share = panel + depth * TILE_COLUMNS, (depth + count - 1) // count * TILE_COLUMNS
    i = 0
    while i < count:
        tile, height = sums + i * TILE_COLUMNS, tile_height(count - i)
        _fetch(following + i * share, TILE_ROWS * share)
        _fetch(wanted + i * wanted_floats, TILE_ROWS * wanted_floats)
        operands = tile, resume, a, rows + i, columns, panel, TILE_COLUMNS, depth, depth, ()
        if height == TILE_ROWS:
            multiply_tile(*operands)
        else:
            multiply_short_tile(*operands)
        i += height


def _forward_kernel(name: str, gate_count: int, cell_forward: Callable[..., Vector]) -> Kernel:
    scratch, fetched = 2 * gate_count * _SUMS, ceil_div(_RECORD, gate_count)

    def body(
        task: int, share: int, band: int, batch: int, units: int, rows: Ints, columns: Ints,
        panels: Floats, now: Floats, before: Floats, factors: Floats, width: int, states: Floats,
    ) -> None:  # fmt: skip
        sums, bands = stack_floats(scratch), (batch + band - 1) // band
        items = (units + TILE_COLUMNS - 1) // TILE_COLUMNS * bands
        for item in range(task * share, min(items, (task + 1) * share)):
            panel, first = item // bands, item % bands * band
            unit, count = panel * TILE_COLUMNS, min(band, batch - first)
            weights, record = panels + unit * gate_count * width, (panel * batch + first) * _RECORD
            for i in range(count):
                prefetch(states + (rows[first + i] + unit))
            for part in range(2 * gate_count):
                start, stop = (units + 1, width) if part % 2 else (0, units + 1)
                _multiply_band(
                    sums + part * _SUMS, False, factors + start, rows + first, count, columns,
                    weights, stop - start,
                    now + (record + part // 2 * count * fetched), 0 if part % 2 else fetched,
                )  # fmt: skip
                weights = weights + (stop - start) * TILE_COLUMNS
            for i in range(count):
                own, of_state = record + i * _RECORD, sums + i * TILE_COLUMNS
                state = cell_forward(now + own, before + own, of_state + _SUMS, of_state, 2 * _SUMS)
                store(states + (rows[first + i] + unit), state, units - unit)

    return Kernel(body, f"recurrence.{name}")


def _backward_kernel(name: str, gate_count: int, cell_backward: Callable[..., None]) -> Kernel:
    fetched = ceil_div(_RECORD, gate_count)

    def body(
        task: int, share: int, band: int, batch: int, units: int, rows: Ints, columns: Ints,
        panels: Floats, now: Floats, before: Floats, later: Floats, is_last: int,
        gradient: Floats, gradient_step: int, carried: Floats, of_input: Floats, of_state: Floats,
    ) -> None:  # fmt: skip
        sums, bands = stack_floats(_SUMS), (batch + band - 1) // band
        items = (units + TILE_COLUMNS - 1) // TILE_COLUMNS * bands
        for item in range(task * share, min(items, (task + 1) * share)):
            panel, first = item // bands, item % bands * band
            unit, count = panel * TILE_COLUMNS, min(band, batch - first)
            record = (panel * batch + first) * _RECORD
            for i in range(count * TILE_COLUMNS if is_last else 0):
                sums[i] = 0.0
            for example in range(first, first + count):
                prefetch(gradient + (example * gradient_step + unit))
            for gate in range(0 if is_last else gate_count):
                for example in range(first, first + count):
                    prefetch(of_state + (rows[example] + gate * units + unit))
                _multiply_band(
                    sums, gate > 0, later + gate * units, rows + first, count, columns,
                    panels + (unit * gate_count + gate * TILE_COLUMNS) * units, units,
                    before + (record + gate * count * fetched), fetched,
                )  # fmt: skip
            for i in range(count):
                example, own = first + i, record + i * _RECORD
                dh = load_panel(gradient + (example * gradient_step + unit), units - unit)
                cell_backward(
                    dh + load_panel(sums + i * TILE_COLUMNS, TILE_COLUMNS),
                    carried + (panel * batch + example) * TILE_COLUMNS, now + own, before + own,
                    of_input + (rows[example] + unit), of_state + (rows[example] + unit),
                    units, units - unit,
                )  # fmt: skip

    return Kernel(body, f"recurrence.{name}_gradient")


def _pack(program: Program, panels: np.ndarray, matrices: np.ndarray) -> None:
    """(gate, K, units) into (panel, gate, K, TILE_COLUMNS), with zeros after the last unit."""
    count, depth, units = matrices.shape
    whole, rest = divmod(units, TILE_COLUMNS)
    if whole:
        cut = matrices[..., : units - rest].reshape(count, depth, whole, TILE_COLUMNS)
        copy(program, panels[:whole], cut.transpose(2, 0, 1, 3))
    if rest:
        copy(program, panels[whole], 0.0)
        copy(program, panels[whole, ..., :rest], matrices[..., -rest:])


def _every_steps_arguments(
    left: np.ndarray, panels: np.ndarray, units: int
) -> tuple[int, tuple[np.ndarray | int, ...]]:
    """The number of tasks, and both kernels' first arguments. `left` multiplies `panels`."""
    batch, work = len(left), panels[0].size // MULTIPLY_ADDS_PER_FLOAT
    wanted = ceil_div(task_count(batch * len(panels) * work), len(panels))
    bands = max(ceil_div(batch, _MOST_EXAMPLES), min(wanted, batch // TILE_ROWS))
    band = ceil_div(batch, bands)
    tasks, share = split(len(panels) * ceil_div(batch, band), band * work)
    tables = offsets(left, slice(1), spare=TILE_ROWS), offsets(left, slice(1, 2))
    return tasks, (share, band, batch, units, *tables, panels)


class Cell:
    def __init__(
        self,
        name: str,
        gate_count: int,
        cell_forward: Callable[..., Vector],
        cell_backward: Callable[..., None],
        adds_halves: bool,
    ) -> None:
        """`adds_halves` says that each gate sees only the sum of its input and state terms."""
        self.name, self.gate_count, self._adds_halves = name, gate_count, adds_halves
        self._forward = _forward_kernel(name, gate_count, cell_forward)
        self._backward = _backward_kernel(name, gate_count, cell_backward)

    def forward(
        self, program: Program, x: np.ndarray, weights: list[np.ndarray], keeps_records: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Run over `x` (batch, time, features) from zero state.

        `weights` are those of the factors, in their order, each as (gates * units, its factors).
        Returns what the backward pass needs. The factors are (batch, time + 1, units + 1 +
        features + 1), with only the state set at the last time. The records are (1 + time, panel,
        batch, record), in the order that steps visit them. See `gates`.
        """
        (batch, time, features), units = x.shape, weights[0].shape[1]
        sizes, count = (units, 1, features, 1), ceil_div(units, TILE_COLUMNS)
        fits = [w.shape for w in weights] == [(self.gate_count * units, size) for size in sizes]
        require(fits, self.name, x, *weights)
        width, start = sum(sizes), 0
        panels = program.buffer(count, self.gate_count, width, TILE_COLUMNS)
        for weight, size in zip(weights, sizes, strict=True):
            by_gate = weight.reshape(self.gate_count, units, size).mT
            _pack(program, panels[:, :, start : start + size], by_gate)
            start += size
        factors = spaced_rows(program, batch, time + 1, width)
        copy(program, factors[:, 0, :units], 0.0)
        copy(program, factors[:, :time, units + 1 : -1], x)
        copy(program, factors[:, :time, units :: features + 1], 1.0)
        records = program.buffer(1 + time if keeps_records else 2, count, batch, _RECORD)
        copy(program, records[0], 0.0)
        tasks, shared = _every_steps_arguments(factors[:, 0], panels, units)
        for t in range(time):
            now, before = records[(t + 1) % len(records)], records[t % len(records)]
            rows = factors[:, t], width, factors[:, t + 1]
            program.call(self._forward, tasks, *shared, now, before, *rows)
        return factors, records

    def backward(
        self, program: Program, gradient: np.ndarray, weight_hh: np.ndarray, records: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The gradients of the sums of the input and of the state, which may be one array."""
        gradient, (batch, time, units) = row_major(program, gradient), gradient.shape
        sums, count = self.gate_count * units, ceil_div(units, TILE_COLUMNS)
        fits = records.shape == (1 + time, count, batch, _RECORD)
        require(fits and weight_hh.shape == (sums, units), self.name, gradient, weight_hh, records)
        of_input = spaced_rows(program, batch, time, sums)
        of_state = of_input if self._adds_halves else spaced_rows(program, batch, time, sums)
        carried = program.buffer(count, batch, TILE_COLUMNS)
        copy(program, carried, 0.0)
        panels = program.buffer(count, self.gate_count, units, TILE_COLUMNS)
        _pack(program, panels, weight_hh.reshape(self.gate_count, units, units))
        tasks, shared = _every_steps_arguments(of_state[:, 0], panels, units)
        for t in reversed(range(time)):
            later = of_state[:, min(t + 1, time - 1)], t + 1 == time
            own = gradient[:, t], step(gradient, 0), carried, of_input[:, t], of_state[:, t]
            program.call(self._backward, tasks, *shared, records[t + 1], records[t], *later, *own)
        return of_input, of_state


LSTM = Cell("lstm", 4, gates.lstm, gates.lstm_gradient, adds_halves=True)
GRU = Cell("gru", 3, gates.gru, gates.gru_gradient, adds_halves=False)
