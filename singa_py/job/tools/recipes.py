"""The model, schedule and updater that `singa-py init` writes for each kind of data."""

import math
from string import Template
from typing import NamedTuple

from singa_py.job.tools.toml_text import inline

Outputs = int | tuple[int | None, ...] | None
"""The number of classes, or None for a quantity. Several targets have one each."""

_JOB = Template("""\
[model]
layers = [
$layers
]
loss = $loss

[train]
$length
batch = $batch

[updater]
type = "adamw"
lr = $lr  # lower it if the loss jumps about or becomes NaN
$updater
""")

_TABLE_JOB = Template("""\
[model]
layers = [
$layers
]
loss = $loss
$ensemble
[train]
epochs = $epochs  # passes over the training set, at most
batch = $batch
drop_last = true
average = $average  # keep the weights' mean over about this share of the steps
$stopping
[updater]
type = "adamw"
lr = $lr  # lower it if the loss jumps about or becomes NaN
betas = [0.9, 0.95]
weight_decay = $decay
schedule = { type = "cosine", warmup = $warmup }
""")
_FEWEST_VALIDATED = 24  # with fewer rows, a fold's score is chance
_SMALL_TABLE, _LARGE_TABLE = 128, 20_000
_BATCHES = (1_500, 64), (_LARGE_TABLE, 128), (500_000, 256), (math.inf, 1024)  # by rows
_MOST_EPOCHS, _WIDTH = 120, 128
_FOLD_ROWS, _MOST_FOLDS = 2_000, 1_000  # a large table need leave out only a small share
_MOST_EMBEDDED_VALUES = 320  # of all numbers together, as they widen the first layer
_INPUTS_OF_ALL = 3_200  # of the members' hidden layers together
_TEXT_INPUTS = 384  # a text costs about as much as this many
_MOST_WEIGHTS = 1 << 23  # in the embeddings and first layers of all members


class TableFacts(NamedTuple):
    """All that the recipe for a table depends on."""

    rows: int
    """In the training set."""
    separable: int
    """The groups, the times or else the rows: what can be dealt into folds."""
    width: int
    """Of x."""
    numbers: int
    """The values of x that are numbers or parts of dates."""
    embedded: int
    """The weights in the embeddings of ids, categories and texts."""
    outputs: Outputs
    has_validation: bool
    texts: list[str]
    """The columns of ids that free texts have become."""
    is_only_text: bool


def _layers(*groups: str) -> str:
    return "\n".join(f"  {line}" for group in groups for line in group.split("\n"))


def _loss(classes: Outputs, of_classes: str = '"cross_entropy"') -> str:
    each = [
        of_classes if x else '"mse"' for x in (classes if isinstance(classes, tuple) else [classes])
    ]
    if len(set(each)) == 1:
        return each[0]
    return f'{{ type = "per_target", losses = [{", ".join(each)}] }}'


def _outputs(classes: Outputs) -> int:
    return sum(count or 1 for count in (classes if isinstance(classes, tuple) else [classes]))


def _last(classes: Outputs) -> str:
    if isinstance(classes, tuple):
        units = _outputs(classes)
        return f'{{ type = "linear", units = {units} }},  # one for each quantity and each class'
    meaning = "a score for each class" if classes else "the predicted quantity"
    return f'{{ type = "linear", units = {classes or 1} }},  # {meaning}'


def _epochs(examples: int, in_all: int, least: int, most: int) -> str:
    """Enough epochs to see about `in_all` examples."""
    epochs = min(most, max(least, round(in_all / examples)))
    return f"epochs = {epochs}  # passes over the training set"


