"""Builds a job's pretrained model for its data, and gives the values that it starts from."""

import dataclasses
import difflib
import functools
from collections.abc import Collection
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from singa_py.column_names import INPUT, MASK, MATCH, TARGET, TYPES
from singa_py.data.encoding import Classes, Quantity
from singa_py.data.feed import Dataset, Feed
from singa_py.data.forms import class_labels, row_ids
from singa_py.data.loading import Source, as_ragged
from singa_py.data.ragged import RaggedRows, holds_sequences
from singa_py.graph.ops.nn.losses import IGNORED
from singa_py.hub import CONFIG, Repository, is_hub_name
from singa_py.job.building.initial import Tensors
from singa_py.job.building.models import Fitted, datasets_of, scaling_of, targets_for
from singa_py.job.building.sequences import each_token, like_output, mask_for
from singa_py.job.sources.pretrained import repository_of
from singa_py.job.spec.schema import Job
from singa_py.nn.declarations import TRAINED, Declarations
from singa_py.nn.losses import CrossEntropy
from singa_py.nn.model import Model
from singa_py.pretrained.adaptation import (
    UNNAMED_OUTPUT,
    Adaptation,
    adapted,
    describe_head,
    loaded_tensors,
)
from singa_py.pretrained.families import family_of
from singa_py.pretrained.families.family import PictureFamily, TextFamily
from singa_py.pretrained.tasks import Network
from singa_py.pretrained.weights import StoredWeights

KEPT_FILES = "pretrained"
"""The folder among a run's sources, and the start of the fingerprints' keys."""


def network_of(
    job: Job, repository: Repository, adaptation: Adaptation, columns: Collection[str]
) -> Network:
    model = job.model
    assert model.task is not None
    freeze = model.freeze or ()
    return Network(repository, adaptation, model.task, model.full_loss, columns, model.lora, freeze)


def fit_pretrained(job: Job, source: Source) -> Fitted:
    repository, task = source.repository, job.model.task
    assert repository is not None and task is not None
    family = family_of(repository)
    if task == "embed" and (job.train.grain or job.train.batch) < 2:
        key = "train.grain" if job.train.grain else "train.batch"
        problem = '"embed" tells a match from the others of its grain, so it needs 2 or more.'
        raise job.origin.error(key, problem)
    if isinstance(family, TextFamily):
        _check_tokens(job, source, family)
    else:
        _check_pictures(job, source, family)
    labels = _prepare_targets(job, source) if task in ("classify", "regress") else []
    target, stored = source.encoding.target, StoredWeights(repository, family)
    quantity = target if isinstance(target, Quantity) and task == "regress" else None
    digests = repository.digests | stored.digests
    adaptation = adapted(family, stored, task, labels, quantity, repository.name, digests)
    data = _datasets(job, source)
    network = network_of(job, repository, adaptation, data["train"].columns)
    try:
        sample = Feed(data["train"], data["train"].sample(), 1)
        model = Model(network, True, job.seed, source.facts, sample, (), job.model.fast_algorithms)
    except (ValueError, IndexError) as error:
        raise repository.error(f"cannot be built from its {CONFIG}: {error}.") from None
    _refuse_unmatched(job, network, model.declarations)
    trained, frozen = model.declarations.size(*TRAINED), model.declarations.size("frozen")
    remarks = [
        *repository.remarks,
        f"{repository.name} is a {family.class_name}. "
        f"{trained:,} of {trained + frozen:,} parameters are trained.",
        *describe_head(family, adaptation),
        *stored.remarks(model.declarations),
    ]
    if adaptation.kept_rows and job.model.lora:
        remarks.append(
            "Under model.lora that head is frozen. To train it, use model.freeze instead."
        )
    if repository.json(CONFIG).get("auto_map"):
        remarks.append(
            f"It names code of its own, which is not run: it is read as any {family.class_name}."
        )
    return Fitted(
        model,
        data,
        code=None,
        axes={},
        remarks=remarks,
        sources={f"{KEPT_FILES}/{file}": text for file, text in repository.texts.items()},
        pretrained=msgspec.to_builtins(adaptation),
    )


def _check_tokens(job: Job, source: Source, family: TextFamily) -> None:
    """Ids that no tokenizer made, such as those of `format = "sequences"`, may be anything."""
    splits, task = source.splits, job.model.task
    needed = {"embed": [INPUT, MATCH], "generate": [INPUT, TARGET]}.get(task or "", [INPUT])
    for name in (*needed, TYPES):
        if holds_sequences(splits["train"].columns.get(name)):
            splits |= as_ragged(splits, name)
    if not all(isinstance(splits["train"].columns.get(name), RaggedRows) for name in needed):
        columns = "two columns, a query and its match" if task == "embed" else "a table's column"
        problem = f"missing. A {family.class_name} reads text: name {columns}."
        raise job.origin.error("data.text", problem)
    if task in ("embed", "generate") and MASK in splits["train"].columns:
        raise job.origin.error("model.task", f'"{task}" takes no weights or mask. Remove them.')
    limit = min(family.most_tokens, job.model.max_tokens or family.most_tokens)
    for examples in splits.values():
        for name in needed:
            if name == TARGET:
                labels = functools.partial(
                    class_labels, classes=family.vocab_size, positions=(), ignored=IGNORED
                )
                like_output(examples, TARGET, INPUT, labels)
                continue
            each_token(
                examples, name, functools.partial(row_ids, name=name, rows=family.vocab_size)
            )
            counts = examples.ragged(name).counts
            if counts[at := int(counts.argmax())] > limit:
                problem = (
                    f"it has {counts[at]:,} tokens, and the model takes {limit:,}. Shorten it."
                )
                raise examples.error_at(name, at, problem)
    if task == "generate":
        x, y = (splits["train"].values(name) for name in needed)
        if source.encoding.target is not None or ((y == x) | (y == IGNORED)).all():
            problem = "each label must be the id of the next token, or -100. Shift the labels."
            raise job.origin.error("data.train", problem)


