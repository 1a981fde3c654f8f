"""Pictures that a table lists. The table gives their targets, weights and splits."""

import dataclasses
import functools
import itertools
import os
import reprlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from msgspec.structs import replace

from singa_py.column_names import INPUT
from singa_py.data.encoding import Encoding
from singa_py.data.examples import Examples
from singa_py.data.files import DataFile, system_path
from singa_py.data.formats.images import images
from singa_py.data.formats.images.preparation import Resizing
from singa_py.data.formats.tables import load as tables
from singa_py.data.formats.tables.load import TableEncoding
from singa_py.data.loading import Request, Source, source_of

_SAMPLED = 200  # rows that `init` reads


class PictureTableEncoding(Encoding, tag="picture_table", frozen=True, kw_only=True):
    table: TableEncoding
    """Its `texts` is the column that names the pictures."""
    shape: tuple[int, int, int]
    """Channels (1 or 3), height and width."""
    picture_folder: str | None
    resizing: Resizing | None = None

    def read(self, files: Sequence[DataFile], need_targets: bool) -> Examples:
        """Pictures that are only to be predicted need no table."""
        if not need_targets and (files[0].path.is_dir() or files[0].ending in images.ENDINGS):
            listing = images.list_pictures(files)
            found = [picture.file for picture in listing.pictures]
            rows = Examples({}, {}, range(len(found)), "row", notes=listing.notes)
            return self.with_pixels(rows, found)
        rows = self.table.read(files, need_targets)
        return self.with_pixels(rows, _pictures(self.table, rows, self.picture_folder, Path()))

    def with_pixels(self, rows: Examples, pictures: list[DataFile]) -> Examples:
        from singa_py.data.formats.images.pixels import pixels_of

        x, notes = pixels_of(pictures, self.shape, self.resizing)
        return dataclasses.replace(
            rows,
            columns={INPUT: x, **rows.columns},
            files={INPUT: rows.starts[0][1] if rows.starts else pictures[0], **rows.files},
            notes=rows.notes + notes,
            names=[str(picture.path) for picture in pictures],
        )

    def describe(self) -> list[str]:
        named = f"Their files are named in {self.table.texts[0]!r}."
        return [f"{images.describe_shape(self.shape)} {named}", *self.table.describe()]

    def respelled(self, key: str, value: object) -> Self | None:
        if key == "picture_folder":
            return replace(self, picture_folder=value)
        table = self.table.respelled(key, value)
        return None if table is None else replace(self, table=table)

    def target_name(self, position: int = 0) -> str:
        return self.table.target_name(position)


def load(
    request: Request,
    pictures: str,
    picture_folder: str | None,
    resize: int | tuple[int, ...] | None,
    **keys: Any,
) -> Source:
    earlier = request.earlier.table if isinstance(request.earlier, PictureTableEncoding) else None
    rows = tables.load(dataclasses.replace(request, earlier=earlier), texts=(pictures,), **keys)
    table = rows.encoding
    assert isinstance(table, TableEncoding)
    files = {
        split: _pictures(table, own, picture_folder, request.path("."))
        for split, own in rows.splits.items()
    }
    shape, resizing, scaling = images.form_for(request, files["train"], resize)
    encoding = PictureTableEncoding(
        table=table,
        target=table.target,
        shape=shape,
        resizing=resizing,
        picture_folder=picture_folder,
    )
    splits = {split: encoding.with_pixels(own, files[split]) for split, own in rows.splits.items()}
    source = source_of(splits, encoding)
    source.fingerprints["table"] = rows.fingerprints["train"]  # it covers the labels' spelling
    return source._replace(remarks=rows.remarks, scaling=scaling)


def _pictures(
    table: TableEncoding, rows: Examples, folder: str | None, root: Path
) -> list[DataFile]:
    """Each example's file."""
    found, (column,) = [], table.texts
    ends = [start for start, _ in rows.starts[1:]] + [len(rows)]
    for (start, file), end in zip(rows.starts, ends, strict=True):
        finder, places = _Finder(_folders(file, folder, root)), np.asarray(rows.places[start:end])
        for at, cell in enumerate(_cells(table, file, column, places), start):
            try:
                found.append(DataFile(finder.find(cell), file.named_by))
            except LookupError as error:
                raise file.error(f"{rows.place(at)}, column {column!r}: {error}") from None
    return found


