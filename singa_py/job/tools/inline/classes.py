"""How a class that was defined inline is made again: an empty class, and then its members."""

import abc
import collections
import dataclasses
import enum
import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

# Python makes these, or they only describe the class.
_NOT_CARRIED = {
    *("__dict__", "__weakref__", "__slots__", "__slotnames__", "__module__", "__doc__"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "__firstlineno__"),
    *("__static_attributes__", "__orig_bases__", "__parameters__", "__type_params__"),
    *("_abc_impl", "__abstractmethods__", "__dataclass_fields__", "__dataclass_params__"),
}
_FIELD_OPTIONS = ("default", "default_factory", "init", "repr", "compare", "kw_only")


class Call(NamedTuple):
    """A call that the file will make. Its arguments are values, or calls in turn."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] | None = None


def taken_apart(kind: Any) -> tuple[Call, dict[str, Any]]:
    """The call that makes the class, and the members to give it afterwards."""
    name, bases = kind.__name__, tuple(x for x in kind.__bases__ if x is not typing.Generic)
    members = {
        key: member
        for key, member in vars(kind).items()
        if key not in _NOT_CARRIED and not inspect.ismemberdescriptor(member)
    }
    if isinstance(kind, enum.EnumType):
        named: Mapping[str, enum.Enum] = kind.__members__
        values = {key: member.value for key, member in named.items()}
        call = Call(bases[-1], (name, values), {"type": bases[0] if bases[1:] else None})
        own = {key: x for key, x in members.items() if _is_method(x) and not _is_from(x, "enum")}
        return call, own
    if type(kind) not in (type, abc.ABCMeta):
        raise TypeError(f"its metaclass is {type(kind).__name__}")
    if bases == (tuple,) and "_fields" in members:
        usual = vars(collections.namedtuple("Usual", kind._fields))
        defaults = {"defaults": list(kind._field_defaults.values())}
        own = {key: x for key, x in members.items() if key not in usual}
        return Call(collections.namedtuple, (name, kind._fields), defaults), own
    if "__dataclass_fields__" in vars(kind):
        own = {key: x for key, x in members.items() if not _is_from(x, "dataclasses")}
        return _dataclass(kind, bases), own
    return Call(type, (name, bases, {})), members


def _dataclass(kind: Any, bases: tuple[type, ...]) -> Call:
    fields = []
    for field in kind.__dataclass_fields__.values():
        is_argument = isinstance(field.type, dataclasses.InitVar)
        if is_argument or field in dataclasses.fields(kind):
            options = {key: getattr(field, key) for key in _FIELD_OPTIONS}
            options = {key: x for key, x in options.items() if x is not dataclasses.MISSING}
            annotation = dataclasses.InitVar if is_argument else object
            fields.append((field.name, annotation, Call(dataclasses.field, (), options)))
    keys = ("init", "eq", "order", "unsafe_hash", "frozen")
    keywords = {key: getattr(kind.__dataclass_params__, key) for key in keys} | {"bases": bases}
    if "__post_init__" in vars(kind):  # __init__ calls it only if it is there from the start
        keywords["namespace"] = {"__post_init__": None}
    return Call(dataclasses.make_dataclass, (kind.__name__, fields), keywords)


def _is_method(member: object) -> bool:
    return inspect.isfunction(member) or isinstance(member, property | classmethod | staticmethod)


def _is_from(member: Any, module: str) -> bool:
    """Whether that module of the standard library put the method into the class."""
    function = inspect.unwrap(member) if _is_method(member) else None
    if not inspect.isfunction(function):
        return False
    return function.__module__ == module or "__create_fn__" in function.__code__.co_qualname
