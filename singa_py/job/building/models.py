"""Builds a job's model for its data, and converts the columns to the forms that it takes."""

import functools
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from singa_py.column_names import INPUT, MASK, TARGET
from singa_py.data import normalize
from singa_py.data.encoding import Classes, Encoding, Targets
from singa_py.data.examples import Column, Examples, converted, integer_extremes
from singa_py.data.feed import Dataset, StillAList
from singa_py.data.formats.sequences.load import SequenceEncoding
from singa_py.data.formats.tables.load import TableEncoding
from singa_py.data.formats.text import TextEncoding
from singa_py.data.forms import (
    class_labels,
    probabilities,
    regression_targets,
    row_ids,
    soft_labels,
)
from singa_py.data.loading import Source, as_ragged
from singa_py.data.ragged import RaggedRows, flat, holds_sequences, time_axes
from singa_py.data.sparse import SparseRows
from singa_py.graph.op import Shape
from singa_py.graph.ops.nn.losses import IGNORED
from singa_py.job.building.axes import Axes, WatchedFeed, named_axes
from singa_py.job.building.description import ModuleForm
from singa_py.job.building.earlier import Earlier, kept_scaling
from singa_py.job.building.folds import with_folds
from singa_py.job.building.quantiles import add_quantiles
from singa_py.job.building.sequences import (
    choose_floats,
    column_of,
    each_token,
    has_mixed_lengths,
    like_output,
    mask_for,
)
from singa_py.job.building.targets import check_heads, with_heads
from singa_py.job.sources.code import Code, load_code
from singa_py.job.spec.schema import Job
from singa_py.nn.ensemble import FOLD, Ensemble
from singa_py.nn.layer_list import LayerList, LayerMisfit
from singa_py.nn.layers import Embedding, IdReader
from singa_py.nn.losses import CrossEntropy, Loss, Regression
from singa_py.nn.metrics import RECORDED, SCORED
from singa_py.nn.model import Function, Model, predicted_shape
from singa_py.nn.table_layers import EmbeddingBag
from singa_py.run import digest
from singa_py.run.legacy import remark

_MOST_DENSE_ROWS = 1024
_UNCENTRED = ("none", "unit")
_EMBEDDING_STD = 0.02  # small, so that an id with few or no examples has little effect


class Fitted(NamedTuple):
    model: Model
    data: dict[str, Dataset]
    code: Code | None
    axes: Axes
    """Found only for a job that starts from other weights."""
    remarks: Sequence[str] = ()
    sources: Mapping[str, str] = {}
    """Texts that the run keeps besides the code, by their paths among its sources."""
    pretrained: dict[str, Any] | None = None
    """The `Adaptation` of a pretrained model, as plain data."""
    module: ModuleForm | None = None


def fit_model(job: Job, source: Source, grain: int, earlier: Earlier | None = None) -> Fitted:
    if job.model.python is None:
        try:
            return _fit_layers(job, source, earlier)
        except LayerMisfit as error:
            problem = f"{error}. Change this layer, or those before it."
            raise job.origin.error(f"model.layers[{error.position}]", problem) from error
    code = load_code(job, "model.python", job.model.python, job.model.options)
    for name in source.splits["train"].columns:
        _choose_floats(job, source, earlier, name)
    while True:
        data = datasets_of(source, scaling_of(job, source, earlier, is_sequence=False))
        train = data["train"]
        rows = train.sample() if job.model.static else np.arange(min(grain, len(train)))
        try:
            sample, facts = WatchedFeed(train, rows, grain), source.facts
            options = job.legacy, job.model.fast_algorithms
            model = Model(code.function, job.model.static, job.seed, facts, sample, *options)
            column_of(model.output_lengths)
            break
        except StillAList as wanted:
            # Only now is it known that the model wants numbers. Other lists stay as they are.
            source.splits.update(as_ragged(source.splits, wanted.column))
            _choose_floats(job, source, earlier, wanted.column)
        except Exception as error:
            raise job.origin.error("model.python", code.describe(error)) from error
    if (taken := _taken_metric_names(model, source.encoding)) and "metric_names" not in job.legacy:
        problem = f"a metric cannot be named {taken[0]!r}, which singa-py reports. Rename it."
        raise job.origin.error("model.python", problem)
    return Fitted(model, data, code, named_axes(model, sample, None) if job.has_earlier else {})


def _choose_floats(
    job: Job, source: Source, earlier: Earlier | None, name: str, quantities: Collection[str] = ()
) -> None:
    x = earlier.description.columns.get(INPUT) if earlier else None
    was_wide, centres_x = bool(x and x.dtype == "float64"), job.data.normalize not in _UNCENTRED
    choose_floats(source, name, quantities, was_wide, centres_x)


