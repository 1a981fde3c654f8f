"""Recurrent cells stepped through time, one call a step.

An item of work is a tile of examples by units. It multiplies by that tile's share of the recurrent
weights, which are packed once for all steps, and applies the gates while the sums are at hand.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from singa_py.kernels import gates as formulas
from singa_py.kernels.compiler import Kernel
from singa_py.kernels.copies import copy, row_major
from singa_py.kernels.product import LINE, MULTIPLY_ADDS_PER_FLOAT, product, spaced_rows
from singa_py.kernels.program import Program, ceil_div, split
from singa_py.kernels.simd import Floats, Ints, inline, load, prefetch, splat, stack_floats, store
from singa_py.kernels.strides import contiguous, offsets, require
from singa_py.kernels.target import TILE_COLUMNS, TILE_ROWS, TILE_SIZE, WIDTH
from singa_py.kernels.tile import multiply_tile


class History(NamedTuple):
    """What a forward pass leaves for the backward pass."""

    gates: np.ndarray
    """(batch, time, gates * units), after their activations."""
    states: np.ndarray
    """(batch, 1 + time, units), beginning with zeros."""
    memory: np.ndarray
    """Like `states`: one more value for each unit, which is the cell's own affair."""


@inline
def _fetch(place: Floats, parts: int, part_step: int) -> None:
    """Examples lie too far apart for the CPU to foresee, so fetch theirs while a tile runs."""
    for part in range(parts):
        for j in range(0, TILE_COLUMNS, LINE):
            prefetch(place + (part * part_step + j))


def _forward_kernel(name: str, gate_count: int, advance: Callable[..., None]) -> Kernel:
    scratch = gate_count * TILE_SIZE

    def body(
        task: int, share: int, t: int, batch: int, time: int, units: int, panels: Floats,
        rows: Ints, columns: Ints, gates: Floats, gate_step: int, states: Floats, memory: Floats,
        state_step: int, bias: Floats,
    ) -> None:  # fmt: skip
        tiles, row_tiles = stack_floats(scratch), (batch + TILE_ROWS - 1) // TILE_ROWS
        items = (units + TILE_COLUMNS - 1) // TILE_COLUMNS * row_tiles
        for item in range(task * share, min(items, (task + 1) * share)):
            unit, first = item // row_tiles * TILE_COLUMNS, item % row_tiles * TILE_ROWS
            stop = min(batch, first + TILE_ROWS)
            for example in range(first, stop):
                before = (example * (time + 1) + t) * state_step + unit
                _fetch(gates + ((example * time + t) * gate_step + unit), gate_count, units)
                _fetch(memory + before, 2, state_step)
                _fetch(states + (before + state_step), 1, 0)
            for gate in range(gate_count):
                multiply_tile(
                    tiles + gate * TILE_SIZE, False, states + t * state_step, rows + first, columns,
                    panels + (unit * gate_count + gate * TILE_COLUMNS) * units, TILE_COLUMNS,
                    units, units,
                )  # fmt: skip
            for example in range(first, stop):
                for j in range(unit, min(units, unit + TILE_COLUMNS), WIDTH):
                    before = (example * (time + 1) + t) * state_step + j
                    advance(
                        gates + ((example * time + t) * gate_step + j),
                        tiles + ((example - first) * TILE_COLUMNS + j - unit), bias + j,
                        states + before, memory + before, state_step, units, units - j,
                    )  # fmt: skip

    return Kernel(body, f"recurrence.{name}")


def _backward_kernel(name: str, gate_count: int, retreat: Callable[..., None]) -> Kernel:
    def body(
        task: int, share: int, t: int, batch: int, time: int, units: int, panels: Floats,
        rows: Ints, columns: Ints, gates: Floats, gate_step: int, states: Floats, memory: Floats,
        state_step: int, gradient: Floats, carried: Floats, of_inputs: Floats, of_states: Floats,
    ) -> None:  # fmt: skip
        tile, row_tiles = stack_floats(TILE_SIZE), (batch + TILE_ROWS - 1) // TILE_ROWS
        items, depth = (units + TILE_COLUMNS - 1) // TILE_COLUMNS * row_tiles, gate_count * units
        for item in range(task * share, min(items, (task + 1) * share)):
            unit, first = item // row_tiles * TILE_COLUMNS, item % row_tiles * TILE_ROWS
            stop = min(batch, first + TILE_ROWS)
            for example in range(first, stop):
                row = example * time + t
                _fetch(gates + (row * gate_step + unit), gate_count, units)
                _fetch(of_states + (row * gate_step + unit), gate_count, units)
                _fetch(memory + ((row + example) * state_step + unit), 2, state_step)
                _fetch(gradient + (row * units + unit), 1, 0)
            if t + 1 < time:
                multiply_tile(
                    tile, False, of_states + (t + 1) * gate_step, rows + first, columns,
                    panels + unit * depth, TILE_COLUMNS, depth, depth,
                )  # fmt: skip
            else:
                for j in range(0, TILE_SIZE, WIDTH):
                    store(tile + j, splat(0.0), WIDTH)
            for example in range(first, stop):
                row = example * time + t
                for j in range(unit, min(units, unit + TILE_COLUMNS), WIDTH):
                    place, before = row * gate_step + j, (row + example) * state_step + j
                    later = load(tile + ((example - first) * TILE_COLUMNS + j - unit), WIDTH)
                    retreat(
                        load(gradient + (row * units + j), units - j) + later,
                        carried + (example * units + j), of_inputs + place, of_states + place,
                        gates + place, states + before, memory + before, state_step, units,
                        units - j,
                    )  # fmt: skip

    return Kernel(body, f"recurrence.{name}_gradient")


