"""The microkernel: a tile of a matrix product, accumulated in vector registers.

For k in range(depth): sum[i, j] = fma(a[a_rows[i] + a_columns[k]], b[k * b_step + j], sum[i, j]).
The whole tile is always computed, so `a_rows` needs an entry for each of its rows, and each row of
`b` as many readable floats as it has columns.

A tile can prefetch from within its loop, a line at a time. A burst of prefetches between tiles
would fill the queue of misses, and stall the arithmetic behind it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from singa_py.kernels.lang import WIDTH, Floats, Ints, inline
from singa_py.kernels.lang.deferred import cgutils, types
from singa_py.kernels.lang.emit import (
    F32,
    I64,
    call_llvm,
    emit_fma,
    emit_load,
    emit_prefetch,
    emit_splat,
    emit_store,
)
from singa_py.kernels.lang.simd import intrinsic
from singa_py.kernels.lang.target import (
    NATIVE_WIDTH,
    PANEL_COLUMNS,
    TILE_COLUMNS,
    TILE_ROWS,
    UNROLL,
)

SHORT_ROWS = TILE_ROWS - 2  # full and short tiles together fit almost any even number of rows
NARROW_ROWS = 8  # of a tile narrower than a panel: enough chains to hide a multiply-add's latency

ADD, MULTIPLY = 1, 2
"""How a result may be combined with another array of its layout. 0 leaves it as it is."""

# _in_order asks for one AVX or AVX-512 register, so a vector has to fit in one.
_KEEPS_ORDER = 8 <= WIDTH <= NATIVE_WIDTH
_BYTE = ir.IntType(8)
_ZERO = ir.VectorType(F32, WIDTH)(None)
_SHAPES = [(TILE_ROWS, PANEL_COLUMNS), (SHORT_ROWS, PANEL_COLUMNS), (NARROW_ROWS, WIDTH)]
if TILE_COLUMNS < PANEL_COLUMNS:
    _SHAPES.append((NARROW_ROWS, TILE_COLUMNS))


class Left(NamedTuple):
    """The left operand, from a tile's first row and from the first k of a block."""

    values: Floats
    rows: Ints
    columns: Ints


class Chains(NamedTuple):
    """How k is cut into `total` chains, which are added by the tree.

    Chain n begins at k = edges[n] * scale - offset. At k = 0, a block is in chain `first`.
    """

    edges: Ints
    scale: int
    offset: int
    first: int
    total: int


class Output(NamedTuple):
    """Where a finished tile goes, after its bias, its relu and its `operation` with `other`."""

    values: Floats
    rows: Ints
    bias: Floats
    has_bias: bool
    has_relu: bool
    other: Floats
    operation: int


class Stream(NamedTuple):
    """Memory that a tile prefetches as it goes."""

    start: Floats
    bytes_per_k: int


def _in_order(builder: Any, value: Any) -> Any:
    """The same vector, which is computed before any later load.

    Otherwise LLVM may move the loads of an unrolled loop so far ahead that it spills the sums.
    """
    if not _KEEPS_ORDER:
        return value
    kind = ir.FunctionType(value.type, [value.type])
    return builder.asm(kind, "", "=v,0,~{memory}", [value], side_effect=True)