def _prepare_sequences(
    job: Job, source: Source, earlier: Earlier | None, layers: LayerList
) -> None:
    """Of the lists from Python code, only those that the layers or the loss read become ragged."""
    splits, loss = source.splits, job.model.full_loss
    ids = [x for x, own in layers.readers.items() if any(isinstance(r, IdReader) for r in own)]
    quantities = [name for name in layers.readers if name not in ids]
    read = {*layers.readers, *loss.reads, MASK, *([TARGET] if loss.reads_y else [])}
    for name, column in splits["train"].columns.items():
        # For other layers, equally long lists are likelier to be vectors than sequences.
        is_sequence = holds_sequences(column) and (layers.reads_time or bool(ids))
        if name in read and (is_sequence or has_mixed_lengths(splits, name)):
            splits |= as_ragged(splits, name)
        if name not in ids:
            _choose_floats(job, source, earlier, name, quantities)


def legacy_remarks(job: Job, model: Model, code: Code | None, encoding: Encoding) -> Iterator[str]:
    """Where the job's `legacy` has made a difference to the model."""
    if "first_use_freezes" in job.legacy and (names := model.frozen_first):
        yield remark("first_use_freezes", f"{reprlib.repr(names)} stay frozen in unfrozen uses")
    if code and (names := sorted(code.modules.shared)):
        yield remark("shared_imports", f"the run neither copies nor checks the modules {names}")
    if code and (names := _taken_metric_names(model, encoding)):
        yield remark("metric_names", f"figures that singa-py reports overwrite the metrics {names}")


def _taken_metric_names(model: Model, encoding: Encoding) -> list[str]:
    """The metrics that a figure of the same name would overwrite."""
    knows_targets = encoding.target is not None or isinstance(encoding, TextEncoding)
    is_scored = knows_targets and model.output_shape is not None
    names = model.metric_layout.metric_names
    return [name for name in names if name in RECORDED or (is_scored and SCORED.fullmatch(name))]


def layers_of(job: Job, encoding: Encoding, columns: Collection[str]) -> LayerList:
    """The job's layers, preceded by embeddings for a table's columns of ids."""
    assert job.model.layers is not None
    embeddings = {}
    for field in encoding.embedded if isinstance(encoding, TableEncoding) else ():
        assert field.units is not None
        rows = len(field.id_names) + 1
        settings = field.units, rows, rows > _MOST_DENSE_ROWS, _EMBEDDING_STD
        is_text = field.kind == "text"
        embeddings[field.key] = EmbeddingBag(*settings, "sqrt") if is_text else Embedding(*settings)
    given = job.model.layers, with_heads(job.model.full_loss, encoding), columns, embeddings
    if job.model.members is None:
        return LayerList(*given)
    return Ensemble(*given, job.model.members, job.model.folds if FOLD in columns else None)


def _fit_layers(job: Job, source: Source, earlier: Earlier | None) -> Fitted:
    splits, loss = source.splits, job.model.full_loss
    if loss.reads_y and TARGET not in splits["train"].columns:
        if job.data.python:
            raise job.origin.error(
                "data.python", "a list of layers needs targets. Return a column 'y'."
            )
        problem = 'needs targets, and the data has none. Give labelled data, or "mse" a `target`.'
        raise job.origin.error("model.loss", problem)
    is_labelled = isinstance(source.encoding, TextEncoding) or source.encoding.target is not None
    if job.model.has_soft_labels and is_labelled:
        problem = "this data has one class for each target, not probabilities. Remove it."
        raise job.origin.error("model.loss.soft_labels", problem)
    folds = [FOLD] if job.model.folds else []
    layers = layers_of(job, source.encoding, [*splits["train"].columns, *folds])
    _prepare_sequences(job, source, earlier, layers)

    def convert(name: str, form: Callable[[Examples], Column]) -> None:
        for split, examples in splits.items():
            splits[split] = examples.with_column(name, form(examples))

    def build(function: Function) -> Fitted:
        data = datasets_of(source, scaling)
        if function is layers:  # only the loss reads the folds
            data = with_folds(job, splits["train"], data)
        sample = WatchedFeed(data["train"], data["train"].sample(), 1)
        options = job.legacy, job.model.fast_algorithms
        model = Model(function, True, job.seed, source.facts, sample, *options)
        axes = named_axes(model, sample, layers.joined) if job.has_earlier else {}
        return Fitted(model, data, None, axes)

    if isinstance(source.encoding, TextEncoding):
        scaling = None
        splits["train"].notes.extend(_looking_ahead(job))
        shape = build(layers.output).model.output_dim.shape
        _check_text_model(job, layers, shape, len(source.encoding.vocabulary))
    else:
        for name in layers.readers:
            convert(name, functools.partial(_as_input, layers=layers, name=name))
        scaling = scaling_of(job, source, earlier, layers.reads_time, layers.reads_length)
        add_quantiles(job, source, scaling, earlier)
        output = build(layers.output).model.output_dim
        shape, like, target = (
            predicted_shape(output),
            column_of(output.lengths),
            source.encoding.target,
        )
        if isinstance(target, Targets):
            check_heads(job, source.encoding, shape)
        elif (
            loss.reads_y
            and isinstance(source.encoding, TableEncoding)
            and isinstance(target, Classes)
        ):
            # The reader has checked every label, and a table's columns may be too long to copy.
            each = _check_classes(job, target.labels, shape)
            convert(TARGET, lambda examples: examples.y.reshape(-1, *each))
        elif loss.reads_y:
            if isinstance(source.encoding, SequenceEncoding) and isinstance(target, Classes):
                _check_classes(job, target.labels, shape)
            targets = functools.partial(_as_targets, job, loss, shape=shape)
            convert(TARGET, lambda examples: like_output(examples, TARGET, like, targets))
        if MASK in splits["train"].columns:
            convert(MASK, lambda examples: mask_for(examples, like, shape))
    weights = loss.class_weights if isinstance(loss, CrossEntropy) else None
    if weights and len(weights) != shape[-1]:
        problem = f"has {len(weights)} weights, for {shape[-1]} classes. Give one for each."
        raise job.origin.error("model.loss.class_weights", problem)
    return build(layers)


