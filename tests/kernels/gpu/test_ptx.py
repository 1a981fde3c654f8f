"""Every GPU kernel is compiled, and its PTX may hold only what rounds as the CPU does."""

import functools
import re
import subprocess
import sys

import pytest

from singa_py.kernels.nn import update
from tests.kernels.gpu.machine import all_kernels, gpu_kernels, needs_the_extra

pytestmark = [needs_the_extra, pytest.mark.slow]

VOLTA, HOPPER, BLACKWELL = (7, 0), (9, 0), (12, 0)  # NVVM has another back end for the last

# None of these can be in a GPU's plan, for the reason given.
CPU_ALONE = {
    "threads": ["threads.help", "threads.walk", "threads.walk_own_table"],
    "processes": ["barrier.arrive", "barrier.wait"],
    "many steps in one call": [
        "counted.call",
        "guard.check_finite",
        "guard.check_weight",
        "sparse.find_blocks",
        "sparse.mark_rows",
    ],
    "reading and ordering data": [
        "philox.shuffle",
        "pictures.resample",
        "rows.power_sums_float32",
        "rows.power_sums_uint8",
    ],
    "ids of sparse rows": ["row_index.enter", "row_index.find", "rows.first_uses", "sparse.group"],
    "sequences with lengths": [
        "philox.uniform_tokens",
        "rows.add_token_rows",
        "segments.largest",
        "segments.to_winners",
        "sums.down_tokens",
    ],
    "generating text": ["attention_cache.attend_to_kept", "attention_cache.keep"],
    "graphs that are built anew for each grain": ["gather.move"],
    "frozen weights are widened before they go to a GPU": ["widening.rows"],
    "a GPU takes another kernel": [
        "blocks.multiply",
        "pooling.maximum_of_four",
        "pooling.route_to_four",
        "postfix.interpret",
        "row_product.outputs",
        "row_product.outputs_of_input_first",
        "skipping.mark",
        "skipping.strips",
        "swiglu.backward",
        "swiglu.forward",
        *(x._table_kernel.name for x in vars(update).values() if isinstance(x, update.Rule)),
        "winograd_blocks.band_gradients",
        "winograd_blocks.correlate",
        "winograd_blocks.filter_points",
    ],
}

# Without a rounding mode, ptxas would be free to contract a product and a sum.
_EXACT = re.compile(
    r"(add|sub|mul|div|rcp|sqrt)\.rn\.f(32|64)|cvt\.(rn\.f\d+\.[fsu]\d+|f64\.f32|rzi\.s\d+\.f\d+)"
    r"|(abs|neg|min|max|mov|selp|setp\.[a-z]{2,3})\.f(32|64)"
    r"|(ld|st)(\.(param|global|shared|local|const))?(\.nc)?(\.v[24])?\.f(32|64)"
)


def faults(ptx):
    from singa_py.kernels.gpu.compiler import ASKED

    found = set()
    for opcode, rest in re.findall(r"^\s+(?:@!?%p\d+ )?([a-z][\w.]*)(.*)", ptx, re.MULTILINE):
        is_float = re.search(r"\.(b?f\d+|tf32|approx|ftz)", opcode)
        is_exact = _EXACT.fullmatch(opcode) or (opcode == "fma.rn.f32" and rest.endswith(ASKED))
        if (is_float and not is_exact) or opcode.startswith(("atom", "red.", "call")):
            found.add(opcode)
    return found


@functools.cache
def kernels():
    return gpu_kernels()


@functools.cache
def modules(name):
    from singa_py.kernels.gpu.compiler import llvm_modules

    return llvm_modules(kernels()[name], HOPPER)


@functools.cache
def ptx_of(name, **options):
    from singa_py.kernels.gpu.compiler import EXACT, ptx

    return ptx(modules(name), HOPPER, EXACT | options)


def test_a_kernel_has_a_launch_spec_or_a_reason():
    without = all_kernels().keys() - kernels().keys()
    assert without == {name for names in CPU_ALONE.values() for name in names}


def test_no_kernel_contracts_approximates_or_flushes():
    assert {name: found for name in kernels() if (found := faults(ptx_of(name)))} == {}


def test_each_kernel_takes_the_words_that_a_launch_gives():
    for name, kernel in kernels().items():
        parameters = re.search(rf"\.entry {kernel.symbol}\((.*?)\)", ptx_of(name), re.DOTALL)[1]
        expected = ["u64"] * 3 + ["f64" if x is float else "u64" for x in kernel.annotations]
        assert re.findall(r"\.param \.(\w+)", parameters) == expected, name


def test_no_formula_of_float32_is_computed_in_float64():
    for name in kernels():
        if name.startswith(("elementwise", "product", "recurrence", "pooling", "batch_norm")):
            assert ".f64" not in ptx_of(name), name


@pytest.mark.parametrize(
    ("name", "option", "fault"),
    [
        ("elementwise.multiply", {"fma": True}, "mul.f32"),
        ("update.adam_in_root", {"fma": True}, "fma.rn.f32"),
        ("doubles.log", {"fma": True}, "fma.rn.f64"),
        ("elementwise.divide", {"prec_div": False}, "div.full.f32"),
        ("elementwise.add", {"ftz": True}, "add.rn.ftz.f32"),
    ],
)
def test_the_inspection_finds_what_other_options_do(name, option, fault):
    assert fault in faults(ptx_of(name, **option))


@pytest.mark.parametrize(("name", "outputs"), [("small_tiles", 16), ("large_tiles", 64)])
def test_a_product_keeps_its_tile_in_shared_memory_and_registers(name, outputs):
    ptx = ptx_of(f"product.{name}")
    assert ptx.count("fma.rn.f32") >= outputs and "ld.shared" in ptx and ".local" not in ptx


@pytest.mark.parametrize("capability", [VOLTA, HOPPER, BLACKWELL])
def test_ptx_becomes_machine_code(capability):
    from singa_py.kernels.gpu.compiler import cubin, ptx

    for name in "product.small_tiles", "sums.along_rows":
        code = cubin(text := ptx(modules(name), capability), capability)
        assert not faults(text)
        assert code.startswith(b"\x7fELF") and kernels()[name].symbol.encode() in code


def test_the_cpu_imports_none_of_it(tmp_path):
    script = (
        "import sys, singa_py, singa_py.launch.cli.commands as commands;"
        "singa_py.train(commands.EXAMPLE_JOB, sys.argv[1]);"
        "names = ('numba.cuda', 'cuda.bindings', 'singa_py.kernels.gpu');"
        "assert not [x for x in sys.modules if x.startswith(names)]"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, capture_output=True)