class _Sums:
    """Emits the code for the sums of one tile. In memory a tile is contiguous, row by row."""

    def __init__(self, builder: Any, height: int, width: int) -> None:
        self._builder, self._height, self._vectors = builder, height, width // WIDTH
        self._sums = [
            cgutils.alloca_once(builder, _ZERO.type) for _ in range(height * self._vectors)
        ]
        self.clear()

    def _at(self, base: Any, offset: Any) -> Any:
        return self._builder.gep(base, [I64(offset) if isinstance(offset, int) else offset])

    def _places(self, tile: Any) -> list[tuple[Any, Any]]:
        return [(total, self._at(tile, i * WIDTH)) for i, total in enumerate(self._sums)]

    def clear(self) -> None:
        for total in self._sums:
            self._builder.store(_ZERO, total)

    def load(self, tile: Any) -> None:
        for total, place in self._places(tile):
            self._builder.store(emit_load(self._builder, place), total)

    def add(self, tile: Any) -> None:
        builder = self._builder
        for total, place in self._places(tile):
            builder.store(builder.fadd(emit_load(builder, place), builder.load(total)), total)

    def store(self, tile: Any) -> None:
        for total, place in self._places(tile):
            emit_store(self._builder, place, self._builder.load(total))

    def add_products(
        self, start: Any, stop: Any, a: Any, a_rows: Any, a_columns: Any, b: Any, b_step: Any,
        streams: Sequence[Any] = (),
    ) -> None:  # fmt: skip
        """`a_columns` is a table of offsets, or the constant step between them.

        With a step above 1, the tile's rows are adjacent, as when they are packed.
        """
        builder, at, vectors = self._builder, self._at, self._vectors
        has_step = isinstance(a_columns, int)
        rows = [at(a, builder.load(at(a_rows, i))) for i in range(self._height)]
        if has_step and a_columns > 1:
            rows = [at(rows[0], i) for i in range(self._height)]

        def add_product(k: Any) -> None:
            column = builder.mul(k, I64(a_columns)) if has_step else builder.load(at(a_columns, k))
            b_row = at(b, builder.mul(k, b_step))
            right = [emit_load(builder, at(b_row, j * WIDTH)) for j in range(vectors)]
            for i, row in enumerate(rows):
                left = emit_splat(builder, builder.load(at(row, column)), WIDTH)
                for j, factor in enumerate(right):
                    total = self._sums[i * vectors + j]
                    value = emit_fma(builder, left, factor, builder.load(total))
                    builder.store(_in_order(builder, value), total)

        unroll = 2 * UNROLL if WIDTH == 8 and has_step else UNROLL
        unrolled = builder.sub(stop, builder.and_(builder.sub(stop, start), I64(unroll - 1)))
        with cgutils.for_range_slice(builder, start, unrolled, I64(unroll)) as (k, _):
            for stream in streams:
                first, bytes_per_k = cgutils.unpack_tuple(builder, stream)
                in_bytes = builder.bitcast(first, _BYTE.as_pointer())
                emit_prefetch(builder, at(in_bytes, builder.mul(k, bytes_per_k)))
            for ahead in range(unroll):
                add_product(builder.add(k, I64(ahead)))
        # The rest is taken by its binary digits, in few branches and no second loop.
        for count in (1 << bit for bit in reversed(range(unroll.bit_length() - 1))):
            rest = builder.sub(stop, unrolled)
            taken = builder.and_(rest, I64(count))
            with builder.if_then(builder.icmp_signed("!=", taken, I64(0))):
                for ahead in range(count):
                    add_product(builder.add(unrolled, I64(ahead)))
            unrolled = builder.add(unrolled, taken)

    def _in_rows(self, x: Any, rows: Any) -> list[tuple[Any, Any]]:
        """Each sum with its place in `x`, whose rows lie at the given offsets."""
        at, vectors = self._at, self._vectors
        starts = [at(x, self._builder.load(at(rows, i))) for i in range(self._height)]
        places = [at(start, j * WIDTH) for start in starts for j in range(vectors)]
        return list(zip(self._sums, places, strict=True))

    def end(self, tile: Any, is_final: Any, output: Any) -> None:
        with self._builder.if_else(is_final) as (final, unfinished):
            with final:
                self._finish(*cgutils.unpack_tuple(self._builder, output))
            with unfinished:
                self.store(tile)

    def _finish(
        self, out: Any, out_rows: Any, bias: Any, has_bias: Any, has_relu: Any, other: Any,
        operation: Any,
    ) -> None:  # fmt: skip
        builder, at, vectors = self._builder, self._at, self._vectors
        with builder.if_then(has_bias):
            for i, total in enumerate(self._sums):
                term = emit_load(builder, at(bias, i % vectors * WIDTH))
                builder.store(builder.fadd(builder.load(total), term), total)
        with builder.if_then(has_relu):
            for total in self._sums:
                value = builder.load(total)
                is_off = builder.fcmp_ordered("<=", value, _ZERO)
                builder.store(builder.select(is_off, _ZERO, value), total)
        for code, combine in (ADD, builder.fadd), (MULTIPLY, builder.fmul):
            with builder.if_then(builder.icmp_signed("==", operation, I64(code))):
                for total, place in self._in_rows(other, out_rows):
                    builder.store(combine(builder.load(total), emit_load(builder, place)), total)
        for total, place in self._in_rows(out, out_rows):
            emit_store(builder, place, builder.load(total))


