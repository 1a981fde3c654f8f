"""One step of an LSTM or a GRU, and its gradient, for up to `count` units of one example.

A unit's gates lie `units` apart. `state` and `memory` point at the values before the step, and
those after it lie `after` further on. `carried` is a gradient handed from step to step.
"""

from singa_py.kernels.functions import sigmoid, tanh
from singa_py.kernels.simd import Floats, Vector, fma, inline, load, store
from singa_py.kernels.target import TILE_SIZE, WIDTH


@inline
def _from_state(tiles: Floats, bias: Floats, gate: int, units: int, count: int) -> Vector:
    return load(tiles + gate * TILE_SIZE, WIDTH) + load(bias + gate * units, count)


@inline
def _activate(
    gates: Floats, tiles: Floats, bias: Floats, gate: int, units: int, count: int, is_tanh: bool
) -> None:
    """Replace the input's half of a gate by the gate's value."""
    total = load(gates + gate * units, count) + _from_state(tiles, bias, gate, units, count)
    store(gates + gate * units, tanh(total) if is_tanh else sigmoid(total), count)


@inline
def lstm(
    gates: Floats, tiles: Floats, bias: Floats, state: Floats, memory: Floats,
    after: int, units: int, count: int,
) -> None:  # fmt: skip
    """`memory` holds c."""
    for gate in range(4):
        _activate(gates, tiles, bias, gate, units, count, gate == 2)
    i, f = load(gates, count), load(gates + units, count)
    g, o = load(gates + 2 * units, count), load(gates + 3 * units, count)
    c = fma(f, load(memory, count), i * g)
    store(memory + after, c, count)
    store(state + after, o * tanh(c), count)


@inline
def lstm_gradient(
    dh: Vector, carried: Floats, of_inputs: Floats, of_states: Floats, gates: Floats,
    state: Floats, memory: Floats, after: int, units: int, count: int,
) -> None:  # fmt: skip
    i, f = load(gates, count), load(gates + units, count)
    g, o = load(gates + 2 * units, count), load(gates + 3 * units, count)
    squashed = tanh(load(memory + after, count))
    dc = fma(dh * o, fma(-squashed, squashed, 1.0), load(carried, count))
    store(carried, dc * f, count)
    store(of_states, dc * g * (i * (1.0 - i)), count)
    store(of_states + units, dc * load(memory, count) * (f * (1.0 - f)), count)
    store(of_states + 2 * units, dc * i * fma(-g, g, 1.0), count)
    store(of_states + 3 * units, dh * squashed * (o * (1.0 - o)), count)


@inline
def gru(
    gates: Floats, tiles: Floats, bias: Floats, state: Floats, memory: Floats,
    after: int, units: int, count: int,
) -> None:  # fmt: skip
    """`memory` holds the state's half of n, which r scales."""
    for gate in range(2):
        _activate(gates, tiles, bias, gate, units, count, False)
    r, z = load(gates, count), load(gates + units, count)
    half = _from_state(tiles, bias, 2, units, count)
    n = tanh(fma(r, half, load(gates + 2 * units, count)))
    store(gates + 2 * units, n, count)
    store(memory + after, half, count)
    store(state + after, fma(z, load(state, count) - n, n), count)


@inline
def gru_gradient(
    dh: Vector, carried: Floats, of_inputs: Floats, of_states: Floats, gates: Floats,
    state: Floats, memory: Floats, after: int, units: int, count: int,
) -> None:  # fmt: skip
    r, z, n = load(gates, count), load(gates + units, count), load(gates + 2 * units, count)
    dh = dh + load(carried, count)
    store(carried, dh * z, count)
    dn = dh * (1.0 - z) * fma(-n, n, 1.0)
    dr = dn * load(memory + after, count) * (r * (1.0 - r))
    dz = dh * (load(state, count) - n) * (z * (1.0 - z))
    store(of_inputs, dr, count)
    store(of_inputs + units, dz, count)
    store(of_inputs + 2 * units, dn, count)
    store(of_states, dr, count)
    store(of_states + units, dz, count)
    store(of_states + 2 * units, dn * r, count)
