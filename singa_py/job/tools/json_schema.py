"""The job file's JSON Schema, for editors. It leaves out the rules between keys."""

import ast
import functools
import inspect
import json
import sys
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, get_args

import msgspec

from singa_py.job.spec.schema import JobFile

Schema = dict[str, Any]

_NULL = {"type": "null"}


def job_schema() -> Schema:
    """The schema in draft 7, which TOML editors support best."""
    generated = msgspec.json.schema(JobFile)["$defs"]
    for cls in _structs_within(JobFile):
        # msgspec qualifies the name of a class only if another class shares that name.
        table = generated.get(f"{cls.__module__}.{cls.__qualname__}") or generated[cls.__name__]
        for base in cls.__mro__[: cls.__mro__.index(msgspec.Struct)]:
            for name, text in _field_docstrings(base.__module__)[base.__name__].items():
                if name in table["properties"]:
                    table["properties"][name].setdefault("description", text)
    tables = {name: _for_toml(table) for name, table in generated.items()}
    root = tables.pop(JobFile.__name__) | {"title": "A singa-py job"}
    return {"$schema": "http://json-schema.org/draft-07/schema#", **root, "$defs": tables}


def schema_text() -> str:
    return json.dumps(job_schema(), indent=2)


def _structs_within(annotation: Any) -> Iterator[type]:
    inner = list(get_args(annotation))
    if isinstance(annotation, type) and issubclass(annotation, msgspec.Struct):
        yield annotation
        inner = [field.type for field in msgspec.structs.fields(annotation)]
    for each in inner:
        yield from _structs_within(each)


@functools.cache
def _field_docstrings(module: str) -> dict[str, dict[str, str]]:
    """By class and field. They are read from the source, because Python does not keep them."""
    source = ast.parse(inspect.getsource(sys.modules[module]))
    return {
        cls.name: {
            ast.unparse(field.target): ast.literal_eval(following.value)
            for field, following in pairwise(cls.body)
            if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr)
        }
        for cls in source.body
        if isinstance(cls, ast.ClassDef)
    }


def _for_toml(generated: Schema) -> Schema:
    """`generated` in draft 7 and without null, for which a TOML file leaves the key out."""
    schema = dict(generated)
    schema.pop("discriminator", None)  # a keyword of OpenAPI, not of JSON Schema
    default = schema.pop("default", None)
    if isinstance(default, dict):
        default = {key: value for key, value in default.items() if value is not None}
    if default is not None:
        schema["default"] = msgspec.to_builtins(default)
    if "description" in schema:
        schema["description"] = " ".join(schema["description"].split())
    if "properties" in schema:
        schema["properties"] = {key: _for_toml(x) for key, x in schema["properties"].items()}
    if "prefixItems" in schema:
        schema["items"] = [_for_toml(item) for item in schema.pop("prefixItems")]
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            schema[key] = _for_toml(schema[key])
    if "anyOf" in schema:
        options = [_for_toml(option) for option in schema.pop("anyOf") if option != _NULL]
        flat = [inner for option in options for inner in option.get("anyOf", [option])]
        schema = ({"anyOf": flat} if len(flat) > 1 else flat[0]) | schema
    return schema
