"""Builds a job's module and imports it. This is the one part of a run that needs PyTorch."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from singa_py.column_names import MASK
from singa_py.data.in_memory import seeded_libraries
from singa_py.data.loading import Absent
from singa_py.errors import JobError
from singa_py.job.building.batches import check_crops
from singa_py.job.building.earlier import last_earlier_run, load_after
from singa_py.job.building.modules import inputs
from singa_py.job.building.modules.stored import (
    Provenance,
    StoredModule,
    Tensors,
    as_numbers,
    options_of,
    text_digest,
)
from singa_py.job.sources.code import load_code
from singa_py.job.spec.schema import MAX_DEFAULT_GRAIN, Job, default_grain
from singa_py.pytorch.importer import ImportRefused, columns_for, import_module, state_of
from singa_py.pytorch.initial import DrawsFrom
from singa_py.random import Stream
from singa_py.run import read_tensors
from singa_py.run.files import MODEL
from singa_py.tracebacks import users_traceback

_KEY = "model.torch"


def imported(job: Job, given: object | None, absent: Absent) -> StoredModule:
    """`given` is a module, or what builds one. With None, that is in the file of the job."""
    stream = Stream(job.seed).split("module")
    draws = DrawsFrom(stream)
    with seeded_libraries(stream):
        module, provenance = _from_file(job, draws) if given is None else _from(job, given, draws)
    source, earlier = load_after(job, absent, last_earlier_run(job))
    check_crops(job, source)
    train = inputs.training_set(job, source, earlier)
    grain = min(job.train.grain or default_grain(job.train.batch), MAX_DEFAULT_GRAIN)
    sample, own_loss = inputs.first_examples(source, train, grain), job.model.loss is None
    if job.data.weight and not own_loss:
        del sample[MASK]  # it holds the loss's weights, whatever forward calls its arguments
    try:
        with draws:
            _shape_lazy_layers(module, sample, own_loss)
        with _with_buffers(module, _tensors_to_start_from(job)):
            program = import_module(module, sample, own_loss, train.extremes)
            tensors = state_of(module)
    except ImportRefused as error:
        raise job.origin.error(_KEY, str(error)) from error
    for name, spec in program.tensors.items():
        if spec.is_declared and not spec.names:
            problem = f"training changes the buffer {name!r}, but the state dict leaves it out."
            raise job.origin.error(_KEY, f"{problem} Register it with persistent=True.")
        if spec.is_declared and not np.isfinite(tensors[name]).all():
            raise job.origin.error(_KEY, f"{name!r} holds NaN or infinity. Initialise it.")
    return StoredModule(program, {name: tensors[name] for name in program.tensors}, provenance)


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}{users_traceback(error)}"


def _from_file(job: Job, draws: DrawsFrom) -> tuple[torch.nn.Module, Provenance]:
    assert job.model.torch is not None
    code = load_code(job, _KEY, job.model.torch, {})
    assert isinstance(code.function, functools.partial)
    module, provenance = _from(job, code.function.func, draws, code.describe)
    files = {
        os.path.relpath(code.modules.paths[name], code.path.parent): text_digest(text)
        for name, text in code.modules.texts.items()
    }
    name = Path(job.model.torch).name
    return module, replace(provenance, name=name, files=files, fingerprints=code.fingerprints)


def _from(
    job: Job,
    given: object,
    draws: DrawsFrom,
    describe: Callable[[Exception], str] = _describe,
) -> tuple[torch.nn.Module, Provenance]:
    if isinstance(given, torch.nn.Module):
        if job.model.options:
            problem = "are for a class or a function, and this module is built already."
            raise job.origin.error("model.options", f"{problem} Remove them.")
        return given, Provenance(type(given).__name__, options_of(job), seed=None)
    module: object = given
    if callable(given):
        try:
            with draws:
                module = given(**job.model.options)
        except Exception as error:
            raise job.origin.error(_KEY, describe(error)) from error
    if not isinstance(module, torch.nn.Module):
        problem = f"gives a {type(module).__name__}. Give an nn.Module, or what builds one."
        raise job.origin.error(_KEY, problem)
    return module, Provenance(type(module).__name__, options_of(job), job.seed)


def _shape_lazy_layers(module: torch.nn.Module, sample: Tensors, own_loss: bool) -> None:
    """A lazy layer draws its weights in its first call."""
    if not any(map(torch.nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
        return
    columns = columns_for(module, sample, own_loss)
    modes = {layer: layer.training for layer in module.modules()}
    # If the call fails, the import says why.
    with contextlib.suppress(Exception), torch.no_grad():
        module.eval()(**{name: torch.tensor(sample[column]) for name, column in columns.items()})
    for layer, was_training in modes.items():
        layer.training = was_training


def _tensors_to_start_from(job: Job) -> Tensors:
    tensors: Tensors = {}
    for path in map(Path, job.model.initial_paths):
        with contextlib.suppress(JobError):  # it is explained once the model is built
            tensors |= read_tensors(path / MODEL if path.is_dir() else path)
    return tensors


@contextlib.contextmanager
def _with_buffers(module: torch.nn.Module, tensors: Tensors) -> Iterator[None]:
    """The import folds unchanging buffers into the program, so they must be those of the job."""
    with contextlib.ExitStack() as restore:
        for name, buffer in module.named_buffers(remove_duplicate=False):
            if name in tensors and not torch.nn.parameter.is_lazy(buffer):
                given = torch.from_numpy(as_numbers(tensors[name])).to(buffer.dtype)
                if given.shape == buffer.shape:
                    restore.callback(setattr, buffer, "data", buffer.data)
                    buffer.data = given
        yield
