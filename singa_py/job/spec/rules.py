"""The rules between a job's keys. What a single key may hold is stated in the schema."""

import re
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import NamedTuple

from singa_py.data.formats.registry import FORMATS, is_recognised
from singa_py.job.spec.inputs import is_stored_module
from singa_py.job.spec.schema import MODEL_KINDS, ArrayFiles, Data, JobFile
from singa_py.job.spec.validate import InvalidKey
from singa_py.nn.losses import ContrastiveDivergence, CrossEntropy, PerTarget, Regression


class Rule(NamedTuple):
    key: str
    """The dotted key that the message blames."""
    is_broken: Callable[[JobFile], object]
    problem: str
    """A format string, which may quote the job, as in `{job.train.batch}`."""


def check_rules(job: JobFile) -> None:
    """Raise InvalidKey for the first rule that the job breaks."""
    for rule in RULES:
        if rule.is_broken(job):
            raise InvalidKey(rule.key, rule.problem.format(job=job))


def _only_with(key: str, other: str, *values: str, problem: str = "") -> Rule:
    """`key` may be given only if `other` has one of `values`."""
    own, theirs = attrgetter(key), attrgetter(other)
    choices = " or ".join(f'"{value}"' for value in values)
    problem = problem or "needs CONDITION. Set that, or remove this."
    return Rule(
        key,
        lambda job: own(job) is not None and theirs(job) not in values,
        problem.replace("CONDITION", f"{other} = {choices}"),
    )


def _needs(key: str, other: str, cure: str = "Set that, or remove this.") -> Rule:
    own, theirs = attrgetter(key), attrgetter(other)
    return Rule(key, lambda job: own(job) and not theirs(job), f"needs {other}. {cure}")


def _excludes(key: str, other: str) -> Rule:
    own, theirs = attrgetter(key), attrgetter(other)
    return Rule(key, lambda job: own(job) and theirs(job), f"does not go with {other}. Remove it.")


def _required_without(key: str, other: str, cure: str = "") -> Rule:
    own, theirs = attrgetter(key), attrgetter(other)
    problem = f"missing. Add it, or {other}{cure}."
    return Rule(key, lambda job: own(job) is None and theirs(job) is None, problem)


def _for_modes(key: str, *modes: str) -> Rule:
    problem = 'is not for mode "{job.train.mode}". Remove it, or set CONDITION.'
    return _only_with(key, "train.mode", *modes, problem=problem)


def _required_in_modes(key: str, *modes: str) -> Rule:
    own, problem = attrgetter(key), 'missing. Mode "{job.train.mode}" needs it.'
    return Rule(key, lambda job: own(job) is None and job.train.mode in modes, problem)


def _names_a_function(key: str) -> Rule:
    def is_broken(job: JobFile) -> bool:
        if (reference := attrgetter(key)(job)) is None or is_stored_module(reference):
            return False
        file, _, function = reference.rpartition(":")
        return not file or not function.isidentifier()

    return Rule(key, is_broken, 'must name a file and a function, as "file.py:name".')


def _are_arrays(job: JobFile) -> set[bool]:
    """Whether each split is given as { x, y } arrays."""
    return {isinstance(files, ArrayFiles) for files in job.data.splits().values()}


def _ignores_soft_labels(job: JobFile) -> bool:
    loss = job.model.loss
    return isinstance(loss, CrossEntropy) and loss.soft_labels and loss.ignore_index is not None


def _misfits_several_targets(job: JobFile) -> bool:
    loss = job.model.loss
    each = loss.each if isinstance(loss, PerTarget) else [loss] * (job.data.target_count > 1)
    return any(
        (isinstance(own, CrossEntropy) and (own.soft_labels or own.ignore_index is not None))
        or (isinstance(own, Regression) and not own.reads_y)
        for own in each
    )


def _only_for_formats(key: str) -> Rule:
    """`key` is a key of [data] that only some rows of the table of formats take."""
    takers = [name for name, row in FORMATS.items() if key in row.keys]
    recognised = [name for name in takers if is_recognised(name)]
    if not recognised:
        return _only_with(f"data.{key}", "data.format", *takers)

    def is_broken(job: JobFile) -> bool:
        # No file has been opened yet, so the recognised formats tolerate one another's keys.
        stated = job.data.format
        may_apply = not stated or stated in takers or is_recognised(stated)
        is_given = getattr(job.data, key) != getattr(Data(), key)
        return is_given and (not may_apply or all(_are_arrays(job)))

    problem = f"is for {FORMATS[recognised[0]].noun}, and none is given. Remove it."
    return Rule(f"data.{key}", is_broken, problem)


def _required_by_format(name: str, key: str, wanted: str) -> Rule:
    return Rule(
        f"data.{key}",
        lambda job: job.data.format == name and getattr(job.data, key) is None,
        f"missing. Add {wanted}.",
    )


