"""A picture file as upright bytes. Pillow only decodes; it resizes and blends nothing."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple, cast

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from singa_py.data.files import DataFile
from singa_py.errors import JobError

# Pillow has readers for other formats that start programs, whatever the file's ending.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_TURNED = (5, 6, 7, 8)  # the EXIF orientations that swap height and width
_LUMA = np.array([19595, 38470, 7471], np.uint32)  # ITU-R BT.601, in 65,536ths


class Form(NamedTuple):
    channels: int
    height: int
    width: int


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


def form_of(file: DataFile) -> Form:
    """What `decode` would give, from the header."""
    with _opened(file) as image:
        # A PNG's own getexif would decode it, to look behind its pixels.
        is_turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _TURNED
        # Pillow has already swapped a TIFF's size.
        width, height = image.size[::-1] if is_turned and image.format != "TIFF" else image.size
        return Form(1 if _is_grey(image) else 3, height, width)


def decode(file: DataFile) -> np.ndarray:
    """(height, width, 1 or 3) bytes of the first frame. White shows where it is transparent."""
    with _opened(file) as image:
        ImageOps.exif_transpose(image, in_place=True)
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


def as_grey(picture: np.ndarray) -> np.ndarray:
    return np.asarray((picture @ _LUMA + 0x8000) >> 16, np.uint8)[..., None]
