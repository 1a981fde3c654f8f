"""New examples in the forms that a trained model takes."""

import numpy as np

from singa_py.column_names import INPUT, MASK, TARGET
from singa_py.data import examples as forms
from singa_py.data.examples import Column, Examples
from singa_py.data.feed import Dataset
from singa_py.data.formats.text import TextEncoding
from singa_py.data.sparse import SparseRows
from singa_py.graph.ids import extremes_of
from singa_py.graph.ops.nn.losses import IGNORED
from singa_py.job.building.description import ColumnForm, Description
from singa_py.nn.losses import CrossEntropy, Loss, Mse


def dataset_of(description: Description, columns: dict[str, Column]) -> Dataset:
    """The extremes are those of training and of these columns, so each op checks them all."""
    extremes = {}
    for name, form in description.columns.items():
        column = columns[name]
        if form.extremes is None or not isinstance(column, np.ndarray):
            continue
        parts = list(forms.stretches(column))
        if column.dtype.kind != "f" or not any((part % 1).any() for part in parts):
            extremes[name] = (*form.extremes, *(n for part in parts for n in extremes_of(part)))
    return Dataset(
        columns, description.scaling.restore() if description.scaling else None, extremes
    )


def conform(
    description: Description, loss: Loss | None, examples: Examples, with_targets: bool
) -> Dataset:
    """Without targets the model is given zeros for them, and no mask means a mask of ones."""
    columns: dict[str, Column] = {}
    needs_y = with_targets and (loss is None or loss.reads_y)
    for name, form in description.columns.items():
        is_given, shape = name in examples.columns, description.output_shape or ()
        if name == TARGET and not needs_y and form.dtype != "list":
            columns[name] = form.blank(len(examples))
        elif name == MASK and not is_given and form.dtype != "list":
            columns[name] = np.ones((len(examples), *form.shape), form.dtype)
        elif not is_given:
            raise next(iter(examples.files.values())).error(
                f"the model needs the column {name!r}, but there is only "
                f"{list(examples.columns)}. Add it."
            )
        elif name == TARGET and loss is not None:
            columns[name] = _targets(description, loss, examples, shape)
        elif name == MASK and loss is not None:
            columns[name] = forms.mask_weights(examples, shape[:-1])
        else:
            is_scaled = name == INPUT and description.scaling is not None
            columns[name] = _input(examples, name, form, is_scaled)
    if with_targets and MASK in examples.columns and MASK not in columns:
        raise examples.files[MASK].error("this run was trained with no mask. Leave it out.")
    return dataset_of(description, columns)


def _targets(
    description: Description, loss: Loss, examples: Examples, shape: tuple[int, ...]
) -> Column:
    if isinstance(loss, CrossEntropy):
        ignored = IGNORED if isinstance(description.encoding, TextEncoding) else loss.ignore_index
        return forms.class_labels(examples, shape[-1], shape[:-1], ignored)
    convert = forms.regression_targets if isinstance(loss, Mse) else forms.probabilities
    return convert(examples, *shape)


def _input(examples: Examples, name: str, form: ColumnForm, is_scaled: bool) -> Column:
    given = examples.columns[name]
    if form.dtype == "list":
        return given if isinstance(given, list) else list(examples.array(name))
    if isinstance(given, SparseRows):
        return given
    column = examples.array(name)
    if [n for n in column.shape[1:] if n > 1] != [n for n in form.shape if n > 1]:
        raise examples.files[name].error(
            f"each example of {name} has shape {column.shape[1:]}, but the model was trained on "
            f"{form.shape}. Give examples of that shape, along a first axis that counts them."
        )
    if column.dtype == np.int64 and (is_scaled or form.dtype == "float32"):
        column = column.astype(np.float32)
    return column.reshape(len(column), *form.shape)


def refuse_unknown_ids(description: Description, examples: Examples) -> None:
    """Names the row, once an op has refused a whole column."""
    for name, form in description.columns.items():
        column = examples.columns.get(name)
        if form.dtype == "int64" and form.extremes and isinstance(column, np.ndarray):
            low, high = min(0, *form.extremes), max(form.extremes)
            if (wrong := (column < low) | (column > high) | (column % 1 != 0)).any():
                problem = f"the model knows the ids {low} to {high} in {name}, and not {{}}"
                raise examples.error(name, wrong, f"{problem}. Correct or remove the example.")
