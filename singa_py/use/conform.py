"""New examples in the forms that a trained model takes."""

import functools

import numpy as np

from singa_py.column_names import INPUT, MASK, TARGET
from singa_py.data.encoding import Targets
from singa_py.data.examples import Column, Examples, converted, integer_extremes, narrowed
from singa_py.data.feed import Dataset
from singa_py.data.formats.text import TextEncoding
from singa_py.data.ragged import RaggedRows, flat
from singa_py.data.sparse import SparseRows
from singa_py.graph.ids import IdError
from singa_py.job.building.description import ColumnForm, Description
from singa_py.job.building.models import targets_for
from singa_py.job.building.sequences import each_token, like_output, mask_for
from singa_py.nn.losses import Loss


def dataset_of(description: Description, columns: dict[str, Column]) -> Dataset:
    """The extremes cover the training data and these columns, so ops check the ids of both.

    So does the longest length of a ragged column.
    """
    extremes, axes = {}, {}
    for name, form in description.columns.items():
        if form.time_axis and isinstance(rows := columns[name], RaggedRows):
            longest = max(form.time_axis.longest, int(rows.counts.max()))
            axes[name] = form.time_axis._replace(longest=longest)
        column = flat(columns[name])
        if form.extremes and isinstance(column, np.ndarray) and (own := integer_extremes([column])):
            extremes[name] = (*form.extremes, *own)
    scaling = description.scaling.restore() if description.scaling else None
    return Dataset(columns, scaling, extremes, time_axes=axes)


def conform(
    description: Description, loss: Loss | None, examples: Examples, with_targets: bool
) -> Dataset:
    """Zeros stand in for targets that are not needed, and ones for a mask that is not given."""
    columns: dict[str, Column] = {}
    needs_y = with_targets and (loss is None or loss.reads_y)
    shape, like = description.output_shape or (), description.output_like
    has_several = isinstance(description.encoding.target, Targets)
    is_text, forms = isinstance(description.encoding, TextEncoding), description.columns
    module = description.module
    # A column that gives its lengths to others comes before them.
    for name in sorted(forms, key=lambda name: _lengths_from(name, forms[name]) != name):
        form, is_given = forms[name], name in examples.columns
        leader = columns.get(_lengths_from(name, form))
        is_argument = module is not None and name in module.arguments
        is_needed = with_targets or (module is not None and name in module.output_columns)
        if is_argument and not is_needed:
            columns[name] = form.blank(len(examples), max(0, min(form.extremes or (0,))))
        elif name == TARGET and not needs_y and form.dtype != "list" and not is_argument:
            columns[name] = form.blank(len(examples), 0, leader)
        elif name == MASK and not is_given and form.dtype != "list" and not is_argument:
            columns[name] = form.blank(len(examples), 1, leader)
        elif not is_given:
            raise next(iter(examples.files.values())).error(
                f"the model needs the column {name!r}, but there is only "
                f"{list(examples.columns)}. Add it."
            )
        elif name == TARGET and loss is not None and not has_several:
            targets = functools.partial(targets_for, loss, shape=shape, is_text=is_text)
            columns[name] = like_output(examples, name, like, targets)
        elif name == MASK and loss is not None and not is_argument:
            columns[name] = mask_for(examples, like, shape)
        else:
            is_scaled = name == INPUT and description.scaling is not None
            if form.time_axis:
                examples = examples.with_column(name, examples.ragged(name))
            if leader is not None:
                examples.with_column(_lengths_from(name, form), leader).check_lengths(
                    name, _lengths_from(name, form)
                )
            columns[name] = _input(examples, name, form, is_scaled)
    is_own_loss = module is not None and loss is None
    if with_targets and MASK in examples.columns and MASK not in columns and not is_own_loss:
        raise examples.files[MASK].error("this run was trained with no mask. Leave it out.")
    return dataset_of(description, {name: columns[name] for name in forms})


def _lengths_from(name: str, form: ColumnForm) -> str:
    return form.time_axis.like if form.time_axis else name


def _input(examples: Examples, name: str, form: ColumnForm, is_scaled: bool) -> Column:
    given = examples.columns[name]
    if form.dtype == "list":
        return given if isinstance(given, list) else list(examples.array(name))
    if isinstance(given, SparseRows):
        return given
    if form.time_axis:
        return each_token(examples, name, lambda tokens: _array(tokens, name, form, is_scaled))
    return _array(examples, name, form, is_scaled)


def _array(examples: Examples, name: str, form: ColumnForm, is_scaled: bool) -> np.ndarray:
    column = examples.array(name)
    if [n for n in column.shape[1:] if n > 1] != [n for n in form.shape if n > 1]:
        if form.time_axis:
            raise examples.files[name].error(
                f"each token of {name} has shape {column.shape[1:]}, but the model was trained on "
                f"{form.shape}. Give a list of sequences of such tokens."
            )
        raise examples.files[name].error(
            f"each example of {name} has shape {column.shape[1:]}, but the model was trained on "
            f"{form.shape}. Give examples of that shape, along a first axis that counts them."
        )
    if form.dtype == "float64":
        column = converted(column, np.float64)
    elif form.dtype == "float32" and column.dtype == np.float64:
        column = narrowed(examples, name)
    elif column.dtype == np.int64 and (is_scaled or form.dtype == "float32"):
        column = converted(column, np.float32)
    return column.reshape(len(column), *form.shape)


def refuse_unknown_ids(
    description: Description, examples: Examples, error: Exception, rows: set[int]
) -> None:
    """Finds the row to blame, after an op has refused a column of ids or a long sequence.

    `rows` has the number of rows of each of the model's tensors.
    """
    cause = error.__cause__ or error  # a list of layers wraps an op's error
    for name, form in description.columns.items():
        own = examples.tokens(name) if form.time_axis and name in examples.columns else examples
        column = own.columns.get(name)
        if form.dtype == "int64" and form.extremes and isinstance(column, np.ndarray):
            _refuse_ids(own, name, form.extremes, cause, rows)
    for name, form in description.columns.items():
        if form.time_axis and name in examples.columns:
            counts, longest = examples.ragged(name).counts, form.time_axis.longest
            if counts[at := int(counts.argmax())] > longest:
                raise examples.error_at(
                    name,
                    at,
                    f"{name} has {counts[at]} tokens, which is more than the model has positions "
                    f"for. Shorten it: the longest in the job's data has {longest}.",
                )


def _refuse_ids(
    examples: Examples, name: str, seen: tuple[int, ...], cause: BaseException, rows: set[int]
) -> None:
    """`seen` are the extremes in the job's data. A table may have more rows than those need."""
    column, cure = examples.array(name), "Correct or remove the example."
    if (wrong := column % 1 != 0).any():
        raise examples.error(name, wrong, f"the ids in {name} are whole, and not {{}}. {cure}")
    low, high, whose = min(0, *seen), max(seen), "the job's data has"
    if isinstance(cause, IdError):
        if cause.extremes != (*seen, *(integer_extremes([column]) or ())):
            return  # the op refused another column
        high, whose = cause.count - 1, "the model knows"
    elif high + 1 in rows:  # a table that the data sized, and that new ids would have enlarged
        whose = "the model knows"
    elif not isinstance(cause, IndexError):
        return
    if (wrong := (column < low) | (column > high)).any():
        problem = f"{whose} the ids {low} to {high} in {name}, and not {{}}"
        raise examples.error(name, wrong, f"{problem}. {cure}")
