"""Run folders written directly, with no training."""

import numpy as np

from singa_py.run import Checkpoint, RunFolder
from singa_py.run.writer import Keep


def folder_at(path, keep=3, **job):
    return RunFolder(path, job or {"seed": 1}, dict, Keep(keep))


def with_rows(step, rows):
    return Checkpoint(step, 1, {"model/bias": np.float32([step])}, {}, rows)


def record(folder, steps, marks=lambda step: (step, -step), rate=0.5):
    for step in steps:
        folder.record_step(step, step + 6, step % 3, step - 1, rate, np.int64(marks(step)))


def flip_bit(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)
