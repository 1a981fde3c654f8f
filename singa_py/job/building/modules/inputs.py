"""A job's columns as a module's `forward` gets them, and what the user must know about that."""

import reprlib
from collections.abc import Iterator

import numpy as np

from singa_py.column_names import INPUT
from singa_py.data.encoding import Encoding, Quantity, Targets
from singa_py.data.examples import converted
from singa_py.data.feed import Dataset, Feed
from singa_py.data.formats.arrays import ArrayEncoding, stored_form
from singa_py.data.formats.named_arrays import NamedArraysEncoding
from singa_py.data.formats.tables.load import TableEncoding
from singa_py.data.loading import Source
from singa_py.data.ragged import RaggedRows
from singa_py.job.building.earlier import Earlier
from singa_py.job.building.models import datasets_of, scaling_of
from singa_py.job.spec.schema import Job

_SHOWN_VALUES = 4


def training_set(job: Job, source: Source, earlier: Earlier | None) -> Dataset:
    """Also changes x in `source`: an IDX file's pictures gain channels, and one id is a scalar."""
    splits = source.splits
    for name, column in splits["train"].columns.items():
        if isinstance(column, list | RaggedRows):
            raise job.origin.error(
                "data.train",
                f"the column {name!r} holds sequences or texts, and a module takes tensors of one "
                "shape. Pad them, and give them with their mask as arrays in an .npz file.",
            )
    if _has_arrays(source) and INPUT in splits["train"].columns:
        _, shape, is_idx = stored_form(splits["train"].files[INPUT])
        for split, examples in splits.items() if is_idx and len(shape) >= 3 else ():
            x = converted(examples.x, np.float32) if examples.x.dtype == np.int64 else examples.x
            splits[split] = examples.with_column(INPUT, x[:, None] if x.ndim == 3 else x)
        for split, examples in splits.items() if len(shape) == 1 else ():
            if examples.x.dtype == np.int64:  # the reader has made a row of each id
                splits[split] = examples.with_column(INPUT, examples.x.reshape(-1))
    return datasets_of(source, scaling_of(job, source, earlier, is_sequence=False))["train"]


def _has_arrays(source: Source) -> bool:
    return isinstance(source.encoding, ArrayEncoding | NamedArraysEncoding)


def first_examples(source: Source, train: Dataset, count: int) -> dict[str, np.ndarray]:
    """Each column as float32, int64 or bool, with x scaled."""
    rows = np.arange(min(count, len(train)))
    feed, sample = Feed(train, rows, len(rows)), {}
    for name, column in train.columns.items():
        assert not isinstance(column, list)
        dtype, shape = column.dtype, column.shape
        if _has_arrays(source):  # the reader has made integers of booleans, and a row of a scalar
            stored, shape, _ = stored_form(source.splits["train"].files[name])
            dtype = stored if stored == np.bool_ else dtype
        are_pixels = dtype == np.uint8 and (name == INPUT or len(shape) > 2)
        if dtype.kind == "f" or are_pixels:
            values = np.array(feed.floats(name))
        else:
            values = feed.ids(name).array.astype(np.bool_ if dtype == np.bool_ else np.int64)
        sample[name] = values.reshape(-1) if len(shape) == 1 else values
    return sample


def what_to_apply(job: Job, encoding: Encoding, train: Dataset) -> Iterator[str]:
    """What lies between the user's data and the module, and so is not in the trained weights."""
    x, scaling = train.columns.get(INPUT), train.scaling
    if isinstance(encoding, TableEncoding) and encoding.width:
        widths = [f"{field.name} ({field.width})" for field in encoding.inputs if field.width]
        yield (
            f"The module's x has {encoding.width:,} values, in this order: {', '.join(widths)}. "
            'model.json has the categories, in order, under "encoding".'
        )
    if isinstance(encoding, TableEncoding) and encoding.embedded:
        keys = ", ".join(field.key for field in encoding.embedded)
        yield f"The ids in {keys} number the categories in model.json, and are not the cells."
    if scaling is not None and job.data.normalize != "none":
        shift, scale = (_some(values) for values in (scaling.shift, scaling.scale))
        bound = scaling.soft_clip
        clip = f", and then z / sqrt(1 + (z / {bound:g})^2) of that z" if bound else ""
        yield (
            f"The module is trained on (x - shift) / scale{clip}, with shift = {shift} and scale = "
            f'{scale}. Apply that to its inputs in PyTorch: result.json has both under "normalize".'
        )
    elif isinstance(x, np.ndarray) and x.dtype == np.uint8:
        yield 'The module gets x as floats from 0 to 255. For 0 to 1, set data.normalize = "unit".'
    meanings: dict[str, object] = {"the target": encoding.target}
    if isinstance(encoding.target, Targets):
        meanings = {target.name: target.meaning for target in encoding.target.each}
    for name, meaning in meanings.items():
        if isinstance(meaning, Quantity) and job.model.reads_y:
            yield (
                f"The module learns {name} in standard units. In PyTorch, multiply its output by "
                f"{meaning.scale!r} and add {meaning.shift!r}."
            )


def _some(values: np.ndarray) -> str:
    shown = reprlib.Repr()
    shown.maxlist = _SHOWN_VALUES
    return shown.repr([float(f"{value:.6g}") for value in values[: _SHOWN_VALUES + 1]])
