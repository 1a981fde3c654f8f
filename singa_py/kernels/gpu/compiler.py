"""Compiles Python to PTX with numba-cuda, and PTX to machine code. Neither step needs a GPU.

float32 is a type of its own here, so that no literal can widen a formula to float64.
"""

import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, get_args
from unittest.mock import patch

from cuda.bindings import nvjitlink
from llvmlite import ir
from numba import cuda
from numba.cuda import cgutils, compiler, dispatcher, types
from numba.cuda.cudadrv import nvvm
from numba.cuda.extending import lower_builtin, lower_cast, models, register_model, type_callable

from singa_py.kernels.gpu import primitives
from singa_py.kernels.gpu.launch_specs import GpuKernel
from singa_py.kernels.gpu.translation import Translator
from singa_py.kernels.lang import LANES
from singa_py.kernels.lang.emit import COMPARISONS, F32, I32, I64, call_llvm, comparison

EXACT = {"opt": 3, "fma": False, "ftz": False, "prec_div": True, "prec_sqrt": True}
"""With `fma` off, NVVM gives each sum and product a rounding mode, so ptxas cannot fuse them."""

ASKED = "// asked"
"""Marks each fused multiply-add that the source asks for, so that a test can spot any other."""

_SHUFFLE_BUTTERFLY, _WHOLE_WARP, _SHARED_SPACE = 3, 31, 3


class _Single(types.Type):
    def __init__(self) -> None:
        super().__init__("single")


class _Pointer(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"gpu_pointer({dtype})")


_SINGLE = _Single()
_FLOATS = _Pointer(_SINGLE)


@register_model(_Single)
class _SingleModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Single) -> None:
        super().__init__(manager, kind, F32)


@register_model(_Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Pointer) -> None:
        super().__init__(manager, kind, manager.lookup(kind.dtype).get_value_type().as_pointer())


@lower_cast(types.Boolean, _Single)
@lower_cast(types.Number, _Single)
def _to_single(context: Any, builder: Any, kind: Any, _: Any, value: Any) -> Any:
    return context.cast(builder, value, kind, types.float32)


@lower_cast(_Single, types.Float)
def _from_single(context: Any, builder: Any, _: Any, kind: Any, value: Any) -> Any:
    return context.cast(builder, value, types.float32, kind)


def _declare(function: Any, arity: int, result: Callable[..., Any]) -> None:
    typers = [
        lambda: result(),
        lambda a: result(a),
        lambda a, b: result(a, b),
        lambda a, b, c: result(a, b, c),
    ]
    type_callable(function)(lambda context: typers[arity])


def _lowering(takes: tuple[Any, ...], emit: Callable[..., Any]) -> Callable[..., Any]:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = zip(values, signature.args, takes, strict=True)
        result = emit(builder, *(context.cast(builder, *each) for each in given))
        return context.get_dummy_value() if signature.return_type == types.none else result

    return lower


def _primitive(
    function: Any, result: Any, takes: tuple[Any, ...], emit: Callable[..., Any]
) -> None:
    _declare(function, len(takes), lambda *kinds: result)
    lower_builtin(function, *[types.Any] * len(takes))(_lowering(takes, emit))


def _operator(function: Any, result: Any, emit: Callable[..., Any]) -> None:
    _declare(function, 2, lambda *kinds: result if _SINGLE in kinds else None)
    for kinds in (_Single, _Single), (_Single, types.Number), (types.Number, _Single):
        lower_builtin(function, *kinds)(_lowering((_SINGLE, _SINGLE), emit))


def _unary(name: str) -> Callable[..., Any]:
    return lambda builder, x: call_llvm(builder, name, x.type, x)


def _register(name: str) -> Callable[..., Any]:
    return lambda builder: builder.zext(
        call_llvm(builder, f"llvm.nvvm.read.ptx.sreg.{name}", I32), I64
    )


def _fma(builder: Any, *operands: Any) -> Any:
    text = f"fma.rn.f32 $0, $1, $2, $3; {ASKED}"
    return builder.asm(ir.FunctionType(F32, [F32] * 3), text, "=f,f,f,f", operands, False)


def _half_warp(builder: Any) -> Any:
    first = builder.and_(builder.trunc(_register("tid.x")(builder), I32), I32(LANES))
    return builder.shl(I32(2**LANES - 1), first)


def _sync_lanes(builder: Any) -> None:
    call_llvm(builder, "llvm.nvvm.bar.warp.sync", ir.VoidType(), _half_warp(builder))


def _other_lane(builder: Any, x: Any, gap: Any) -> Any:
    operands = I32(_SHUFFLE_BUTTERFLY), builder.bitcast(x, I32), gap, I32(_WHOLE_WARP)
    pair = ir.LiteralStructType((I32, ir.IntType(1)))
    result = call_llvm(builder, "llvm.nvvm.shfl.sync.i32", pair, _half_warp(builder), *operands)
    return builder.bitcast(builder.extract_value(result, 0), F32)


for _name in ("add", "sub", "mul", "truediv"):
    _emit = getattr(ir.IRBuilder, "f" + _name.removeprefix("true"))
    _operator(getattr(operator, _name), _SINGLE, _emit)
    _operator(getattr(operator, "i" + _name), _SINGLE, _emit)
for _name, _symbol in COMPARISONS.items():
    _operator(getattr(operator, _name), types.boolean, comparison(_symbol))