def _cells(table: TableEncoding, file: DataFile, name: str, places: np.ndarray) -> Iterator[str]:
    """The column's text in the rows at these places."""
    from singa_py.data.formats.tables.cells import Cells
    from singa_py.data.formats.tables.parse import positions
    from singa_py.data.formats.tables.readers import Hints, open_sheet

    with open_sheet(file, Hints(table.spelling, table.names, is_new=False)) as sheet:
        (at,) = positions(sheet, table, [name], has_targets=False)
        for chunk in sheet.chunks:
            text = Cells(sheet, chunk, {at: name}).text.fill_null("")
            first, last = places.searchsorted([chunk.places[0], chunk.places[-1] + 1])
            yield from text.take(chunk.places.searchsorted(places[first:last])).to_pylist()


def _folders(table: DataFile, stated: str | None, root: Path) -> list[Path]:
    """Where a table's paths may start. Those of train.csv are often in train/."""
    beside = table.path.parent
    if stated:
        return [beside / system_path(stated), root / system_path(stated)]
    return [beside, beside / table.path.name.partition(".")[0], root]


class _Finder:
    """The first picture decides the folder for all of a table's rows."""

    def __init__(self, folders: list[Path]) -> None:
        self._folders = list(dict.fromkeys(folders))
        self._by_stem = functools.cache(_by_stem)

    def find(self, cell: str) -> Path:
        if not cell:
            raise LookupError("no picture is named. Fill it in, or remove the row.")
        for folder, name in itertools.product(self._folders, (cell, cell.replace("\\", "/"))):
            path = folder / name
            paths = [path] if os.path.isfile(path) else self._by_stem(path.parent).get(path.name)
            if paths and paths[1:]:
                raise LookupError(f"{cell!r} may be {paths[0]} or {paths[1]}. Add its ending.")
            if paths:
                self._folders = [folder]
                return paths[0]
        places = " or ".join(str(folder.absolute()) for folder in self._folders)
        raise LookupError(
            f"there is no picture {reprlib.repr(cell)} in {places}. Correct it, or name the "
            "pictures' folder in data.picture_folder."
        )


def _by_stem(folder: Path) -> dict[str, list[Path]]:
    """A folder's pictures, by their names without the ending."""
    found: dict[str, list[Path]] = {}
    for path in sorted(folder.iterdir()) if os.path.isdir(folder) else ():
        if path.suffix.lower() in images.ENDINGS:
            found.setdefault(path.stem, []).append(path)
    return found


def starter_keys(file: DataFile, first_rows: dict[str, list[str]], stated: dict[str, Any]) -> Any:
    """The keys of [data] for `init` to write, or none if the table lists no pictures that exist."""
    named = [
        name
        for name, cells in first_rows.items()
        if cells and 2 * sum(cell.lower().endswith(images.ENDINGS) for cell in cells) > len(cells)
    ]
    column = stated.get("pictures") or next(iter(named), None)
    if column is None:
        return {}
    keys = {"format": "picture_table", "pictures": column}
    for folder in _likely_folders(file, stated.get("picture_folder")):
        finder, pictures = _Finder(_folders(file, folder, Path())), []
        for cell in first_rows.get(column, [])[:_SAMPLED]:
            try:
                pictures.append(DataFile(finder.find(cell), file.named_by))
            except LookupError:
                break
        if pictures:
            keys |= {"picture_folder": folder} if folder else {}
            return keys | images.starter_size(images.usual_shape(pictures))
    return keys if "pictures" in stated else {}


def _likely_folders(table: DataFile, stated: str | None) -> Iterator[str | None]:
    """Of the folders beside the table and just below those, the ones named like it come first."""
    yield stated
    if stated is None:
        beside, stem = table.path.parent, table.path.name.partition(".")[0]
        for pattern in "*/", "*/*/":
            names = [str(path.relative_to(beside)) for path in beside.glob(pattern)]
            yield from sorted(names, key=lambda x: (stem not in x, "train" not in x, x))
