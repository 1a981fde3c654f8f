"""One step of an LSTM or a GRU, and its gradient, for a panel of one example's units.

A step saves a *record* of RECORD_ROWS rows, each as wide as a panel. `now` is this step's record
and `before` the previous step's, or the initial one. The sums `of_input` and `of_state` have a
row for each gate, with a stride of `apart`. `carried` is a gradient passed from step to step.
"""

from singa_py.kernels.lang import Floats, Vector, inline
from singa_py.kernels.lang.functions import sigmoid, tanh
from singa_py.kernels.lang.simd import fma, load_panel, store
from singa_py.kernels.lang.target import TILE_COLUMNS

RECORD_ROWS = 5
KEPT_ROW = 4
"""The row that the next step reads: an LSTM's cell, or a GRU's state."""


@inline
def _row(rows: Floats, number: int, apart: int = TILE_COLUMNS) -> Vector:
    return load_panel(rows + number * apart, TILE_COLUMNS)


@inline
def _write(out: Floats, rows: tuple[Vector, ...], apart: int, count: int) -> None:
    for number, row in enumerate(rows):
        store(out + number * apart, row, count)


@inline
def _total(of_input: Floats, of_state: Floats, gate: int, apart: int) -> Vector:
    return _row(of_input, gate, apart) + _row(of_state, gate, apart)


@inline
def lstm(now: Floats, before: Floats, of_input: Floats, of_state: Floats, apart: int) -> Vector:
    i = sigmoid(_total(of_input, of_state, 0, apart))
    f = sigmoid(_total(of_input, of_state, 1, apart))
    g = tanh(_total(of_input, of_state, 2, apart))
    o = sigmoid(_total(of_input, of_state, 3, apart))
    c = fma(f, _row(before, KEPT_ROW), i * g)
    _write(now, (i, f, g, o, c), TILE_COLUMNS, TILE_COLUMNS)
    return o * tanh(c)


@inline
def lstm_gradient(
    dh: Vector, carried: Floats, now: Floats, before: Floats,
    of_input: Floats, of_state: Floats, apart: int, count: int,
) -> None:  # fmt: skip
    """The two sums have the same gradient, so only `of_state` is written."""
    i, f, g, o = _row(now, 0), _row(now, 1), _row(now, 2), _row(now, 3)
    squashed = tanh(_row(now, KEPT_ROW))
    dc = fma(dh * o, fma(-squashed, squashed, 1.0), _row(carried, 0))
    store(carried, dc * f, TILE_COLUMNS)
    di, df = dc * g * (i * (1.0 - i)), dc * _row(before, KEPT_ROW) * (f * (1.0 - f))
    dg, do = dc * i * fma(-g, g, 1.0), dh * squashed * (o * (1.0 - o))
    _write(of_state, (di, df, dg, do), apart, count)


@inline
def gru(now: Floats, before: Floats, of_input: Floats, of_state: Floats, apart: int) -> Vector:
    r = sigmoid(_total(of_input, of_state, 0, apart))
    z = sigmoid(_total(of_input, of_state, 1, apart))
    half = _row(of_state, 2, apart)
    n = tanh(fma(r, half, _row(of_input, 2, apart)))
    h = fma(z, _row(before, KEPT_ROW) - n, n)
    _write(now, (r, z, n, half, h), TILE_COLUMNS, TILE_COLUMNS)
    return h


@inline
def gru_gradient(
    dh: Vector, carried: Floats, now: Floats, before: Floats,
    of_input: Floats, of_state: Floats, apart: int, count: int,
) -> None:  # fmt: skip
    r, z, n, half = _row(now, 0), _row(now, 1), _row(now, 2), _row(now, 3)
    dh = dh + _row(carried, 0)
    store(carried, dh * z, TILE_COLUMNS)
    dn = dh * (1.0 - z) * fma(-n, n, 1.0)
    dr = dn * half * (r * (1.0 - r))
    dz = dh * (_row(before, KEPT_ROW) - n) * (z * (1.0 - z))
    _write(of_input, (dr, dz, dn), apart, count)
    _write(of_state, (dr, dz, dn * r), apart, count)