def _format_rules() -> Iterator[Rule]:
    keys = dict.fromkeys(key for row in FORMATS.values() for key in row.keys)
    yield from map(_only_for_formats, keys)
    for name, row in FORMATS.items():
        yield from (_required_by_format(name, *item) for item in row.required.items())


def _required_for_layers(key: str) -> Rule:
    own, others = attrgetter(key), " or ".join(f"model.{kind}" for kind in MODEL_KINDS[1:])
    return Rule(
        key,
        lambda job: own(job) is None and job.model.kind == "layers",
        f"missing. Add it, or {others}.",
    )


def _has_loss_for_other_task(job: JobFile) -> bool:
    model = job.model
    if model.task is None or model.loss is None:
        return False
    loss = model.full_loss
    if isinstance(loss, CrossEntropy):
        return model.task != "classify" or loss.soft_labels or loss.ignore_index is not None
    return not (model.task == "regress" and isinstance(loss, Regression) and loss.reads_y)


def _has_broken_expression(job: JobFile) -> bool:
    try:
        if job.model.lora and isinstance(job.model.lora.targets, str):
            re.compile(job.model.lora.targets)
    except re.error:
        return True
    return False


def _pretrained_rules() -> Iterator[Rule]:
    for key in ("layers", "python"):
        yield _excludes(f"model.{key}", "model.pretrained")
    for key in ("task", "lora", "freeze", "max_tokens"):
        yield _needs(f"model.{key}", "model.pretrained")
    yield _needs("data.text", "model.pretrained")
    yield Rule(
        "data.text",
        lambda job: (
            job.data.text
            and (
                job.data.python
                or any(_are_arrays(job))
                or job.data.format not in (None, "table", "tokenized")
            )
        ),
        "names a table's column, and this data is no table. Remove it.",
    )
    yield Rule(
        "model.task",
        lambda job: job.model.pretrained and not job.model.task,
        'missing. Add "classify", "regress", "embed" or "generate".',
    )
    yield Rule(
        "model.init_from",
        lambda job: job.model.pretrained and job.model.init_from,
        "does not go with model.pretrained. To go on from a run, export it with --format "
        "transformers, and name that folder in model.pretrained.",
    )
    yield Rule(
        "model.freeze",
        lambda job: job.model.freeze and job.model.lora,
        "does not go with model.lora, which freezes all but what it adds. Remove it.",
    )
    yield Rule(
        "model.loss",
        _has_loss_for_other_task,
        'does not go with the task "{job.model.task}". Remove it: only "classify" takes a '
        'cross_entropy of plain labels, and "regress" an mse, l1 or huber.',
    )
    yield Rule(
        "model.lora.targets",
        _has_broken_expression,
        'is no regular expression. Give a list of names, such as ["q_proj", "v_proj"].',
    )


