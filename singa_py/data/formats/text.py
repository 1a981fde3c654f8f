"""Text as examples: a window of characters, whose targets are the next ones."""

import io
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from singa_py.column_names import INPUT, TARGET
from singa_py.data.examples import Examples
from singa_py.data.files import DataFile
from singa_py.graph.ops.nn.losses import IGNORED

_LONGEST_VOCABULARY = 512  # more than there are bytes, so a longer file shows a repeat


def read_characters(file: DataFile) -> np.ndarray:
    """The code points of a UTF-8 file, in which every line ending counts as one line feed."""
    with file.open() as stream:
        try:
            text = io.TextIOWrapper(stream, encoding="utf-8-sig").read()
        except UnicodeDecodeError:
            raise file.error("this is not UTF-8 text. Save it as UTF-8.") from None
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def read_vocabulary(file: DataFile) -> str:
    """A file's bytes, each as the character with its number."""
    with file.open() as stream:
        listed = stream.read(_LONGEST_VOCABULARY).decode("latin-1")
    vocabulary = "".join(dict.fromkeys(listed))
    # An editor may have added a line's end that is listed already.
    if not listed or not listed.startswith(vocabulary) or listed[len(vocabulary) :].strip("\r\n"):
        raise file.error(
            "a vocabulary is each byte of the text once, with nothing between them. Write it so, "
            "or remove data.vocabulary to take the text's own characters."
        )
    return vocabulary


def read_ids(files: Sequence[DataFile], vocabulary: str, is_bytes: bool) -> np.ndarray:
    """The characters or bytes of the files, end to end, as places in a vocabulary."""
    known, parts = np.array([ord(character) for character in vocabulary]), []
    order = known.argsort()
    for file in files:
        codes = _read_bytes(file) if is_bytes else read_characters(file)
        if (unseen := ~np.isin(codes, known)).any():
            first = int(unseen.argmax())
            line = np.count_nonzero(codes[:first] == ord("\n")) + 1
            problem = (
                f"data.vocabulary lacks the byte {bytes([codes[first]])!r}"
                if is_bytes
                else f"training never saw the character {chr(codes[first])!r}"
            )
            raise file.error(f"line {line}: {problem}. Remove or replace it.")
        parts.append(order[known.searchsorted(codes, sorter=order)])
    return np.concatenate(parts)


def _read_bytes(file: DataFile) -> np.ndarray:
    with file.open() as stream:
        return np.frombuffer(stream.read(), np.uint8)


def windows(ids: np.ndarray, context: int, file: DataFile, overlap: bool) -> Examples:
    """With `overlap`, a window from every character. Without, each target once.

    The last window is then padded, with targets that the loss ignores.
    """
    least = context + 1 if overlap else 2
    if len(ids) < least:
        raise file.error(
            f"{len(ids):,} character(s) are too few for a window, which needs {least:,}. "
            "Give more text, or change data.context or data.holdout."
        )
    x, y, stride = ids[:-1], ids[1:], 1 if overlap else context
    if spare := -len(x) % stride:
        x, y = np.pad(x, (0, spare)), np.pad(y, (0, spare), constant_values=IGNORED)
    sources = {INPUT: x, TARGET: y}
    views = {name: sliding_window_view(flat, context)[::stride] for name, flat in sources.items()}
    places = np.arange(0, len(views[INPUT]) * stride, stride)
    return Examples(dict(views), dict.fromkeys(sources, file), places, "character", sources)
