"""Philox4x32-10, and the draws made from it.

A draw's counter is (position // 4 as two words, example, step), and the draw is word position % 4
of that block. An argument `counter` is an array (step, first example), read when the call runs.
"""

import numpy as np

from singa_py.kernels.lang import Floats, Ints, inline
from singa_py.kernels.runtime import Kernel, Program, contiguous, require, split
from singa_py.kernels.runtime.packed import PackedProgram

Key = tuple[int, int]

_WORD = 0xFFFFFFFF
_DRAW_COST = 8  # in floats touched, for sizing tasks
_FEISTEL_BLOCKS = 3  # each keys four rounds
_FEISTEL_LEAST_BITS = 10  # a narrower network would favour some orders of a short list


@inline
def block_words(c0: int, c1: int, c2: int, c3: int, k0: int, k1: int) -> tuple[int, int, int, int]:
    for _ in range(10):
        p, q = 0xD2511F53 * c0, 0xCD9E8D57 * c2
        c0, c1, c2, c3 = (
            (q >> 32 ^ c1 ^ k0) & _WORD,
            q & _WORD,
            (p >> 32 ^ c3 ^ k1) & _WORD,
            p & _WORD,
        )
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return c0, c1, c2, c3


@inline
def _fraction(word: int) -> np.float32:
    """The top 24 bits as a multiple of 2 ** -24. AVX2 converts only 32-bit integers to floats."""
    return np.float32(np.int32(word >> 8)) * np.float32(1 / 2**24)


