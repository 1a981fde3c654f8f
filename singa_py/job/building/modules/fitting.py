"""Builds a job's stored module for its data, and converts the targets for its loss."""

import dataclasses
import reprlib
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from singa_py.column_names import MASK, TARGET
from singa_py.data.encoding import Classes, Targets
from singa_py.data.feed import Dataset, Feed
from singa_py.data.formats.text import TextEncoding
from singa_py.data.loading import Source
from singa_py.graph import Expression
from singa_py.graph.op import Shape
from singa_py.job.building.axes import WatchedFeed, named_axes
from singa_py.job.building.description import ModuleForm
from singa_py.job.building.earlier import Earlier
from singa_py.job.building.models import Fitted, datasets_of, targets_for
from singa_py.job.building.modules import inputs, losses
from singa_py.job.building.modules.stored import StoredModule, options_of, text_digest
from singa_py.job.building.sequences import mask_for
from singa_py.job.building.targets import check_heads
from singa_py.job.spec.schema import Job
from singa_py.nn.losses import CrossEntropy, Loss, Regression
from singa_py.nn.model import Model
from singa_py.nn.scope import Scope
from singa_py.pytorch.program import InputSpec, ModuleProgram, encode
from singa_py.run.files import PROGRAM
from singa_py.tensor import Table

_IMPORT_AGAIN = "To import it again, name its code in model.torch, and use another --out."


def fit_module(job: Job, source: Source, earlier: Earlier | None) -> Fitted:
    stored, loss = StoredModule.read(job), job.model.known_loss
    program, train = stored.program, inputs.training_set(job, source, earlier)
    _check_stored(job, stored, inputs.first_examples(source, train, 1))
    text = encode(program).decode()
    form = ModuleForm(text_digest(text), tuple(program.inputs), program.output_columns)
    if loss is not None:
        form = replace(form, class_axis=_class_axis(job, loss, program, source, train))
        _convert_targets(job, loss, source, _scored_shape(program, form), form)
    read = {*program.inputs, *([*loss.reads, MASK] if loss else ())}
    if MASK not in read and job.data.weight:
        problem = "cannot weigh a loss that the module computes. Set model.loss, or remove this."
        raise job.origin.error("data.weight", problem)
    unread = [name for name in train.columns if name not in read]
    data = {split: _only(read, x) for split, x in datasets_of(source, train.scaling).items()}
    function = losses.model_function(program, loss, form, source.encoding, data["train"].columns)
    sample = WatchedFeed(data["train"], data["train"].sample(), 1)
    try:
        model = Model(function, True, job.seed, source.facts, sample, (), job.model.fast_algorithms)
    except (ValueError, IndexError) as error:
        raise job.origin.error("model.torch", f"does not fit the data: {error}.") from error
    remarks = [*_remarks(job, stored, unread), *inputs.what_to_apply(job, source.encoding, train)]
    axes = named_axes(model, sample, None) if job.has_earlier else {}
    return Fitted(model, data, None, axes, remarks, {PROGRAM: text}, module=form)


def _only(names: set[str], dataset: Dataset) -> Dataset:
    columns = {name: column for name, column in dataset.columns.items() if name in names}
    return dataclasses.replace(dataset, columns=columns)


def _check_stored(job: Job, stored: StoredModule, sample: dict[str, np.ndarray]) -> None:
    """The job may have changed since the import, as by --set on a run's own job.toml."""
    program, provenance = stored.program, stored.provenance
    if provenance.options != options_of(job):
        problem = f"the stored module was built with {provenance.options}."
        raise job.origin.error("model.options", f"{problem} {_IMPORT_AGAIN}")
    if program.own_loss != (job.model.loss is None):
        problem = f"the stored module was imported {'without' if program.own_loss else 'with'} one."
        raise job.origin.error("model.loss", f"{problem} {_IMPORT_AGAIN}")
    for name, spec in program.inputs.items():
        given = sample.get(name)
        if given is None or (given.dtype.name, given.shape[1:]) != (spec.dtype, spec.shape):
            found = "no such column" if given is None else f"{given.dtype} {given.shape[1:]}"
            problem = f"the stored module takes {name} as {_form(spec)}, and the data has {found}."
            raise job.origin.error("model.torch", f"{problem} {_IMPORT_AGAIN}")


def _form(spec: InputSpec) -> str:
    return f"{spec.dtype} {spec.shape}"