def _panels(program: Program, matrices: np.ndarray) -> np.ndarray:
    """(count, K, N) as (panel, count, K, TILE_COLUMNS), with zeros after the last column."""
    count, depth, columns = matrices.shape
    whole, rest = divmod(columns, TILE_COLUMNS)
    panels = program.buffer(whole + bool(rest), count, depth, TILE_COLUMNS)
    if whole:
        cut = matrices[..., : columns - rest].reshape(count, depth, whole, TILE_COLUMNS)
        copy(program, panels[:whole], cut.transpose(2, 0, 1, 3))
    if rest:
        copy(program, panels[whole], 0.0)
        copy(program, panels[whole, ..., :rest], matrices[..., -rest:])
    return panels


def _each_step(
    program: Program,
    kernel: Kernel,
    steps: range,
    left: np.ndarray,
    panels: np.ndarray,
    history: History,
    *others: np.ndarray,
) -> None:
    """`left` is one step's left operand of the product with `panels`."""
    gates, states, memory = history
    (batch, time, _), units = gates.shape, states.shape[2]
    work = TILE_ROWS * panels[0].size // MULTIPLY_ADDS_PER_FLOAT
    tasks, share = split(len(panels) * ceil_div(batch, TILE_ROWS), work)
    factors = panels, offsets(left, slice(1), spare=TILE_ROWS), offsets(left, slice(1, 2))
    arrays = gates, gates.strides[1] // 4, states, memory, states.strides[1] // 4
    for t in steps:
        program.call(kernel, tasks, share, t, batch, time, units, *factors, *arrays, *others)


class Cell:
    def __init__(
        self,
        name: str,
        gate_count: int,
        advance: Callable[..., None],
        retreat: Callable[..., None],
        adds_halves: bool,
    ) -> None:
        """`adds_halves`: each gate sees only the sum of what comes from input and state."""
        self.name, self.gate_count, self._adds_halves = name, gate_count, adds_halves
        self._forward = _forward_kernel(name, gate_count, advance)
        self._backward = _backward_kernel(name, gate_count, retreat)

    def forward(
        self,
        program: Program,
        x: np.ndarray,
        weight_ih: np.ndarray,
        weight_hh: np.ndarray,
        bias_ih: np.ndarray | None,
        bias_hh: np.ndarray | None,
    ) -> History:
        """Run over `x` (batch, time, features) from zero state."""
        (batch, time, _), (sums, units) = x.shape, weight_hh.shape
        bias_hh = np.zeros(sums, np.float32) if bias_hh is None else bias_hh
        fits = sums == self.gate_count * units == bias_hh.size and contiguous(bias_hh)
        require(fits, self.name, weight_hh, bias_hh)
        gates = spaced_rows(program, batch, time, sums)
        states, memory = (spaced_rows(program, batch, 1 + time, units) for _ in range(2))
        history = History(gates, states, memory)
        product(program, gates, x, weight_ih.T, bias_ih)
        copy(program, states[:, 0], 0.0)
        copy(program, memory[:, 0], 0.0)
        panels = _panels(program, weight_hh.reshape(-1, units, units).swapaxes(1, 2))
        _each_step(program, self._forward, range(time), states[:, 0], panels, history, bias_hh)
        return history

    def backward(
        self, program: Program, gradient: np.ndarray, weight_hh: np.ndarray, history: History
    ) -> tuple[np.ndarray, np.ndarray]:
        """The gradients of x @ weight_ih.T and of states @ weight_hh.T, which may be one array."""
        (batch, time, sums), units = history.gates.shape, history.states.shape[2]
        fits = gradient.shape == (batch, time, units) and weight_hh.shape == (sums, units)
        require(fits, self.name, gradient, weight_hh)
        of_inputs = spaced_rows(program, batch, time, sums)
        of_states = of_inputs if self._adds_halves else spaced_rows(program, batch, time, sums)
        carried, panels = program.buffer(batch, units), _panels(program, weight_hh[None])
        copy(program, carried, 0.0)
        others = row_major(program, gradient), carried, of_inputs, of_states
        steps = range(time)[::-1]
        _each_step(program, self._backward, steps, of_states[:, 0], panels, history, *others)
        return of_inputs, of_states


LSTM = Cell("lstm", 4, formulas.lstm, formulas.lstm_gradient, adds_halves=True)
GRU = Cell("gru", 3, formulas.gru, formulas.gru_gradient, adds_halves=False)
