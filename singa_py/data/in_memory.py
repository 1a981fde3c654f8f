"""Examples that a program holds: arrays, tensors, or a map-style Dataset such as PyTorch's.

They are told apart by what they can do, so this imports no PyTorch.
"""

import contextlib
import os
import random
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from singa_py.column_names import INPUT, TARGET, TARGET_NAMES
from singa_py.errors import JobError
from singa_py.random import Stream
from singa_py.tracebacks import users_traceback

READ_ONCE = (
    "the Dataset is read once, so any random transforms in it are drawn only once. "
    "data.crop and data.flip are drawn anew in every step."
)
_SPLITS = (
    "Give files, a data frame, arrays or tensors (in a dict or a tuple), or a Dataset that has "
    "__len__ and __getitem__."
)


def names_files(split: object) -> bool:
    names: Any = split if isinstance(split, list | tuple) else [split]
    return all(isinstance(name, str | os.PathLike) for name in names)


def holds_text(column: Any) -> bool:
    cells = column if np.iterable(column) and not _is_numeric(column) else ()
    return any(isinstance(cell, str) for cell in cells)


def _is_numeric(column: Any) -> bool:
    return hasattr(column, "detach") or getattr(getattr(column, "dtype", ""), "kind", "O") in "biuf"


def names_by_position(count: int) -> list[str]:
    """The columns of a tuple: x, then x1, x2 and so on, and last y."""
    inputs = [INPUT, *(f"{INPUT}{at}" for at in range(1, count - 1))]
    return [*inputs, TARGET][:count]


def as_columns(split: Any) -> Any:
    """One array, or a tuple of them, as a dict of columns. Anything else is left as it is."""
    if isinstance(split, np.ndarray) or hasattr(split, "detach"):
        split = (split,)
    if isinstance(split, tuple):
        return split._asdict() if hasattr(split, "_asdict") else _by_position(split)
    return split


def _by_position(values: Any) -> dict[str, Any]:
    return dict(zip(names_by_position(len(values)), values, strict=True))


def as_array(values: Any, where: str) -> np.ndarray:
    """Numbers, an array or a tensor, as an array of real numbers."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        if values.is_floating_point() and values.element_size() < 4:  # NumPy has no bfloat16
            values = values.float()
    with contextlib.suppress(ValueError, TypeError, RuntimeError):
        if (array := np.asarray(values)).dtype.kind in "biuf":
            return array
    raise JobError(f"{where}: this is not an array of numbers of one shape.")


@contextlib.contextmanager
def seeded_libraries(stream: Stream) -> Iterator[None]:
    """Seeds the global generators of Python, NumPy and PyTorch, and restores them afterwards."""
    seed = int(stream.integers(1, 0, 2**31).item())
    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(seed)
        yield


def write_npz(split: Any, path: Path, where: str, seed: int) -> list[str]:
    """Write a dict of arrays or a Dataset, one example at a time. Returns remarks for the user."""
    remarks = [] if isinstance(split, Mapping) else [READ_ONCE]
    if type(split).__name__ == "TensorDataset":  # a subclass may have transforms
        split = _by_position(split.tensors)
    with zipfile.ZipFile(path, "w") as archive:
        if isinstance(split, Mapping):
            for name, column in split.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, as_array(column, f"{where}.{name}"))
        else:
            with seeded_libraries(Stream(seed).split(where)):
                remarks += _write_dataset(split, archive, path.parent, where)
    return remarks


def _write_dataset(dataset: Any, archive: zipfile.ZipFile, scratch: Path, where: str) -> list[str]:
    if not (count := _length(dataset, where)):
        raise JobError(f"{where}: the Dataset is empty. Give it examples.")
    fields = _fields(dataset, 0, where)
    texts = [name for name, value in fields.items() if _is_label_or_path(name, value)]
    first = _arrays(fields, texts, f"{where}: example 0")
    dtypes = {name: _stored_dtype(array.dtype) for name, array in first.items()}
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        paths = {name: Path(folder, str(at)) for at, name in enumerate(first)}
        with contextlib.ExitStack() as opened:
            files = {name: opened.enter_context(path.open("wb")) for name, path in paths.items()}
            for name, file in files.items():
                shape = (count, *first[name].shape)
                header = {"descr": dtypes[name].str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
            for index in range(count):
                place = f"{where}: example {index}"
                arrays = _arrays(_fields(dataset, index, where), texts, place) if index else first
                _check_like(first, dtypes, arrays, place)
                for name, array in arrays.items():
                    files[name].write(array.astype(dtypes[name], copy=False).tobytes())
        for name, path in paths.items():
            archive.write(path, f"{name}.npy")
    return [f"left out, as they are not numbers: {', '.join(texts)}."] if texts else []


def _length(dataset: Any, where: str) -> int:
    kinds = [cls.__name__ for cls in type(dataset).__mro__]
    if "DataLoader" in kinds:
        raise JobError(f"{where}: this is a DataLoader. Give its .dataset, and set train.batch.")
    if "IterableDataset" in kinds or not all(
        hasattr(dataset, x) for x in ("__len__", "__getitem__")
    ):
        raise JobError(f"{where}: a {kinds[0]} cannot be read by position. {_SPLITS}")
    return len(dataset)


def _fields(dataset: Any, index: int, where: str) -> dict[str, Any]:
    """An example's values by column. A dict names its own, and the others go by position."""
    try:
        item = dataset[index]
    except Exception as error:
        problem = f"{type(error).__name__}: {error}{users_traceback(error)}"
        raise JobError(f"{where}: example {index}: {problem}") from error
    named: dict[str, Any] = {}
    others: list[Any] = []

    def add(columns: dict[str, Any]) -> None:
        if both := named.keys() & columns.keys():
            raise JobError(f"{where}: example {index} has {min(both)!r} twice. Make it one dict.")
        named.update(columns)

    def collect(value: Any, is_outermost: bool = False) -> None:
        if isinstance(value, Mapping) or hasattr(value, "_asdict"):
            entries = value if isinstance(value, Mapping) else value._asdict()
            add({str(name): entry for name, entry in entries.items()})
        elif isinstance(value, tuple | list) and _holds_several(value, is_outermost):
            for entry in value:
                collect(entry)
        else:
            others.append(value)

    collect(item, is_outermost=True)
    is_target_alone = len(others) == 1 and bool(named) and not named.keys() & TARGET_NAMES
    add({TARGET: others[0]} if is_target_alone else _by_position(others))
    return named