@Kernel
def _uniform(
    task: int, share: int, out: Floats, examples: int, positions: int, counter: Ints,
    k0: int, k1: int,
) -> None:  # fmt: skip
    blocks = (positions + 3) // 4
    start, stop = task * share, min(examples * blocks, (task + 1) * share)
    for row in range(start // blocks, (stop - 1) // blocks + 1):
        draws, example, step = out + row * positions, counter[1] + row, counter[0]
        whole, last = positions // 4, min(blocks, stop - row * blocks)
        # This loop has no branch, so LLVM computes several blocks at once.
        for block in range(max(0, start - row * blocks), min(whole, last)):
            a, b, c, d = block_words(block & _WORD, block >> 32, example, step, k0, k1)
            draws[4 * block], draws[4 * block + 1] = _fraction(a), _fraction(b)
            draws[4 * block + 2], draws[4 * block + 3] = _fraction(c), _fraction(d)
        if last > whole:
            words = block_words(whole & _WORD, whole >> 32, example, step, k0, k1)
            for i in range(positions % 4):
                draws[4 * whole + i] = _fraction(words[i])


@Kernel
def _uniform_tokens(
    task: int, share: int, rows: int, width: int, out: Floats, examples: Ints, positions: Ints,
    counter: Ints, k0: int, k1: int,
) -> None:  # fmt: skip
    for row in range(task * share, min(rows, (task + 1) * share)):
        example, first = counter[1] + examples[row], positions[row] * width
        draws, step = out + row * width, counter[0]
        if width % 4 == 0:
            for i in range(width // 4):  # as in `_uniform`, several blocks at once
                block = first // 4 + i
                a, b, c, d = block_words(block & _WORD, block >> 32, example, step, k0, k1)
                draws[4 * i], draws[4 * i + 1] = _fraction(a), _fraction(b)
                draws[4 * i + 2], draws[4 * i + 3] = _fraction(c), _fraction(d)
            continue
        for block in range(first // 4, (first + width + 3) // 4):
            words = block_words(block & _WORD, block >> 32, example, step, k0, k1)
            for i in range(4):
                if 0 <= 4 * block + i - first < width:
                    draws[4 * block + i - first] = _fraction(words[i])


def uniform(program: Program, out: np.ndarray, key: Key, counter: np.ndarray) -> None:
    """Multiples of 2 ** -24 from [0, 1). Each row of `out` is an example's.

    In a packed program a row is a token's, and an example gets the draws that it would get alone.
    """
    require(contiguous(out) and counter.shape == (2,), "uniform", out, counter)
    positions = out[0].size
    if isinstance(program, PackedProgram):
        require(len(out) == program.rows.capacity, "uniform", out)
        tasks, share = split(len(out), positions * _DRAW_COST)
        places = program.rows.examples, program.rows.positions, counter
        program.call(_uniform_tokens, tasks, share, len(out), positions, out, *places, *key)
        return
    tasks, share = split(len(out) * ((positions + 3) // 4), 4 * _DRAW_COST)
    program.call(_uniform, tasks, share, out, len(out), positions, counter, *key)


@Kernel
def _step_as_float(_: int, out: Floats, counter: Ints) -> None:
    out[0] = np.float32(counter[0])


def step_as_float(program: Program, out: np.ndarray, counter: np.ndarray) -> None:
    """The step of a counter, which float32 holds exactly up to 2 ** 24."""
    require(out.size == 1 and counter.dtype == np.int64, "step_as_float", out, counter)
    program.call(_step_as_float, 1, out, counter)


@Kernel
def _words(
    task: int, share: int, out: Ints, rows: int, count: int, places: Ints, k0: int, k1: int
) -> None:
    for row in range(task * share, min(rows, (task + 1) * share)):
        place = places + 4 * row
        step, example, block, column = place[0], place[1], place[2], -place[3]
        while column < count:
            for word in block_words(block & _WORD, block >> 32, example, step, k0, k1):
                if 0 <= column < count:
                    out[row * count + column] = word
                column += 1
            block += 1


def words(program: Program, out: np.ndarray, key: Key, places: np.ndarray) -> None:
    """Consecutive 32-bit words, one in each int64 of `out`.

    Row r starts at places[r]: a step, an example, a block's 64 bits and a word of that block.
    """
    fits = out.ndim == 2 and places.shape == (len(out), 4)
    require(fits and contiguous(out, places), "words", out, places)
    tasks, share = split(len(out), out.shape[1] * _DRAW_COST)
    program.call(_words, tasks, share, out, *out.shape, places, *key)


@inline
def _scramble(half: int, key: int) -> int:
    mixed = (half ^ key << 16) * 0x2545F4914F6CDD1D + key
    return (mixed ^ mixed >> 29) * 0x5851F42D4C957F2D >> 32


@Kernel
def _shuffle(
    _: int, out: Ints, count: int, size: int, step: int, example: int, start: int, k0: int, k1: int
) -> None:
    bits = _FEISTEL_LEAST_BITS
    while size - 1 >> bits:
        bits += 1
    low_bits = bits // 2
    low_mask, high_mask = (1 << low_bits) - 1, (1 << bits - low_bits) - 1
    keys = (
        block_words(0, 0, example, step, k0, k1),
        block_words(1, 0, example, step, k0, k1),
        block_words(2, 0, example, step, k0, k1),
    )
    for i in range(count):
        value = start + i
        while True:
            high, low = value >> low_bits, value & low_mask
            for block in range(_FEISTEL_BLOCKS):
                a, b, c, d = keys[block]
                high ^= _scramble(low, a) & high_mask
                low ^= _scramble(high, b) & low_mask
                high ^= _scramble(low, c) & high_mask
                low ^= _scramble(high, d) & low_mask
            value = high << low_bits | low
            if value < size:
                break
        out[i] = value


def shuffle(
    program: Program, out: np.ndarray, size: int, key: Key, step: int, start: int, example: int = 0
) -> None:
    """Entries `start` onwards of a random permutation of range(size), each computed on its own.

    A Feistel network keyed by Philox permutes the next power of two, and is applied again until
    it lands below `size`. So a shuffle of any length takes no memory.
    """
    require(contiguous(out) and 0 <= start <= size - out.size, "shuffle", out)
    if size:
        program.call(_shuffle, 1, out, out.size, size, step, example, start, *key)
