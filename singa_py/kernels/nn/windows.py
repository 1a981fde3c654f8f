"""The geometry of a window that slides over channels-last images (N, H, W, C)."""

from typing import NamedTuple

Pair = tuple[int, int]


class Window(NamedTuple):
    size: Pair
    stride: Pair
    padding: Pair

    def positions(self, height: int, width: int) -> Pair:
        """How many windows fit down and across an image; below 1 if none does."""
        down, across = (
            (extent + 2 * padding - size) // stride + 1
            for extent, size, stride, padding in zip((height, width), *self, strict=True)
        )
        return down, across
