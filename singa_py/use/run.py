"""What `singa_py.load` returns."""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np

from singa_py.column_names import INPUT, MASK, MATCH, TARGET
from singa_py.data.encoding import Targets
from singa_py.data.examples import Examples
from singa_py.data.feed import Dataset
from singa_py.data.formats.text import TextEncoding
from singa_py.data.formats.tokenized.encoding import TokenEncoding
from singa_py.data.outliers import extrapolated
from singa_py.data.ragged import RaggedRows, flat
from singa_py.errors import JobError
from singa_py.job.building.baselines import guessing_scores
from singa_py.job.building.description import as_scored
from singa_py.job.building.targets import set_units
from singa_py.job.sources.sources import load_source
from singa_py.run.files import MODEL
from singa_py.step.executor import Executor
from singa_py.step.passes import ReadOut
from singa_py.tree import tree_sum
from singa_py.use import given
from singa_py.use.conform import conform, dataset_of
from singa_py.use.kept_plans import KeptPlans
from singa_py.use.layer_values import LayerReader
from singa_py.use.metrics import ClassMetrics, TargetMetrics, ValueMetrics
from singa_py.use.readout import Batch, Readout, readout_of
from singa_py.use.sampling import Sampler
from singa_py.use.trained import Trained

if TYPE_CHECKING:
    from singa_py.use.answers import Answers


class Predictions(NamedTuple):
    """Each array has a row for each example, in order.

    If the model predicts for each token of sequences with lengths, a row is an array of its own.
    """

    values: np.ndarray
    """Labels, or quantities in the units of the training data; a column for each target.

    The task "embed" gives vectors, and "generate" gives answers.
    """
    probabilities: np.ndarray | None
    """Along the last axis in the order of `Run.classes`. None for quantities."""
    files: list[str] | None
    """For pictures, each example's file."""
    notes: list[str]
    """Remarks on the data, such as the count of categories that training never saw."""


