"""Converts plain data to msgspec Structs, and explains msgspec's errors to a user.

The messages are worked out from the types, so a new key or layer needs nothing added here.
"""

import json
import math
import re
import reprlib
from collections.abc import Container, Iterable, Iterator
from datetime import date, time
from difflib import get_close_matches
from typing import Any, NoReturn, TypeVar

import msgspec
from msgspec import inspect as types
from msgspec.structs import fields

T = TypeVar("T", bound=msgspec.Struct)

_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
# For each kind of type: the TOML values that can fit it, and what to call them.
_KINDS: dict[type[types.Type], tuple[tuple[type, ...], str]] = {
    types.BoolType: ((bool,), "true or false"),
    types.IntType: ((int,), "a whole number"),
    types.FloatType: ((int, float), "a number"),
    types.StrType: ((str,), "a string in quotes"),
    types.ListType: ((list,), "a list"),
    types.VarTupleType: ((list,), "a list"),
    types.TupleType: ((list,), "a list"),
    types.DictType: ((dict,), "a table"),
    types.StructType: ((dict,), "a table"),
}


class InvalidKey(Exception):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem


def convert(table: dict[str, Any], cls: type[T], free_form: Container[str] = ()) -> T:
    """Build `cls` from parsed TOML, or raise InvalidKey for the first thing that is wrong.

    `free_form` has the dotted keys of tables that may hold any number or string, such as inf.
    """
    try:
        result = msgspec.convert(table, cls)
    except msgspec.ValidationError as error:
        _explain(str(error), table, types.type_info(cls))
    _check_values(table, "", free_form)
    return result


def child_key(key: str, part: str | int) -> str:
    """The dotted key of a table's entry or a list's item: model.layers[2].units."""
    if isinstance(part, int):
        return f"{key}[{part}]"
    return f"{key}.{part}" if key else part


def _check_values(value: object, key: str, free_form: Container[str] = ()) -> None:
    """Refuse the values that msgspec lets through but that no job can use."""
    if isinstance(value, dict | list):
        for part, entry in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in free_form:
                _check_values(entry, child_key(key, part), free_form)
            elif isinstance(entry, date | time):
                problem = "must be a number, string, list or table, not a date or time."
                raise InvalidKey(child_key(key, part), problem)
    elif isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise InvalidKey(key, "is too large. Whole numbers must fit in 64 bits, with their sign.")
    elif isinstance(value, float) and not math.isfinite(value):
        raise InvalidKey(key, f"must be a finite number, not {value}.")
    elif isinstance(value, str) and "\0" in value:
        raise InvalidKey(key, "holds a NUL character. Remove it.")


def _explain(message: str, value: Any, root: types.Type) -> NoReturn:
    """Follow the path in msgspec's `message` to the wrong value, and say what is wrong with it."""
    problem, *path = re.split(r" - at `\$([^`]*)`$", message)
    key, expected = "", _select(value, root, "")
    annotation: Any = None
    for name, index in re.findall(r"\.(\w+)|\[(\d+|\.\.\.)\]", "".join(path)):
        part: str | int
        match expected:
            case types.StructType(cls=cls, fields=known) if name in value:
                at = [field.encode_name for field in known].index(name)
                part, inner, annotation = name, known[at].type, fields(cls)[at].type
            case types.DictType(value_type=inner):  # msgspec does not say which entry is wrong
                part = next(k for k in value if not _converts({k: value[k]}, annotation))
            case types.TupleType(item_types=items):
                part, inner = int(index), items[int(index)]
            case types.CollectionType(item_type=inner):
                part = int(index)
            case _:
                break
        key, value = child_key(key, part), value[part]
        expected = _select(value, inner, key)

    match expected:
        case types.StructType():
            _check_keys(value, expected, key, root)
        case types.IntType() | types.FloatType():
            _check_values(value, key)
            bounds = [
                f"{words} {bound:.15g}"
                for name, words in _BOUNDS.items()
                if (bound := getattr(expected, name)) is not None
            ]
            problem = f"must be {' and '.join(bounds)}, not {value}."
        case types.TupleType(item_types=items):
            problem = _wrong_length(value, len(items), len(items))
        case types.CollectionType() | types.StrType():
            problem = _wrong_length(value, expected.min_length, expected.max_length)
    raise InvalidKey(key, problem)  # from a table's __post_init__, the message is kept as it is


def _converts(value: object, annotation: Any) -> bool:
    try:
        msgspec.convert(value, annotation)
    except msgspec.ValidationError:
        return False
    return True


def _select(value: Any, expected: types.Type, key: str) -> types.Type:
    """The alternative of `expected` that `value` is meant as. Raises if there is none."""
    options = _options(expected)
    fitting = [option for option in options if _fits(value, option)]
    if not fitting:
        raise InvalidKey(key, _mismatch(value, options) + _examples(expected))
    structs = [option for option in fitting if isinstance(option, types.StructType)]
    return _by_tag(value, structs, key) if structs else fitting[0]


def _check_keys(
    table: dict[str, Any], struct: types.StructType, key: str, root: types.Type
) -> None:
    """Raise for an unknown or a missing key of the table."""
    for name in table:
        if name not in _keys(struct):
            raise InvalidKey(child_key(key, name), _unknown(name, struct, key, root))
    for field in struct.fields:
        if field.required and field.encode_name not in table:
            wanted = _describe(_options(field.type))
            raise InvalidKey(child_key(key, field.encode_name), f"missing. Add it, as {wanted}.")