def _one_chain(height: int, width: int = TILE_COLUMNS) -> Callable[..., None]:
    """A tile whose sums start from +0, or from `tile` if `resume`, and end there."""

    @intrinsic(
        lambda tile, _, *rest: types.void(tile, types.boolean, *rest[:-2], *[types.int64] * 2)
    )
    def multiply(
        builder: Any, tile: Any, resume: Any, a: Any, a_rows: Any, a_columns: Any,
        b: Any, b_step: Any, depth: Any,
    ) -> None:  # fmt: skip
        sums = _Sums(builder, height, width)
        with builder.if_then(resume):
            sums.load(tile)
        sums.add_products(I64(0), depth, a, a_rows, a_columns, b, b_step)
        sums.store(tile)

    return multiply


multiply_tile, multiply_short_tile = _one_chain(TILE_ROWS), _one_chain(SHORT_ROWS)
multiply_narrow_tile = _one_chain(NARROW_ROWS, WIDTH)


@intrinsic(lambda _, *rest: types.void(types.int64, *rest[:4], types.int64, *rest[5:]))
def multiply_streaming(
    builder: Any, height: Any, tile: Any, a: Any, a_rows: Any, panel: Any, depth: Any,
    first: Any, second: Any,
) -> None:  # fmt: skip
    """tile[i, j] is the chain over k of a[a_rows[i] + k] * panel[k, j], from +0.

    `height` is one that `even_height` gives, and a row has TILE_COLUMNS. `first` and `second` are
    streams, for a panel that is too large for the caches.
    """
    after = builder.append_basic_block()
    switch = builder.switch(height, after)
    for rows in range(SHORT_ROWS, TILE_ROWS + 1):
        switch.add_case(I64(rows), case := builder.append_basic_block())
        builder.position_at_end(case)
        sums = _Sums(builder, rows, TILE_COLUMNS)
        sums.add_products(I64(0), depth, a, a_rows, 1, panel, I64(TILE_COLUMNS), [first, second])
        sums.store(tile)
        builder.branch(after)
    builder.position_at_end(after)


def _emit_chains(
    builder: Any, height: int, width: int, stack: Any, factors: list[Any], depth: Any,
    chains: Any, ending: tuple[Any, Any],
) -> None:  # fmt: skip
    edges, scale, offset, first, count = cgutils.unpack_tuple(builder, chains)
    sums = _Sums(builder, height, width)

    def edge(chain: Any) -> Any:
        return builder.sub(builder.mul(builder.load(builder.gep(edges, [chain])), scale), offset)

    def top() -> Any:
        return builder.gep(stack, [builder.mul(builder.load(waiting), I64(height * width))])

    def change(variable: Any, amount: int) -> None:
        builder.store(builder.add(builder.load(variable), I64(amount)), variable)

    # After n chains, one sum waits for each bit that is set in n.
    waiting = cgutils.alloca_once_value(builder, builder.ctpop(first))
    chain, start = (cgutils.alloca_once_value(builder, x) for x in (first, I64(0)))
    with builder.if_then(builder.icmp_signed("<", edge(first), I64(0))):
        sums.load(top())
    next_chain, finished = builder.append_basic_block(), builder.append_basic_block()
    builder.branch(next_chain)
    builder.position_at_end(next_chain)
    change(chain, 1)
    done = builder.load(chain)
    end = edge(done)
    stop = call_llvm(builder, "llvm.smin.i64", I64, end, depth)
    sums.add_products(builder.load(start), stop, *factors)
    # Chain number n, from 1, completes as many subtrees as n has trailing zeros; the last, all.
    is_last = builder.icmp_signed("==", done, count)
    whole = builder.select(is_last, builder.load(waiting), builder.cttz(done, cgutils.true_bit))
    with cgutils.for_range(
        builder, builder.select(builder.icmp_signed(">", end, depth), I64(0), whole)
    ):
        change(waiting, -1)
        sums.add(top())
    with builder.if_then(builder.icmp_signed("==", stop, depth)):
        builder.branch(finished)
    sums.store(top())
    sums.clear()
    change(waiting, 1)
    builder.store(stop, start)
    builder.branch(next_chain)
    builder.position_at_end(finished)
    sums.end(top(), *ending)


