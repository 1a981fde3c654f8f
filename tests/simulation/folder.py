"""A run folder in memory, whose newest checkpoint may not survive a crash."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from singa_py.run import Checkpoint, digest
from singa_py.run.spool import Spool


@dataclass(frozen=True)
class _Read(Checkpoint):
    chunks: tuple = ()

    def row_chunks(self):
        return iter(self.chunks)


class Folder:
    path, is_saving, keeps_trail, save_seconds = "memory", False, False, None

    earlier_steps = None

    def __init__(self):
        self.checkpoints, self.metrics, self.trail, self.faults = [], [], [], []
        self.order = []
        """What a replay follows."""
        self.result = self.tensors = None

    def resume(self, notify, before=None):
        if before is not None:
            self.checkpoints = [each for each in self.checkpoints if each.step <= before]
        last = self.checkpoints[-1] if self.checkpoints else None
        step = last.step if last else 0
        self.metrics = [line for line in self.metrics if line["step"] <= step]
        self.trail = [record for record in self.trail if record[0] <= step]
        chunks = tuple(each.rows for each in self.checkpoints if each.rows)
        return last and _Read(**vars(last) | {"rows": {}, "chunks": chunks})

    def save(self, checkpoint):
        self.checkpoints.append(checkpoint)

    def log(self, line):
        self.metrics.append(line)

    def record_step(self, step, batch, group, version, rate, marks):
        self.trail.append((step, batch, group, version))

    def recorded_order(self, after_step):
        return [record[1:] for record in self.order if record[0] > after_step]

    def log_fault(self, step, text):
        self.faults.append(text)

    def spool(self):
        return Spool(Path(tempfile.gettempdir()))

    def finish(self, tensors, description, result):
        self.tensors, self.result = tensors, {"digest": digest(tensors), **result}
        return self.result

    def _ignore(self, *_):
        pass

    describe_early = name_tensors = list_processes = write_status = check_saves = check_held = (
        wait
    ) = _ignore
