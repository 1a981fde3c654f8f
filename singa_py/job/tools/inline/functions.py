"""The text of a function's code, and the names that it reads from outside.

The text holds no file name, line number or comment, so running a cell again gives the same text.
"""

import ast
import bisect
import copy
import dis
import inspect
import itertools
import linecache
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType
from typing import Any, NamedTuple

from singa_py.tracebacks import Place, file_name

_Definition = ast.FunctionDef | ast.Lambda
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")
# Python compiles `a.f()` in one of two ways, depending on whether the same file imports `a`.
_WITHOUT_MEANING = ("PUSH_NULL", "EXTENDED_ARG", "NOP")
_CODE_FIELDS = (
    *("co_name", "co_qualname", "co_flags", "co_code", "co_consts", "co_names", "co_stacksize"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_nlocals", "co_varnames"),
    *("co_freevars", "co_cellvars", "co_linetable", "co_exceptiontable"),
)


class CodeText(NamedTuple):
    lines: list[str]
    """They define a function without arguments, which returns the code object."""
    places: dict[int, Place]
    """Where the user wrote each of those lines, by its index."""


def text_of(code: CodeType, name: str) -> CodeText:
    """The source if it is at hand and compiles to this very code, and otherwise the bytecode."""
    source = _source_lines(code.co_filename)
    for definition in _definitions(code, "".join(source)):
        wrapper = _wrapped(definition, code, name)
        # With the user's line numbers, which decide how Python arranges the jumps.
        module = ast.fix_missing_locations(ast.Module([copy.deepcopy(wrapper)], []))
        with suppress(SyntaxError):
            (inner,) = _inner(*_inner(compile(module, "", "exec", dont_inherit=True)))
            if _meaning(inner) == _meaning(code):
                text = ast.unparse(wrapper)
                return CodeText(text.split("\n"), _places(wrapper, text, code.co_filename, source))
    return CodeText(_as_bytecode(code, name), {})


def outside_names(code: CodeType) -> Iterator[tuple[bool, list[str]]]:
    """Each use such as `a.b.c` of a global (True) or of a free variable (False), as its names."""
    for part in _with_inner(code):
        steps = [x for x in dis.get_instructions(part) if x.opname not in _WITHOUT_MEANING]
        for at, step in enumerate(steps):
            is_free = step.opname == "LOAD_DEREF" and step.argval in code.co_freevars
            if is_free or step.opname in _GLOBAL:
                after = (steps[later] for later in range(at + 1, len(steps)))
                attributes = itertools.takewhile(lambda x: x.opname in _ATTRIBUTE, after)
                yield not is_free, [step.argval, *(x.argval for x in attributes)]


def _inner(code: CodeType) -> list[CodeType]:
    return list(filter(inspect.iscode, code.co_consts))


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in _inner(code):
        yield from _with_inner(inner)


def _source_lines(file: str) -> list[str]:
    """IPython keeps its cells in linecache. The text of `python -c` is among the arguments."""
    if file == "<string>" and sys.argv[:1] == ["-c"]:
        return sys.orig_argv[-len(sys.argv)].splitlines(keepends=True)
    return linecache.getlines(file)


def _definitions(code: CodeType, source: str) -> Iterator[_Definition]:
    """Those that begin on the code's first line. A line may hold several lambdas."""
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, _Definition):
                first = [*getattr(node, "decorator_list", ()), node][0]
                if first.lineno == code.co_firstlineno:
                    yield node


