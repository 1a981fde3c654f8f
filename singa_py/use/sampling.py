"""Draws the next character from a text model's scores, in the same way on any machine."""

import numpy as np

from singa_py.kernels.pointwise import doubles


def draw(scores: np.ndarray, temperature: float, top_k: int | None, uniform: float) -> int:
    """Pick an id from softmax(scores / temperature) of the top k, by `uniform` in [0, 1)."""
    best_first = np.argsort(-scores, kind="stable")[:top_k]
    if temperature == 0:
        return int(best_first[0])
    ordered = scores[best_first].astype(np.float64)
    with np.errstate(over="ignore"):
        weights = doubles.exp((ordered - ordered[0]) / temperature)
    totals = np.cumsum(weights)  # unlike a sum, it has only one possible order
    return int(best_first[totals.searchsorted(uniform * totals[-1])])
