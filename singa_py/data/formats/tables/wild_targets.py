"""The bounds within which `data.clip_targets` holds a quantity in the training rows."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from singa_py.data.formats.tables.fields import Field, TableSchema, TargetKind
from singa_py.data.formats.tables.parse import ParsedTable
from singa_py.data.outliers import FEWEST_DISTINCT, OUTLIER_WIDTHS
from singa_py.data.sample import Sample, sample_rows

# More far values than this are a part of the data, which a model may learn to predict.
_MOST_WILD, _ROWS_FOR_ONE_WILD = 20, 500


def with_bounds(
    draft: TableSchema, kinds: Sequence[TargetKind], parsed: ParsedTable, chosen: np.ndarray | None
) -> TableSchema:
    first, *others = (
        _bounded(field, parsed, chosen) if kind == "quantity" else field
        for field, kind in zip(draft.target_fields, kinds, strict=True)
    )
    return replace(draft, target_field=first, other_targets=others)


def _bounded(field: Field, parsed: ParsedTable, chosen: np.ndarray | None) -> Field:
    """If a few values lie far from the rest, the field gets the extremes of the rest as bounds."""
    is_sampled = np.zeros(parsed.count, np.bool_)
    is_sampled[sample_rows(parsed.count, 1)] = True
    if chosen is not None:
        is_sampled &= chosen
    parts = [np.asarray(rows.columns[field.name]) for rows in parsed.chunks(is_sampled)]
    if not parts or (sample := Sample(np.concatenate(parts))).distinct[0] < FEWEST_DISTINCT:
        return field
    low, high = (float(end[0]) for end in sample.usual_range())
    margin = OUTLIER_WIDTHS * (high - low)
    least, most, wild = low, high, 0
    for rows in parsed.chunks(chosen):
        values = np.asarray(rows.columns[field.name])
        near = values[(values >= low - margin) & (values <= high + margin)]
        least, most = float(near.min(initial=least)), float(near.max(initial=most))
        wild += len(values) - len(near)
    are_few = 0 < wild <= min(_MOST_WILD, 2 + parsed.count // _ROWS_FOR_ONE_WILD)
    return replace(field, bounds=(least, most)) if are_few else field