def _unknown(name: str, struct: types.StructType, key: str, root: types.Type) -> str:
    here, tables = _keys(struct), list(_tables(root, ""))
    owners = [(table, other) for table, other in tables if name in _keys(other)]
    # The key may belong to another `type` of this table, as momentum does to sgd and not to adam.
    tags = [str(other.tag) for table, other in owners if table == key.partition("[")[0]]
    close = _nearest(name, [known for _, other in tables for known in _keys(other)], cutoff=0.8)
    if tags and struct.tag:
        hint = f" It belongs to {struct.tag_field} {_choices(tags)}, not {_show(struct.tag)}."
    elif owners:
        hint = f" It belongs {_place(owners[0][0])}."
    elif near := _nearest(name, here, cutoff=0.8 if close else 0.6):
        hint = f" Did you mean {near}?"
    elif close:
        table = next(table for table, other in tables if close in _keys(other))
        hint = f" Did you mean {close}, {_place(table)}?"
    else:
        hint = ""
    return f"unknown key.{hint} The keys here are {', '.join(here)}."


def _options(expected: types.Type) -> list[types.Type]:
    """The alternatives of a union, without None, which TOML cannot spell."""
    match expected:
        case types.Metadata(type=inner):
            return _options(inner)
        case types.UnionType(types=members):
            return [option for member in members for option in _options(member)]
        case types.NoneType():
            return []
    return [expected]


def _tables(expected: types.Type, key: str) -> Iterator[tuple[str, types.StructType]]:
    """Every kind of table with its dotted key. A table comes before the tables inside it."""
    for option in _options(expected):
        if isinstance(option, types.StructType):
            yield key, option
            for field in option.fields:
                yield from _tables(field.type, child_key(key, field.encode_name))
        elif isinstance(option, types.CollectionType):
            yield from _tables(option.item_type, key)


def _keys(struct: types.StructType) -> list[str]:
    names = [field.encode_name for field in struct.fields]
    return [struct.tag_field, *names] if struct.tag_field else names


def _place(table: str) -> str:
    return f"in {table}" if table else "at the top of the file, above every [table]"


def _fits(value: object, option: types.Type) -> bool:
    if isinstance(option, types.LiteralType):
        return any(type(value) is type(choice) and value == choice for choice in option.values)
    return type(value) in _KINDS[type(option)][0]


def _by_tag(table: dict[str, Any], structs: list[types.StructType], key: str) -> types.StructType:
    field = structs[0].tag_field
    if field is None:
        return structs[0]
    tags = [struct.tag for struct in structs]
    if field not in table:
        if near := _nearest(field, table):
            raise InvalidKey(child_key(key, near), f"unknown key. Did you mean {field}?")
        raise InvalidKey(child_key(key, field), f"missing. Add it, as {_choices(tags)}.")
    if table[field] not in tags:
        raise InvalidKey(child_key(key, field), _not_among(table[field], tags))
    return structs[tags.index(table[field])]


def _wrong_length(value: str | list[Any], least: int | None, most: int | None) -> str:
    unit = "character(s)" if isinstance(value, str) else "item(s)"
    bound = f"at least {least}" if len(value) < (least or 0) else f"at most {most}"
    return f"must have {least if least == most else bound} {unit}, not {len(value)}."


def _mismatch(value: object, options: list[types.Type]) -> str:
    names = [option for option in options if isinstance(option, types.LiteralType)]
    if names and (len(options) == 1 or isinstance(value, str)):
        return _not_among(value, names[0].values)
    tagged = [
        o for o in options if isinstance(o, types.StructType) and o.tag_field and o.tag == value
    ]
    hint = f" Write {{ {tagged[0].tag_field} = {_show(value)} }}." if tagged else ""
    return f"must be {_describe(options)}, not {_show(value)}.{hint}"


def _examples(expected: types.Type) -> str:
    """For a string that has a form of its own, such as a size with its unit."""
    extra = expected.extra_json_schema if isinstance(expected, types.Metadata) else None
    examples = (extra or {}).get("examples")
    return f" Write, say, {' or '.join(map(_show, examples))}." if examples else ""


def _not_among(value: object, choices: Iterable[object]) -> str:
    near = _nearest(str(value), map(str, choices))
    hint = f" Did you mean {_show(near)}?" if near else ""
    return f"{_show(value)} is not known.{hint} Use {_choices(choices)}."


def _describe(options: list[types.Type]) -> str:
    descriptions = []
    for option in options:
        if isinstance(option, types.LiteralType):
            descriptions.append(_choices(option.values))
        elif isinstance(option, types.StructType) and option.tag_field:
            tags = [other.tag for other in options if isinstance(other, types.StructType)]
            descriptions.append(f"a table whose {option.tag_field} is {_choices(tags)}")
        elif isinstance(option, types.StructType):
            required = [field.encode_name for field in option.fields if field.required]
            descriptions.append("a table" + (f" with {' and '.join(required)}" if required else ""))
        else:
            descriptions.append(_KINDS[type(option)][1])
    return " or ".join(dict.fromkeys(descriptions))


def _choices(values: Iterable[object]) -> str:
    *others, last = map(_show, values)
    return f"{', '.join(others)} or {last}" if others else last


def _show(value: object) -> str:
    """A value as TOML spells it, or its kind where it may be long."""
    if isinstance(value, str | bool):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, int | float):
        return reprlib.repr(value)
    if isinstance(value, dict):
        return "a table"
    return "a list" if isinstance(value, list) else "a date or time"


def _nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(get_close_matches(word.lower(), list(known), n=1, cutoff=cutoff)), None)
