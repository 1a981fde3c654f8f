"""Describes everything that users' programs, scripts and job files may rely on.

A surface maps a name to a list of facts about it. public_surface.txt stores the released surface.
At a release, pin what was added: python -m tests.public_surface > tests/public_surface.txt
"""

import importlib
import inspect
import json
import re
import typing
from itertools import takewhile
from pathlib import Path

from singa_py.job.tools.json_schema import job_schema
from singa_py.launch.cli.commands import _commands

PACKAGES = ["", ".graph", ".nn", ".tensor", ".random", ".use", ".sklearn"]
HEADING = """\
# The released public surface. Each line is `name: fact; fact; ...`. See public_surface.py.
# A class lists its operators and attributes, and `x=` is a property that can be set.
# `f()->` is what f returns, and `[*]` stands for every `type` of a table.
"""
# Python, msgspec and dataclasses make these for themselves.
_MACHINERY = re.compile(
    r"__(init.*|new|post_init|repr|getnewargs|replace|annotate.*|(set|del)attr)__"
)
_TAKE_KEYWORDS = ("__call__", "__array__", "__array_ufunc__", "__dlpack__")
_BOUNDS = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<=", "exclusiveMaximum": "<"}


def current_surface():
    modules = [importlib.import_module(f"singa_py{name}") for name in PACKAGES]
    return {
        **python_surface(modules),
        **dict(command_surface("singa-py", _commands)),
        **job_surface(job_schema()),
    }


def broken(pinned, current):
    """A line for each pinned name that is gone or has changed. Additions are allowed."""
    return [
        f"{name}: was {facts}, is {current.get(name, 'gone')}"
        for name, facts in pinned.items()
        if name not in current or not _is_kept(name, facts, current[name])
    ]


def _is_kept(name, old, new):
    if not set(old) <= set(new):
        return False
    if not name.endswith("()"):
        return True
    positional = list(takewhile(lambda parameter: not parameter.startswith("*"), old))
    if any(re.fullmatch(r"\*\w+", parameter) for parameter in old):
        positional = old[: len(positional) + 1]  # a parameter put before *args would take one
    added_are_optional = all("=" in each or each.startswith("*") for each in set(new) - set(old))
    return new[: len(positional)] == positional and added_are_optional


def python_surface(modules):
    """Every name in each module's `__all__`, and the classes that their methods return."""
    exported = {}
    for module in modules:
        exported |= _exports(module.__name__.removeprefix("singa_py."), module)
    described = {value for value in exported.values() if inspect.isclass(value)}
    surface = {}
    for name, value in exported.items():
        if inspect.isclass(value):
            surface.update(_members(name, value, described))
            if not issubclass(value, Exception):
                surface[f"{name}()"] = _parameters(value)
        else:
            surface.update(_function(name, value, described))
    return surface


def _exports(prefix, module):
    exported = {}
    for name in module.__all__:
        value, path = getattr(module, name), f"{prefix}.{name}"
        exported |= _exports(path, value) if inspect.ismodule(value) else {path: value}
    return exported


def _members(prefix, cls, described):
    ours = [base for base in cls.__mro__ if base.__module__ == cls.__module__ or _is_ours(base)]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    facts = [f"is {base.__name__}" for base in (Exception, tuple) if issubclass(cls, base)]
    for name in sorted(names):
        member, path = inspect.getattr_static(cls, name, None), f"{prefix}.{name}"
        is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
        is_operator = is_method and name.startswith("__") and not _MACHINERY.fullmatch(name)
        if name.startswith("_") and not is_operator:
            continue
        if is_operator and name not in _TAKE_KEYWORDS:
            facts.append(name)  # Python passes the operands by position, so their names are free
            yield from _returned(f"{path}()", getattr(cls, name), described)
        elif is_method:
            yield from _function(path, getattr(cls, name), described, inspect.isfunction(member))
        elif isinstance(member, property):
            facts += [name, f"{name}="] if member.fset else [name]
            yield from _returned(path, member.fget, described)
        else:
            facts.append(name)
    yield prefix, facts


def _function(name, function, described, takes_self=False):
    yield f"{name}()", _parameters(function)[takes_self:]
    yield from _returned(f"{name}()", function, described)


def _returned(name, function, described):
    """The members of any class of ours that `function` returns and that no `__all__` names."""
    pending = [inspect.signature(function).return_annotation]
    while pending:
        annotation = pending.pop()
        if isinstance(annotation, str):
            scope = inspect.unwrap(function).__globals__
            pending += [scope.get(word) for word in re.findall(r"\w+", annotation)]
        elif inspect.isclass(annotation) and _is_ours(annotation) and annotation not in described:
            yield from _members(f"{name}->", annotation, described | {annotation})
        else:
            pending += typing.get_args(annotation)


def _is_ours(cls):
    return cls.__module__.startswith("singa_py")