def _holds_several(values: tuple[Any, ...] | list[Any], is_outermost: bool) -> bool:
    """Whether these are several fields, such as (picture, label), and not one row of numbers."""
    is_row = all(isinstance(value, int | float | np.generic) for value in values)
    if is_outermost:
        return isinstance(values, tuple) or not is_row
    return isinstance(values, tuple) and not is_row


def _is_label_or_path(name: str, value: object) -> bool:
    """A dict often carries a name or a path along. An input or a target must be numbers."""
    is_needed = name in TARGET_NAMES or name.rstrip("0123456789") == INPUT
    return not is_needed and (value is None or isinstance(value, str | bytes | os.PathLike))


def _arrays(fields: dict[str, Any], skipped: list[str], place: str) -> dict[str, np.ndarray]:
    return {
        name: _pixels(value, name in TARGET_NAMES)
        if hasattr(value, "getbands")
        else as_array(value, f"{place}, {name}")
        for name, value in fields.items()
        if name not in skipped
    }


def _pixels(picture: Any, is_target: bool) -> np.ndarray:
    """One of Pillow's pictures as (C, H, W). A target of one band is (H, W), as a mask is."""
    has_one_band = len(picture.getbands()) == 1
    if is_target and has_one_band:
        return np.asarray(picture)
    if has_one_band and picture.mode != "P":
        return np.asarray(picture)[None]
    return np.asarray(picture.convert("RGB")).transpose(2, 0, 1)


def _stored_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Later examples may need a wider integer than the first."""
    return np.dtype(np.int64) if dtype.kind in "iu" and dtype != np.uint8 else dtype


def _check_like(
    first: dict[str, np.ndarray],
    dtypes: dict[str, np.dtype[Any]],
    arrays: dict[str, np.ndarray],
    place: str,
) -> None:
    if arrays.keys() != first.keys():
        raise JobError(
            f"{place} has {list(arrays)}, but example 0 has {list(first)}. Give all the same."
        )
    for name, array in arrays.items():
        if array.shape != first[name].shape:
            raise JobError(
                f"{place}: {name} has shape {array.shape}, but in example 0 it has "
                f"{first[name].shape}. Pad or resize them to one shape, as no collate_fn is used."
            )
        if not np.can_cast(array.dtype, dtypes[name], "same_kind"):
            raise JobError(
                f"{place}: {name} is {array.dtype}, but in example 0 it is {first[name].dtype}. "
                "Give all one type."
            )
