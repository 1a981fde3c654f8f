"""The job file's JSON Schema, for editors. Rules that span keys are not in it."""

import json
from typing import Any

import msgspec

from singa_py.job.spec.schema import JobFile

Schema = dict[str, Any]

_NULL = {"type": "null"}


def job_schema() -> Schema:
    """In draft 7, which TOML editors know best."""
    generated = msgspec.json.schema(JobFile)
    tables = {name: _for_toml(table) for name, table in generated["$defs"].items()}
    root = tables.pop(JobFile.__name__) | {"title": "A singa-py job"}
    return {"$schema": "http://json-schema.org/draft-07/schema#", **root, "$defs": tables}


def schema_text() -> str:
    return json.dumps(job_schema(), indent=2)


def _for_toml(generated: Schema) -> Schema:
    """TOML has no null: a key that is left out stands for it."""
    schema = dict(generated)
    schema.pop("discriminator", None)  # OpenAPI's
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