def _check_pictures(job: Job, source: Source, family: PictureFamily) -> None:
    x = source.splits["train"].columns.get(INPUT)
    if not isinstance(x, np.ndarray) or x.ndim != 4 or x.shape[1] != family.num_channels:
        raise job.origin.error(
            "data.train",
            f"a {family.class_name} reads pictures of {family.num_channels} channel(s). Name a "
            "folder with a folder for each class, or arrays of (N, C, H, W).",
        )


def _prepare_targets(job: Job, source: Source) -> list[str]:
    """Converts the targets for the loss, and returns the names of the head's outputs."""
    splits, target = source.splits, source.encoding.target
    if not isinstance(y := splits["train"].columns.get(TARGET), np.ndarray):
        problem = f'"{job.model.task}" needs one target for each example. Set data.target.'
        raise job.origin.error("model.task", problem)
    if job.model.task == "regress":
        names = [job.data.target] if isinstance(job.data.target, str) else [UNNAMED_OUTPUT]
        labels = names if y[0].size == 1 else [f"LABEL_{i}" for i in range(y[0].size)]
    elif isinstance(target, Classes):
        labels = target.labels
    else:
        labels = [str(number) for number in range(int(min(y.max(), len(y))) + 1)]
    if job.model.task == "classify" and len(labels) < 2:
        raise job.origin.error("data.target", "the training rows have one class. Give two or more.")
    shape, loss = (len(labels),), job.model.full_loss
    weights = loss.class_weights if isinstance(loss, CrossEntropy) else None
    if weights and len(weights) != len(labels):
        problem = f"has {len(weights)} weights, for {len(labels)} classes. Give one for each."
        raise job.origin.error("model.loss.class_weights", problem)
    targets = functools.partial(targets_for, loss, shape=shape)
    for split, examples in splits.items():
        examples = examples.with_column(TARGET, like_output(examples, TARGET, None, targets))
        if MASK in examples.columns:
            examples = examples.with_column(MASK, mask_for(examples, None, shape))
        splits[split] = examples
    return labels


def _datasets(job: Job, source: Source) -> dict[str, Dataset]:
    data = datasets_of(source, scaling_of(job, source, None, is_sequence=False))
    if match := data["train"].time_axes.get(MATCH):
        # Even if the matches are as long as their queries here, new ones need not be.
        axes = data["train"].time_axes | {MATCH: match._replace(like=MATCH)}
        return {split: dataclasses.replace(own, time_axes=axes) for split, own in data.items()}
    return data


def _refuse_unmatched(job: Job, network: Network, declared: Declarations) -> None:
    if not (patterns := network.tuning.unmatched):
        return
    if job.model.lora:
        names = {name.rpartition(".")[2] for name in network.tuning.is_adapted}
        known = sorted(names - {name.rpartition(".")[2] for name in network.family.head} or names)
        problem = f"{patterns[0]!r} names no linear or convolutional layer of the model's body."
        raise job.origin.error("model.lora.targets", f"{problem} Their names end in {known}.")
    nearest = difflib.get_close_matches(patterns[0], declared, n=1, cutoff=0)[0]
    raise job.origin.error(
        "model.freeze",
        f"{patterns[0]!r} matches no tensor. Give whole parts of a name such as {nearest!r}, "
        "with * for any text.",
    )


def starting_values(
    job: Job, adaptation: dict[str, Any], declared: Declarations
) -> tuple[Job, Tensors, dict[str, str]]:
    """The job with its commit, the tensors that the checkpoint gives, and its fingerprints."""
    decided = msgspec.convert(adaptation, Adaptation)
    # A server may have a folder in another place than the worker that decided.
    if is_hub_name(decided.name) and is_hub_name(job.model.pretrained or ""):
        job = replace(job, model=replace(job.model, pretrained=decided.name))
    fingerprints = {f"{KEPT_FILES}/{file}": digest for file, digest in decided.digests.items()}
    return job, original_tensors(job, decided, declared), fingerprints


def original_tensors(job: Job, adaptation: Adaptation, declared: Declarations) -> Tensors:
    """Raises JobError unless the job's model has the weights that `adaptation` was made for."""
    repository = repository_of(job)
    family = family_of(repository)
    stored, known = StoredWeights(repository, family), adaptation.digests
    found = stored.digests | {CONFIG: repository.digests[CONFIG]}
    if changed := [file for file, digest in found.items() if known.get(file) != digest]:
        raise repository.error(
            f"is not the model that the run began with: its {changed[0]} differs. "
            "Restore it, or name a copy with --set model.pretrained=FOLDER."
        )
    shapes = {name: tensor.shape for name, tensor in declared.items()}
    return loaded_tensors(family, stored, adaptation, shapes)
