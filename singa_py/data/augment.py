"""Random changes to the images of a training batch, and the crop that other batches get."""

from dataclasses import dataclass

import numpy as np

from singa_py.kernels.nn.pictures import crop_and_flip
from singa_py.kernels.random import philox
from singa_py.kernels.runtime.program import Program
from singa_py.random import Stream


@dataclass(frozen=True)
class Augmentation:
    padding: int
    flip: bool
    stream: Stream

    def apply(
        self, program: Program, images: np.ndarray, side: int | None, address: np.ndarray
    ) -> np.ndarray:
        """`address` holds the step, and the first image's place in the global batch."""
        out, draws = _cut_from(program, images, side), program.buffer(len(images), 3)
        philox.uniform(program, draws, self.stream.key, address)
        crop_and_flip(program, out, images, draws, self.padding, self.flip)
        return out


def top_left(program: Program, images: np.ndarray, side: int) -> np.ndarray:
    out, draws = _cut_from(program, images, side), np.zeros((len(images), 3), np.float32)
    crop_and_flip(program, out, images, draws, padding=0, flip=False)
    return out


def _cut_from(program: Program, images: np.ndarray, side: int | None) -> np.ndarray:
    return program.buffer(*images.shape[:-2], *(side, side) if side else images.shape[-2:])