def _class_axis(
    job: Job, loss: Loss, program: ModuleProgram, source: Source, train: Dataset
) -> int | None:
    """The axis of an example's output that must move to the end, where our losses have classes."""
    if loss.reads_y and TARGET not in train.columns:
        raise job.origin.error(
            "model.loss",
            f"needs targets, and the data has only {list(train.columns)}. Name that column y or "
            "label, or remove this if the module returns its own loss.",
        )
    shape = program.output_shape or (1,)
    if not isinstance(loss, CrossEntropy) or loss.soft_labels or len(shape) == 1:
        return None
    target = source.splits["train"].y.shape[1:]
    axes = losses.axes_lacking(shape, target)
    shapes = f"the module gives each example scores of shape {shape}, and its target has {target}"
    if not axes:
        problem = f"{shapes}. The target must lack just one axis, that of the classes."
        raise job.origin.error("model.loss", problem)
    if len(axes) > 1:
        module = losses.module_function(program)

        def output_alone(batch: Table, scope: Scope) -> dict[str, Expression]:
            return dict.fromkeys(["loss", "output"], module.output(batch, scope))

        model = Model(output_alone, True, job.seed, {}, Feed(train, train.sample(), 1))
        if (axis := losses.axis_of_last_layer(model)) is None or axis not in axes:
            raise job.origin.error(
                "model.loss",
                f"{shapes}, so the classes may lie along {len(axes)} axes. Remove this, and have "
                "the module return its own loss.",
            )
        axes = [axis]
    return None if axes[0] == len(shape) - 1 else axes[0]


def _scored_shape(program: ModuleProgram, form: ModuleForm) -> Shape:
    shape = list(program.output_shape or (1,))
    if form.class_axis is not None:
        shape.append(shape.pop(form.class_axis))
    return tuple(shape)


def _convert_targets(job: Job, loss: Loss, source: Source, shape: Shape, form: ModuleForm) -> None:
    encoding = source.encoding
    labels = encoding.target.labels if isinstance(encoding.target, Classes) else []
    if isinstance(encoding, TextEncoding):
        labels = list(encoding.vocabulary)
        if not isinstance(loss, CrossEntropy) or loss.ignore_index is not None:
            problem = 'text takes "cross_entropy", with no ignore_index.'
            raise job.origin.error("model.loss", problem)
    if isinstance(encoding.target, Targets):
        check_heads(job, encoding, shape)
    elif labels and loss.reads_y:
        _check_classes(job, loss, labels, shape)
    weights = loss.class_weights if isinstance(loss, CrossEntropy) else None
    if weights and len(weights) != shape[-1]:
        problem = f"has {len(weights)} weights, for {shape[-1]} classes. Give one for each."
        raise job.origin.error("model.loss.class_weights", problem)
    # A text's targets are overlapping windows, which are already ids and too many to copy.
    are_ready = isinstance(encoding, TextEncoding) or isinstance(encoding.target, Targets)
    for split, examples in source.splits.items():
        if loss.reads_y and not are_ready:
            examples = examples.with_column(TARGET, targets_for(loss, examples, shape))
        if MASK in examples.columns and MASK not in form.arguments:
            examples = examples.with_column(MASK, mask_for(examples, None, shape))
        source.splits[split] = examples


def _check_classes(job: Job, loss: Loss, labels: list[str], shape: Shape) -> None:
    found = f"the data has {len(labels):,} classes, {reprlib.repr(labels)}"
    if isinstance(loss, Regression) or job.model.has_soft_labels:
        raise job.origin.error("model.loss", f'{found}. Use a plain "cross_entropy".')
    if isinstance(loss, CrossEntropy) and shape[-1] < len(labels):
        problem = f"{found}, and the module has {shape[-1]:,} scores. Give it one for each."
        raise job.origin.error("model.torch", problem)


def _remarks(job: Job, stored: StoredModule, unread: list[str]) -> Iterator[str]:
    program, provenance = stored.program, stored.provenance
    given = ", ".join(f"{name} as {_form(spec)}" for name, spec in program.inputs.items())
    yield f"The module {provenance.name} gets each example's {given}."
    if unread:
        yield f"Not used, as its forward has no such argument: {', '.join(unread)}."
    if provenance.seed not in (None, job.seed):
        yield f"Its stored initial values were drawn with seed = {provenance.seed}."
