"""Text as examples: a window of characters, whose targets are the next ones."""

import io
from collections.abc import Iterator, Sequence
from typing import TextIO

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from singa_py.column_names import INPUT, TARGET
from singa_py.data.decoding import LongLineError, open_text
from singa_py.data.encoding import Encoding
from singa_py.data.examples import Examples
from singa_py.data.files import DataFile
from singa_py.data.loading import Request, Source, source_of
from singa_py.data.shared import concatenated, shared
from singa_py.graph.ops.nn.losses import IGNORED
from singa_py.machine import granted_memory

_LONGEST_VOCABULARY = 512  # more than there are bytes, so a longer file shows a repeat
_LONGEST_LINE = 1 << 27  # a corpus such as text8 is one line of 100 million characters
_BLOCK = 1 << 20
_CODE_POINTS = 0x110000
_STORED_BYTES = 4  # of a character, at most
_BATCH_BYTES = 16  # of a character in a batch: an int64 id, as an input and as a target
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
    """`vocabulary` names a file that lists the text's bytes. The text's end is held out."""
    first = {split: own[0] for split, own in request.files.items()}
    if vocabulary:
        characters, texts = _ids_of_bytes(request, vocabulary, context)
    else:
        characters, texts = _ids_of_characters(request)
    if not request.absent.paths:
        for split, size in request.held_out_sizes(len(texts["train"])).items():
            texts["train"], texts[split] = np.split(texts["train"], [-size])
            first[split] = first["train"]
    splits = {
        split: windows(ids, context, first[split], overlap=split == "train")
        for split, ids in texts.items()
    }
    encoding = TextEncoding(vocabulary=characters, context=context, is_bytes=bool(vocabulary))
    return source_of(splits, encoding, {"vocabulary": characters})


def _ids_of_characters(request: Request) -> tuple[str, _Texts]:
    """The vocabulary is the characters of all splits, sorted by code point."""
    is_known, counts = np.zeros(_CODE_POINTS, np.bool_), dict.fromkeys(request.files, 0)
    for split, own in request.files.items():
        for codes in (codes for file in own for codes in _codes(file, is_bytes=False)):
            is_known[codes] = True
            counts[split] += len(codes)
    vocabulary = "".join(map(chr, np.flatnonzero(is_known)))
    texts = {
        split: _ids(own, counts[split], vocabulary, False) for split, own in request.files.items()
    }
    return vocabulary, texts


def _ids_of_bytes(request: Request, name: str, context: int) -> tuple[str, _Texts]:
    listing = request.file("data.vocabulary", name)
    is_unlisted = request.absent.lacks(listing.path)
    vocabulary = "\n" if is_unlisted else read_vocabulary(listing)
    texts = {}
    for split, own in request.files.items():
        if request.is_absent(split) or is_unlisted:
            request.check_batch("data.context", _BATCH_BYTES * (context + 1))
            texts[split] = np.zeros(request.batch * (context + 1), np.int64)
        else:
            texts[split] = read_ids(own, vocabulary, is_bytes=True)
    return vocabulary, texts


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
    count = sum(len(codes) for file in files for codes in _codes(file, is_bytes))
    return _ids(files, count, vocabulary, is_bytes)


def _ids(files: Sequence[DataFile], count: int, vocabulary: str, is_bytes: bool) -> np.ndarray:
    """In the narrowest signed integers that serve. The files hold `count` characters in all."""
    known = [ord(character) for character in vocabulary]
    # The last entry stands for every later code.
    id_of = np.full(max(known, default=0) + 2, -1, np.min_scalar_type(-max(1, len(known))))
    id_of[known] = np.arange(len(known))

    def pieces() -> Iterator[np.ndarray]:
        for file in files:
            line = 1
            for codes in _codes(file, is_bytes):
                if (ids := id_of.take(codes, mode="clip")).min() < 0:
                    first = int(ids.argmin())
                    line += int(np.count_nonzero(codes[:first] == ord("\n")))
                    problem = (
                        f"data.vocabulary lacks the byte {bytes([codes[first]])!r}"
                        if is_bytes
                        else f"training never saw the character {chr(codes[first])!r}"
                    )
                    raise file.error(f"line {line}: {problem}. Remove or replace it.")
                line += int(np.count_nonzero(codes == ord("\n")))
                yield ids

    return shared((count,), id_of.dtype, pieces)


def _codes(file: DataFile, is_bytes: bool) -> Iterator[np.ndarray]:
    """In blocks: a file's bytes, or its UTF-8 code points with a line feed for any line ending."""
    count, line_length, most = 0, 0, granted_memory() // _STORED_BYTES
    with file.open() as stream:
        text: TextIO
        if is_bytes:
            # Latin-1 has a character for each byte, and newline="" keeps the line endings.
            text = io.TextIOWrapper(stream, "latin-1", newline="")
        else:
            text = open_text(stream, encoding="utf-8-sig")
        try:
            while block := text.read(_BLOCK):
                first_end, last_end = block.find("\n"), block.rfind("\n")
                line_length += len(block) if first_end < 0 else first_end
                if line_length > _LONGEST_LINE:
                    raise LongLineError(_LONGEST_LINE)
                if last_end >= 0:
                    line_length = len(block) - last_end - 1
                if (count := count + len(block)) > most:
                    raise file.error(
                        f"has over {most:,} characters, which is all that fits in this machine's "
                        "memory. Use less text."
                    )
                yield np.frombuffer(block.encode("utf-32-le"), "<u4")
        except UnicodeDecodeError:
            raise file.error("this is not UTF-8 text. Save it as UTF-8.") from None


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
        x, y = _padded(x, spare, 0), _padded(y, spare, IGNORED)
    sources = {INPUT: x, TARGET: y}
    views = {name: sliding_window_view(flat, context)[::stride] for name, flat in sources.items()}
    places = range(0, len(views[INPUT]) * stride, stride)
    return Examples(dict(views), dict.fromkeys(sources, file), places, "character", sources)


def _padded(ids: np.ndarray, count: int, filler: int) -> np.ndarray:
    return concatenated([ids, np.full(count, filler, ids.dtype)])