class Run:
    """A trained model with its preprocessing.

    `data` is a path or a glob, a list of those, an array, or a dict of columns. A pretrained
    model of text also takes a list of texts, of pairs or of chats. Bad data raises JobError.
    """

    def __init__(self, folder: Path, overrides: Sequence[str] = ()) -> None:
        self._trained = trained = Trained(folder, overrides)
        for remark in trained.remarks:
            print(f"singa-py: {remark}", file=sys.stderr, flush=True)
        self._description, self._plans = trained.description, KeptPlans(trained)
        shape = self._description.output_shape
        # A model in Python need not say what it predicts, and a module may ignore the targets.
        ignores_y = self._description.module and TARGET not in self._description.columns
        self._readout = (
            Readout("values")
            if shape is None or ignores_y
            else readout_of(self._description.encoding, trained.loss, shape)
        )

    @property
    def step(self) -> int:
        """The number of steps that this model was trained for."""
        return self._trained.step

    @property
    def classes(self) -> list[Any] | None:
        """The labels as text, or class numbers if the targets were those. None for quantities.

        With several targets, a (target, label) for each class of each.
        """
        return self._readout.classes and list(self._readout.classes)

    @property
    def targets(self) -> list[str] | None:
        """With several targets, their names in the order of the predictions' columns."""
        return [part.name for part in self._readout.parts] or None

    @overload
    def predict(self, data: Any, *, layer: None = None) -> Predictions: ...
    @overload
    def predict(self, data: Any, *, layer: str | int) -> np.ndarray: ...
    def predict(self, data: Any, *, layer: str | int | None = None) -> Predictions | np.ndarray:
        """Predict each example. Targets may be absent, and are not used.

        With the name or position of a `layer`, it returns that layer's values instead, as an array
        with a row for each example. For sequences with lengths, a row is an array of its own.
        """
        if layer is not None:
            return np.concatenate([part.values for part in self._layer_in_batches(data, layer)])
        parts = list(self._predict_in_batches(data))
        chances = [part.probabilities for part in parts if part.probabilities is not None]
        return Predictions(
            np.concatenate([part.values for part in parts]),
            np.concatenate(chances) if chances else None,
            [name for part in parts for name in part.files or ()] or None,
            parts[0].notes,
        )

    def layers(self, data: Any = None) -> list[str]:
        """The names that `predict` takes as `layer`. A model that is not static needs some data."""
        trained, reader = self._trained, LayerReader(self._trained, None)
        if data is None and not trained.is_static:
            raise JobError("This model builds its graph from the examples. Give some as `data`.")
        with trained.explaining(None):
            if data is None:
                trained.built_on_blanks(reader)
            else:
                trained.built_for(self._unlabelled(self._inputs(data)), reader)
        return reader.names

    def _inputs(self, data: Any) -> Examples:
        module = self._description.module
        needs_y = module is not None and TARGET in module.output_columns
        examples = given.read(self._description, data, needs_y)
        if self._trained.job.model.task == "embed" and MATCH not in examples.columns:
            examples = examples.with_column(MATCH, examples.columns[INPUT])  # it is never computed
            return dataclasses.replace(
                examples, files={MATCH: examples.files[INPUT]} | examples.files
            )
        return examples

    def _unlabelled(self, examples: Examples) -> Dataset:
        return conform(self._description, self._trained.loss, examples, with_targets=False)

    def _layer_in_batches(self, data: Any, layer: str | int) -> Iterator[Predictions]:
        examples = self._inputs(data)
        dataset = self._unlabelled(examples)
        notes = self._notes(examples, dataset)
        with self._trained.explaining(examples):
            for rows, values, counts in LayerReader(self._trained, layer).passes(dataset):
                files = examples.names[rows[0] : rows[-1] + 1] or None
                yield Predictions(_by_example(values, counts), None, files, notes)

    def _predict_in_batches(self, data: Any) -> Iterator[Predictions]:
        trained, readout = self._trained, self._readout
        if self._answers is None:
            self._need_output()
        examples = self._inputs(data)
        if self._answers:
            answers, notes = self._answers.predict(examples)
            yield Predictions(answers, None, None, [*examples.notes, *notes])
            return
        dataset = self._unlabelled(examples)
        notes = self._notes(examples, dataset)
        with trained.explaining(examples):
            for rows, computed in self._plans.predict(dataset, ReadOut(readout.nodes, False)):
                outputs = computed.values
                counts = self._counts(dataset, rows)
                _refuse_overflow(examples, rows, counts, outputs[0 if readout.parts else -1])
                chances = _by_example(outputs[1].copy(), counts) if len(outputs) > 1 else None
                files = examples.names[rows[0] : rows[-1] + 1] or None
                yield Predictions(
                    _by_example(readout.predictions(outputs[0]), counts), chances, files, notes
                )

    def _counts(self, dataset: Dataset, rows: np.ndarray) -> np.ndarray | None:
        """The tokens of these examples, if the output is ragged."""
        like = self._description.output_like
        return None if like is None else dataset.ragged(like).counts[rows]

    def evaluate(self, data: Any = None, *, top_k: int = 5) -> dict[str, Any]:
        """Metrics on examples with targets: by default the job's test set, or its validation set.

        The keys are those of result.json's `test`, `notes`, and as they apply `top_5_accuracy`,
        `auc`, `by_class` and `confusion`, or `mae` and `pairs`. What guessing would score is under
        `baseline_loss`, `baseline_accuracy` and so on. Each of several targets has keys of its own,
        such as `rmse/price`.
        """
        if top_k < 1:
            raise JobError(f"top_k must be at least 1, not {top_k}.")
        if data is None:
            return self._evaluate(self._held_out(), top_k)
        need_targets = self._reads_y or self._trained.job.model.task == "embed"
        return self._evaluate(given.read(self._description, data, need_targets), top_k)

    @property
    def _reads_y(self) -> bool:
        return self._trained.job.model.reads_y and TARGET in self._description.columns

    def _evaluate(
        self, examples: Examples, top_k: int = 5, on_batch: Callable[[Batch], None] | None = None
    ) -> dict[str, Any]:
        """`on_batch` is shown the outputs and targets, if the data says what they mean."""
        trained, description, reads_y = self._trained, self._description, self._reads_y
        dataset = conform(description, trained.loss, examples, with_targets=True)
        scored = as_scored(dataset, description.module)
        y, mask = scored.columns.get(TARGET), scored.columns.get(MASK)
        metrics = self._metrics(dataset, top_k) if reads_y else None

        def batches(sums: list[np.ndarray]) -> Iterator[Batch]:
            for rows, computed in executor.predict(dataset, ReadOut(self._readout.nodes, True)):
                sums.append(computed.sums.copy())
                if metrics is not None and isinstance(y, np.ndarray | RaggedRows):
                    counts = self._counts(dataset, rows)
                    checked = computed.values[0 if self._readout.parts else -1]
                    _refuse_overflow(examples, rows, counts, checked)
                    shares = np.ones(math.prod(computed.values[0].shape[:-1]))
                    if isinstance(mask, np.ndarray | RaggedRows):
                        shares *= _of_examples(mask, rows).ravel()
                    yield computed.values, _of_examples(y, rows), shares

        with trained.explaining(examples):
            model, weights = trained.built_for(dataset)
            executor, sums = Executor(model, weights, trained.grain), list[np.ndarray]()
            for batch in batches(sums):
                assert metrics is not None
                metrics.add(*batch)
                if on_batch:
                    on_batch(batch)
            further = metrics.result(lambda: batches([])) if metrics else {}
        if reads_y:
            set_units(model.metric_layout, description.encoding)
        total = model.metric_layout.make([tree_sum(grains.tolist()) for grains in np.hstack(sums)])
        own = model.metric_layout.metrics(total)
        found = own | further
        guessing = guessing_scores(trained.loss, description.encoding, model, scored)
        found |= {f"baseline_{name}": score for name, score in guessing.items() if name in found}
        # A model's own metric may be named like a score of guessing, and then keeps its value.
        found |= {name: x for name, x in own.items() if name.startswith("baseline_")}
        return found | {"count": len(dataset), "notes": self._notes(examples, dataset)}

    def _notes(self, examples: Examples, dataset: Dataset) -> list[str]:
        description = self._description
        if description.input_range is None or dataset.scaling is None:
            return examples.notes
        low, high = np.array(description.input_range)
        conformed = examples.with_column(INPUT, dataset.columns[INPUT])
        if INPUT in dataset.time_axes:
            conformed = conformed.tokens(INPUT)
        by_last_axis = dataset.scaling.by_last_axis
        far = extrapolated(conformed, description.encoding, (low, high), by_last_axis)
        return [*examples.notes, *far]

    def _metrics(
        self, dataset: Dataset, top_k: int
    ) -> ClassMetrics | ValueMetrics | TargetMetrics | None:
        """A Python model gets these only if the data format says what its targets mean."""
        shape, encoding = self._description.output_shape, self._description.encoding
        is_text = isinstance(encoding, TextEncoding)
        if shape is None or (
            self._trained.loss is None and encoding.target is None and not is_text
        ):
            return None
        like = self._description.output_like
        if (like is None) == (TARGET in dataset.time_axes):
            return None  # a model in Python, whose output is not that of its targets
        if isinstance(encoding.target, Targets):
            return (
                TargetMetrics(self._readout, len(dataset), top_k) if self._readout.parts else None
            )
        if self._readout.kind == "values":
            count = len(flat(dataset.columns[like])) if like else len(dataset)
            return ValueMetrics(self._readout, count * math.prod(shape))
        return ClassMetrics(self._readout, (1, *shape) if like else shape, top_k)

    def _held_out(self) -> Examples:
        job, cure = self._trained.job, "Name the data to evaluate on."
        split = next((name for name in ("test", "validation") if name in job.fingerprints), None)
        if split is None:
            raise JobError(f"The job of {self._trained.folder} holds nothing out. {cure}")
        try:
            # A run that started from another has kept what that one fitted.
            is_tuned = "init_from" in job.fingerprints or job.train.branch_from
            source = load_source(job, earlier=self._description.encoding if is_tuned else None)
        except JobError as error:
            raise JobError(f"The job's {split} set cannot be made again. {cure}\n{error}") from None
        if source.fingerprints.get(split) != job.fingerprints[split]:
            raise job.origin.error("data", f"the {split} set has changed since training. {cure}")
        source.splits[split].notes.extend(source.remarks)
        return source.splits[split]

    @functools.cached_property
    def _answers(self) -> "Answers | None":
        encoding = self._description.encoding
        if not isinstance(encoding, TokenEncoding) or encoding.task.name != "generate":
            return None
        from singa_py.use.answers import Answers  # other runs need no family's code

        return Answers(self._trained, encoding)

    def sample(
        self,
        prompt: str | list[dict[str, str]] = "",
        *,
        length: int = 500,
        temperature: float = 1.0,
        top_k: int | None = None,
        seed: int = 0,
    ) -> str:
        """The prompt and `length` more characters from a text model, the same on any machine.

        Each is drawn from the `top_k` likeliest. A temperature of 0 takes the likeliest. The task
        "generate" gives the answer to a prompt or a chat, of at most `length` tokens.
        """
        return "".join(
            self.stream(prompt, length=length, temperature=temperature, top_k=top_k, seed=seed)
        )

    def stream(
        self,
        prompt: str | list[dict[str, str]] = "",
        *,
        length: int = 500,
        temperature: float = 1.0,
        top_k: int | None = None,
        seed: int = 0,
    ) -> Iterator[str]:
        """The text of `sample`. A pretrained model gives it in pieces, as it computes them."""
        sampler = Sampler(length, temperature, top_k, seed)
        if self._answers:
            return self._answers.stream(prompt, sampler)
        return iter([self._characters(prompt, sampler)])

    def _characters(self, prompt: object, sampler: Sampler) -> str:
        trained, encoding = self._trained, self._description.encoding
        if isinstance(encoding, TokenEncoding):
            raise JobError(
                f'The task of {trained.folder} is not "generate". Use predict, not sample.'
            )
        if not isinstance(encoding, TextEncoding):
            raise JobError(f"{trained.folder} was not trained on text. Use predict, not sample.")
        if not isinstance(prompt, str):
            raise JobError("A model of characters takes no chat. Give the prompt as a text.")
        self._need_output()
        # A character that was only ever a target may have no row in the embedding.
        vocabulary = encoding.vocabulary[: max(self._description.columns[INPUT].extremes or ()) + 1]
        if encoding.is_bytes:
            prompt = prompt.encode(errors="surrogateescape").decode("latin-1")
        if unseen := sorted(set(prompt) - set(vocabulary)):
            shown = ", ".join(map(repr, unseen))
            raise JobError(f"The prompt holds {shown}, which training never saw. Leave that out.")
        # With no prompt, start as if after a newline.
        ids = [vocabulary.index(c) for c in prompt] or [max(0, vocabulary.find("\n"))]
        start, window = len(ids), np.zeros((1, encoding.context), np.int64)
        dataset = dataset_of(self._description, {INPUT: window, TARGET: np.zeros_like(window)})
        with trained.explaining(None):
            executor = Executor(*trained.built_for(dataset), grain=1)
            read_out = ReadOut(lambda output: [output], with_terms=False)
            for number in range(sampler.length):
                # The model is causal, so the unused end of the window does not affect the scores.
                recent = ids[-encoding.context :]
                window[0, : len(recent)] = recent
                ((_, computed),) = executor.predict(dataset, read_out)
                scores = computed.values[0][0, len(recent) - 1, : len(vocabulary)]
                ids.append(sampler.draw(scores, number))
        text = prompt + "".join(vocabulary[i] for i in ids[start:])
        return text.encode("latin-1").decode(errors="replace") if encoding.is_bytes else text

    def state_dict(self) -> dict[str, Any]:
        """A copy of model.safetensors as PyTorch's tensors, for a module's `load_state_dict`."""
        try:
            import torch
        except ImportError:
            raise JobError(
                "state_dict needs PyTorch. Run `pip install 'singa-py[torch]'`, or read "
                f"{self._trained.folder / MODEL} with safetensors."
            ) from None
        return {name: torch.from_numpy(np.array(x)) for name, x in self._trained.saved.items()}

    def _need_output(self) -> None:
        if self._description.output_shape is None and self._description.module:
            raise self._trained.job.origin.error(
                "model.torch",
                "the module returns only its loss. Have it return its scores too, as in "
                '{"loss": loss, "logits": logits}, and train again.',
            )
        if self._description.output_shape is None:
            raise self._trained.job.origin.error(
                "model.python",
                "the model does not say what it predicts. Have it return an 'output' for each "
                "example beside its 'loss', and train again.",
            )


def _of_examples(column: np.ndarray | RaggedRows, rows: np.ndarray) -> np.ndarray:
    return column.tokens_of(rows) if isinstance(column, RaggedRows) else column[rows]


def _by_example(values: np.ndarray, counts: np.ndarray | None) -> np.ndarray:
    """With `counts`, the tokens' values as an array of objects: an array for each example."""
    if counts is None:
        return values
    return np.fromiter(RaggedRows.of(values, counts).split(), object, len(counts))


def _refuse_overflow(
    examples: Examples, rows: np.ndarray, counts: np.ndarray | None, output: np.ndarray
) -> None:
    rows = rows if counts is None else rows.repeat(counts)
    if (wrong := (~np.isfinite(output)).reshape(len(rows), -1).any(1)).any():
        raise next(iter(examples.files.values())).error(
            f"{examples.place(int(rows[wrong.argmax()]))}: the model's output is not finite. "
            "Look for a value far outside those of training."
        )