def _parameters(function):
    """As they are written in a `def`, without annotations."""
    written = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(w[0] == "*" for w in written):
            written.append("*")
        written.append(str(parameter.replace(annotation=parameter.empty)))
    return written


def command_surface(name, command):
    """Each command, argument and flag. Hidden flags are for the product's own processes."""
    parameters = [each.to_info_dict() for each in command.params]
    arguments = [each for each in parameters if each["param_type_name"] == "argument"]
    flags = [each for each in parameters if each not in arguments and not each["hidden"]]
    required = [each["opts"][-1] for each in flags if each["required"]]
    count = sum(each["required"] for each in arguments)
    yield name, [" ".join([f"requires {count} argument(s)", *required])]
    for position, argument in enumerate(arguments, 1):
        yield f"{name} argument {position}", _command_facts(argument)
    for flag in flags:
        *aliases, long = sorted(flag["opts"], key=len)
        yield f"{name} {long}", [*aliases, *flag["secondary_opts"], *_command_facts(flag)]
    for word, inner in sorted(getattr(command, "commands", {}).items()):
        yield from command_surface(f"{name} {word}", inner)


def _command_facts(parameter):
    kind = parameter["type"]
    bounds = [f" {key}={kind[key]}" for key in ("min", "max") if kind.get(key) is not None]
    facts = [kind["param_type"].lower() + "".join(bounds), *kind.get("choices", ())]
    if parameter["nargs"] != 1:
        facts.append(f"nargs={parameter['nargs']}")
    if parameter["multiple"]:
        facts.append("repeatable")
    default = parameter["default"]
    return [*facts, f"default={default.name if isinstance(default, Path) else default}"]


def job_surface(schema):
    """Each key by its dotted path, so that the names of the schema's classes may change."""

    def table(path, fields):
        required = [key for key in fields["required"] if key != "type" or not _tag(fields)]
        yield f"{path}.", [f"requires {' '.join(sorted(required)) or 'nothing'}"]
        for key, field in fields["properties"].items():
            if key != "type" or not _tag(fields):
                yield f"{path}.{key}", [*_types(field), *_default(field, key in required)]
                yield from tables_within(f"{path}.{key}", field)

    def tables_within(path, field):
        tables = [schema["$defs"][name] for name in re.findall(r"defs/([\w.]+)", json.dumps(field))]
        tagged = {_tag(fields): fields for fields in tables if _tag(fields)}
        if tagged:
            yield f"{path}.type", list(tagged)
        for tag, fields in tagged.items():
            yield from table(f"{path}[{tag}]", fields)
        for fields in tables:
            if not _tag(fields):
                yield from table(path, fields)

    return dict(table("job", schema))


def _tag(table):
    """The `type` that selects this kind of table, if there are several kinds."""
    choices = table["properties"].get("type", {}).get("enum", [])
    return choices[0] if len(choices) == 1 else None


def _types(field):
    """One fact for each kind of value that the key takes."""
    if "anyOf" in field:
        return list(dict.fromkeys(each for option in field["anyOf"] for each in _types(option)))
    if "$ref" in field:
        return ["table"]
    if "enum" in field:
        return [json.dumps(choice) for choice in field["enum"]]
    if isinstance(items := field.get("items"), list):
        return [f"[{', '.join(' or '.join(_types(item)) for item in items)}]"]
    if items:
        length = f"{field.get('minItems', 0)}..{field.get('maxItems', '')}"
        return [f"list({length}) of {each}" for each in _types(items)]
    if isinstance(values := field.get("additionalProperties"), dict) and values:
        return [f"table of {each}" for each in _types(values)]
    bounds = [f" {sign} {field[key]}" for key, sign in _BOUNDS.items() if key in field]
    return [field["type"] + "".join(bounds)]


def _default(field, is_required):
    default = field.get("default")
    if isinstance(default, dict):  # the defaults of its keys have lines of their own
        default = default.get("type", {})
    return [] if is_required else [f"default={json.dumps(default)}"]


def to_text(surface):
    lines = {}
    for name, facts in surface.items():
        shared = re.sub(r"\[\w+\]", "[*]", name, count=1)
        is_shared = all(surface.get(each) == facts for each in _expand(shared, surface))
        lines[shared if is_shared else name] = facts
    written = [f"{name}: {'; '.join(facts)}".rstrip() for name, facts in lines.items()]
    return HEADING + "\n".join(written) + "\n"


def from_text(text):
    lines = [line.partition(":") for line in text.splitlines() if not line.startswith("#")]
    stored = {name: facts[1:].split("; ") if facts else [] for name, _, facts in lines}
    return {each: facts for name, facts in stored.items() for each in _expand(name, stored)}


def _expand(name, surface):
    table, star, rest = name.partition("[*]")
    return [f"{table}[{tag}]{rest}" for tag in surface[f"{table}.type"]] if star else [name]


if __name__ == "__main__":
    print(to_text(current_surface()), end="")
