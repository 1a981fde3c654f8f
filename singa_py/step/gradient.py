"""The two kinds of values that are laid out like the model: `Parameters` and a `Gradient`.

Either may cover the whole model or one shard of it. Dense tensors lie end to end in one array.
"""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from singa_py.kernels.indexing.sparse import Rows, sum_rows
from singa_py.kernels.pointwise import elementwise
from singa_py.kernels.runtime import devices

NOTHING = np.empty(0, np.float32)
_BFLOAT16_NAN = 0x7FC0
_ZERO_BLOCK = 128
_SAMPLE_STRIDE = 1021  # a prime, so that the sample does not follow one column of a table
_LEAST_SAMPLE = 32
_Table = TypeVar("_Table", np.ndarray, Rows)


class Parameters(NamedTuple, Generic[_Table]):
    """The model's weights, or one state of its updater, such as Adam's first moment."""

    dense: np.ndarray
    running: np.ndarray
    """Batch norm's running statistics. Only the weights of shard 0 have any."""
    tables: list[_Table]
    """Each sparse table: an array where it is stored, and some of its `Rows` in a message."""


class Gradient(NamedTuple):
    """The sum over some grains of all that the tree adds."""

    dense: np.ndarray
    metrics: np.ndarray
    """The metric sums; see `MetricLayout`."""
    tables: list[Rows]
    """The touched rows of each sparse table, sorted by id."""


def add_to(total: np.ndarray, right: np.ndarray) -> None:
    if total.size:
        program = devices.program_on(total, right)
        elementwise.add.into(program, total, total, right)
        program.run()


def add_gradients(left: Gradient, right: Gradient) -> Gradient:
    """The sum of two siblings in the tree. It overwrites the dense part of `left`."""
    add_to(left.dense, right.dense)
    tables = [sum_rows(pair) for pair in zip(left.tables, right.tables, strict=True)]
    return Gradient(left.dense, left.metrics + right.metrics, tables)


def pack(*values: Gradient | Parameters[Rows]) -> tuple[np.ndarray, ...]:
    """The flat arrays of a message. `ShardSpec.unpack` reverses this."""
    arrays: list[np.ndarray] = []
    for dense, statistics, tables in values:
        arrays += dense, statistics
        for ids, rows in tables:
            arrays += ids, rows.reshape(-1)
    return tuple(arrays)


def join(shards: Sequence[Parameters[Rows]]) -> Parameters[Rows]:
    """The whole, from the values of every shard in order."""
    if len(shards) == 1:
        return shards[0]
    by_table = zip(*(shard.tables for shard in shards), strict=True)
    tables = [Rows(*map(np.concatenate, zip(*rows, strict=True))) for rows in by_table]
    return Parameters(np.concatenate([shard.dense for shard in shards]), shards[0].running, tables)


def without_zeros(arrays: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
    """A push's arrays, without the first one's blocks of +0 if it is large and mostly zeros.

    An embedding's gradient is like that. A mask of the other blocks then comes before the arrays.
    Blocks are compared as integers, so that one with a -0 is kept.
    """
    dense, *others = arrays
    sample = dense[::_SAMPLE_STRIDE]
    if len(sample) < _LEAST_SAMPLE or 4 * np.count_nonzero(sample) > len(sample):
        return arrays
    blocks, rest = _in_blocks(dense)
    is_kept = np.bitwise_or.reduce(blocks.view(np.uint64), 1) != 0
    if 2 * np.count_nonzero(is_kept) > len(is_kept):
        return arrays
    return is_kept.view(np.uint8), np.concatenate([blocks[is_kept].reshape(-1), rest]), *others


def with_zeros(arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """Reverses `without_zeros`."""
    if arrays[0].dtype != np.uint8:
        return arrays
    mask, kept, *others = arrays
    kept_blocks, kept_rest = _in_blocks(kept)
    dense = np.zeros(len(mask) * _ZERO_BLOCK + len(kept_rest), kept.dtype)
    blocks, rest = _in_blocks(dense)
    blocks[mask != 0], rest[:] = kept_blocks, kept_rest
    return dense, *others


def _in_blocks(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    whole = len(values) - len(values) % _ZERO_BLOCK
    return values[:whole].reshape(-1, _ZERO_BLOCK), values[whole:]


def compress(gradient: Gradient) -> Gradient:
    """As bfloat16, rounded to the nearest value and a tie to the even one."""
    return _converted(gradient, _to_bfloat16)


def decompress(gradient: Gradient) -> Gradient:
    """As float32. A gradient that was not compressed is unchanged."""
    return _converted(gradient, _to_float32)


def _converted(gradient: Gradient, convert: Callable[[np.ndarray], np.ndarray]) -> Gradient:
    tables = [Rows(ids, convert(values)) for ids, values in gradient.tables]
    return Gradient(convert(gradient.dense), gradient.metrics, tables)


def _to_bfloat16(values: np.ndarray) -> np.ndarray:
    bits = values.view(np.uint32)
    halves = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    halves[np.isnan(values)] = _BFLOAT16_NAN  # rounding up could turn a NaN into a number
    return halves


def _to_float32(values: np.ndarray) -> np.ndarray:
    if values.dtype != np.uint16:
        return values
    return (values.astype(np.uint32) << 16).view(np.float32)
