"""Causal attention of a text's new tokens to the keys and values kept from its earlier ones.

Each sum has the order that it has in `attention.py`, so a token gets the same bits either way.
"""

import math

import numpy as np

from singa_py.kernels.lang import LANES, Floats, Ints, inline
from singa_py.kernels.lang.functions import exp
from singa_py.kernels.lang.simd import (
    BUNDLE,
    add_lanes,
    fma,
    keep_first,
    load_bundle,
    load_lanes,
    splat_bundle,
    splat_lanes,
    store,
)
from singa_py.kernels.nn.attention_blocks import rotate
from singa_py.kernels.runtime import Kernel, Program, ceil_div, contiguous, require
from singa_py.kernels.runtime.program import task_count
from singa_py.kernels.runtime.strides import step


@inline
def _turned(out: Floats, x: Floats, size: int, angles: Floats, pairs: int, place: int) -> None:
    for i in range(size):
        out[i] = x[i]
    rotate(out, size, 1, angles + 2 * place * pairs, pairs, 1.0)


@Kernel
def _keep(
    task: int, span: Ints, key_heads: int, size: int, room: int, keys: Floats, values: Floats,
    k: Floats, k_step: int, v: Floats, v_step: int, angles: Floats, pairs: int, key: Floats,
) -> None:  # fmt: skip
    for place in range(span[0], span[1]):
        for head in range(key_heads):
            new, lane = place - span[0], place % BUNDLE
            _turned(key, k + (new * k_step + head * size), size, angles, pairs, place)
            for i in range(size):
                keys[(head * room + place - lane) * size + i * BUNDLE + lane] = key[i]
                values[(head * room + place) * size + i] = v[new * v_step + head * size + i]


@Kernel
def _attend_to_kept(
    task: int, tasks: int, span: Ints, heads: int, group: int, size: int, room: int,
    keys: Floats, values: Floats, q: Floats, q_step: int, angles: Floats, pairs: int,
    scale: float, scratch: Floats, out: Floats,
) -> None:  # fmt: skip
    scores = scratch + task * (room + size)
    query = scores + room
    # The tasks take turns, since later tokens see more keys.
    for turn in range(((span[1] - span[0]) * heads - task + tasks - 1) // tasks):
        item = task + turn * tasks
        new, head = item // heads, item % heads
        seen, start = span[0] + new + 1, head // group * room * size
        _turned(query, q + (new * q_step + head * size), size, angles, pairs, seen - 1)
        for j in range(0, seen, BUNDLE):
            sums, block = splat_bundle(0.0), keys + (start + j * size)
            for i in range(size):
                sums = fma(load_bundle(block + i * BUNDLE, BUNDLE), query[i], sums)
            store(scores + j, sums, BUNDLE)
        largest = np.float32(-math.inf)
        for j in range(seen):
            largest = scores[j] if scores[j] > largest else largest
        lanes = splat_lanes(0.0)
        for j in range(0, seen, LANES):
            powers = exp((load_lanes(scores + j, seen - j) - largest) * scale)
            store(scores + j, powers, LANES)
            lanes = lanes + keep_first(powers, seen - j)
        total = add_lanes(lanes)
        for j in range(0, seen, LANES):
            store(scores + j, load_lanes(scores + j, seen - j) / total, LANES)
        for i in range(0, size, BUNDLE):
            sums = splat_bundle(0.0)
            for j in range(seen):
                sums = fma(load_bundle(values + (start + j * size + i), size - i), scores[j], sums)
            store(out + (item * size + i), sums, size - i)


class KeyValueCache:
    """One layer's keys and values, for up to `room` tokens of one text."""

    def __init__(self, key_heads: int, size: int, room: int) -> None:
        self.room = ceil_div(room, BUNDLE) * BUNDLE
        # Vectors lie across keys, so each BUNDLE of keys is kept transposed.
        self._keys = np.zeros((key_heads, self.room // BUNDLE, size, BUNDLE), np.float32)
        self._values = np.zeros((key_heads, self.room, size), np.float32)

    def attend(
        self,
        program: Program,
        out: np.ndarray,
        operands: list[np.ndarray],
        span: np.ndarray,
        scale: float,
        angles: np.ndarray | None,
    ) -> None:
        """Keep the new keys and values, and write what their queries see.

        The queries, keys and values are (rows, heads, size). `span` holds the place of the first
        new token and of the one after the last. It is read when the calls run, and the caller keeps
        it within the rows and the room.
        """
        (q, k, v), (key_heads, room, size) = operands, self._values.shape
        rows, heads, _ = q.shape
        fits = k.shape == v.shape == (rows, key_heads, size) and out.shape == (rows, heads, size)
        fits = fits and q.shape[2] == size and heads % key_heads == 0
        fits = fits and (angles is None or angles[0].size <= size)
        require(fits and contiguous(out, q[0], k[0], v[0]), "attention", out, q, k, v)
        tasks = min(rows * heads, task_count(rows * heads * room * size // LANES))
        scratch, kept = program.buffer(tasks, room + size), (size, room, self._keys, self._values)
        turns = (scratch, 0) if angles is None else (angles, angles.shape[2])
        new = k, step(k, 0), v, step(v, 0)
        program.call(_keep, 1, span, key_heads, *kept, *new, *turns, scratch)
        group = heads // key_heads
        program.call(
            _attend_to_kept,
            tasks,
            tasks,
            span,
            heads,
            group,
            *kept,
            q,
            step(q, 0),
            *turns,
            scale,
            scratch,
            out,
        )
