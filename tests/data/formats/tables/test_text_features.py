"""The features of free text, against a plain reading of docs/reference/tables.md."""

import unicodedata
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

from singa_py.data.formats.tables import text_features
from singa_py.data.formats.tables.text_features import FeatureCounts, FeatureIds

TEXTS = [
    "It's not GOOD, not bad!",
    "",
    "a",
    " \t line\nbreak\x00here ",
    "Straße \uff21\uff22 cafe\u0301",
    "这部电影很好看。",
    "फ़िल्म अच्छी है",
    "ภาพยนตร์ดีมาก 👍",
]


def mix(state, value):
    product = (state + value) * 0x9E3779B97F4A7C15 % 2**64
    return product ^ product >> 32


def features(text):
    spaced = ""
    for c in unicodedata.normalize("NFKC", text).casefold():
        kind = unicodedata.category(c)
        spaced += f" {c} " if kind[0] in "PS" else " " if kind[0] == "Z" or kind == "Cc" else c
    words, hashes = [word for word in spaced.split(" ") if word], []
    for word in words:
        for length in (1, 2, 4, 5):
            padded = word if length < 4 else f" {word} "
            for at in range(len(padded) - length + 1):
                run, state = [*map(ord, padded[at : at + length])], length
                for code in run:
                    state = mix(state, code)
                hashes += [state] * (length >= 4 or min(run) >= 0x0E00)
    each = [sum(mix(mix(6, at), ord(c)) for at, c in enumerate(word)) % 2**64 for word in words]
    hashes += each + [mix(mix(7, a), b) for a, b in pairwise(each)]
    return {value >> 42 for value in hashes}


@pytest.mark.parametrize("at_a_time", [5, 1 << 18])
def test_ids_are_those_of_the_documented_hashes_in_any_chunks(at_a_time, monkeypatch):
    monkeypatch.setattr(text_features, "_CHARACTERS_AT_A_TIME", at_a_time)
    counts = FeatureCounts()
    counts.add(pa.array(TEXTS))
    counts.add(pa.array([*TEXTS, "unique"]))
    known = counts.result()
    assert known == tuple(sorted(set().union(*map(features, TEXTS))))
    new = [*TEXTS, "unique", "so good"]
    ids, lengths = FeatureIds(known)(pa.array(new))
    expected = [[0, *(1 + n for n, x in enumerate(known) if x in features(text))] for text in new]
    assert [own.tolist() for own in np.split(ids, lengths.cumsum()[:-1])] == expected


def test_only_the_commonest_features_are_kept(monkeypatch):
    monkeypatch.setattr(text_features, "MOST_FEATURES", 2)
    counts = FeatureCounts()
    counts.add(pa.array(["a", "a", "a", "b", "b", "c", "c", "c"]))
    assert set(counts.result()) == features("a") | features("c")
