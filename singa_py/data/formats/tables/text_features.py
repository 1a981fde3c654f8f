"""A column of free text as hashed words, pairs of words, and runs of characters.

Only whole numbers are used, so a text has the same features on any machine. They are part of a
stored model: docs/reference/tables.md states them, and they cannot change.
"""

import unicodedata
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from singa_py.data.formats.tables.cells import strings

HASH_BITS = 22
MOST_FEATURES = 1 << 16
_FEWEST_ROWS = 2  # a feature of a single row can only be learned by heart
_RUNS, _RUNS_WITHOUT_SPACES = (4, 5), (1, 2)
_FIRST_WITHOUT_SPACES = 0x0E00  # from Thai on, a word is seldom set off, and may be one character
_WORD, _PAIR = 6, 7  # these start their hashes, as a run's length starts its own
_FACTOR = np.uint64(0x9E3779B97F4A7C15)
_CHARACTERS_AT_A_TIME = 1 << 18
_SPACE, _END = 32, 10


def _mixed(state: np.ndarray | int, value: np.ndarray) -> np.ndarray:
    product = (np.asarray(state, np.uint64) + value) * _FACTOR
    return np.asarray(product ^ (product >> np.uint64(32)))


def _characters(texts: pa.Array) -> np.ndarray:
    """The code points of all texts. Each has a space around every word, and ends in a newline."""
    folded = strings(unicodedata.normalize("NFKC", text).casefold() for text in texts.to_pylist())
    apart = pc.replace_substring_regex(folded, r"([\pP\pS])", r" \1 ")
    padded = pc.binary_join_element_wise("", apart, "", " ")
    spaced = pc.replace_substring_regex(padded, r"[\pZ\p{Cc}]+", " ")
    whole = "\n".join([*spaced.to_pylist(), ""])
    return np.frombuffer(whole.encode("utf-32-le"), "<u4").astype(np.uint64)


def _hashes(codes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each kind of feature: where in `codes` each begins, and its hash."""
    is_inner = (codes != _SPACE) & (codes != _END)
    for length in (*_RUNS_WITHOUT_SPACES, *_RUNS):
        count = max(0, len(codes) - length + 1)
        if length in _RUNS:  # within a word, with the spaces around it
            tests = [is_inner[at : at + count] for at in range(1, length - 1)]
        else:
            is_unspaced = codes >= _FIRST_WITHOUT_SPACES
            tests = [is_unspaced[at : at + count] for at in range(length)]
        starts = np.flatnonzero(np.all(tests, axis=0))
        state = np.full(len(starts), length, np.uint64)
        for at in range(length):
            state = _mixed(state, codes[starts + at])
        yield starts, state
    if not len(letters := np.flatnonzero(is_inner)):
        return
    firsts = np.flatnonzero(~is_inner[letters - 1])
    places = np.arange(len(letters)) - firsts.repeat(np.diff(firsts, append=len(letters)))
    terms = _mixed(_mixed(_WORD, places.astype(np.uint64)), codes[letters])
    starts, words = letters[firsts], np.add.reduceat(terms, firsts)
    yield starts, words
    follows = is_inner[starts[1:] - 2]  # a text's first word comes two places after a newline
    yield starts[1:][follows], _mixed(_mixed(_PAIR, words[:-1]), words[1:])[follows]


def _features(texts: pa.Array) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """A few texts at a time: their number, and the text and hash of each feature, once a text."""
    ends = np.cumsum(np.asarray(pc.binary_length(texts), np.int64) + 1)
    cuts = np.flatnonzero(np.diff(ends // _CHARACTERS_AT_A_TIME)) + 1
    for start, stop in zip([0, *cuts], [*cuts, len(texts)], strict=True):
        codes = _characters(texts[start:stop])
        owners = np.cumsum(codes == _END)
        keys = [
            owners[starts] << HASH_BITS | (hashes >> np.uint64(64 - HASH_BITS)).astype(np.int64)
            for starts, hashes in _hashes(codes)
        ]
        found = np.sort(np.concatenate(keys))
        found = found[np.diff(found, prepend=-1) > 0]
        yield stop - start, found >> HASH_BITS, found & ((1 << HASH_BITS) - 1)


class FeatureCounts:
    """Counts the training rows that have each feature."""

    def __init__(self) -> None:
        self._rows = np.zeros(1 << HASH_BITS, np.int32)
        self.missing = 0

    def add(self, column: pa.Array) -> None:
        self.missing += pc.equal(column, "").true_count
        for _, _, hashes in _features(column):
            np.add.at(self._rows, hashes, np.int32(1))

    def result(self) -> tuple[int, ...]:
        """The commonest features, in the order of their hashes."""
        recurring = np.flatnonzero(self._rows >= _FEWEST_ROWS)
        commonest = np.argsort(-self._rows[recurring], kind="stable")[:MOST_FEATURES]
        return tuple(np.sort(recurring[commonest]).tolist())


class FeatureIds:
    """A feature's id is its place among the known ones, from 1. Every text begins with id 0."""

    def __init__(self, features: tuple[int, ...]) -> None:
        self._ids = np.zeros(1 << HASH_BITS, np.int32)
        self._ids[list(features)] = np.arange(1, len(features) + 1)

    def __call__(self, column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all the texts end to end, and how many each has."""
        all_ids, all_counts = [], []
        for texts, owners, hashes in _features(column):
            is_known = (ids := self._ids[hashes]) > 0
            counts = np.bincount(owners[is_known], minlength=texts)
            all_ids.append(np.insert(ids[is_known], np.cumsum(counts) - counts, 0))
            all_counts.append(counts + 1)
        return np.concatenate(all_ids), np.concatenate(all_counts)
