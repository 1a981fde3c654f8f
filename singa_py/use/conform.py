"""New examples in the forms that a trained model takes."""

import numpy as np

from singa_py.column_names import INPUT, MASK, TARGET
from singa_py.data.examples import Column, Examples, converted, integer_extremes, mask_weights
from singa_py.data.feed import Dataset
from singa_py.data.formats.text import TextEncoding
from singa_py.data.sparse import SparseRows
from singa_py.job.building.description import ColumnForm, Description
from singa_py.job.building.models import targets_for
from singa_py.nn.losses import Loss


def dataset_of(description: Description, columns: dict[str, Column]) -> Dataset:
    """The extremes cover the training data and these columns, so ops check the ids of both."""
    extremes = {}
    for name, form in description.columns.items():
        column = columns[name]
        if form.extremes and isinstance(column, np.ndarray) and (own := integer_extremes([column])):
            extremes[name] = (*form.extremes, *own)
    scaling = description.scaling.restore() if description.scaling else None
    return Dataset(columns, scaling, extremes)


def conform(
    description: Description, loss: Loss | None, examples: Examples, with_targets: bool
) -> Dataset:
    """Zeros stand in for targets that are not needed, and ones for a mask that is not given."""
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
            is_text = isinstance(description.encoding, TextEncoding)
            columns[name] = targets_for(loss, examples, shape, is_text)
        elif name == MASK and loss is not None:
            columns[name] = mask_weights(examples, shape[:-1])
        else:
            is_scaled = name == INPUT and description.scaling is not None
            columns[name] = _input(examples, name, form, is_scaled)
    if with_targets and MASK in examples.columns and MASK not in columns:
        raise examples.files[MASK].error("this run was trained with no mask. Leave it out.")
    return dataset_of(description, columns)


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
        column = converted(column, np.float32)
    return column.reshape(len(column), *form.shape)


def refuse_unknown_ids(description: Description, examples: Examples) -> None:
    """Finds the row to blame, after an op has refused a column of ids."""
    for name, form in description.columns.items():
        column = examples.columns.get(name)
        if form.dtype == "int64" and form.extremes and isinstance(column, np.ndarray):
            low, high = min(0, *form.extremes), max(form.extremes)
            if (wrong := (column < low) | (column > high) | (column % 1 != 0)).any():
                problem = f"the model knows the ids {low} to {high} in {name}, and not {{}}"
                raise examples.error(name, wrong, f"{problem}. Correct or remove the example.")
