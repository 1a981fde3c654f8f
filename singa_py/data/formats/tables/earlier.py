"""Reading a table as the run that a job starts from read its own."""

from msgspec.structs import replace

from singa_py.data.encoding import Quantity, Targets
from singa_py.data.formats.names import places
from singa_py.data.formats.tables.fields import Field, TableSchema, folded

_MOST_ONE_HOT = 1024


def renamed(old: TableSchema, new: TableSchema) -> TableSchema:
    """`old`, with its columns spelled as in `new`. Without a header, their positions decide."""
    found = places(old.names, new.names, folded)
    if not (old.has_header and new.has_header) and len(old.names) == len(new.names):
        found = list(range(len(old.names)))
    names = {name: new.names[at] for name, at in zip(old.names, found, strict=True) if at >= 0}
    inputs, (target, *others) = (
        [replace(field, name=names.get(field.name, field.name)) for field in fields]
        for fields in (old.inputs, old.target_fields)
    )
    return replace(old, inputs=inputs, target_field=target, other_targets=others)


def with_fit_of(old: TableSchema, new: TableSchema) -> TableSchema:
    """`new`, with what `old` fitted for the columns that both have."""
    old = renamed(old, new)
    known = {field.name: field for field in old.inputs}
    inputs = [_kept(known[x.name], x) if x.name in known else x for x in new.inputs]
    new = replace(new, float64=tuple(sorted({*old.float64, *new.float64})))
    fitted = zip(old.target_fields, old.meanings, strict=True)
    scales = {field.name: own for field, own in fitted if isinstance(own, Quantity)}
    meanings = [
        scales.get(field.name, own) if isinstance(own, Quantity) else own
        for field, own in zip(new.target_fields, new.meanings, strict=True)
    ]
    if not isinstance(new.target, Targets):
        return replace(new, inputs=inputs, target=meanings[0])
    each = [replace(x, meaning=own) for x, own in zip(new.target.each, meanings, strict=True)]
    return replace(new, inputs=inputs, target=Targets(each))


def _kept(old: Field, new: Field) -> Field:
    if old.kind == new.kind == "text":
        return replace(new, features=tuple(sorted({*old.features, *new.features})), units=old.units)
    if "text" in (old.kind, new.kind):
        return new
    if not old.is_numeric and not new.is_numeric:
        # The categories that only the old run saw stay, and so do the weights that it learned.
        found = places(old.categories, new.categories)
        lacking = [name for name, at in zip(old.categories, found, strict=True) if at < 0]
        categories = tuple(sorted([*new.categories, *lacking], key=str.encode))
        is_open = not new.is_stated and len(categories) <= _MOST_ONE_HOT
        units = old.units if is_open else new.units or old.units
        return replace(new, categories=categories, units=units)
    constant = tuple(part for part in old.constant_parts if part in new.constant_parts)
    if old.kind != new.kind or len(constant) < len(old.constant_parts) == len(old.means):
        return new  # the old run learned nothing about this column as it is now
    return replace(
        old,
        is_stated=new.is_stated,
        order=new.order,
        shown_orders=new.shown_orders,
        constant_parts=constant,
        has_flag=old.has_flag or new.has_flag,
    )
