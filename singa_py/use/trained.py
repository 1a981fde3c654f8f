"""A run's model, rebuilt from its folder alone."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from msgspec.structs import replace

from singa_py.data.examples import Examples
from singa_py.data.feed import Dataset, Feed
from singa_py.data.formats.tables.fields import SPELLING_KEYS
from singa_py.data.formats.tokenized.encoding import TokenEncoding
from singa_py.errors import JobError
from singa_py.hub import Repository
from singa_py.job.building.description import Description
from singa_py.job.building.initial import copied_out
from singa_py.job.building.models import layers_of
from singa_py.job.sources.code import Code, kept_copy, load_code
from singa_py.job.spec.load import job_from_dict
from singa_py.mapped import mapping_of
from singa_py.nn.declarations import Declarations
from singa_py.nn.model import Function, Model
from singa_py.run import plain
from singa_py.run.files import DESCRIPTION, JOB, RESULT
from singa_py.run.history.kept import split_step
from singa_py.run.view import FinishedRun, read_finished
from singa_py.step.weights import Weights
from singa_py.use.conform import dataset_of, refuse_unknown_ids
from singa_py.use.midway import Midway

if TYPE_CHECKING:
    from singa_py.use.pretrained import TrainedNetwork

_SAMPLE_ROWS = 2  # more than one, to tell batches from shared values


def _read(folder: Path, step: int | None) -> FinishedRun | Midway:
    if step is None and os.path.exists(folder / RESULT):
        try:
            return read_finished(folder)
        except JobError:
            if os.path.exists(folder / RESULT):  # or else it has just begun to be lengthened
                raise
    return Midway(folder, step)


class Trained:
    def __init__(self, named: Path, overrides: Sequence[str] = ()) -> None:
        """`named` is a run's folder, or RUN@STEP."""
        folder, step = split_step(named)
        self._read = read = _read(folder, step)
        if isinstance(read, Midway):
            self.step, self.remarks = read.step, read.remarks
        else:
            self.step, self.remarks = read.result.get("best_step", read.result["steps"]), []
        try:
            self.description = msgspec.convert(read.description, Description)
        except msgspec.ValidationError as error:
            raise JobError(
                f"{folder / DESCRIPTION} is from another version of singa-py ({error}). "
                "Upgrade singa-py to use it."
            ) from None
        self.folder = folder
        # A module's state dict may hold scalars, and a declared tensor has at least one axis.
        self.tensors = {name: np.atleast_1d(tensor) for name, tensor in read.tensors.items()}
        # Only job.toml says where the model's code or its files are.
        place = "python" if self.description.code else self.description.pretrained and "pretrained"
        place = "torch" if self.description.module else place
        stored = read.job.get("model", {})
        # A run from before `fast_algorithms` was trained without them, whatever the default is.
        model = {"fast_algorithms": False} | self.description.model
        model |= {k: v for k, v in stored.items() if k == place}
        self.job = job_from_dict(read.job | {"model": model}, folder / JOB, overrides)
        if "model.pretrained" in self.job.origin.overridden:
            # The user gave no job file, so a relative path starts from the working folder.
            typed = job_from_dict(read.job | {"model": model}, Path(JOB), overrides).model
            self.job = replace(self.job, model=replace(self.job.model, pretrained=typed.pretrained))
        if self.job.legacy:  # an older model.json does not have it
            self._respell("legacy", self.job.legacy)
        for key in self.job.origin.overridden:
            if key != "model.pretrained":
                self._override_format(key)
        self.grain = self.job.train.grain or 1
        self.facts = plain.unpack(self.description.facts)
        self.code = self._load_code()
        self.loss = None if self.job.model.task == "generate" else self.job.model.known_loss
        self.function: Function
        self.pretrained: TrainedNetwork | None = None
        if self.code:
            self.function = self.code.function
        elif self.description.module:
            from singa_py.job.building.modules.losses import function_of_run

            self.function = function_of_run(folder, self.description, self.loss)
        elif self.description.pretrained:
            from singa_py.use import pretrained

            self.pretrained = pretrained.TrainedNetwork(folder, self.job, self.description)
            self.job, self.function = self.pretrained.job_with_kept_files, self.pretrained.network
            if isinstance(encoding := self.description.encoding, TokenEncoding):
                self.description = replace(
                    self.description, encoding=encoding.using(self.repository)
                )
        else:
            assert self.job.model.layers is not None and self.loss is not None
            self.function = layers_of(self.job, self.description.encoding, self.description.columns)

    @functools.cached_property
    def saved(self) -> dict[str, np.ndarray]:
        """The content of model.safetensors, or what it would be at a checkpoint."""
        if not isinstance(read := self._read, Midway):
            return read.tensors
        declared = (self.static[0] if self.is_static else read.training).declarations
        self._complete(declared)
        return read.as_saved(self.job, self.tensors, declared)

    def _complete(self, declared: Declarations) -> None:
        """Bring in the tensors that the run's files leave out."""
        if declared.keys() <= self.tensors.keys():
            return
        if self.pretrained and (self.job.model.lora or isinstance(self._read, Midway)):
            self.tensors |= self.pretrained.frozen_tensors(declared)
        if isinstance(self._read, Midway):
            self.tensors |= self._read.tables(declared)

    @property
    def repository(self) -> Repository:
        """The run's copy of its pretrained model's small files."""
        assert self.pretrained is not None
        return self.pretrained.repository

    def _override_format(self, key: str) -> None:
        """Apply an override to the table format: new tables may differ from the training table."""
        table, name = [*key.split("."), ""][:2]
        if table != "data" or not self._respell(name, getattr(self.job.data, name, None)):
            keys = ", ".join(f"data.{name}" for name in (*SPELLING_KEYS, "picture_folder"))
            raise self.job.origin.error(key, f"only these can change, for tables: {keys}.")

    def _respell(self, key: str, value: object) -> bool:
        if encoding := self.description.encoding.respelled(key, value):
            self.description = replace(self.description, encoding=encoding)
        return encoding is not None

    def _load_code(self) -> Code | None:
        job, key = self.job, "model.python"
        if job.model.python is None:
            return None
        file, _, name = job.model.python.rpartition(":")
        if not kept_copy(job, key, file):
            # An older run kept no copy. Its user may have put the file in the folder.
            if (placed := self.folder.absolute() / Path(file).name).exists():
                file = str(placed)
            elif not Path(file).exists():
                raise job.origin.error(key, f"{file} is gone. Put a copy of it in {self.folder}.")
        code = load_code(job, key, f"{file}:{name}", job.model.options, self.description.code)
        if job.fingerprints.get("imports") not in (None, code.fingerprints.get("imports")):
            problem = f"a module that {code.path} imports has changed since training. Restore it."
            raise job.origin.error(key, problem)
        return code

    @property
    def is_static(self) -> bool:
        return self.code is None or self.job.model.static

    @functools.cached_property
    def static(self) -> tuple[Model, Weights]:
        """A static model needs no examples to be built."""
        return self.built_on_blanks(self.function)

    def built_on_blanks(self, function: Function) -> tuple[Model, Weights]:
        forms = self.description.columns
        zeros = {name: form.blank(_SAMPLE_ROWS) for name, form in forms.items()}
        return self._build(function, dataset_of(self.description, zeros), _SAMPLE_ROWS)

    def _build(self, function: Function, dataset: Dataset, rows: int) -> tuple[Model, Weights]:
        sample = Feed(dataset, np.arange(rows), self.grain)
        options = self.job.legacy, self.job.model.fast_algorithms
        model = Model(function, self.is_static, self.job.seed, self.facts, sample, *options)
        model.steps_taken[0] = self.step
        self._complete(model.declarations)
        for name, declared in model.declarations.items():
            if name not in self.tensors or self.tensors[name].shape != declared.shape:
                raise ValueError(f"the run has no tensor {name!r} of shape {declared.shape}")
        weights = Weights(model.declarations, frozen=self.tensors)
        weights.load(lambda name: copied_out(self.tensors[name], slice(None)))
        return model, weights

    def built_for(
        self, dataset: Dataset, function: Function | None = None
    ) -> tuple[Model, Weights]:
        """A dynamic model declares its tensors only when it is called on real examples.

        A `function` takes the place of the run's own, and must declare the same tensors.
        """
        mapping = next(map(mapping_of, self.tensors.values()), None)
        if mapping is not None and mapping.has_changed:
            raise JobError(f"{mapping.path} has changed since it was loaded. Load the run again.")
        if self.is_static:
            return self.built_on_blanks(function) if function else self.static
        return self._build(function or self.function, dataset, min(self.grain, len(dataset)))

    @contextlib.contextmanager
    def explaining(self, examples: Examples | None) -> Iterator[None]:
        """Turns a failure of the model on these examples into a message."""
        try:
            yield
        except (JobError, MemoryError):
            raise
        except Exception as error:
            if examples is not None:
                rows = {len(tensor) for tensor in self.tensors.values()}
                refuse_unknown_ids(self.description, examples, error, rows)
            if self.code is None:
                raise
            raise self.job.origin.error("model.python", self.code.describe(error)) from error
