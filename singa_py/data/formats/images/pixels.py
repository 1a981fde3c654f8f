"""Many pictures as one array of bytes: in memory, or mapped from the cache if they are large."""

import hashlib
import io
import math
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import PIL

from singa_py.data import cache
from singa_py.data.files import DataFile
from singa_py.data.formats.images import decode
from singa_py.kernels.nn import pictures

_MOST_UNCACHED_BYTES = 32 * 2**20


def pixels_of(files: Sequence[DataFile], form: decode.Form) -> tuple[np.ndarray, list[str]]:
    """(files, *form), and a count of each change that this took."""
    shape = len(files), *form
    size = math.prod(shape)
    # Large files that shrink to little are slow to decode.
    if max(size, sum(map(_size, files))) <= _MOST_UNCACHED_BYTES:
        notes = _write(memory := io.BytesIO(), files, form)
        return np.frombuffer(memory.getbuffer(), np.uint8).reshape(shape), notes

    def build(folder: Path) -> None:
        if size > (free := shutil.disk_usage(folder).free):
            raise files[0].error(
                f"{len(files):,} pictures of {form.height} x {form.width} need {size:,} bytes, and "
                f"{folder.parent} has {free:,} free. Set a smaller data.resize, or set "
                "SINGA_PY_DATA_CACHE to another folder."
            )
        with (folder / "pixels").open("wb") as out:
            (folder / "notes").write_text("\n".join(_write(out, files, form)))

    with cache.entry(_key(files, form), build) as folder:
        x = np.asarray(np.memmap(folder / "pixels", np.uint8, "r", shape=shape))
        return x, (folder / "notes").read_text().splitlines()


def _size(file: DataFile) -> int:
    with file.open():  # which says what is wrong with a file that is not there
        return file.path.stat().st_size


def _key(files: Sequence[DataFile], form: decode.Form) -> str:
    """Of all that decides the bytes, this code included."""
    digest = hashlib.sha256(f"{form} {PIL.__version__}".encode())
    for source in __file__, decode.__file__, pictures.__file__:
        digest.update(Path(source).read_bytes())
    for file in files:
        with file.open() as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()[:32]


def _write(out: BinaryIO, files: Sequence[DataFile], form: decode.Form) -> list[str]:
    changed = Counter[str]()
    for file in files:
        pixels = decode.decode(file)
        if pixels.shape[:2] != (form.height, form.width):
            pixels = pictures.resized(pixels, form.height, form.width)
            changed[f"resized to {form.height} x {form.width}"] += 1
        if pixels.shape[2] > form.channels:
            pixels = decode.as_grey(pixels)
            changed["turned grey"] += 1
        out.write(np.broadcast_to(pixels.transpose(2, 0, 1), form).tobytes())
    return [f"{count:,} picture(s) were {how}." for how, count in changed.items()]
