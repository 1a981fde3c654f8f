"""Builds programs whose shared buffers are NaN outside their lifetimes."""

from collections import defaultdict
from functools import partial

import numpy as np

from singa_py.kernels.runtime.arena import Arena, DryRun
from singa_py.kernels.runtime.program import Program


class Poisoning(Program):
    uses_templates = False

    def __init__(self, dry_run):
        placement = dry_run.placement()
        super().__init__(Arena().program(placement)._take_floats)
        self._coming = zip(dry_run.lifetimes, placement.starts, strict=True)
        self._starting, self._ending, self._calls = defaultdict(list), defaultdict(list), 0

    def buffer(self, *shape):
        buffer, (lifetime, start) = super().buffer(*shape), next(self._coming)
        if start is not None:
            self._starting[lifetime.first].append(buffer)
            self._ending[lifetime.last].append(buffer)
        return buffer

    def call(self, kernel, tasks, *arguments):
        self._poison(self._starting[self._calls])
        super().call(kernel, tasks, *arguments)
        self._poison(self._ending[self._calls])
        self._calls += 1

    def _poison(self, buffers):
        for buffer in buffers:
            self.pause(partial(buffer.fill, np.nan))


def poisoning(build):
    """The program that `build` appends its calls to, and what `build` returns."""
    _results = build(dry_run := DryRun())
    program = Poisoning(dry_run)
    return program, build(program)
