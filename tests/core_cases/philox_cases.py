"""Computes a case's Philox block with the kernel that every stream draws from."""

import numpy as np

from singa_py.kernels.random import philox
from tests.reference import run


def check(case):
    inputs = case["inputs"]
    low, high, example, step = (int(word, 16) for word in inputs["counter"])
    key = tuple(int(word, 16) for word in inputs["key"])
    place = np.array([[step, example, high << 32 | low, 0]], np.uint64).view(np.int64)
    words = np.empty((1, 4), np.int64)
    run(philox.words, words, key, place)
    assert words[0].tolist() == [int(word, 16) for word in case["expected"]]