_declare(operator.neg, 1, lambda x: x if x == _SINGLE else None)
lower_builtin(operator.neg, _Single)(_lowering((_SINGLE,), lambda b, x: b.fsub(F32(-0.0), x)))

_ONE, _INT = (_SINGLE,), types.int64
_primitive(primitives.single, _SINGLE, _ONE, lambda builder, x: x)
_primitive(primitives.double, types.float64, (types.float64,), lambda builder, x: x)
_primitive(primitives.fma, _SINGLE, _ONE * 3, _fma)
_primitive(primitives.select, _SINGLE, (types.boolean, *_ONE * 2), ir.IRBuilder.select)
_primitive(primitives.sqrt, _SINGLE, _ONE, _unary("llvm.nvvm.sqrt.rn.f"))
_primitive(primitives.double_sqrt, types.float64, (types.float64,), _unary("llvm.nvvm.sqrt.rn.d"))
_primitive(primitives.magnitude, _SINGLE, _ONE, _unary("llvm.nvvm.fabs.f"))
_primitive(primitives.bits_of, _INT, _ONE, lambda b, x: b.zext(b.bitcast(x, I32), I64))
_primitive(primitives.from_bits, _SINGLE, (types.uint32,), lambda b, x: b.bitcast(x, F32))
_primitive(primitives.whole, _INT, _ONE, lambda b, x: b.sext(b.fptosi(x, I32), I64))
_primitive(primitives.block, _INT, (), _register("ctaid.x"))
_primitive(primitives.thread, _INT, (), _register("tid.x"))
_primitive(
    primitives.barrier, types.none, (), lambda b: call_llvm(b, "llvm.nvvm.barrier0", ir.VoidType())
)
_primitive(primitives.sync_lanes, types.none, (), _sync_lanes)
_primitive(primitives.other_lane, _SINGLE, (_SINGLE, types.int32), _other_lane)


def _is_indexed(pointer: Any, index: Any) -> bool:
    return isinstance(pointer, _Pointer) and isinstance(index, types.Integer)


_declare(operator.add, 2, lambda x, i: x if _is_indexed(x, i) else None)
_declare(operator.getitem, 2, lambda x, i: x.dtype if _is_indexed(x, i) else None)
_declare(operator.setitem, 3, lambda x, i, value: types.none if _is_indexed(x, i) else None)


@lower_builtin(operator.add, _Pointer, types.Integer)
def _element(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], _INT)])


@lower_builtin(operator.getitem, _Pointer, types.Integer)
def _read(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.load(_element(context, builder, signature, values))


@lower_builtin(operator.setitem, _Pointer, types.Integer, types.Any)
def _write(context: Any, builder: Any, signature: Any, values: Any) -> None:
    pointer, _, kind = signature.args
    value = context.cast(builder, values[2], kind, pointer.dtype)
    builder.store(value, _element(context, builder, signature, values))


for _function in primitives.stack_floats, primitives.shared_floats:
    _declare(
        _function, 1, lambda count: _FLOATS if isinstance(count, types.IntegerLiteral) else None
    )


@lower_builtin(primitives.stack_floats, types.IntegerLiteral)
def _stack_floats(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    with builder.goto_entry_block():
        floats = builder.alloca(ir.ArrayType(F32, signature.args[0].literal_value))
    return builder.bitcast(floats, F32.as_pointer())


@lower_builtin(primitives.shared_floats, types.IntegerLiteral)
def _shared_floats(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kind = ir.ArrayType(F32, signature.args[0].literal_value)
    floats = cgutils.add_global_variable(builder.module, kind, "tiles", _SHARED_SPACE)
    floats.align, floats.initializer = 16, kind(ir.Undefined)
    return builder.bitcast(builder.addrspacecast(floats, kind.as_pointer()), F32.as_pointer())


_translator = Translator(lambda function: cuda.jit(function, device=True, forceinline=True))


def _numba_type(annotation: Any) -> Any:
    if annotation in (int, float):
        return _INT if annotation is int else types.float64
    name = get_args(annotation)[1]
    return _FLOATS if name == "float32" else _Pointer(getattr(types, name))


def llvm_modules(kernel: GpuKernel, capability: tuple[int, int]) -> list[str]:
    signature = _INT, _INT, _INT, types.Tuple([*map(_numba_type, kernel.annotations)])
    entry = kernel.entry(_translator)
    # For each function that a kernel calls, numba-cuda would open GPU 0 to ask for this number.
    device = SimpleNamespace(compute_capability=capability)
    with patch.object(dispatcher, "get_current_device", lambda: device):
        compiled = compiler.compile_cuda(entry, types.void, signature, cc=capability)
    function = compiled.library.get_function(compiled.fndesc.llvm_func_name)
    compiler.kernel_fixup(function, debug=False)
    nvvm.set_launch_bounds(function, kernel.threads_in_block)
    return [x.replace(function.name, kernel.symbol) for x in compiled.library.llvm_strs]


def ptx(modules: list[str], capability: tuple[int, int], options: Any = EXACT) -> str:
    arch = "compute_{}{}".format(*capability)
    return str(nvvm.compile_ir(modules, arch=arch, **options).decode().rstrip("\0"))


def cubin(text: str, capability: tuple[int, int]) -> bytes:
    """PTX as machine code, which any CUDA 12 driver loads. PTX needs one as new as the compiler."""
    linker = nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)])
    try:
        source = text.encode() + b"\0"
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "kernel.ptx")
        nvjitlink.complete(linker)
        code = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, code)
    finally:
        nvjitlink.destroy(linker)
    return bytes(code)
