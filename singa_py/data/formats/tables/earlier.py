"""Reading a table as the run that a job starts from read its own."""

from msgspec.structs import replace

from singa_py.data.encoding import Quantity
from singa_py.data.formats.tables.fields import Field, TableSchema, folded
from singa_py.data.names import places

_MOST_ONE_HOT = 1024


def renamed(old: TableSchema, new: TableSchema) -> TableSchema:
    """`old`, with its columns spelled as in `new`. Without a header, their positions decide."""
    found = places(old.names, new.names, folded)
    if not (old.has_header and new.has_header) and len(old.names) == len(new.names):
        found = list(range(len(old.names)))
    names = {name: new.names[at] for name, at in zip(old.names, found, strict=True) if at >= 0}
    *inputs, target = (
        replace(field, name=names.get(field.name, field.name))
        for field in (*old.inputs, old.target_field)
    )
    return replace(old, inputs=inputs, target_field=target)


def with_fit_of(old: TableSchema, new: TableSchema) -> TableSchema:
    """`new`, with what `old` fitted for the columns that both have."""
    old = renamed(old, new)
    known = {field.name: field for field in old.inputs}
    inputs = [_kept(known[x.name], x) if x.name in known else x for x in new.inputs]
    new = replace(new, float64=tuple(sorted({*old.float64, *new.float64})))
    is_same_quantity = (
        isinstance(old.target, Quantity)
        and isinstance(new.target, Quantity)
        and old.target_field.name == new.target_field.name
    )
    if not is_same_quantity:
        return replace(new, inputs=inputs)
    return replace(new, inputs=inputs, target=old.target)


def _kept(old: Field, new: Field) -> Field:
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
