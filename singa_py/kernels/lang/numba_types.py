"""Pointers and vectors as numba types, with their operators. Imported only to compile a kernel."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, models, register_model, type_callable

from singa_py.kernels.lang.emit import COMPARISONS, F32, comparison, emit_splat


class PointerType(types.CPointer):
    """A pointer with C's arithmetic and no bounds check."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"pointer({dtype})"


class VectorType(types.Type):
    def __init__(self, width: int, is_mask: bool = False) -> None:
        self.width, self.is_mask = width, is_mask
        super().__init__(f"{'mask' if is_mask else 'vector'}{width}")


register_model(PointerType)(models.PointerModel)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = ir.IntType(1) if vector.is_mask else F32
        super().__init__(manager, vector, ir.VectorType(element, vector.width))


def _as_vectors(context: Any, builder: Any, kinds: Sequence[Any], values: Sequence[Any]) -> Any:
    width = next(kind.width for kind in kinds if isinstance(kind, VectorType))
    return [
        value
        if isinstance(kind, VectorType)
        else emit_splat(builder, context.cast(builder, value, kind, types.float32), width)
        for kind, value in zip(kinds, values, strict=True)
    ]


def define(function: Any, arity: int, emit: Callable[..., Any], *, gives_mask: bool = False) -> Any:
    """Register `function` with numba, for any mix of vectors and scalars that includes a vector."""

    def result(*kinds: Any) -> Any:
        vectors = [kind for kind in kinds if isinstance(kind, VectorType)]
        return VectorType(vectors[0].width, gives_mask) if vectors else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *_as_vectors(context, builder, signature.args, values))

    typers = [lambda a: result(a), lambda a, b: result(a, b), lambda a, b, c: result(a, b, c)]
    type_callable(function)(lambda context: typers[arity - 1])
    for place in range(arity):
        later = [types.Any] * (arity - place - 1)
        lower_builtin(function, *[types.Number] * place, VectorType, *later)(lower)
    return function


define(operator.add, 2, ir.IRBuilder.fadd)
define(operator.sub, 2, ir.IRBuilder.fsub)
define(operator.mul, 2, ir.IRBuilder.fmul)
define(operator.truediv, 2, ir.IRBuilder.fdiv)
define(operator.neg, 1, ir.IRBuilder.fneg)
define(operator.or_, 2, ir.IRBuilder.or_, gives_mask=True)
for _name, _symbol in COMPARISONS.items():
    define(getattr(operator, _name), 2, comparison(_symbol), gives_mask=True)


@type_callable(operator.add)
def _type_pointer_sum(context: Any) -> Any:
    def typer(pointer: Any, offset: Any) -> Any:
        fits = isinstance(pointer, PointerType) and isinstance(offset, types.Integer)
        return pointer if fits else None

    return typer


@lower_builtin(operator.add, PointerType, types.Integer)
def _lower_pointer_sum(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [values[1]])


def type_of(function: Any) -> Any:
    """The numba type of `function`, even if it was registered while its caller was compiling."""
    cpu_target.typing_context.refresh()
    cpu_target.target_context.refresh()
    return cpu_target.typing_context.resolve_value_type(function)
