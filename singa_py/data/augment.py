"""Random changes to the images of a training batch."""

from dataclasses import dataclass

import numpy as np

from singa_py.kernels import philox
from singa_py.kernels.pictures import crop_and_flip
from singa_py.kernels.program import Program, aligned
from singa_py.random import Stream


@dataclass(frozen=True)
class Augmentation:
    padding: int
    flip: bool
    stream: Stream

    def apply(self, program: Program, images: np.ndarray, address: np.ndarray) -> np.ndarray:
        """`address` holds the step, and the first image's place in the global batch."""
        out, draws = aligned(images.shape), aligned((len(images), 3))
        philox.uniform(program, draws, self.stream.key, address)
        crop_and_flip(program, out, images, draws, self.padding, self.flip)
        return out
