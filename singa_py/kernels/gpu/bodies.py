"""GPU versions of kernels whose CPU tasks are too large for one thread. An item is one output.

Each takes the CPU kernel's arguments of the same names, and keeps that kernel's order of sums.
"""

from collections.abc import Callable

from singa_py.kernels.gpu.primitives import Single, double, fma, single, stack_floats
from singa_py.kernels.lang import Doubles, Floats, Ints
from singa_py.kernels.lang.target import TILE_COLUMNS, TILE_ROWS
from singa_py.kernels.nn import gates
from singa_py.kernels.random.philox import block_words

_RECORD = gates.RECORD_ROWS * TILE_COLUMNS
_KEPT = gates.KEPT_ROW * TILE_COLUMNS
_LEVELS = 64  # the greatest depth of the reduction tree


def elementwise(arity: int, apply: Callable[..., Single]) -> Callable[..., None]:
    def body(
        item: int, columns: int, out: Floats, out_rows: Ints,
        a: Floats, a_rows: Ints, a_stride: int,
        b: Floats, b_rows: Ints, b_stride: int,
        c: Floats, c_rows: Ints, c_stride: int,
    ) -> None:  # fmt: skip
        i, j = item // columns, item % columns
        x = a[a_rows[i] + j * a_stride], b[b_rows[i] + j * b_stride], c[c_rows[i] + j * c_stride]
        out[out_rows[i] + j] = apply(*x[:arity])

    return body


def copy(
    item: int, columns: int,
    out: Floats, out_starts: Ints, out_step: int, x: Floats, x_starts: Ints, x_step: int,
) -> None:  # fmt: skip
    i, j = item // columns, item % columns
    out[out_starts[i] + j * out_step] = x[x_starts[i] + j * x_step]


def transpose(
    item: int, rows: int, columns: int,
    out: Floats, out_starts: Ints, out_rows: Ints, x: Floats, x_starts: Ints, x_rows: Ints,
) -> None:  # fmt: skip
    matrix, i, j = item // (rows * columns), item % rows, item // rows % columns
    out[out_starts[matrix] + out_rows[j] + i] = x[x_starts[matrix] + x_rows[i] + j]


def metric_sums(item: int, out: Doubles, x: Floats, count: int, grain: int) -> None:
    total = 0.0
    for i in range(item * grain, min(count, (item + 1) * grain)):
        total += double(x[i])
    out[item] = total


def label_weights(item: int, classes: int, labels: Ints, weights: Floats, out: Floats) -> None:
    out[item] = weights[labels[item]] if 0 <= labels[item] < classes else single(0.0)


