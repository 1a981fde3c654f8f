"""The job reference, as Markdown, from the JSON Schema."""

from collections.abc import Iterator

from singa_py.job.tools.json_schema import Schema, job_schema
from singa_py.job.tools.toml_text import inline

_INTRODUCTION = """\
# Job reference

<!-- Generated from the types of singa_py/job/spec/schema.py by `make docs`. -->

Every key of a [job file](../guides/jobs.md). A default of "none" means that the key is optional.
"""
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def reference_text() -> str:
    root = job_schema()
    return "\n".join([_INTRODUCTION, *_Reference(root["$defs"]).section("", [root])]).rstrip()


class _Reference:
    def __init__(self, tables: dict[str, Schema]) -> None:
        self._tables = tables
        # Tables that several keys take are described under the first.
        self._homes: dict[tuple[str, ...], str] = {}

    def section(self, path: str, kinds: list[Schema]) -> Iterator[str]:
        """The section for a table, or for each `type` of it, and then for the tables inside."""
        inner: dict[str, list[Schema]] = {}
        if path:
            yield f"## `{path}`\n"
        if len(kinds) == 1:
            if path and "description" in kinds[0]:
                yield f"{kinds[0]['description']}\n"
            yield from self._keys(path, kinds[0], kinds[0]["properties"], inner)
        else:
            shared = _shared_keys(kinds)
            if shared:
                yield "Every `type` takes these keys, unless its own table says otherwise.\n"
            yield from self._keys(path, kinds[0], shared, inner)
            for kind in kinds:
                own = {k: x for k, x in kind["properties"].items() if shared.get(k) != x}
                yield f"### `{own.pop('type')['enum'][0]}`\n\n{kind['description']}\n"
                yield from self._keys(path, kind, own, inner)
        for key, tables in inner.items():
            yield from self.section(key, tables)

    def _keys(
        self, path: str, table: Schema, keys: dict[str, Schema], inner: dict[str, list[Schema]]
    ) -> Iterator[str]:
        if not keys:
            return
        yield "| key | type | default | meaning |\n|---|---|---|---|"
        for key, schema in keys.items():
            full = f"{path}.{key}".lstrip(".")
            names = tuple(_table_names(schema))
            home = self._homes.setdefault(names, full)
            if names and home == full:
                inner[full] = [self._tables[name] for name in names]
            default = (
                f"`{inline(schema['default']).as_string()}`" if "default" in schema else "none"
            )
            cells = [
                f"`{key}`",
                _type(schema, f"[table](#{home.replace('.', '')})"),
                "required" if key in table["required"] else default,
                schema["description"],
            ]
            yield f"| {' | '.join(cell.replace('|', '&#124;') for cell in cells)} |"
        yield ""


def _shared_keys(kinds: list[Schema]) -> dict[str, Schema]:
    """The keys that every kind has, each with its commonest type and default."""
    shared = {}
    for key in kinds[0]["properties"]:
        forms = [kind["properties"].get(key) for kind in kinds]
        if key != "type" and None not in forms:
            shared[key] = max(forms, key=forms.count)
    return shared


def _table_names(schema: Schema) -> Iterator[str]:
    if "$ref" in schema:
        yield schema["$ref"].rpartition("/")[2]
    for part in (*schema.get("anyOf", []), schema.get("items"), schema.get("additionalProperties")):
        if isinstance(part, dict):
            yield from _table_names(part)


def _type(schema: Schema, link: str) -> str:
    match schema:
        case {"$ref": _}:
            return link
        case {"anyOf": options}:
            return ", or ".join(dict.fromkeys(_type(option, link) for option in options))
        case {"enum": values}:
            return ", ".join(f"`{inline(value).as_string()}`" for value in values)
        case {"items": items}:
            least, most = schema.get("minItems"), schema.get("maxItems")
            count = f"{least} " if most else f"{least} or more " if least else ""
            each = {"anyOf": items} if isinstance(items, list) else items
            return f"list of {count}({_type(each, link)})"
        case {"additionalProperties": dict(values)} if values:
            return f"table of ({_type(values, link)})"
    bounds = [f"{sign} {_bound(schema[key])}" for key, sign in _BOUNDS.items() if key in schema]
    return f"{schema['type'].replace('object', 'table')} {' and '.join(bounds)}".strip()


def _bound(number: float) -> str:
    return "2^31" if number == 2**31 else f"{number:,}"


if __name__ == "__main__":
    print(reference_text())