RULES = [
    # The data and the model each come either from Python code or from keys of their own.
    _names_a_function("data.python"),
    _excludes("data.train", "data.python"),
    _excludes("data.validation", "data.python"),
    _excludes("data.test", "data.python"),
    _excludes("data.format", "data.python"),
    _needs("data.options", "data.python", "Remove it."),
    _required_without("data.train", "data.python"),
    _names_a_function("model.python"),
    _excludes("model.layers", "model.python"),
    _excludes("model.loss", "model.python"),
    _names_a_function("model.torch"),
    *(_excludes(f"model.{kind}", "model.torch") for kind in MODEL_KINDS if kind != "torch"),
    Rule(
        "model.options",
        lambda job: job.model.options and not (job.model.python or job.model.torch),
        "needs model.python or model.torch. Remove it.",
    ),
    Rule(
        "model.loss",
        lambda job: job.model.torch and isinstance(job.model.known_loss, ContrastiveDivergence),
        "trains an rbm, which is a layer. Choose another, or have the module return its own loss.",
    ),
    _needs("model.static", "model.python", "Remove it."),
    _required_for_layers("model.layers"),
    _required_for_layers("model.loss"),
    _needs("model.members", "model.layers", "Remove it."),
    _needs("model.folds", "model.members"),
    Rule(
        "model.folds",
        lambda job: job.model.folds and job.data.format == "text",
        "is not for text, whose windows overlap. Remove it.",
    ),
    *_pretrained_rules(),
    Rule(
        "model.loss.ignore_index",
        _ignores_soft_labels,
        "is for class numbers, and the labels are soft. Remove it, and give a mask instead.",
    ),
    # Modes
    _required_in_modes("train.staleness", "stale"),
    _for_modes("train.staleness", "stale", "async"),
    _required_in_modes("train.groups", "local", "async"),
    _for_modes("train.groups", "local", "async"),
    _required_in_modes("train.period", "local"),
    _for_modes("train.period", "local"),
    _for_modes("train.merge", "local"),
    _for_modes("train.outer_lr", "local"),
    _only_with("train.outer_lr", "train.merge", "nesterov", problem="needs CONDITION. Add that."),
    _for_modes("train.outer_momentum", "local"),
    _only_with(
        "train.outer_momentum", "train.merge", "nesterov", problem="needs CONDITION. Add that."
    ),
    _for_modes("train.compression", "local", "async"),
    _excludes("train.ema", "train.average"),
    # The run
    Rule(
        "cluster.memory",
        lambda job: job.cluster.memory is not None and job.cluster.memory_bytes is None,
        '{job.cluster.memory!r} is no size. Write a number and a unit, such as "2GB" or "512MiB".',
    ),
    Rule(
        "cluster.device",
        lambda job: not re.fullmatch(r"cpu|[cg]pu\([0-9]{1,9}\)", job.cluster.device),
        '{job.cluster.device!r} is no device. Write "cpu" or, say, "gpu(0)".',
    ),
    _required_without("train.epochs", "train.steps", ", as a whole number"),
    Rule(
        "train.grain",
        lambda job: job.train.grain is not None and job.train.grain > job.train.batch,
        "{job.train.grain} is more than train.batch ({job.train.batch}), which is cut into "
        "grains. Lower it, or remove it to get the default.",
    ),
    _needs("train.snapshot_every", "train.snapshot"),
    _needs("train.snapshot_after", "train.snapshot_every"),
    # Files and their format
    Rule(
        "data.holdout",
        lambda job: job.data.holdout is not None and job.data.test is not None,
        "makes a test set, and so does data.test. Remove one.",
    ),
    Rule(
        "data.validation_share",
        lambda job: job.data.validation_share is not None and job.data.validation is not None,
        "makes a validation set, and so does data.validation. Remove one.",
    ),
    Rule(
        "data.fold",
        lambda job: job.data.fold and job.data.fold[1] < max(2, job.data.fold[0]),
        "write [i, k] for fold i of k, with i from 1 to k and k at least 2.",
    ),
    Rule(
        "data.fold",
        lambda job: job.data.fold and job.data.validation is not None,
        "a fold is a validation set, and so is data.validation. Use one of the two.",
    ),
    Rule(
        "data.fold",
        lambda job: job.data.fold and (job.data.time is not None or job.data.format == "text"),
        "this data is split in order, and folds would train on what comes later. Use "
        "data.validation_share.",
    ),
    _excludes("data.group", "data.time"),
    _excludes("data.stratify", "data.time"),
    Rule(
        "model.loss.losses",
        lambda job: (
            isinstance(job.model.loss, PerTarget)
            and len(job.model.loss.losses) != job.data.target_count
        ),
        "needs a loss for each target, and data.target names {job.data.target_count}.",
    ),
    Rule(
        "data.target",
        lambda job: job.data.target_count > 1 and job.model.kind not in ("layers", "python"),
        "several targets need model.layers or model.python. Name one.",
    ),
    Rule(
        "model.loss",
        _misfits_several_targets,
        "`ignore_index`, `soft_labels` and `target` are not for several targets. Remove them.",
    ),
    Rule(
        "data.format",
        lambda job: job.data.format and any(_are_arrays(job)),
        'is not for {{ x, y }} arrays. Remove it, or name files as in train = "input.txt".',
    ),
    Rule(
        "data",
        lambda job: len(_are_arrays(job)) > 1,
        "some splits are {{ x, y }} arrays and some are not. Give them all in one form.",
    ),
    Rule(
        "data.separator",
        lambda job: job.data.format == "textfile" and job.data.separator,
        "is for tables. A text store takes data.delimiters.",
    ),
    *_format_rules(),
    # Scaling and order
    Rule(
        "data.stratify",
        lambda job: job.data.stratify and not job.data.shares,
        "needs data.holdout, data.validation_share or data.fold. Set one, or remove this.",
    ),
    _only_with("data.mean", "data.normalize", "fixed", "unit"),
    _only_with("data.std", "data.normalize", "fixed", "unit"),
    Rule(
        "data.std",
        lambda job: {type(job.data.mean), type(job.data.std)} == {str, tuple},
        "and data.mean are a file and a list. Give both in one form, or one as a number.",
    ),
    _only_with("data.scale", "data.normalize", "fixed"),
    Rule(
        "data.normalize",
        lambda job: job.data.format == "text" and job.data.states_scaling,
        "text is ids, which are never scaled. Remove it.",
    ),
    _only_with("train.random_skip", "train.order", "wrap"),
    Rule(
        "train.order",
        lambda job: job.train.order and (job.train.shuffle or job.train.drop_last),
        "needs train.shuffle = false, and no train.drop_last.",
    ),
    Rule(
        "train.order",
        lambda job: job.train.order == "lanes" and job.data.format != "text",
        '"lanes" is for data.format = "text". Use "wrap".',
    ),
]