def _emit_chain(
    builder: Any, height: int, width: int, tile: Any, factors: list[Any], depth: Any,
    chains: Any, ending: tuple[Any, Any],
) -> None:  # fmt: skip
    """`_emit_chains` for a single chain, with less to do before and after the loop."""
    edges, scale, offset, _, _ = cgutils.unpack_tuple(builder, chains)
    sums = _Sums(builder, height, width)
    with builder.if_then(builder.icmp_signed("<", builder.mul(builder.load(edges), scale), offset)):
        sums.load(tile)
    sums.add_products(I64(0), depth, *factors)
    sums.end(tile, *ending)


def _signature(height: Any, width: Any, *kinds: Any) -> Any:
    stack, left, b, _, _, chains, _, output = kinds
    whole = types.int64
    return types.void(whole, whole, stack, left, b, whole, whole, chains, types.boolean, output)


@intrinsic(_signature)
def multiply_any_tile(
    builder: Any, height: Any, width: Any, stack: Any, left: Any, b: Any, b_step: Any, depth: Any,
    chains: Any, is_final: Any, output: Any,
) -> None:  # fmt: skip
    """Continue a tile of one of `_SHAPES` over a block of k.

    Sums that are unfinished, or wait for their sibling, lie on a `stack` of tiles. The total ends
    in the stack's first tile or, if the tile `is_final`, goes whole to the `output`.
    """
    factors = [*cgutils.unpack_tuple(builder, left), b, b_step]
    after = builder.append_basic_block()
    switch = builder.switch(builder.add(builder.mul(width, I64(NARROW_ROWS)), height), after)
    for rows, columns in _SHAPES:
        switch.add_case(I64(columns * NARROW_ROWS + rows), case := builder.append_basic_block())
        builder.position_at_end(case)
        _emit_chains(builder, rows, columns, stack, factors, depth, chains, (is_final, output))
        builder.branch(after)
    builder.position_at_end(after)


def _whole_tile(a_step: int, emit: Callable[..., None]) -> Callable[..., None]:
    """`multiply_any_tile` for the largest shape, a packed panel, and a constant step along k."""

    @intrinsic(lambda *kinds: types.void(*kinds))
    def multiply(
        builder: Any, stack: Any, left: Any, panel: Any, depth: Any, chains: Any, is_final: Any,
        output: Any, first: Any, second: Any,
    ) -> None:  # fmt: skip
        a, a_rows, a_columns = cgutils.unpack_tuple(builder, left)
        a = builder.gep(a, [builder.load(a_columns)])
        factors = [a, a_rows, a_step, panel, I64(PANEL_COLUMNS), [first, second]]
        emit(builder, TILE_ROWS, PANEL_COLUMNS, stack, factors, depth, chains, (is_final, output))

    return multiply


# These two take nearly all the work: one chain along contiguous rows, and any over packed ones.
multiply_contiguous_tile = _whole_tile(1, _emit_chain)
multiply_packed_tile = _whole_tile(TILE_ROWS, _emit_chains)


@inline
def tile_height(rows: int) -> int:
    """The height of the next tile, chosen so that the tiles overhang `rows` the least.

    Short tiles come last, so that the others match those of a packed left operand.
    """
    if 2 * rows >= TILE_ROWS * SHORT_ROWS or rows == TILE_ROWS + SHORT_ROWS:
        return TILE_ROWS
    return SHORT_ROWS if 0 < rows % TILE_ROWS <= SHORT_ROWS else TILE_ROWS


@inline
def even_height(rows: int) -> int:
    """The height of the next tile, chosen so that the fewest tiles share `rows` evenly.

    The shortest tile has too few chains to keep the multipliers busy while it streams a panel.
    """
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    return max(SHORT_ROWS, (rows + tiles - 1) // tiles)


@inline
def spread(start: Floats, floats: int, depth: int) -> Stream:
    """The stream that covers `floats` in a tile of this `depth`."""
    return Stream(start, (4 * floats + depth - 1) // depth)
