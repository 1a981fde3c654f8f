"""The model, schedule and updater that `singa-py init` writes for each kind of data."""

from string import Template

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


def _layers(*groups: str) -> str:
    return "\n".join(f"  {line}" for group in groups for line in group.splitlines())


def _loss(classes: Outputs, of_classes: str = '"cross_entropy"') -> str:
    each = [
        of_classes if x else '"mse"' for x in (classes if isinstance(classes, tuple) else [classes])
    ]
    if len(set(each)) == 1:
        return each[0]
    return f'{{ type = "per_target", losses = [{", ".join(each)}] }}'


def _last(classes: Outputs) -> str:
    if isinstance(classes, tuple):
        units = sum(count or 1 for count in classes)
        return f'{{ type = "linear", units = {units} }},  # one for each quantity and each class'
    meaning = "a score for each class" if classes else "the predicted quantity"
    return f'{{ type = "linear", units = {classes or 1} }},  # {meaning}'


def _epochs(examples: int, in_all: int, least: int, most: int) -> str:
    """Enough epochs to see about `in_all` examples."""
    epochs = min(most, max(least, round(in_all / examples)))
    return f"epochs = {epochs}  # passes over the training set"


def for_rows(examples: int, classes: Outputs, is_sparse: bool) -> str:
    """A small network for tables and other vectors. With no `classes`, it predicts a quantity."""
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
