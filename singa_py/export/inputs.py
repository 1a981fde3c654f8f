"""The inputs of an ONNX graph: the columns that the model reads, as they are before scaling."""

import math

import numpy as np
from onnx import TensorProto

from singa_py.column_names import INPUT
from singa_py.data.feed import Feed
from singa_py.export.builder import Builder, Initializer, NotExportable, Value
from singa_py.graph import Ids
from singa_py.job.building.description import Description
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

    def floats(self, column: str | SelectTensor) -> np.ndarray:
        self._buffers.append((buffer := super().floats(column), column))
        return buffer

    def ids(self, column: str) -> Ids:
        ids = super().ids(column)
        self._buffers.append((ids.array, column))
        return ids

    def value_of(self, buffer: np.ndarray) -> Value:
        """The buffer as an ONNX value. Only columns that reach an output become ONNX inputs."""
        column = next(column for known, column in self._buffers if known is buffer)
        if isinstance(column, SelectTensor):
            raise NotExportable("a SelectTensor has no ONNX form. Write it with the graph's ops.")
        b, form = self._b, self._forms[column]
        scaling = self._dataset.scaling if column == INPUT else None
        dtype = np.int64 if form.dtype == "int64" else np.float32
        if column not in self._inputs:
            self._inputs[column] = b.input(column, dtype, form.shape)
        name = self._inputs[column].name
        if buffer.dtype != dtype:
            kind = TensorProto.FLOAT if buffer.dtype == np.float32 else TensorProto.INT64
            name = b.add("Cast", name, to=kind)
        if scaling is not None:
            along = (-1,) if scaling.by_last_axis else (-1, *[1] * (len(form.shape) - 1))
            if len(scaling.shift) == math.prod(form.shape):
                along = form.shape
            name = b.add("Sub", name, Initializer(scaling.shift.reshape(along), "shift"))
            name = b.add("Div", name, Initializer(scaling.scale.reshape(along), "scale"))
            if side := scaling.crop_to:
                name = b.add("Slice", name, [0, 0], [side, side], [-2, -1])
                return Value(name, (*form.shape[:-2], side, side))
        return Value(name, form.shape)
