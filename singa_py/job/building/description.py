"""model.json: all that rebuilds a trained model without its training data."""

from typing import Any, Literal

import numpy as np
from msgspec import Struct, to_builtins

from singa_py.column_names import INPUT
from singa_py.data.encoding import Encoding
from singa_py.data.examples import Column
from singa_py.data.feed import Dataset
from singa_py.data.formats.registry import AnyEncoding
from singa_py.data.normalize import Scaling
from singa_py.data.outliers import training_range
from singa_py.job.sources.code import Code
from singa_py.job.spec.identity import resolved
from singa_py.job.spec.schema import Job
from singa_py.nn.model import Model
from singa_py.run import plain


class ColumnForm(Struct, frozen=True):
    """How the model takes one example of a column."""

    dtype: Literal["uint8", "int64", "float32", "float64", "list"]
    shape: tuple[int, ...]
    extremes: tuple[int, ...] | None
    """The extremes of a column of whole numbers, which size an embedding that states no rows."""

    def blank(self, rows: int) -> Column:
        """A stand-in for a column whose values do not matter."""
        if self.dtype == "list":
            return [None] * rows
        return np.zeros((rows, *self.shape), self.dtype)


class StoredScaling(Struct, frozen=True):
    shift: list[float]
    scale: list[float]
    by_last_axis: bool
    crop_to: int | None = None
    soft_clip: float | None = None
    dtype: Literal["float32", "float64"] = "float32"

    def restore(self) -> Scaling:
        shift, scale = np.array([self.shift, self.scale], self.dtype)
        return Scaling(shift, scale, self.by_last_axis, self.crop_to, self.soft_clip)


class Description(Struct, frozen=True):
    model: dict[str, Any]
    """The job's [model] table without its paths, safe here from edits to job.toml."""
    code: str | None
    """The fingerprint of a model in Python."""
    encoding: AnyEncoding
    scaling: StoredScaling | None
    columns: dict[str, ColumnForm]
    output_shape: tuple[int, ...] | None
    facts: Any
    """The data set's facts, as `plain.pack` gives them."""
    input_range: tuple[list[float], list[float]] | None = None
    """The lowest and highest training value of each column or channel of x."""


def describe(
    job: Job, model: Model, code: Code | None, encoding: Encoding, train: Dataset, facts: Any
) -> dict[str, Any]:
    """A `Description`, as plain data."""
    table = resolved(job, steps=0, grain=0, fingerprints={})["model"]
    scaling = train.scaling and StoredScaling(
        train.scaling.shift.tolist(),
        train.scaling.scale.tolist(),
        train.scaling.by_last_axis,
        train.scaling.crop_to,
        train.scaling.soft_clip,
        "float64" if train.scaling.shift.dtype == np.float64 else "float32",
    )
    x, known = train.columns.get(INPUT), None
    if scaling and x is not None and not isinstance(x, list):
        known = training_range(x, scaling.by_last_axis)
    description = Description(
        {key: value for key, value in table.items() if key not in ("python", "init_from")},
        code.fingerprint if code else None,
        encoding,
        scaling,
        {name: _form(column, train.extremes.get(name)) for name, column in train.columns.items()},
        model.output_shape,
        plain.pack(facts),
        known and (known[0].tolist(), known[1].tolist()),
    )
    return dict(to_builtins(description))


def _form(column: Column, extremes: tuple[int, ...] | None) -> ColumnForm:
    if isinstance(column, list):
        return ColumnForm("list", (), None)
    dtype: Any = "int64" if column.dtype.kind == "i" else column.dtype.name
    return ColumnForm(dtype, column.shape[1:], extremes and tuple(sorted(set(extremes))))
