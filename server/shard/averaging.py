"""Moves a shard's running average of the weights, for `train.average` and `train.ema`."""

import numpy as np

from singa_py.job.spec.schema import Train
from singa_py.kernels.lang.scalars import power
from singa_py.kernels.pointwise.elementwise import move_towards, multiply, multiply_add
from singa_py.kernels.runtime import devices
from singa_py.step.gradient import Parameters

_CHUNK_FLOATS = 1 << 22


class Averaging:
    """Running statistics are not averaged, as in PyTorch's `AveragedModel`."""

    def __init__(
        self, train: Train, model: Parameters[np.ndarray], average: Parameters[np.ndarray]
    ) -> None:
        self._train = train
        self._pairs = [(model.dense, average.dense)]
        if train.ema:
            self._pairs += zip(model.tables, average.tables, strict=True)
        self._pairs = [(a.reshape(-1), b.reshape(-1)) for a, b in self._pairs if a.size]
        if any(devices.home(weights) for weights, _ in self._pairs):
            devices.make_resident(average.dense, *(average.tables if train.ema else ()))
        self._shares = np.zeros((2, 1), np.float32)
        """Of the old average and of the weights, in the average that the program makes next."""
        self._program = program = devices.program_on(model.dense)
        for weights, mean in self._pairs:
            if train.ema:  # a row that no step has touched stays exactly as it began
                move_towards.into(program, mean, mean, weights, self._shares[1])
            else:
                multiply.into(program, mean, mean, self._shares[0])
                multiply_add.into(program, mean, weights, self._shares[1], mean)

    def move(self, before: int, version: int) -> None:
        """After the update from one version to another, which in mode "local" is a round's."""
        steps = version - before
        if decay := self._train.ema:
            self._shares[1] = 1 - power(decay, steps) if before else 1
        elif share := self._train.average:
            self._shares[0] = max(0.0, 1 - steps / (share * version))
            self._shares[1] = 1 - self._shares[0]  # after rounding, so that they add up to 1
        self._program.run()

    def swap(self) -> None:
        for pair in self._pairs:
            weights, mean = (devices.to_host(x, to_write=True) for x in pair)
            for start in range(0, len(weights), _CHUNK_FLOATS):
                piece = slice(start, start + _CHUNK_FLOATS)
                weights[piece], mean[piece] = mean[piece], weights[piece].copy()
