"""The inputs of an ONNX graph: the columns that the model reads, as they are before scaling."""

import math

import numpy as np
from onnx import TensorProto, helper

from singa_py.column_names import INPUT
from singa_py.data.feed import Feed
from singa_py.data.normalize import SATURATED
from singa_py.data.ragged import ColumnLengths
from singa_py.export.builder import Builder, Initializer, NotExportable, Value
from singa_py.export.time_axis import ANY_TIME, Time
from singa_py.graph import Ids
from singa_py.graph.lengths import Lengths
from singa_py.job.building.description import ColumnForm, Description
from singa_py.tensor import SelectTensor
from singa_py.use.conform import dataset_of

_ROWS = 2  # more than one, to tell batches from shared values


class NamedFeed(Feed):
    """Feeds blank examples, and records the column behind each buffer that the model asks for."""

    def __init__(self, b: Builder, description: Description) -> None:
        blanks = {name: form.blank(_ROWS) for name, form in description.columns.items()}
        super().__init__(dataset_of(description, blanks), np.arange(_ROWS), _ROWS)
        self._b, self._forms = b, description.columns
        self._buffers: list[tuple[np.ndarray, str | SelectTensor]] = []
        self._inputs: dict[str, Value] = {}
        self._times: dict[str, Time] = {}

    def floats(self, column: str | SelectTensor) -> np.ndarray:
        self._buffers.append((buffer := super().floats(column), column))
        return buffer

    def ids(self, column: str) -> Ids:
        ids = super().ids(column)
        self._buffers.append((ids.array, column))
        return ids

    def time_of(self, lengths: Lengths) -> Time:
        if not isinstance(lengths, ColumnLengths):
            raise NotExportable("it has lengths that are not those of a column.")
        return self._time(lengths.column)

    def _time(self, column: str) -> Time:
        if column not in self._times:
            padded, lengths = self._input(column), self._b.input(f"{column}_lengths", np.int64, ())
            self._times[column] = Time(self._b, f"{column}_time", padded, lengths)
        return self._times[column]

    def _input(self, column: str) -> Value:
        """A ragged column is padded."""
        form = self._forms[column]
        if column not in self._inputs:
            shape, time = form.shape, None
            if form.time_axis:
                shape, time = (ANY_TIME, *shape), f"{form.time_axis.like}_time"
            self._inputs[column] = self._b.input(column, _dtype(form), shape, time)
        return self._inputs[column]

    def value_of(self, buffer: np.ndarray) -> Value:
        """The buffer as an ONNX value. Only columns that reach an output become ONNX inputs."""
        column = next(column for known, column in self._buffers if known is buffer)
        if isinstance(column, SelectTensor):
            raise NotExportable("a SelectTensor has no ONNX form. Write it with the graph's ops.")
        b, form = self._b, self._forms[column]
        scaling = self._dataset.scaling if column == INPUT else None
        dtype, given = _dtype(form), self._input(column)
        name, shape = self._time(form.time_axis.like).tokens(given) if form.time_axis else given
        # Float64 inputs are narrowed only after they are scaled.
        scaled_as = buffer.dtype if scaling is None else np.result_type(scaling.shift, dtype)
        if scaled_as != dtype:
            name = b.add("Cast", name, to=helper.np_dtype_to_tensor_dtype(scaled_as))
        if scaling is not None:
            along = (-1,) if scaling.by_last_axis else (-1, *[1] * (len(form.shape) - 1))
            if len(scaling.shift) == math.prod(form.shape):
                along = form.shape
            shift, scale = np.array([scaling.shift, scaling.scale], scaled_as).reshape(2, *along)
            name = b.add("Sub", name, Initializer(shift, "shift"))
            name = b.add("Div", name, Initializer(scale, "scale"))
            if scaled_as != np.float32:
                name = b.add("Cast", name, to=TensorProto.FLOAT)
            if bound := scaling.soft_clip:
                name = b.add("Clip", name, -bound * SATURATED, bound * SATURATED)
                ratio = b.add("Div", name, bound)
                root = b.add("Sqrt", b.add("Add", b.add("Mul", ratio, ratio), 1.0))
                name = b.add("Div", name, root)
            if side := scaling.crop_to:
                name = b.add("Slice", name, [0, 0], [side, side], [-2, -1])
                return Value(name, (*form.shape[:-2], side, side))
        return Value(name, shape)


def _dtype(form: ColumnForm) -> type:
    return {"int64": np.int64, "float64": np.float64}.get(form.dtype, np.float32)
