"""Attention, forward and backward, a block of queries at a time.

An item of work is one head of keys of one example. It copies that head's keys and values into the
task's scratch, where the scores of each block of queries are made, used and dropped. The backward
pass makes them again, with two saved *statistics* of each query: its largest score, and the total
that divides its weights. It takes the blocks from last to first, so that each continues the chains
of the keys' and values' gradients.
"""

import math
from typing import NamedTuple

import numpy as np

from singa_py.kernels.lang import LANES, WIDTH, Floats, Ints, inline
from singa_py.kernels.lang.target import TILE_COLUMNS
from singa_py.kernels.matmul.in_scratch import multiply
from singa_py.kernels.matmul.tasks import MULTIPLY_ADDS_PER_FLOAT
from singa_py.kernels.nn import attention_blocks as blocks
from singa_py.kernels.nn.attention_blocks import BLOCK, LANE_FLOATS
from singa_py.kernels.random.philox import Key
from singa_py.kernels.runtime import Kernel, Program, ceil_div, require
from singa_py.kernels.runtime.program import task_count
from singa_py.kernels.runtime.strides import step

_SOFTMAX_COST = 32  # of one score, in multiply-adds
_GPU_SCRATCH = 1 << 25  # floats: a GPU gets as many tasks as fit


@inline
def _start(steps: Ints, example: int, head: int, query: int) -> int:
    """The offset of a row in an array (examples, heads, queries, keys)."""
    return int(example * steps[0] + head * steps[1] + query * steps[2])


