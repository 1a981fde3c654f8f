"""Recurrent cells stepped through time, one call a step.

An item of work is a band of examples by a panel of units. It multiplies a tile of examples at a
time by that panel's weights, which are packed once for all steps, and applies the gates while the
sums are in the cache. Threads divide the bands before the panels, so an example's state stays in
one core's cache from step to step.

A step's *factors* are [state, 1, input, 1]. A bias is thus the last term of its product's chain,
which rounds as adding it would, and one product gives the gradients of both weights.

If the inputs are rows of a small table, the input's half of the sums is made once for each row.

Each token has a row of factors, and the tables of `Steps` say which rows a step has. So examples
may differ in length and be read from either end, and a step computes nothing for one that is over.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from singa_py.kernels.lang import WIDTH, Floats, Ints, Vector, inline
from singa_py.kernels.lang.simd import load_panel, prefetch, stack_floats, store
from singa_py.kernels.lang.target import TILE_COLUMNS, TILE_ROWS
from singa_py.kernels.matmul.product import product, spaced_rows
from singa_py.kernels.matmul.tasks import MULTIPLY_ADDS_PER_FLOAT
from singa_py.kernels.matmul.tile import even_height, multiply_streaming, spread
from singa_py.kernels.nn import gates
from singa_py.kernels.nn.sequences import Steps
from singa_py.kernels.pointwise.copies import copy, copy_rows, row_major
from singa_py.kernels.runtime import Kernel, Program, ceil_div, contiguous, require, split
from singa_py.kernels.runtime.packed import unpacked
from singa_py.kernels.runtime.program import task_count
from singa_py.kernels.runtime.strides import broadcast, offsets, step

_RECORD = gates.RECORD_ROWS * TILE_COLUMNS
_KEPT = gates.KEPT_ROW * TILE_COLUMNS
# With so many examples in a band, its arithmetic hides the fetching of all the weights.
_FULL_BAND = max(32, 4 * WIDTH)
_TILE = TILE_ROWS * TILE_COLUMNS


@inline
def _bands(examples: int, widest: int) -> tuple[int, int]:
    """The number of bands for a step's examples, and the examples in each."""
    bands = (examples + widest - 1) // widest
    return bands, (examples + bands - 1) // bands


@inline
def _prefetch_panel(row: Floats) -> None:
    prefetch(row)
    prefetch(row + (TILE_COLUMNS - 1))