def for_table(table: TableFacts) -> str:
    """An ensemble of small networks, which the rows that each leaves out tell when to stop.

    The learned scales follow RealMLP (arXiv 2407.04491), and the embeddings TabM (arXiv
    2410.24210). Log loss punishes the confidence of an overfitted network, so a small table of
    classes gets dropout. Any other gets a third layer.
    """
    rows, is_large = table.rows, table.rows > _LARGE_TABLE
    batch = min(rows, next(size for below, size in _BATCHES if rows < below))
    # The examples seen grow with the root of the rows. Words alone are learned sooner.
    epochs = round(
        math.sqrt((15e6 if is_large else 10e6) / rows) / (3 if table.is_only_text else 1)
    )
    epochs = max(2, min(_MOST_EPOCHS, epochs))
    steps = epochs * (rows // batch)
    ensemble, has_folds = _ensemble(table)
    has_classes = any(table.outputs if isinstance(table.outputs, tuple) else [table.outputs])
    stopping = ""
    if has_folds or table.has_validation:
        checks = max(16, min(48, epochs, rows // 8))
        rule = f"every = {max(1, steps // checks)}, patience = {checks // (2 if is_large else 4)}"
        # The mean of quantities still improves while its members begin to overfit.
        rule += ", tolerance = 0.03" if has_folds and not has_classes else ""
        stopping = f"early_stopping = {{ {rule} }}  # the best model is kept\n"
    block = f'{{ type = "linear", units = {_WIDTH} }},\n{{ type = "relu" }},'
    has_dropout = has_classes and not is_large
    hidden = [block, '{ type = "dropout", p = 0.15 },'] * 2 if has_dropout else [block] * 3
    return _TABLE_JOB.substitute(
        layers=_layers(
            *_text_layers(table, steps), *_first_layers(table), *hidden, _last(table.outputs)
        ),
        loss=_loss(table.outputs),
        ensemble=ensemble,
        epochs=epochs,
        batch=batch,
        stopping=stopping,
        average=0.15 if is_large else 0.35,
        lr=0.003 if is_large else 0.008,
        decay=0.03 if is_large else 0.1,
        warmup=min(40, steps // 10),
    )


def _text_layers(table: TableFacts, steps: int) -> list[str]:
    """A text's rare words tell its row from all others, so a network would learn rows by heart.

    Slow learning under noise lets through only what many rows agree on. Many classes, and a short
    run, need a higher rate.
    """
    if not table.texts:
        return []
    outputs = _outputs(table.outputs)
    rate = min(1.0, max(2, outputs) * max(0.05, 50 / steps))
    keys = f'units = {16 if outputs < 16 else 48}, mode = "sqrt", std = 0.02, sparse = true'
    layers, joined = [], [] if table.is_only_text else ['"x"']
    for column in table.texts:
        source, name = (inline(text).as_string() for text in (column, f"{column}_vector"))
        layers += [
            f'{{ type = "embedding_bag", inputs = [{source}], {keys}, lr_scale = {rate:.2g} }},',
            f'{{ type = "gaussian_noise", name = {name}, std = 0.3 }},  # against overfitting',
        ]
        joined.append(name)
    if len(joined) > 1:
        layers.append(f'{{ type = "concat", inputs = [{", ".join(joined)}] }},')
    return layers


def _number_units(table: TableFacts) -> int:
    """The length of a number's embedding, or 0 for none."""
    units = min(8, _MOST_EMBEDDED_VALUES // table.numbers) if table.numbers else 0
    return units if units > 1 else 0


def _first_layers(table: TableFacts) -> list[str]:
    is_large = table.rows > _LARGE_TABLE
    keys = "0.3, lr_scale = 20" if is_large else "0.05, lr_scale = 5, decay_scale = 4"
    scale = [
        "# A learned scale for each input. It starts small, and grows if the input is of use.",
        f'{{ type = "scale", initial = {keys} }},',
    ]
    if not (units := _number_units(table)):
        return scale
    settings = f"bins = {48 if table.rows >= 400 else 16}, units = {units}"
    return [f'{{ type = "piecewise_linear", {settings} }},  # embeds each number', *scale]


def _ensemble(table: TableFacts) -> tuple[str, bool]:
    """The keys of [model] for it, and whether they include folds."""
    if table.rows < _FEWEST_VALIDATED:
        return "", False
    # The wider the inputs are, the more a member costs.
    inputs = table.width + table.numbers * _number_units(table) + _TEXT_INPUTS * len(table.texts)
    is_middling = _SMALL_TABLE <= table.rows <= _LARGE_TABLE
    most = max(8, min(12, table.rows // 60)) if is_middling else 4
    members = min(most, max(6, _INPUTS_OF_ALL // (inputs + _WIDTH)))
    members = max(1, min(members, _MOST_WEIGHTS // (table.width * _WIDTH + table.embedded)))
    keys = f"members = {members}  # networks, whose scores are averaged\n"
    if table.has_validation or table.separable < 2:
        return keys, False
    folds = max(4 if table.rows < _SMALL_TABLE else 8, members, table.rows // _FOLD_ROWS)
    folds = min(folds, table.separable, _MOST_FOLDS)
    return f"{keys}folds = {folds}  # each member leaves one out, and is validated on it\n", True


def for_rows(examples: int, classes: Outputs, is_sparse: bool) -> str:
    """A small network for vectors from arrays. With no `classes`, it predicts a quantity."""
    widths = [32] if is_sparse else [128, 64]
    hidden = [
        f'{{ type = "linear", units = {units} }},\n{{ type = "relu" }},\n'
        '{ type = "dropout", p = 0.1 },'
        for units in widths
    ]
    return _JOB.substitute(
        layers=_layers(*hidden, _last(classes)),
        loss=_loss(classes),
        length=_epochs(examples, 150_000, 2, 60),
        batch=32 if examples < 2_000 else 64 if examples < 20_000 else 256,
        lr=0.003,
        updater='schedule = { type = "cosine" }',
    )


def for_images(examples: int, classes: Outputs, side: int) -> str:
    """Convolutions that halve the picture until it is about four pixels across."""
    blocks: list[str] = []
    filters = 32
    while side >= 6 or not blocks:
        pool = '{ type = "max_pool2d", kernel = 2 },\n' if side > 1 else ""
        blocks.append(
            f'{{ type = "conv2d", filters = {filters}, kernel = 3, padding = 1, bias = false }},\n'
            f'{pool}{{ type = "batch_norm" }},\n{{ type = "relu" }},'
        )
        side, filters = side // 2, min(128, 2 * filters)
    if side > 1:
        blocks.append('{ type = "avg_pool2d", kernel = 2 },')
    return _JOB.substitute(
        layers=_layers(*blocks, '{ type = "flatten" },', _last(classes)),
        loss=_loss(classes, '{ type = "cross_entropy", label_smoothing = 0.1 }'),
        length=_epochs(examples, 40_000, 3, 40),
        batch="64\ngrain = 32  # batch norm takes its statistics over a grain",
        lr=0.004,
        updater='weight_decay = 0.05\nschedule = { type = "linear", warmup = 50 }',
    )


def for_sequences(
    examples: int, classes: Outputs, has_ids: bool, is_per_token: bool, ignores_labels: bool
) -> str:
    """An LSTM in both directions, for a result at each token or one for the whole sequence."""
    layers = ['{ type = "embedding", units = 64, std = 0.1 },'] if has_ids else []
    layers.append('{ type = "lstm", units = 128, bidirectional = true },')
    if not is_per_token:
        layers.append('{ type = "time_pool", mode = "max" },  # one vector for the sequence')
    loss = (
        '{ type = "cross_entropy", ignore_index = -100 }' if ignores_labels else '"cross_entropy"'
    )
    return _JOB.substitute(
        layers=_layers(*layers, '{ type = "dropout", p = 0.2 },', _last(classes)),
        loss=loss if classes else '"mse"',
        length=_epochs(examples, 30_000, 2, 30),
        batch=32,
        lr=0.003,
        updater='clip_norm = 1.0\nschedule = { type = "cosine" }',
    )


def for_text(windows: int, characters: int) -> str:
    """An LSTM that sees each character about eight times."""
    steps = min(4000, max(200, windows // 512))
    return _JOB.substitute(
        layers=_layers(
            '{ type = "embedding", units = 64 },',
            '{ type = "lstm", units = 256 },',
            f'{{ type = "linear", units = {characters} }},  # a score for each character',
        ),
        loss='"cross_entropy"',
        length=f"steps = {steps}",
        batch=64,
        lr=0.005,
        updater='clip_norm = 1.0\nschedule = { type = "cosine" }',
    )