@Kernel
def _attend(
    task: int, tasks: int, examples: int, key_heads: int, group: int, parts: int,
    scratch: Floats, task_floats: int, most_keys: int, pitch: int,
    q: Floats, q_step: int, k: Floats, k_step: int, v: Floats, v_step: int,
    q_starts: Ints, k_starts: Ints, size: int, value_size: int, scale: float, causal: int,
    angles: Floats, pairs: int, lengths: Ints, has_lengths: int,
    mask: Floats, mask_steps: Ints, has_mask: int, bias: Floats, bias_steps: Ints, has_bias: int,
    counter: Ints, k0: int, k1: int, threshold: int, kept: float, has_dropout: int,
    statistics: Floats, out: Floats, out_step: int,
    is_backward: int, gradient: Floats, gradient_step: int,
    of_k: Floats, of_k_step: int, of_v: Floats, of_v_step: int,
    of_bias: Floats, of_bias_steps: Ints, wants_bias: int,
) -> None:  # fmt: skip
    """`out` is the result, or in the backward pass the gradient of the queries."""
    lanes = scratch + task * task_floats
    queries = lanes + LANE_FLOATS
    gradients = queries + BLOCK * pitch
    results = gradients + BLOCK * pitch
    keys = results + BLOCK * pitch
    values = keys + most_keys * pitch
    weights = values + most_keys * pitch
    spare = weights + most_keys * BLOCK
    slopes = spare + most_keys * BLOCK  # the forward pass has no room from here on
    of_keys = slopes + most_keys * BLOCK
    of_values = of_keys + most_keys * pitch
    blocks.clear(lanes, LANE_FLOATS + 3 * BLOCK * pitch)

    items, heads, rows = examples * key_heads * parts, key_heads * group, q_starts[examples]
    for item in range(task * items // tasks, (task + 1) * items // tasks):
        example, key_head = item // (key_heads * parts), item // parts % key_heads
        q_start, k_start = q_starts[example], k_starts[example]
        time, key_time = q_starts[example + 1] - q_start, k_starts[example + 1] - k_start
        length = lengths[example] if has_lengths else key_time
        k_column, v_column = key_head * size, key_head * value_size
        blocks.pack(keys, pitch, k + (k_start * k_step + k_column), k_step, length, size)
        blocks.rotate(keys, pitch, length, angles, pairs, 1.0)
        own_values = v + (k_start * v_step + v_column)
        blocks.pack(values, pitch, own_values, v_step, length, value_size)

        last_block = (time + BLOCK - 1) // BLOCK - 1 - item % parts
        for head in range(key_head * group, (key_head + 1) * group):
            for turn in range(last_block // parts + 1):
                first = (last_block - turn * parts) * BLOCK
                row, count = q_start + first, min(BLOCK, time - first)
                position = first + key_time - time if causal else first
                visible, last = position + 1 if causal else length, count - 1
                seen, own_angles = min(length, visible + last), angles + 2 * position * pairs
                whole = count + -count % WIDTH  # whole squares are the quickest to transpose

                # The scores, and from them the weights.
                own_queries = q + (row * q_step + head * size)
                blocks.pack(queries, pitch, own_queries, q_step, count, size)
                blocks.rotate(queries, pitch, count, own_angles, pairs, 1.0)
                blocks.transpose(results, BLOCK, queries, pitch, whole, pitch)
                multiply(
                    weights, BLOCK, 0, keys, pitch, 1, results, BLOCK,
                    seen, count, size, size, 0, visible,
                )  # fmt: skip
                if has_bias:
                    own = bias + _start(bias_steps, example, head, first)
                    blocks.transpose(spare, BLOCK, own, bias_steps[2], count, seen)
                    blocks.add_bias(weights, spare, seen, scale)
                if has_mask:
                    own = mask + _start(mask_steps, example, head, first)
                    blocks.transpose(spare, BLOCK, own, mask_steps[2], count, seen)
                    blocks.apply_mask(weights, spare, seen)
                blocks.hide_later_keys(weights, seen, visible, -math.inf)
                factor, maxima = 1.0 if has_bias else scale, statistics + (2 * head * rows + row)
                totals = maxima + rows
                if is_backward:
                    blocks.repeat_softmax(weights, seen, count, visible, factor, maxima, totals)
                else:
                    blocks.softmax(
                        weights, seen, count, visible, factor, has_mask + has_bias,
                        lanes, maxima, totals,
                    )  # fmt: skip
                if has_dropout:
                    blocks.draw_dropout(
                        spare, seen, whole, first * heads + head, heads, counter[1] + example,
                        counter[0], k0, k1, threshold, kept,
                    )  # fmt: skip

                if not is_backward:
                    if has_dropout:
                        blocks.scale_by(weights, spare, seen, whole)
                    multiply(
                        results, pitch, 0, weights, 1, BLOCK, values, pitch,
                        count, value_size, seen, visible, 1, count,
                    )  # fmt: skip
                    target = out + (row * out_step + head * value_size)
                    blocks.unpack(target, out_step, results, pitch, count, value_size)
                    continue

                # The gradient of the weights, and from it that of the scores.
                given = gradient + (row * gradient_step + head * value_size)
                blocks.pack(gradients, pitch, given, gradient_step, count, value_size)
                blocks.transpose(results, BLOCK, gradients, pitch, whole, pitch)
                multiply(
                    slopes, BLOCK, 0, values, pitch, 1, results, BLOCK,
                    seen, count, value_size, value_size, 0, visible,
                )  # fmt: skip
                if has_dropout:
                    blocks.scale_by(slopes, spare, seen, whole)
                blocks.hide_later_keys(slopes, seen, visible, 0.0)
                blocks.softmax_gradient(slopes, weights, seen, count, visible, factor, lanes)
                if has_dropout:
                    blocks.scale_by(weights, spare, seen, whole)
                for i in range(0, count if wants_bias else 0, LANES):
                    blocks.transpose(
                        of_bias + _start(of_bias_steps, example, head, first + i),
                        of_bias_steps[2], slopes + i, BLOCK,
                        min(seen, visible + i + LANES - 1), min(LANES, count - i),
                    )  # fmt: skip
                if has_bias:
                    blocks.scale_all(slopes, seen, scale)

                # A value's or key's chain goes from the last query back to the first that sees it.
                # The last block sees every key, so the first head's starts all the chains.
                resume = turn > 0 or head > key_head * group
                multiply(
                    of_values, pitch, resume, weights + last, BLOCK, -1, gradients + last * pitch,
                    -pitch, seen, value_size, count, visible + last, -1, seen,
                )  # fmt: skip
                multiply(
                    of_keys, pitch, resume, slopes + last, BLOCK, -1, queries + last * pitch,
                    -pitch, seen, size, count, visible + last, -1, seen,
                )  # fmt: skip
                multiply(
                    results, pitch, 0, slopes, 1, BLOCK, keys, pitch,
                    count, size, seen, visible, 1, count,
                )  # fmt: skip
                blocks.rotate(results, pitch, count, own_angles, pairs, -1.0)
                target = out + (row * out_step + head * size)
                blocks.unpack(target, out_step, results, pitch, count, size)

        if is_backward:
            # Keys past the length get zeros, whatever a tile's overhang has left there.
            blocks.clear(of_keys + length * pitch, (key_time - length) * pitch)
            blocks.clear(of_values + length * pitch, (key_time - length) * pitch)
            blocks.rotate(of_keys, pitch, length, angles, pairs, -1.0)
            target = of_k + (k_start * of_k_step + k_column)
            blocks.unpack(target, of_k_step, of_keys, pitch, key_time, size)
            target = of_v + (k_start * of_v_step + v_column)
            blocks.unpack(target, of_v_step, of_values, pitch, key_time, value_size)


class Dropout(NamedTuple):
    """Dropout of the weights. The draw for a query, head and key is at the example's position
    (query * heads + head) * 2 ** 34 + key, whatever the lengths."""

    p: float
    key: Key
    counter: np.ndarray
    batch: int | None = None
    """The number of examples that the attention must have, if it must have them all."""


class Attention(NamedTuple):
    """The operands of attention. `queries`, `keys` and `values` are (rows, heads, size)."""

    queries: np.ndarray
    keys: np.ndarray
    values: np.ndarray
    query_starts: np.ndarray
    key_starts: np.ndarray
    """Each example's rows, as in `sequences.py`."""
    times: tuple[int, int]
    """Bounds on the number of an example's queries, and of its keys."""
    scale: float
    causal: bool
    """If so, and an example has fewer queries than keys, they are at its last positions."""
    angles: np.ndarray | None = None
    """(positions, 2, pairs): the cosines and sines of rotary positions."""
    lengths: np.ndarray | None = None
    """How many of each example's keys take part. None may be more than the example has."""
    mask: np.ndarray | None = None
    bias: np.ndarray | None = None
    """Like the mask, a view (examples, heads, *times)."""
    dropout: Dropout | None = None

    @property
    def score_shape(self) -> tuple[int, int, int, int]:
        return len(self.query_starts) - 1, self.queries.shape[1], *self.times

    def forward(self, program: Program, out: np.ndarray) -> np.ndarray:
        """Write `out`, and return the statistics for `backward`."""
        require(out.shape == self._result_shape, "attention", out, self.queries, self.values)
        statistics = program.buffer(out.shape[1], 2, len(out))
        self._append(program, statistics, out, None, [None, None], None)
        return statistics

    def backward(
        self,
        program: Program,
        statistics: np.ndarray,
        gradient: np.ndarray,
        of_operands: list[np.ndarray],
        of_bias: np.ndarray | None,
    ) -> None:
        """Write the gradients of the queries, keys and values, and that of each example's bias.

        `of_bias` must hold zeros, which stay where a query does not see a key.
        """
        shapes = [x.shape for x in (self.queries, self.keys, self.values)]
        fits = gradient.shape == self._result_shape and [x.shape for x in of_operands] == shapes
        fits &= statistics.shape == (gradient.shape[1], 2, len(gradient))
        require(fits, "attention", statistics, gradient, *of_operands)
        self._append(program, statistics, of_operands[0], gradient, [*of_operands[1:]], of_bias)

    @property
    def _result_shape(self) -> tuple[int, ...]:
        return *self.queries.shape[:2], self.values.shape[2]

    def _check(self) -> None:
        q, k, v = self.queries, self.keys, self.values
        examples, heads, *times = self.score_shape
        fits = q.shape[2] == k.shape[2] and k.shape[:2] == v.shape[:2] and heads % k.shape[1] == 0
        for x, starts, time in (q, self.query_starts, times[0]), (k, self.key_starts, times[1]):
            fits &= len(starts) == examples + 1 and starts[-1] <= len(x)
            fits &= np.diff(starts).max() <= time
        if self.angles is not None:
            fits &= len(self.angles) >= max(times) and self.angles[0].size <= q.shape[2]
        if self.lengths is not None:
            fits &= self.lengths.shape == (examples,) and self.lengths.flags.c_contiguous
        require(fits, "attention", q, k, v)

    def _append(
        self,
        program: Program,
        statistics: np.ndarray,
        out: np.ndarray,
        gradient: np.ndarray | None,
        of_others: list[np.ndarray | None],
        of_bias: np.ndarray | None,
    ) -> None:
        self._check()
        examples, heads, time, key_time = self.score_shape
        (_, key_heads, size), value_size = self.keys.shape, self.values.shape[2]
        is_backward = gradient is not None
        pitch = ceil_div(max(size, value_size), TILE_COLUMNS) * TILE_COLUMNS
        pitch += -pitch % LANES
        most_keys = ceil_div(key_time, BLOCK) * BLOCK
        per_key = 4 * pitch + 3 * BLOCK if is_backward else 2 * pitch + 2 * BLOCK
        task_floats = LANE_FLOATS + 3 * BLOCK * pitch + most_keys * per_key

        work = len(self.queries) * heads * key_time * (size + value_size + _SOFTMAX_COST)
        wanted = task_count(work // MULTIPLY_ADDS_PER_FLOAT)
        if program.on_gpu:
            wanted = ceil_div(_GPU_SCRATCH, task_floats)
        # Tasks may share a head's blocks, unless these continue each other's chains.
        parts = min(ceil_div(wanted, examples * key_heads), ceil_div(time, BLOCK))
        parts = 1 if is_backward else parts
        tasks = min(wanted, examples * key_heads * parts)

        scratch = program.buffer(tasks, task_floats)
        starts = self.query_starts  # also stands in for any table that is not given

        def rows(x: np.ndarray | None) -> tuple[np.ndarray, int]:
            if x is None:
                return scratch, 0
            require(x[0].flags.c_contiguous, "attention", x)
            return x, step(x, 0)

        def like_scores(x: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, bool]:
            if x is None:
                return scratch, starts, False
            require(x.shape == self.score_shape and step(x, 3) == 1, "attention", x)
            return x, np.array([step(x, axis) for axis in range(3)], np.int64), True

        p, key, counter, _ = self.dropout or Dropout(0.0, (0, 0), starts)
        # As in `philox.uniform`, a draw is a multiple of 2 ** -24. It is kept if below 1 - p.
        threshold = math.ceil(float(np.float32(1 - p)) * 2**24)
        program.call(
            _attend,
            *(tasks, tasks, examples, key_heads, heads // key_heads, parts),
            *(scratch, task_floats, most_keys, pitch),
            *(*rows(self.queries), *rows(self.keys), *rows(self.values)),
            *(starts, self.key_starts, size, value_size, self.scale, self.causal),
            *((scratch, 0) if self.angles is None else (self.angles, self.angles.shape[2])),
            *((starts, False) if self.lengths is None else (self.lengths, True)),
            *(*like_scores(self.mask), *like_scores(self.bias)),
            *(counter, *key, threshold, 1 / (1 - p) if p < 1 else 0.0, self.dropout is not None),
            *(statistics, *rows(out), is_backward, *rows(gradient)),
            *(*rows(of_others[0]), *rows(of_others[1]), *like_scores(of_bias)),
        )
