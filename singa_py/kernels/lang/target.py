"""The CPU that kernels are compiled for, and all the tuning that depends on it."""

import os

from llvmlite import binding as llvm

from singa_py.errors import JobError

TRIPLE: str = llvm.get_process_triple()
# numba reads these two variables in the same way.
CPU: str = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
FEATURES: str = os.environ.get(
    "NUMBA_CPU_FEATURES", "" if CPU.lower() == "generic" else llvm.get_host_cpu_features().flatten()
)
IS_X86 = TRIPLE.startswith("x86_64")
IS_ARM = TRIPLE.startswith(("aarch64", "arm64"))

_features = FEATURES.split(",")
NATIVE_WIDTH = 16 if "+avx512f" in _features else 8 if "+avx" in _features else 4
"""The floats in the CPU's widest vector register."""

# By vector width: the register tile's rows and vectors, and its loop's unroll factor. These suit
# the registers of NEON, AVX2 and AVX-512. On x86, taller tiles are slower: each row needs a general
# register for its address.
_TILES = {4: (8, 3, 4), 8: (6, 2, 4), 16: (6, 2, 4)}


def _vector_width() -> int:
    if asked := os.environ.get("SINGA_PY_VECTOR_WIDTH"):
        if asked not in map(str, _TILES):
            raise JobError(f"SINGA_PY_VECTOR_WIDTH is {asked!r}: set it to 4, 8 or 16, or unset it")
        return int(asked)
    return NATIVE_WIDTH


WIDTH = _vector_width()
TILE_ROWS, TILE_VECTORS, UNROLL = _TILES[WIDTH]
TILE_COLUMNS = TILE_VECTORS * WIDTH
# A general product has wider tiles on AVX-512, which need fewer loads for each multiply-add.
PANEL_COLUMNS = 2 * TILE_COLUMNS if WIDTH == 16 else TILE_COLUMNS
LINE = 16  # floats in a cache line

# A task of a product packs up to BLOCK_DEPTH rows of the right operand, in as many panels as hold
# GROUP_FLOATS. They stay in the second-level cache, while each tile of rows passes over them all.
# The wide tile of AVX-512 takes one panel at a time.
BLOCK_DEPTH, GROUP_FLOATS = 768, 0 if WIDTH == 16 else 50_000
PACKED_DEPTH = 768 if WIDTH == 16 else 512
"""In place of BLOCK_DEPTH, if the task also packs its left operand."""
SCATTERED_DEPTH = 768 if WIDTH == 16 else 288
"""In place of BLOCK_DEPTH, if each k of the left operand may have a cache line of its own."""
BLOCK_ROWS, BLOCK_COLUMNS = 528, 1536 if WIDTH == 16 else 512
"""The most that a task makes of the result."""
