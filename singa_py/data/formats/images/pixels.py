"""Picture files as one array of bytes: in memory, or mapped from the cache if they are large.

Pillow only decodes; it resizes and blends nothing. It is slow to import, so other modules import
this one only when they have pictures to read.
"""

import io
import math
import shutil
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
import PIL
from PIL import ExifTags, Image, UnidentifiedImageError

from singa_py.data import cache
from singa_py.data.files import DataFile
from singa_py.data.formats.images.preparation import Resizing
from singa_py.errors import JobError
from singa_py.kernels.nn import pictures

# Pillow has readers for other formats that start programs, whatever the file's ending.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TURNED = (5, 6, 7, 8)  # the EXIF orientations that swap height and width
_LUMA = np.array([19595, 38470, 7471], np.uint32)  # ITU-R BT.601, in 65,536ths
_MOST_UNCACHED_BYTES, _MOST_UNCACHED_FILES = 32 * 2**20, 256

Shape = tuple[int, int, int]
"""Channels, height and width."""


def pixels_of(
    files: Sequence[DataFile], shape: Shape, resizing: Resizing | None = None
) -> tuple[np.ndarray, list[str]]:
    """An array of (files, *shape), and notes that count the pictures that had to be changed."""
    size = len(files) * math.prod(shape)
    is_small = size <= _MOST_UNCACHED_BYTES and len(files) <= _MOST_UNCACHED_FILES
    # Large files are slow to decode, even if they shrink to little.
    if is_small and sum(map(_size, files)) <= _MOST_UNCACHED_BYTES:
        notes = _write(memory := io.BytesIO(), files, shape, resizing)
        return np.frombuffer(memory.getbuffer(), np.uint8).reshape(-1, *shape), notes

    def build(folder: Path) -> None:
        if size > (free := shutil.disk_usage(folder).free):
            raise files[0].error(
                f"{len(files):,} pictures of {shape[1]} x {shape[2]} need {size:,} bytes, and "
                f"{folder.parent} has {free:,} free. Set a smaller data.resize, or set "
                "SINGA_PY_DATA_CACHE to another folder."
            )
        with (folder / "pixels").open("wb") as out:
            (folder / "notes").write_text("\n".join(_write(out, files, shape, resizing)))

    with cache.prepared(files, (shape, resizing, PIL.__version__), build, [pictures]) as folder:
        x = np.asarray(np.memmap(folder / "pixels", np.uint8, "r", shape=(len(files), *shape)))
        return x, (folder / "notes").read_text().splitlines()


def _size(file: DataFile) -> int:
    with file.open():  # so that a missing file gets the usual message
        return file.path.stat().st_size


def _write(
    out: BinaryIO, files: Sequence[DataFile], shape: Shape, resizing: Resizing | None
) -> list[str]:
    channels, height, width = shape
    changed = Counter[str]()
    for file in files:
        pixels = decode(file)
        if resizing:
            size = resizing.size_for(*pixels.shape[:2])
            pixels = pictures.resized_middle(pixels, size, (height, width), resizing.filter)
        elif pixels.shape[:2] != (height, width):
            pixels = pictures.resized(pixels, height, width)
            changed[f"resized to {height} x {width}"] += 1
        if pixels.shape[2] > channels:
            pixels = np.asarray((pixels @ _LUMA + 0x8000) >> 16, np.uint8)[..., None]
            changed["turned grey"] += 1
        out.write(np.broadcast_to(pixels.transpose(2, 0, 1), shape).tobytes())
    return [f"{count:,} picture(s) were {how}." for how, count in changed.items()]


@contextmanager
def _opened(file: DataFile) -> Iterator[Image.Image]:
    with file.open() as stream, warnings.catch_warnings(action="ignore"):
        try:
            with Image.open(cast(BinaryIO, stream), formats=_FORMATS) as image:
                yield image
        except JobError:
            raise
        except Image.DecompressionBombError as error:
            raise file.error(f"the picture is too large ({error}) Shrink or remove it.") from None
        except UnidentifiedImageError:
            kinds = ", ".join(_FORMATS)
            raise file.error(f"this is not a picture ({kinds}). Convert or remove it.") from None
        except Exception as error:  # each of Pillow's readers has its own ways to fail
            raise file.error(f"the picture is damaged ({error}). Replace or remove it.") from None


def _is_grey(image: Image.Image) -> bool:
    return image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I")


def shape_of(file: DataFile) -> Shape:
    """The size of the upright picture, read from its header alone."""
    with _opened(file) as image:
        # PngImageFile.getexif would decode the picture, to find metadata after its pixels.
        is_turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _TURNED
        # Pillow has already swapped a TIFF's size.
        width, height = image.size[::-1] if is_turned and image.format != "TIFF" else image.size
        return 1 if _is_grey(image) else 3, height, width


def decode(file: DataFile) -> np.ndarray:
    """(height, width, 1 or 3) bytes of the first frame. White shows where it is transparent."""
    with _opened(file) as image:
        # ImageOps.exif_transpose also rewrites the other tags, and fails on any that is malformed.
        image.load()  # this turns a TIFF upright, and removes its orientation
        if (turn := _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
            image = image.transpose(turn)
        if image.mode == "F" or image.mode.startswith("I"):
            wide = np.asarray(image)
            if image.mode == "F" or not 0 <= wide.min() <= wide.max() <= 0xFFFF:
                raise file.error("its 32-bit pixels have no set range. Save it with 8 or 16 bits.")
            return ((wide.astype(np.uint32) + 128) // 257).astype(np.uint8)[..., None]
        mode = "L" if _is_grey(image) else "RGB"
        if not image.has_transparency_data:
            return np.atleast_3d(np.asarray(image.convert(mode)))
        pixels = np.asarray(image.convert(f"{mode}A"), np.uint16)
    colour, alpha = pixels[..., :-1], pixels[..., -1:]
    return np.asarray((colour * alpha + 255 * (255 - alpha) + 127) // 255, np.uint8)