def _as_input(examples: Examples, layers: LayerList, name: str) -> Column:
    is_ragged = isinstance(examples.columns[name], RaggedRows)
    if tables := [layer for layer in layers.readers[name] if isinstance(layer, IdReader)]:
        counts = [table.id_count for table in tables if table.id_count]
        ids = functools.partial(row_ids, name=name, rows=min(counts, default=None))
        return each_token(examples, name, ids) if is_ragged else ids(examples)
    if is_ragged or isinstance(examples.columns[name], SparseRows):
        return examples.columns[name]
    column = examples.array(name)
    column = converted(column, np.float32) if column.dtype == np.int64 else column
    # Examples of two axes are images of one channel, unless the model reads them as they are.
    is_image = column.ndim == 3 and not (layers.reads_time or layers.reads_length)
    return column[:, None] if is_image else column


def _as_targets(job: Job, loss: Loss, examples: Examples, shape: Shape) -> np.ndarray:
    if len(shape) > 1 and examples.y[0].size not in (np.prod(shape[:-1]), np.prod(shape)):
        raise job.origin.error(
            "model.layers",
            f"each example ends with shape {shape}, but has {examples.y[0].size} target(s). "
            'Put { type = "flatten" } before the first linear layer, '
            "or last = true on an lstm or gru.",
        )
    return targets_for(loss, examples, shape)


def targets_for(loss: Loss, examples: Examples, shape: Shape, is_text: bool = False) -> np.ndarray:
    """The targets in the form that `loss` takes, for a model whose output has `shape`."""
    if isinstance(loss, CrossEntropy) and loss.soft_labels:
        return soft_labels(examples, *shape)
    if isinstance(loss, CrossEntropy):
        ignored = IGNORED if is_text else loss.ignore_index
        return class_labels(examples, shape[-1], shape[:-1], ignored)
    convert = regression_targets if isinstance(loss, Regression) else probabilities
    return convert(examples, *shape)


def _check_classes(job: Job, labels: list[str], shape: Shape) -> Shape:
    """Checks the model against the classes, and returns the shape of one example's target."""
    found = f"the training rows have {len(labels):,} class(es), {reprlib.repr(labels)}"
    is_binary = not isinstance(job.model.full_loss, CrossEntropy)
    if is_binary and len(labels) != 2:
        raise job.origin.error("model.loss", f'{found}, not two. Use "cross_entropy".')
    if shape != (units := 1 if is_binary else len(labels),):
        raise job.origin.error(
            "model.layers",
            f"each example ends with shape {shape}, but {found}. Give the last layer {units} "
            "unit(s), or check data.target and data.labels.",
        )
    return (1,) if is_binary else ()


