"""The model in a checkpoint, for using a run that has not finished, or an earlier step of one."""

import functools
from pathlib import Path

import numpy as np

from singa_py.errors import JobError
from singa_py.halves import widened
from singa_py.job import Job, Training, load_job, prepare
from singa_py.job.building.initial import Tensors, drawn_rows, has_given_values
from singa_py.nn.declarations import Declarations
from singa_py.run import checkpoints, files
from singa_py.run.checkpoints import Checkpoint
from singa_py.run.history.kept import frozen_tensors, read_kept, state_of
from singa_py.run.rows import RowRange
from singa_py.run.view import read_description, read_job
from singa_py.step.modes import AVERAGE, MODEL


class Midway:
    """All that it needs of the checkpoint is mapped or read at once, so pruning does no harm."""

    def __init__(self, folder: Path, step: int | None) -> None:
        self._folder, self.job = folder, read_job(folder)
        (checkpoint, self._rows), remarks = read_kept(folder, step, _read)
        self.step, self.description = checkpoint.step, read_description(folder)
        frozen = {} if self.description.get("pretrained") else frozen_tensors(folder, checkpoint)
        self.tensors = state_of(checkpoint, MODEL) | state_of(checkpoint, AVERAGE)
        """Without sparse tables, and without the frozen tensors of a pretrained model."""
        self.tensors |= {name: widened(tensor) for name, tensor in frozen.items()}
        of = f"step {self.step:,} of {self.job['train']['steps']:,}"
        which = f"the checkpoint of {folder} at {of}"
        if step is None:
            which = f"the newest checkpoint of {folder}, which has not finished: {of}"
        self.remarks = [*remarks, f"using {which}"]

    def tables(self, declared: Declarations) -> Tensors:
        """The sparse tables, whole. A checkpoint has only the rows that training has changed."""
        tables = {}
        for name, table in declared.of_kind("sparse").items():
            if name in self.tensors:
                continue
            state = AVERAGE if "ema" in self.job["train"] else MODEL
            parts = [rows for rows in self._rows if rows.key == f"{state}/{name}"]
            is_whole = sum(len(rows.ids) for rows in parts) == table.shape[0]
            if has_given_values(self.job["fingerprints"]) and not is_whole:
                start = self.training.initial_value(name)
            else:
                start = drawn_rows(self.job.get("seed", 0), name, table, range(table.shape[0]))
            tables[name] = whole = np.array(start, np.float32).reshape(table.shape)
            for rows in parts:
                whole[rows.ids] = rows.values.reshape(-1, *table.shape[1:])
        return tables

    def as_saved(self, job: Job, tensors: Tensors, declared: Declarations) -> Tensors:
        """What model.safetensors would hold if the run had ended here."""
        names = self.tensors.keys() | declared.of_kind("sparse") if job.model.lora else declared
        saved = {name: widened(tensors[name]) for name in names}
        saved |= {alias: saved[name] for alias, name in declared.ties.items() if name in saved}
        if not job.model.torch:
            return saved
        from singa_py.job.building.modules.stored import StoredModule

        return StoredModule.read(job).state_dict(saved, self.step)

    @functools.cached_property
    def training(self) -> Training:
        """The run's job with its data, for what the folder does not hold until the run ends."""
        need = f"Step {self.step:,} of {self._folder} can be used only with its job's own files."
        try:
            training = prepare(load_job(self._folder / files.JOB))
        except JobError as error:
            raise JobError(f"{need}\n{error}") from None
        found = training.record["fingerprints"]
        if changed := [key for key, x in self.job["fingerprints"].items() if found.get(key) != x]:
            raise JobError(f"{need} Its {changed[0]} has changed. Restore it.")
        return training


def _read(path: Path) -> tuple[Checkpoint, list[RowRange]]:
    checkpoint, _ = checkpoints.read(path)
    states = f"{MODEL}/", f"{AVERAGE}/"
    return checkpoint, [x for x in checkpoint.chain.merged() if x.key.startswith(states)]