def _forward_kernel(name: str, gate_count: int, cell_forward: Callable[..., Vector]) -> Kernel:
    scratch, fetched = 2 * gate_count * _TILE, ceil_div(_RECORD, gate_count)

    def body(
        task: int, t: int, tasks: int, widest: int, batch: int, units: int, counts: Ints,
        all_rows: Ints, panels: Floats, records: Floats, places: Ints,
        factors: Floats, width: int, onward: int, out: Floats, out_rows: Ints, with_cells: int,
        tokens: Ints, ids: Ints, known: Floats, known_rows: int, known_step: int,
    ) -> None:  # fmt: skip
        """`onward` leads from a row of factors to that of the example's next step.

        The panels cover the first `width` factors. If there are `known_rows`, those are only the
        state's, and the input's sums are in the row of `known` that each token's id names.
        """
        earlier, active, continuing = counts[t], counts[t + 1], counts[t + 2]
        if not active:
            return
        sums, panel_count = stack_floats(scratch), (units + TILE_COLUMNS - 1) // TILE_COLUMNS
        bands, band = _bands(active, widest)
        items, table = panel_count * bands, t * (batch + TILE_ROWS)
        for item in range(task * items // tasks, (task + 1) * items // tasks):
            panel, first = item % panel_count, item // panel_count * band
            unit, count = panel * TILE_COLUMNS, min(band, active - first)
            now = records + (places[t + 1] * panel_count + panel * active + first) * _RECORD
            before = records + (places[t] * panel_count + panel * earlier + first) * _RECORD
            rows, targets = all_rows + (table + first), out_rows + (table + first)
            # Each example prefetches its share of the next panel's weights.
            share, done = (width + count - 1) // count * TILE_COLUMNS, 0
            while done < count:
                height = even_height(count - done)
                stop = min(count, done + height)
                for i in range(done, stop):
                    _prefetch_panel(factors + (rows[i] + onward + unit))
                    _prefetch_panel(out + (targets[i] + unit))
                    _prefetch_panel(before + (i * _RECORD + _KEPT))
                    if known_rows:
                        # A computed id is checked only after the run.
                        number = max(0, min(known_rows - 1, ids[tokens[table + first + i]]))
                        row, of_input = known + (number * known_step + unit), sums + _TILE
                        for gate in range(gate_count):
                            place = of_input + (2 * gate * _TILE + (i - done) * TILE_COLUMNS)
                            store(place, load_panel(row + gate * units, units - unit), TILE_COLUMNS)
                for gate in range(gate_count):
                    weights = panels + (panel * gate_count + gate) * width * TILE_COLUMNS
                    following = weights + (gate_count * width * TILE_COLUMNS + done * share)
                    written = now + (done * _RECORD + gate * height * fetched)
                    for half in range(1 if known_rows else 2):
                        k, depth = (units + 1, width - units - 1) if half else (0, units + 1)
                        examples = 0 if half else height  # the state's half prefetches for both
                        multiply_streaming(
                            height, sums + (2 * gate + half) * _TILE, factors + k, rows + done,
                            weights + k * TILE_COLUMNS, depth,
                            spread(following, examples * share, depth),
                            spread(written, examples * fetched, depth),
                        )  # fmt: skip
                for i in range(done, stop):
                    own, of_state = i * _RECORD, sums + (i - done) * TILE_COLUMNS
                    of_input = of_state + _TILE
                    state = cell_forward(now + own, before + own, of_input, of_state, 2 * _TILE)
                    store(out + (targets[i] + unit), state, units - unit)
                    if first + i < continuing:
                        store(factors + (rows[i] + onward + unit), state, units - unit)
                    if with_cells:
                        cell = load_panel(now + (own + _KEPT), TILE_COLUMNS)
                        store(out + (targets[i] + units + unit), cell, units - unit)
                done = stop

    return Kernel(body, f"recurrence.{name}")


def _backward_kernel(name: str, gate_count: int, cell_backward: Callable[..., None]) -> Kernel:
    def body(
        task: int, t: int, tasks: int, widest: int, batch: int, units: int, counts: Ints,
        all_rows: Ints, panels: Floats, records: Floats, places: Ints,
        gradient: Floats, gradient_rows: Ints, with_cells: int, carried: Floats,
        of_input: Floats, of_state: Floats,
    ) -> None:  # fmt: skip
        earlier, active, continuing = counts[t], counts[t + 1], counts[t + 2]
        if not active:
            return
        sums, panel_count = stack_floats(_TILE), (units + TILE_COLUMNS - 1) // TILE_COLUMNS
        bands, band = _bands(active, widest)
        items, table, depth = panel_count * bands, t * (batch + TILE_ROWS), gate_count * units
        for item in range(task * items // tasks, (task + 1) * items // tasks):
            panel, first = item % panel_count, item // panel_count * band
            unit, count = panel * TILE_COLUMNS, min(band, active - first)
            now = records + (places[t + 1] * panel_count + panel * active + first) * _RECORD
            before = records + (places[t] * panel_count + panel * earlier + first) * _RECORD
            rows, sources = all_rows + (table + first), gradient_rows + (table + first)
            weights, left = panels + panel * depth * TILE_COLUMNS, units - unit
            share, done = (depth + count - 1) // count * TILE_COLUMNS, 0
            while done < count:
                going_on = min(count, continuing - first) - done  # those with a later step
                height = even_height(going_on) if going_on > 0 else TILE_ROWS
                stop = min(count, done + height)
                for i in range(done, stop):
                    _prefetch_panel(gradient + (sources[i] + unit))
                    _prefetch_panel(before + (i * _RECORD + _KEPT))
                    _prefetch_panel(carried + (panel * batch + first + i) * TILE_COLUMNS)
                    for gate in range(gate_count):
                        _prefetch_panel(of_state + (rows[i] + gate * units + unit))
                if going_on > 0:
                    following = weights + (depth * TILE_COLUMNS + done * share)
                    multiply_streaming(
                        height, sums, of_state, rows + (batch + TILE_ROWS + done), weights, depth,
                        spread(following, height * share, depth),
                        spread(now + done * _RECORD, height * _RECORD, depth),
                    )  # fmt: skip
                for i in range(max(0, going_on) * TILE_COLUMNS, height * TILE_COLUMNS):
                    sums[i] = 0.0
                for i in range(done, stop):
                    given = gradient + (sources[i] + unit)
                    own_carried = carried + (panel * batch + first + i) * TILE_COLUMNS
                    if with_cells:
                        of_cell = load_panel(given + units, left)
                        total = load_panel(own_carried, TILE_COLUMNS) + of_cell
                        store(own_carried, total, TILE_COLUMNS)
                    from_later = load_panel(sums + (i - done) * TILE_COLUMNS, TILE_COLUMNS)
                    cell_backward(
                        load_panel(given, left) + from_later,
                        own_carried, now + i * _RECORD, before + i * _RECORD,
                        of_input + (rows[i] + unit), of_state + (rows[i] + unit), units, left,
                    )  # fmt: skip
                done = stop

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
    steps: Steps, left: np.ndarray, panels: np.ndarray, units: int
) -> tuple[int, tuple[np.ndarray | int, ...]]:
    """The number of tasks, and both kernels' arguments after it. `left` multiplies `panels`."""
    batch, work = steps.batch, panels[0].size // MULTIPLY_ADDS_PER_FLOAT
    wanted = ceil_div(task_count(batch * len(panels) * work), len(panels))
    bands = max(1, batch // _FULL_BAND, min(wanted, batch // TILE_ROWS))
    band = ceil_div(batch, bands)
    tasks, _ = split(len(panels) * ceil_div(batch, band), band * work)
    tables = steps.counts, steps.rows(step(left, 0))
    return tasks, (band, batch, units, *tables, panels)


def _scatter(program: Program, out: np.ndarray, starts: np.ndarray, x: np.ndarray | float) -> None:
    """Copy a row of `x` for each example, or the same for all, to the rows of `out` at `starts`."""
    rows = broadcast(x, (len(starts), out.shape[1]))
    copy_rows(program, out, starts, rows, offsets(rows, slice(1)))


def _gathered(program: Program, x: np.ndarray, starts: np.ndarray) -> np.ndarray:
    out = program.buffer(len(starts), x.shape[1])
    copy_rows(program, out, offsets(out, slice(1)), x, starts)
    return out


class LookedUp(NamedTuple):
    """Says that token i of an input is `table[ids[i]]`."""

    table: np.ndarray
    ids: np.ndarray


def _known_sums(
    program: Program, steps: Steps, inputs: LookedUp, weight: np.ndarray, bias: np.ndarray
) -> tuple[np.ndarray | int, ...]:
    """The forward kernel's last arguments, with the input's sums for each row of the table."""
    require(contiguous(inputs.ids), "recurrence", inputs.ids)
    known = spaced_rows(program, len(inputs.table), len(weight))
    product(program, known, inputs.table, weight.T, bias[:, 0])
    return steps.rows(1), inputs.ids, known, len(known), step(known, 0)


class Forward(NamedTuple):
    out: np.ndarray
    """A row for each token: its state, and then its cell if that was asked for."""
    factors: np.ndarray
    """A row for each token."""
    records: np.ndarray
    """The initial records and then each step's, as (panel, rank, record). See `gates`."""


class SumGradients(NamedTuple):
    of_input: np.ndarray
    of_state: np.ndarray
    """A row for each token."""
    carried: np.ndarray
    """(panel, rank, TILE_COLUMNS): the gradient of the initial records' kept rows."""

    @property
    def are_one(self) -> bool:
        """True if the cell adds its halves, which then have the same gradient."""
        return self.of_input is self.of_state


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
        self,
        tokens: Program,
        steps: Steps,
        x: np.ndarray,
        weights: list[np.ndarray],
        state: np.ndarray | None,
        kept: np.ndarray | None,
        *,
        with_cells: bool,
        keeps_records: bool,
        looked_up: LookedUp | None = None,
    ) -> Forward:
        """Run over `x` (examples, time, features), or (capacity, 1, features) in a packed program.

        `weights` are those of the factors, in their order, each as (gates * units, its factors).
        `state` and `kept` (see `gates.KEPT_ROW`) are the initial values, and by default zeros.
        """
        program, rows, features = unpacked(tokens), x.shape[0] * x.shape[1], x.shape[2]
        batch, units = steps.batch, weights[0].shape[1]
        sizes, count = (units, 1, features, 1), ceil_div(units, TILE_COLUMNS)
        fits = [w.shape for w in weights] == [(self.gate_count * units, size) for size in sizes]
        require(fits and steps.counts[1:].sum() <= rows, self.name, x, *weights)
        width, start, packed = sum(sizes), 0, sizes[:2] if looked_up else sizes
        panels = program.buffer(count, self.gate_count, sum(packed), TILE_COLUMNS)
        for weight, size in zip(weights, packed, strict=False):
            by_gate = weight.reshape(self.gate_count, units, size).mT
            _pack(program, panels[:, :, start : start + size], by_gate)
            start += size

        factors = spaced_rows(program, rows, width)
        pitch = step(factors, 0)
        _scatter(program, factors[:, :units], steps.firsts(pitch), 0.0 if state is None else state)
        copy(tokens, factors.reshape(*x.shape[:2], width)[..., units + 1 : -1], x)
        copy(tokens, factors[:, units :: features + 1], 1.0)
        records = program.buffer(batch + (rows if keeps_records else batch), count, _RECORD)
        initial = records[:batch].reshape(count, 1, batch, gates.RECORD_ROWS, TILE_COLUMNS)
        if kept is None:
            copy(program, initial[..., gates.KEPT_ROW, :], 0.0)
        else:
            by_rank = program.buffer(batch, units)
            _scatter(program, by_rank, steps.ranks(units), kept)
            _pack(program, initial[..., gates.KEPT_ROW, :], by_rank[None])

        out = program.buffer(rows, units * (1 + with_cells))
        places = steps.totals if keeps_records else np.arange(steps.longest + 1) % 2 * batch
        tasks, shared = _every_steps_arguments(steps, factors, panels, units)
        own: tuple[np.ndarray | int, ...] = factors, sum(packed), steps.direction * pitch
        own += out, steps.rows(out.shape[1]), with_cells
        if looked_up:
            require(looked_up.ids.size == rows, self.name, x, looked_up.ids)
            own += _known_sums(program, steps, looked_up, *weights[2:])
        else:
            own += steps.counts, steps.counts, panels, 0, 0  # no rows, so the arrays are not read
        for t in range(steps.longest):
            program.call(self._forward, tasks, t, tasks, *shared, records, places, *own)
        return Forward(out, factors, records)

    def backward(
        self,
        program: Program,
        steps: Steps,
        gradient: np.ndarray,
        weight_hh: np.ndarray,
        records: np.ndarray,
    ) -> SumGradients:
        """`gradient` is that of the forward pass's `out`."""
        (rows, width), (sums, units) = gradient.shape, weight_hh.shape
        count = ceil_div(units, TILE_COLUMNS)
        fits = records.shape == (steps.batch + rows, count, _RECORD) and step(gradient, 1) == 1
        fits &= sums == self.gate_count * units and width in (units, 2 * units)
        require(fits, self.name, gradient, weight_hh, records)
        of_input = spaced_rows(program, rows, sums)
        of_state = of_input if self._adds_halves else spaced_rows(program, rows, sums)
        carried = program.buffer(count, steps.batch, TILE_COLUMNS)
        copy(program, carried, 0.0)
        panels = program.buffer(count, self.gate_count, units, TILE_COLUMNS)
        _pack(program, panels, weight_hh.reshape(self.gate_count, units, units))
        tasks, shared = _every_steps_arguments(steps, of_state, panels, units)
        own = gradient, steps.rows(step(gradient, 0)), width > units, carried, of_input, of_state
        for t in reversed(range(steps.longest)):
            program.call(self._backward, tasks, t, tasks, *shared, records, steps.totals, *own)
        return SumGradients(of_input, of_state, carried)


def state_gradient(
    program: Program, steps: Steps, of_state: np.ndarray, weight_hh: np.ndarray
) -> np.ndarray:
    """What the first step's product adds to the gradient of each example's initial state."""
    out = program.buffer(steps.batch, weight_hh.shape[1])
    product(program, out, _gathered(program, of_state, steps.firsts(step(of_state, 0))), weight_hh)
    return out


def kept_gradient(program: Program, steps: Steps, carried: np.ndarray, units: int) -> np.ndarray:
    """The gradient of each example's initial kept row."""
    by_rank = row_major(program, carried.swapaxes(0, 1)).reshape(steps.batch, -1)
    return _gathered(program, by_rank[:, :units], steps.ranks(by_rank.shape[1]))


LSTM = Cell("lstm", 4, gates.lstm, gates.lstm_gradient, adds_halves=True)
GRU = Cell("gru", 3, gates.gru, gates.gru_gradient, adds_halves=False)