def _looking_ahead(job: Job) -> Iterator[str]:
    """A text's targets are its next characters, which a layer must not see."""
    for position, layer in enumerate(job.model.layers or ()):
        problem = "lets each place see the next character, which is its target"
        if getattr(layer, "bidirectional", False):
            key = f"model.layers[{position}].bidirectional"
            raise job.origin.error(key, f"on text, this {problem}. Remove it.")
        if not getattr(layer, "causal", True):
            yield (
                f"causal = false in model.layers[{position}] {problem}, so the loss and the "
                "accuracy mean nothing. Remove it."
            )


def _check_text_model(job: Job, layers: LayerList, shape: Shape, characters: int) -> None:
    if not all(isinstance(layer, IdReader) for layer in layers.readers.get(INPUT, [])):
        problem = "text is ids. Begin with an embedding layer, or one_hot."
        raise job.origin.error("model.layers", problem)
    if shape[:-1] != (job.data.context,) or shape[-1] < characters:
        raise job.origin.error(
            "model.layers",
            f"each window ends with shape {shape}, but needs a score for each of the text's "
            f"{characters} characters at each of {job.data.context} places. End with a linear "
            f"layer of {characters} units.",
        )
    loss = job.model.full_loss
    if not isinstance(loss, CrossEntropy) or loss.ignore_index is not None:
        raise job.origin.error("model.loss", 'text takes "cross_entropy", with no ignore_index.')


def scaling_of(
    job: Job, source: Source, earlier: Earlier | None, is_sequence: bool, is_signal: bool = False
) -> normalize.Scaling | None:
    x = source.splits["train"].columns.get(INPUT)
    if x is None or isinstance(x, list):
        return None
    if isinstance(x, RaggedRows):
        x = x.values
        is_sequence = x.ndim > 1
    if x.dtype.kind == "i":
        for key, neutral in {"mean": 0, "std": 1, "scale": 1, "soft_clip": None}.items():
            if getattr(job.data, key) not in (None, neutral):
                problem = "x holds ids, which are never scaled. Remove it, and number them from 0."
                raise job.origin.error(f"data.{key}", problem)
        return None
    if is_signal and isinstance(x, np.ndarray) and x.ndim == 3:
        x = x[:, :, None]  # as images of one row, so that each channel has its own scaling
    if source.scaling is not None:
        scaling = _along_channels(job, source.scaling, x, is_sequence)
    else:
        assert job.data.normalize != "fixed"
        scaling = normalize.fit(job.data.normalize, x, is_sequence, source.encoding.numbers)
    scaling = scaling._replace(soft_clip=job.data.soft_clip)
    if isinstance(source.encoding, TableEncoding):
        # Only numbers are scaled: standardising would make a rare category's flag huge.
        own = scaling.only_for(source.encoding.is_measured)
    else:
        own = scaling._replace(crop_to=job.data.crop_to)
    kept = kept_scaling(job, earlier, source.encoding, own, x.dtype) if earlier else own
    if kept is not own:
        source.fingerprints["scaling"] = digest({"shift": kept.shift, "scale": kept.scale})
    return kept


def _along_channels(
    job: Job, stated: normalize.Scaling, x: np.ndarray | SparseRows, is_sequence: bool
) -> normalize.Scaling:
    """A list of means or deviations goes along the axis that a fitted scaling would."""
    key = next((key for key in ("mean", "std") if isinstance(getattr(job.data, key), tuple)), None)
    if key is None:
        return stated
    rows = x if isinstance(x, SparseRows) else normalize.by_channel(x[:1], is_sequence)
    channels = rows.shape[1]
    if len(stated.shift) != channels:
        problem = (
            f"has {len(stated.shift)} value(s), but x has {channels} channel(s). "
            "Give one for each, or a single number."
        )
        raise job.origin.error(f"data.{key}", problem)
    return stated._replace(by_last_axis=is_sequence)


def datasets_of(source: Source, scaling: normalize.Scaling | None) -> dict[str, Dataset]:
    splits, extremes = source.splits, {}
    for name, column in splits["train"].columns.items():
        values = flat(column)
        if not isinstance(values, np.ndarray) or (name == INPUT and values.dtype.kind == "f"):
            continue
        if found := integer_extremes(examples.values(name) for examples in splits.values()):
            extremes[name] = found
    for field in source.encoding.embedded if isinstance(source.encoding, TableEncoding) else ():
        extremes[field.key] += (len(field.id_names),)  # an earlier run may know more categories
    datasets, axes = {}, time_axes([examples.columns for examples in splits.values()])
    for split, examples in splits.items():
        x = examples.columns.get(INPUT)
        if scaling is not None and isinstance(x, np.ndarray) and x.dtype == np.int64:
            examples = examples.with_column(INPUT, converted(examples.x, np.float32))
        datasets[split] = Dataset(examples.columns, scaling, extremes, time_axes=axes)
    return datasets
