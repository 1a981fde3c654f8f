"""model.json: all that rebuilds a trained model without its training data."""

import dataclasses
from typing import Any, Literal

import numpy as np
from msgspec import Struct, to_builtins

from singa_py.column_names import INPUT, MASK
from singa_py.data.encoding import Encoding
from singa_py.data.examples import Column
from singa_py.data.feed import Dataset
from singa_py.data.formats.registry import AnyEncoding
from singa_py.data.normalize import Scaling
from singa_py.data.outliers import training_range
from singa_py.data.ragged import RaggedRows, TimeAxis, flat
from singa_py.job.building.sequences import column_of
from singa_py.job.sources.code import Code
from singa_py.job.spec.identity import resolved
from singa_py.job.spec.schema import PATH_KEYS, Job
from singa_py.nn.ensemble import FOLD
from singa_py.nn.model import Model
from singa_py.run import plain


class ColumnForm(Struct, frozen=True, omit_defaults=True):
    """How the model takes one example of a column, or one token of a ragged column."""

    dtype: Literal["uint8", "int64", "float32", "float64", "list"]
    shape: tuple[int, ...]
    extremes: tuple[int, ...] | None
    """The extremes of a column of whole numbers, which size an embedding that states no rows."""
    time_axis: TimeAxis | None = None
    """Only a ragged column has one."""

    def blank(self, rows: int, value: int = 0, like: Column | None = None) -> Column:
        """A stand-in for a column whose values do not matter, with the lengths of `like` if any."""
        if self.dtype == "list":
            return [None] * rows
        if self.time_axis is None:
            return np.full((rows, *self.shape), value, self.dtype)
        counts = (
            like.counts if isinstance(like, RaggedRows) else np.full(rows, self.time_axis.usual)
        )
        return RaggedRows.of(np.full((counts.sum(), *self.shape), value, self.dtype), counts)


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


class ModuleForm(Struct, frozen=True):
    """How a job uses an imported PyTorch module."""

    program: str
    """The SHA-256 of the run's sources/module.json."""
    arguments: tuple[str, ...]
    """The columns that the module is passed."""
    output_columns: tuple[str, ...]
    """Those of them that its output needs."""
    class_axis: int | None = None
    """The axis of an example's output that has the classes, unless that is the last."""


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
    output_like: str | None = None
    """For a ragged output, the column whose lengths it has. `output_shape` is then a token's."""
    pretrained: dict[str, Any] | None = None
    """The `Adaptation` of a pretrained model, as plain data."""
    module: ModuleForm | None = None


def describe(
    job: Job,
    model: Model,
    code: Code | None,
    encoding: Encoding,
    train: Dataset,
    facts: Any,
    pretrained: dict[str, Any] | None = None,
    module: ModuleForm | None = None,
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
    x, known = flat(train.columns.get(INPUT)), None
    if scaling and x is not None and not isinstance(x, list):
        known = training_range(x, scaling.by_last_axis)
    description = Description(
        {key: value for key, value in table.items() if f"model.{key}" not in PATH_KEYS},
        code.fingerprint if code else None,
        encoding,
        scaling,
        {name: _form(train, name) for name in train.columns if name != FOLD},
        model.output_shape,
        plain.pack(facts),
        known and (known[0].tolist(), known[1].tolist()),
        column_of(model.output_lengths),
        pretrained,
        module,
    )
    return dict(to_builtins(description))


def as_scored(dataset: Dataset, module: ModuleForm | None) -> Dataset:
    """Without a mask that is an argument of a module, as that one weighs no loss or metric."""
    if module is None or MASK not in module.arguments:
        return dataset
    columns = {name: column for name, column in dataset.columns.items() if name != MASK}
    return dataclasses.replace(dataset, columns=columns)


def _form(train: Dataset, name: str) -> ColumnForm:
    column, extremes = train.columns[name], train.extremes.get(name)
    if isinstance(column, list):
        return ColumnForm("list", (), None)
    dtype: Any = "int64" if column.dtype.kind == "i" else column.dtype.name
    extremes = extremes and tuple(sorted(set(extremes)))
    return ColumnForm(dtype, column.shape[1:], extremes, train.time_axes.get(name))
