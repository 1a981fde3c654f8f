"""The cache of machine code, and the code made for other CPUs."""

import gc
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from singa_py import kernels
from singa_py.kernels.lang import target
from singa_py.kernels.lang.simd import Floats
from singa_py.kernels.runtime import cache
from singa_py.kernels.runtime.compiler import Kernel
from tests.kernels.registry import defined_kernels


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SINGA_PY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_code_is_built_once(folder):
    assert cache.cached("k", lambda: b"first") == b"first"
    assert cache.cached("k", lambda: b"second") == b"first"


@pytest.mark.parametrize("damage", [lambda e: b"", lambda e: e[:-1], lambda e: e[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    cache.cached("k", lambda: b"first")
    (entry,) = folder.glob("*/k.o")
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.cached("k", lambda: b"second") == b"second"
    assert cache.cached("k", lambda: b"third") == b"second"


@pytest.mark.parametrize("name", ["__init__.py", "matmul/tile.py", "gpu/bodies.py"])
def test_a_change_to_any_source_changes_the_fingerprint(tmp_path, monkeypatch, name):
    fingerprint = cache._fingerprint.__wrapped__
    before, copy = fingerprint(), tmp_path / "kernels"
    shutil.copytree(Path(kernels.__file__).parent, copy)
    monkeypatch.setattr(cache, "_SOURCES", copy)
    assert fingerprint() == before
    with (copy / name).open("a") as source:
        source.write("# changed\n")
    assert fingerprint() != before


def test_no_two_kernels_share_a_name():
    """The name is the symbol and the cache entry, and it leaves out the sub-package."""
    names = [kernel.name for kernel in defined_kernels()]
    assert {"blocks.multiply", "product.small_tiles"} <= set(names)
    assert [name for name in names if names.count(name) > 1] == []


def test_kernels_are_found_after_a_command_has_frozen_the_collector():
    before = defined_kernels()
    gc.freeze()
    assert defined_kernels() == before


def test_an_unwritable_cache_only_costs_time(folder):
    folder.write_text("a file where the folder should be")
    assert cache.cached("k", lambda: b"first") == b"first"


def test_processes_of_two_cpus_fill_one_empty_cache_at_once(folder):
    script = "from singa_py.random import Stream; print(Stream(1).permutation(9))"
    settings = [{}, {}, {"NUMBA_CPU_NAME": "generic"}, {"NUMBA_CPU_NAME": "generic"}]
    runs = [
        subprocess.Popen([sys.executable, "-c", script], env=os.environ | s, stdout=subprocess.PIPE)
        for s in settings
    ]
    assert len({run.communicate()[0] for run in runs}) == 1
    assert [run.returncode for run in runs] == [0] * 4
    assert len(list(folder.glob("*/philox.shuffle.o"))) == 2


def test_only_an_empty_cache_is_announced_and_needs_numba(folder):
    script = """
import sys
import singa_py.launch.rank.process as process
process.Kernel.before_compiling = lambda: print("compiling")
from singa_py.random import Stream
Stream(1).permutation(9)
print("numba" in sys.modules)
"""
    outputs = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    assert outputs == ["compiling\nTrue\n", "False\n"]


def test_a_kernel_that_could_raise_is_refused():
    def body(task: int, out: Floats, step: int) -> None:
        for i in range(0, 9, step):  # raises if step is 0
            out[i] = 0

    with pytest.raises(TypeError, match="can raise"):
        Kernel(body).module()


CROSS_COMPILE = """
import sys
from llvmlite import binding as llvm
from singa_py.kernels.matmul import blocks
from singa_py.kernels.runtime import compiler
module = blocks.multiply.module()
llvm.initialize_all_targets(); llvm.initialize_all_asmprinters()
machine = compiler.target_machine(sys.argv[1], sys.argv[2], "")
module.triple, module.data_layout = sys.argv[1], str(machine.target_data)
print(machine.emit_assembly(module))
"""


def x86(width, cpu, feature, register):
    """numba optimises for the CPU too, since LLVM unrolls loops further for some than others."""
    settings = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": feature}
    patterns = rf"vfmadd\w+\s.*%{register}", rf"%{register}\d+, .*\(%r[sb]p"
    only_x86 = pytest.mark.skipif(not target.IS_X86, reason="numba optimises for its own triple")
    return pytest.param(width, "x86_64-linux-gnu", cpu, settings, *patterns, marks=only_x86, id=cpu)


@pytest.mark.parametrize(
    ("width", "triple", "cpu", "settings", "multiply_add", "spill"),
    [
        (4, "aarch64-linux-gnu", "neoverse-n1", {}, r"fmla\s+v\d+\.4s", r"st[rp]\s+q"),
        x86(8, "haswell", "+avx", "ymm"),
        x86(16, "sapphirerapids", "+avx512f", "zmm"),
        x86(16, "znver4", "+avx512f", "zmm"),
        x86(16, "znver5", "+avx512f", "zmm"),
    ],
)
@pytest.mark.slow
def test_the_tile_stays_in_vector_registers(width, triple, cpu, settings, multiply_add, spill):
    assembly = subprocess.check_output(
        [sys.executable, "-c", CROSS_COMPILE, triple, cpu],
        env=os.environ | settings | {"SINGA_PY_VECTOR_WIDTH": str(width)},
        text=True,
    )
    # A loop runs from a label to a jump back to it, with no other label between.
    loops = [body for _, body in re.findall(r"(\.LBB\w+):((?:(?!\.LBB).)*)\1\b", assembly, re.S)]
    counts = {loop: len(re.findall(multiply_add, loop)) for loop in loops}
    assert max(counts.values()) == 96
    assert not [loop for loop, n in counts.items() if n and re.search(spill, loop)]