def _wrapped(definition: _Definition, code: CodeType, name: str) -> ast.FunctionDef:
    """Decorators, defaults and annotations go, since Python has evaluated them already."""
    definition = copy.deepcopy(definition)
    arguments = definition.args
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    wrapper: Any = ast.parse(f"def {name}({', '.join(f'{x}=None' for x in code.co_freevars)}): 0")
    function: ast.FunctionDef = wrapper.body[0]
    if isinstance(definition, ast.Lambda):
        returned = ast.Return(ast.Attribute(definition, "__code__", ast.Load()))
        function.body = [ast.copy_location(returned, definition)]
        return function
    definition.decorator_list, definition.returns = [], None
    function.body = [
        definition,
        ast.Return(ast.Attribute(ast.Name(definition.name, ast.Load()), "__code__", ast.Load())),
    ]
    if definition.name not in code.co_freevars:  # or a call of itself would find it in the wrapper
        function.body.insert(0, ast.Global([definition.name]))
    return function


def _meaning(code: CodeType) -> list[object]:
    """What two code objects have in common if they were compiled from the same definition."""
    meaning: list[object] = [code.co_name, code.co_varnames, code.co_freevars]
    for constant in code.co_consts:
        if inspect.iscode(constant):
            meaning.append(_meaning(constant))
        else:  # repr tells 1 from 1.0
            meaning.append(constant if isinstance(constant, frozenset) else repr(constant))
    steps = [x for x in dis.get_instructions(code) if x.opname not in _WITHOUT_MEANING]
    offsets = [step.offset for step in steps]
    for step in steps:
        operand = step.arg if step.opcode in dis.hasconst else step.argval
        if step.opcode in dis.hasjrel:
            operand = bisect.bisect_left(offsets, step.argval)
        meaning.append((_ATTRIBUTE[0] if step.opname in _ATTRIBUTE else step.opname, operand))
    return meaning


def _places(wrapper: ast.FunctionDef, text: str, file: str, source: list[str]) -> dict[int, Place]:
    def statements(tree: ast.AST) -> list[ast.stmt]:
        return [node for node in ast.walk(tree) if isinstance(node, ast.stmt)][1:]

    pairs = zip(statements(wrapper), statements(ast.parse(text).body[0]), strict=True)
    return {
        written.lineno - 1: Place(file_name(file), given.lineno, source[given.lineno - 1].strip())
        for given, written in pairs
        if hasattr(given, "lineno")
    }


def _as_bytecode(code: CodeType, name: str) -> list[str]:
    """For code from `exec` or standard input. Only this version of Python can run it."""
    version = sys.version_info[:2]
    problem = (
        f"{code.co_name} had no source, so it is kept as bytecode of Python "
        f"{version[0]}.{version[1]}. Use that version."
    )
    imported = {
        step.argval
        for part in _with_inner(code)
        for step in dis.get_instructions(part)
        if step.opname == "IMPORT_NAME" and step.argval
    }
    return [
        f"def {name}():",
        "    import sys",
        f"    if sys.version_info[:2] != {version}:",
        f"        raise RuntimeError({problem!r})",
        f"    return {_spelled(code, code.co_firstlineno)}",
        # Never reached, but a run keeps a copy of the user's modules that the text imports.
        *(f"    import {module}" for module in sorted(imported)),
    ]


def _spelled(value: object, first_line: int) -> str:
    """An expression for a code object or one of its constants, with lines from `first_line`."""
    if isinstance(value, CodeType):
        fields = {name: getattr(value, name) for name in _CODE_FIELDS}
        fields["co_filename"] = "<inline>"
        fields["co_firstlineno"] = value.co_firstlineno - first_line + 1
        given = (f"{name}={_spelled(field, first_line)}" for name, field in fields.items())
        return f"(lambda: 0).__code__.replace({', '.join(given)})"
    if isinstance(value, tuple):
        return f"({''.join(f'{_spelled(item, first_line)}, ' for item in value)})"
    if isinstance(value, frozenset):
        return f"frozenset([{', '.join(sorted(_spelled(item, first_line) for item in value))}])"
    if isinstance(value, slice):
        return f"slice{_spelled((value.start, value.stop, value.step), first_line)}"
    if isinstance(value, float | complex):  # infinities and NaN have no literal
        return f"{type(value).__name__}({repr(value)!r})"
    return repr(value)
