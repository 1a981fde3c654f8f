"""Text as examples: a window of characters, whose targets are the next ones."""

import io
from collections.abc import Sequence
from typing import TextIO

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from singa_py.column_names import INPUT, TARGET
from singa_py.data.decoding import open_text, read_block
from singa_py.data.encoding import Encoding
from singa_py.data.examples import Examples
from singa_py.data.files import DataFile
from singa_py.data.loading import Request, Source, source_of
from singa_py.graph.ops.nn.losses import IGNORED
from singa_py.machine import granted_memory

_LONGEST_VOCABULARY = 512  # more than there are bytes, so a longer file shows a repeat
_LONGEST_LINE = 1 << 27  # a corpus such as text8 is one line of 100 million characters
_BLOCK = 1 << 20
_BYTES_PER_CHARACTER = 16  # an int64 id, and the int64 place of its window
_Texts = dict[str, np.ndarray]


class TextEncoding(Encoding, tag="text", frozen=True, kw_only=True):
    vocabulary: str
    """The characters, in the order of their ids."""
    context: int
    is_bytes: bool = False
    """Whether a character of the vocabulary stands for the byte with its number."""

    def read(self, files: Sequence[DataFile], need_targets: bool) -> Examples:
        ids = read_ids(files, self.vocabulary, self.is_bytes)
        return windows(ids, self.context, files[0], overlap=False)


def load(request: Request, context: int, vocabulary: str | None) -> Source:
    """`vocabulary` names a file that lists the text's bytes. The holdout is the text's end."""
    first = {split: own[0] for split, own in request.files.items()}
    if vocabulary:
        characters, texts = _ids_of_bytes(request, vocabulary, context)
    else:
        characters, texts = _ids_of_characters(request)
    if request.holdout is not None and not request.absent.paths:
        kept = len(texts["train"]) - request.held_out_count(len(texts["train"]))
        texts["train"], texts["test"] = np.split(texts["train"], [kept])
        first["test"] = first["train"]
    splits = {
        split: windows(ids, context, first[split], overlap=split == "train")
        for split, ids in texts.items()
    }
    encoding = TextEncoding(vocabulary=characters, context=context, is_bytes=bool(vocabulary))
    return source_of(splits, encoding, {"vocabulary": characters})


def _ids_of_characters(request: Request) -> tuple[str, _Texts]:
    """The vocabulary is the characters of all splits, sorted by code point."""
    texts = {
        split: np.concatenate([read_characters(file) for file in own])
        for split, own in request.files.items()
    }
    known = np.unique(np.concatenate([np.unique(codes) for codes in texts.values()]))
    ids: _Texts = {split: known.searchsorted(codes) for split, codes in texts.items()}
    return "".join(map(chr, known)), ids


def _ids_of_bytes(request: Request, name: str, context: int) -> tuple[str, _Texts]:
    listing = request.file("data.vocabulary", name)
    is_unlisted = request.absent.lacks(listing.path)
    vocabulary = "\n" if is_unlisted else read_vocabulary(listing)
    texts = {}
    for split, own in request.files.items():
        if request.is_absent(split) or is_unlisted:
            request.check_batch("data.context", _BYTES_PER_CHARACTER * (context + 1))
            texts[split] = np.zeros(request.batch * (context + 1), np.int64)
        else:
            texts[split] = read_ids(own, vocabulary, is_bytes=True)
    return vocabulary, texts


def read_characters(file: DataFile) -> np.ndarray:
    """The code points of a UTF-8 file, in which every line ending counts as one line feed."""
    with file.open() as stream:
        try:
            text = _read_whole(file, open_text(stream, encoding="utf-8-sig"))
        except UnicodeDecodeError:
            raise file.error("this is not UTF-8 text. Save it as UTF-8.") from None
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def read_vocabulary(file: DataFile) -> str:
    """The file's bytes, as Latin-1 characters."""
    with file.open() as stream:
        listed = stream.read(_LONGEST_VOCABULARY).decode("latin-1")
    vocabulary = "".join(dict.fromkeys(listed))
    # An editor may have added a line's end that is listed already.
    if not listed or not listed.startswith(vocabulary) or listed[len(vocabulary) :].strip("\r\n"):
        raise file.error(
            "a vocabulary lists each byte of the text once, with no separators. Correct it, "
            "or remove data.vocabulary to take the text's own characters."
        )
    return vocabulary


def read_ids(files: Sequence[DataFile], vocabulary: str, is_bytes: bool) -> np.ndarray:
    """The characters or bytes of the files, end to end, as indices into the vocabulary."""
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
        # Latin-1 has a character for each byte, and newline="" keeps the line endings.
        text = _read_whole(file, io.TextIOWrapper(stream, "latin-1", newline=""))
    return np.frombuffer(text.encode("latin-1"), np.uint8)


def _read_whole(file: DataFile, text: TextIO) -> str:
    blocks, count, most = [], 0, granted_memory() // _BYTES_PER_CHARACTER
    while block := read_block(text, _BLOCK, _LONGEST_LINE):
        blocks.append(block)
        if (count := count + len(block)) > most:
            raise file.error(
                f"has over {most:,} characters, which is all that fits in this machine's memory. "
                "Use less text."
            )
    return "".join(blocks)


def windows(ids: np.ndarray, context: int, file: DataFile, overlap: bool) -> Examples:
    """With `overlap`, a window starts at every character.

    Otherwise windows lie end to end, and the last is padded with targets that the loss ignores.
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
