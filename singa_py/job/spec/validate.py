"""Plain data to msgspec Structs, with messages that name the key and the cure.

Everything said here is worked out from the types, so a new key or layer needs nothing added.
"""

import json
import math
import operator
import reprlib
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Any, TypeVar

import msgspec
from msgspec import inspect as types

T = TypeVar("T", bound=msgspec.Struct)

_BOUNDS = (
    ("ge", operator.ge, "at least"),
    ("gt", operator.gt, "above"),
    ("le", operator.le, "at most"),
    ("lt", operator.lt, "below"),
)
# For each kind of type: the TOML values that can fit it, and what to call them.
_KINDS: dict[type[types.Type], tuple[tuple[type, ...], str]] = {
    types.AnyType: ((bool, int, float, str, list, dict), "a number, string, list or table"),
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


def convert(table: dict[str, Any], cls: type[T]) -> T:
    """Build `cls` from parsed TOML, or raise InvalidKey for the first thing that is wrong."""
    root = types.type_info(cls)
    _Checker(root).check(table, root, "")
    return msgspec.convert(table, cls)


def child_key(key: str, part: str | int) -> str:
    """The dotted key of a table's entry or a list's item: model.layers[2].units."""
    if isinstance(part, int):
        return f"{key}[{part}]"
    return f"{key}.{part}" if key else part


class _Checker:
    def __init__(self, root: types.Type) -> None:
        self._homes = list(_homes(root, ""))

    def check(self, value: Any, expected: types.Type, key: str) -> None:
        options = _options(expected)
        fitting = [option for option in options if _fits(value, option)]
        if not fitting:
            raise InvalidKey(key, _mismatch(value, options))
        match fitting[0]:
            case types.StructType():
                structs = [option for option in fitting if isinstance(option, types.StructType)]
                self._check_table(value, _by_tag(value, structs, key), key)
            case types.TupleType(item_types=items):
                _check_length(value, len(items), len(items), key)
                for index, item in enumerate(items):
                    self.check(value[index], item, child_key(key, index))
            case types.ListType() | types.VarTupleType() as sequence:
                _check_length(value, sequence.min_length, sequence.max_length, key)
                for index, entry in enumerate(value):
                    self.check(entry, sequence.item_type, child_key(key, index))
            case types.DictType(value_type=item):
                for name, entry in value.items():
                    self.check(entry, item, child_key(key, name))
            case types.IntType() | types.FloatType() as number:
                _check_number(value, number, key)
            case types.StrType() as string:
                _check_length(value, string.min_length, string.max_length, key)
                if "\0" in value:
                    raise InvalidKey(key, "holds a NUL character. Remove it.")

    def _check_table(self, table: dict[str, Any], struct: types.StructType, key: str) -> None:
        fields = {field.encode_name: field for field in struct.fields}
        for name in table:
            if name not in fields and name != struct.tag_field:
                raise InvalidKey(child_key(key, name), self._unknown(name, struct, key))
        for name, field in fields.items():
            if name in table:
                self.check(table[name], field.type, child_key(key, name))
            elif field.required:
                wanted = _describe(_options(field.type))
                raise InvalidKey(child_key(key, name), f"missing. Add it, as {wanted}.")
        try:
            msgspec.convert(table, struct.cls)
        except msgspec.ValidationError as error:  # such as a ValueError from __post_init__
            problem, _, below = str(error).partition(" - at `$")
            raise InvalidKey(key + below.rstrip("`"), problem) from None

    def _unknown(self, name: str, struct: types.StructType, key: str) -> str:
        here = _keys(struct)
        homes = [(table, other) for table, other in self._homes if name in _keys(other)]
        # The same table under another `type`, as momentum is sgd's and not adam's.
        tags = [str(other.tag) for table, other in homes if table == key.partition("[")[0]]
        everywhere = [known for _, other in self._homes for known in _keys(other)]
        close = _nearest(name, everywhere, cutoff=0.8)
        if tags and struct.tag:
            hint = f" It belongs to {struct.tag_field} {_choices(tags)}, not {_show(struct.tag)}."
        elif homes:
            hint = f" It belongs {_place(homes[0][0])}."
        elif near := _nearest(name, here, cutoff=0.8 if close else 0.6):
            hint = f" Did you mean {near}?"
        elif close:
            table = next(table for table, other in self._homes if close in _keys(other))
            hint = f" Did you mean {close}, {_place(table)}?"
        else:
            hint = ""
        return f"unknown key.{hint} The keys here are {', '.join(here)}."


def _options(expected: types.Type) -> list[types.Type]:
    """The alternatives that a TOML file can spell: it has no None."""
    match expected:
        case types.Metadata(type=inner):
            return _options(inner)
        case types.UnionType(types=members):
            return [option for member in members for option in _options(member)]
        case types.NoneType():
            return []
    return [expected]


def _homes(expected: types.Type, key: str) -> Iterator[tuple[str, types.StructType]]:
    """Every kind of table with its dotted key, those nearer the top of a branch first."""
    for option in _options(expected):
        if isinstance(option, types.StructType):
            yield key, option
            for field in option.fields:
                yield from _homes(field.type, child_key(key, field.encode_name))
        elif isinstance(option, types.CollectionType):
            yield from _homes(option.item_type, key)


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


def _check_number(value: float, number: types.IntType | types.FloatType, key: str) -> None:
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise InvalidKey(key, "is too large. Whole numbers must fit in 64 bits, with their sign.")
    if not math.isfinite(value):
        raise InvalidKey(key, f"must be a finite number, not {value}.")
    bounds = [
        (holds(value, bound), f"{words} {bound:.15g}")
        for name, holds, words in _BOUNDS
        if (bound := getattr(number, name)) is not None
    ]
    if not all(held for held, _ in bounds):
        raise InvalidKey(key, f"must be {' and '.join(text for _, text in bounds)}, not {value}.")


def _check_length(value: str | list[Any], least: int | None, most: int | None, key: str) -> None:
    unit = "character(s)" if isinstance(value, str) else "item(s)"
    if least is not None and len(value) < least:
        wanted = f"{least}" if least == most else f"at least {least}"
    elif most is not None and len(value) > most:
        wanted = f"{most}" if least == most else f"at most {most}"
    else:
        return
    raise InvalidKey(key, f"must have {wanted} {unit}, not {len(value)}.")


def _mismatch(value: object, options: list[types.Type]) -> str:
    names = [option for option in options if isinstance(option, types.LiteralType)]
    if names and (len(options) == 1 or isinstance(value, str)):
        return _not_among(value, names[0].values)
    tagged = [
        o for o in options if isinstance(o, types.StructType) and o.tag_field and o.tag == value
    ]
    hint = f" Write {{ {tagged[0].tag_field} = {_show(value)} }}." if tagged else ""
    return f"must be {_describe(options)}, not {_show(value)}.{hint}"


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