def gather_scaled(
    item: int, out: Floats, ids: Ints, table: Floats, rows: int, columns: int,
    shift: Floats, scale: Floats,
) -> None:  # fmt: skip
    row, j = ids[item // columns], item % columns
    if 0 <= row < rows:
        out[item] = (single(table[row * columns + j]) - shift[j]) / scale[j]


def add_rows(
    item: int, share: int, tables: Floats, rows: int, columns: int, ids: Ints, count: int, x: Floats
) -> None:
    """A thread owns one column of one grain's table, so it needs no atomic."""
    grain, j = item // columns, item % columns
    for i in range(grain * share, min(count, (grain + 1) * share)):
        if 0 <= ids[i] < rows:
            tables[(grain * rows + ids[i]) * columns + j] += x[i * columns + j]


def crop_and_flip(
    item: int, out: Floats, x: Floats, planes: int, height: int, width: int,
    new_height: int, new_width: int, draws: Floats, padding: int, may_flip: int,
) -> None:  # fmt: skip
    plane, i, j = item // (new_height * new_width), item // new_width % new_height, item % new_width
    own = draws + plane // planes * 3
    down = int(double(own[0]) * (2 * padding + height - new_height + 1)) - padding
    right = int(double(own[1]) * (2 * padding + width - new_width + 1)) - padding
    row, column = i + down, (new_width - 1 - j if may_flip != 0 and own[2] < 0.5 else j) + right
    is_inside = 0 <= row < height and 0 <= column < width
    out[item] = x[(plane * height + row) * width + column] if is_inside else single(0.0)


def words(item: int, out: Ints, count: int, places: Ints, k0: int, k1: int) -> None:
    place = places + item // count * 4
    word = place[3] + item % count
    block = place[2] + word // 4
    found = block_words(block & 0xFFFFFFFF, block >> 32, place[1], place[0], k0, k1)
    out[item] = found[word % 4]


def sparse_product(
    item: int, out: Floats, starts: Ints, features: Ints, values: Floats,
    weight: Floats, units: int, width: int,
) -> None:  # fmt: skip
    row, factors, total = item // units, weight + item % units * width, single(0.0)
    for entry in range(starts[row], starts[row + 1]):
        total = fma(values[entry], factors[features[entry]], total)
    out[item] = total


def sparse_weight_gradient(
    item: int, out: Floats, units: int, width: int, gradient: Floats, rows: int, starts: Ints,
    features: Ints, values: Floats, row_of: Ints, by_feature: Ints, grain: int, only: int,
) -> None:  # fmt: skip
    """The threads of a feature's first entry add up all the feature's entries, one unit each."""
    place, unit, entries = item // units, item % units, starts[rows]
    if place >= entries:
        return
    feature, is_last = features[by_feature[place]], False
    if place and features[by_feature[place - 1]] == feature:
        return
    pending, total = stack_floats(_LEVELS), single(0.0)
    for level in range(_LEVELS):
        pending[level] = 0.0
    while not is_last:
        entry, place = by_feature[place], place + 1
        number = row_of[entry] // grain
        if only < 0 or only == number:
            total = fma(gradient[row_of[entry] * units + unit], values[entry], total)
        is_last = place == entries or features[by_feature[place]] != feature
        apart = 2 * (rows // grain + 1) if is_last else number ^ row_of[by_feature[place]] // grain
        if apart:
            total, level = total + 0.0, 0
            while apart > 1:
                total, pending[level] = pending[level] + total, 0.0
                level, apart = level + 1, apart >> 1
            if not is_last:
                pending[level], total = total, single(0.0)
    out[unit * width + feature] = total


def recurrent_step(gate_count: int, cell_forward: Callable[..., Single]) -> Callable[..., None]:
    chains = 2 * gate_count

    def body(
        item: int, t: int, batch: int, units: int, all_rows: Ints, panels: Floats,
        records: Floats, places: Ints, counts: Ints,
        factors: Floats, width: int, onward: int, out: Floats, out_rows: Ints, with_cells: int,
    ) -> None:  # fmt: skip
        """On a GPU all examples have one length."""
        example, unit, sums = item // units, item % units, stack_floats(chains)
        panel, lane = unit // TILE_COLUMNS, unit % TILE_COLUMNS
        entry = t * (batch + TILE_ROWS) + example
        own = factors + all_rows[entry]
        weights = panels + (panel * gate_count * width * TILE_COLUMNS + lane)
        for part in range(2):
            for gate in range(gate_count):
                sums[2 * gate + part] = 0.0
            for k in range(units + 1 if part else 0, width if part else units + 1):
                for gate in range(gate_count):
                    weight = weights[(gate * width + k) * TILE_COLUMNS]
                    sums[2 * gate + part] = fma(own[k], weight, sums[2 * gate + part])
        record = records + ((panel * batch + example) * _RECORD + lane)
        size = (units + TILE_COLUMNS - 1) // TILE_COLUMNS * _RECORD
        now, before = record + places[t + 1] * size, record + places[t] * size
        out[out_rows[entry] + unit] = state = cell_forward(now, before, sums + 1, sums, 2)
        if counts[t + 2]:
            own[onward + unit] = state
        if with_cells:
            out[out_rows[entry] + units + unit] = now[_KEPT]

    return body


def recurrent_step_back(gate_count: int, cell_backward: Callable[..., None]) -> Callable[..., None]:
    def body(
        item: int, t: int, batch: int, units: int, all_rows: Ints, panels: Floats,
        records: Floats, places: Ints, counts: Ints,
        gradient: Floats, gradient_rows: Ints, with_cells: int, carried: Floats,
        of_input: Floats, of_state: Floats,
    ) -> None:  # fmt: skip
        example, unit, total = item // units, item % units, single(0.0)
        panel, lane = unit // TILE_COLUMNS, unit % TILE_COLUMNS
        entry = t * (batch + TILE_ROWS) + example
        if counts[t + 2]:
            later = of_state + all_rows[entry + batch + TILE_ROWS]
            weights = panels + (panel * gate_count * units * TILE_COLUMNS + lane)
            for k in range(gate_count * units):
                total = fma(later[k], weights[k * TILE_COLUMNS], total)
        own, given = panel * batch + example, gradient + (gradient_rows[entry] + unit)
        record = records + (own * _RECORD + lane)
        own_carried = carried + (own * TILE_COLUMNS + lane)
        size, place = (units + TILE_COLUMNS - 1) // TILE_COLUMNS * _RECORD, all_rows[entry] + unit
        if with_cells:
            own_carried[0] += given[units]
        cell_backward(
            given[0] + total, own_carried, record + places[t + 1] * size, record + places[t] * size,
            of_input + place, of_state + place, units, 1,
        )  # fmt: skip

    return body
