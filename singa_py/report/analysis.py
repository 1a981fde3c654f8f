"""What a report learns from a run's model and data: its layers, and its errors on held-out data."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from singa_py.columns import by_target
from singa_py.data.encoding import Encoding
from singa_py.data.examples import Examples
from singa_py.errors import JobError
from singa_py.job import load_job, prepare
from singa_py.report.calibration import Calibration, calibrate
from singa_py.report.charts import Axis, Chart, Point, Series, linear_axis
from singa_py.report.importance import Importance, importance_of
from singa_py.report.layers import LayerTable, tabulate_layers
from singa_py.report.mistakes import Mistakes, worst_mistakes
from singa_py.report.outcomes import OutcomeRecorder, visible
from singa_py.report.runs import RunLog
from singa_py.run.files import JOB, RESULT
from singa_py.use import Run
from singa_py.use.metrics import split_baseline
from singa_py.use.readout import Batch, Readout

_MOST_CLASSES = 20
_WORST_CLASSES = 10
_MISTAKES = 10
_BINS = 30
_MOST_OUTPUTS = 100
_MOST_TARGETS = 20  # the others have only their scores
_NO_PREDICTIONS = "Left out, as there are no predictions."
_NO_OUTCOMES = (
    f"Left out. It needs examples that each have one class, or up to {_MOST_OUTPUTS} quantities or "
    "flags, as their target."
)


@dataclass(frozen=True)
class TrueClass:
    label: str
    counts: list[int]
    """By predicted class. If some classes are hidden, the last count is their sum."""
    total: int


@dataclass(frozen=True)
class ConfusionMatrix:
    rows: list[TrueClass]
    hidden: int
    mistakes: list[tuple[str, str, int]]
    """The most frequent: true class, predicted class, count."""

    @property
    def has_long_names(self) -> bool:
        return any(len(row.label) > 3 for row in self.rows) and len(self.rows) > 2


def confusion_matrix(labels: Sequence[str], counts: np.ndarray) -> ConfusionMatrix:
    """`counts` is indexed [true, predicted]. Of many classes, only the worst are shown."""
    totals = counts.sum(1)
    shown = np.arange(len(labels))
    if len(labels) > _MOST_CLASSES:
        shown = np.argsort(counts.diagonal() - totals, kind="stable")[:_WORST_CLASSES]
    hidden, rows = len(labels) - len(shown), []
    for true in shown.tolist():
        cells, total = counts[true, shown].tolist(), int(totals[true])
        if hidden:
            cells.append(total - sum(cells))
        rows.append(TrueClass(labels[true], cells, total))
    pairs = zip(*counts.nonzero(), strict=True)
    errors = [(labels[i], labels[j], int(counts[i, j])) for i, j in pairs if i != j]
    return ConfusionMatrix(rows, hidden, sorted(errors, key=lambda error: -error[2])[:_MISTAKES])


def residual_charts(pairs: np.ndarray, colour: int) -> list[Chart]:
    """A scatter plot and a histogram of residuals, from finite rows of (actual, predicted)."""
    actual, predicted = pairs.T
    residuals = actual - predicted
    x = linear_axis(float(predicted.min()), float(predicted.max()))
    reach = float(np.abs(residuals).max())
    y = linear_axis(-reach, reach)
    points = list(zip(predicted.tolist(), residuals.tolist(), strict=True))
    zero = Series("no error", colour, "guide", [(x.low, 0), (x.high, 0)])
    cloud = Series("examples", colour, "cloud", points, is_joined=False, has_dots=True)
    return [
        Chart("residual (actual - predicted)", "predicted", x, y, [zero, cloud]),
        _histogram(residuals, y, colour),
    ]


def _histogram(residuals: np.ndarray, x: Axis, colour: int) -> Chart:
    counts, edges = np.histogram(residuals.clip(x.low, x.high), _BINS, (x.low, x.high))
    outline: list[Point] = [(x.low, 0)]
    for count, left, right in zip(counts.tolist(), edges[:-1], edges[1:], strict=True):
        outline += [(left, count), (right, count)]
    y = linear_axis(0, int(counts.max()), whole=True)
    each = Series("examples", colour, "area", [*outline, (x.high, 0)])
    return Chart("examples with each residual", "residual", x, y, [each])


@dataclass(frozen=True)
class Evaluation:
    split: str
    scores: dict[str, float]
    """The metrics of result.json, plus those that only `evaluate` computes."""
    baseline: dict[str, float]
    caption: str
    matrix: ConfusionMatrix | None = None
    charts: list[Chart] = field(default_factory=list)


@dataclass(frozen=True)
class Analysis:
    """A part that is missing, as when the data is gone, is a string that says why."""

    layers: LayerTable | str
    evaluation: Evaluation | str
    calibration: Calibration | str = _NO_PREDICTIONS
    importance: Importance | str = _NO_PREDICTIONS
    mistakes: Mistakes | str = _NO_PREDICTIONS
    targets: dict[str, "Analysis"] = field(default_factory=dict)
    """Each of several targets has its own evaluation, calibration and mistakes."""


def analyse(run: RunLog, colour: int) -> Analysis:
    if not (run.path / RESULT).exists():
        return Analysis(_layers(run, None), "No predictions, as the run has not finished.")
    try:
        loaded = Run(run.path)
    except JobError as error:
        return Analysis(_layers(run, None), f"No predictions. {error}")
    layers, splits = _layers(run, loaded), run.job.get("fingerprints", {})
    if not (split := next((name for name in ("test", "validation") if name in splits), None)):
        cure = "Give it data.holdout or data.test."
        return Analysis(layers, f"No predictions, as the job holds nothing out. {cure}")
    try:
        return _with_data(layers, loaded, split, colour)
    except JobError as error:
        # Show the reader's own error, since the advice that `evaluate` adds does not apply here.
        cause = error.__context__ or error
        return Analysis(layers, f"No predictions, as the {split} set cannot be read.\n{cause}")


def _with_data(layers: LayerTable | str, loaded: Run, split: str, colour: int) -> Analysis:
    examples, description, readout = loaded._held_out(), loaded._description, loaded._readout
    if readout.parts:
        return _of_several(layers, loaded, examples, split, colour)
    shape, recorder = description.output_shape or (), OutcomeRecorder(readout)
    has_one = len(shape) == 1 and description.output_like is None
    has_one = has_one and (readout.classes is not None or shape[0] <= _MOST_OUTPUTS)
    found = loaded._evaluate(examples, on_batch=recorder.add if has_one else None)
    evaluation = _evaluation(found, readout, split, colour)
    importance = importance_of(loaded._trained, examples)
    analysis = Analysis(layers, evaluation, _NO_OUTCOMES, importance, _NO_OUTCOMES)
    return _with_outcomes(analysis, recorder, examples, description.encoding, colour)


def _of_several(
    layers: LayerTable | str, loaded: Run, examples: Examples, split: str, colour: int
) -> Analysis:
    recorders = [(part, OutcomeRecorder(part.readout)) for part in loaded._readout.parts]

    def record(batch: Batch) -> None:
        for part, recorder in recorders:
            recorder.add(part.of(batch))

    found, encoding = loaded._evaluate(examples, on_batch=record), loaded._description.encoding
    whole = Evaluation(split, *split_baseline(found), caption="")
    analysis = Analysis(layers, whole, importance=importance_of(loaded._trained, examples))
    targets, figures = {}, by_target(found)
    for part, recorder in recorders[:_MOST_TARGETS]:
        own = figures[part.name] | {"count": found["count"]}
        one = replace(analysis, evaluation=_evaluation(own, part.readout, split, colour))
        targets[part.name] = _with_outcomes(one, recorder, examples, encoding, colour)
    return replace(analysis, targets=targets)


def _with_outcomes(
    analysis: Analysis,
    recorder: OutcomeRecorder,
    examples: Examples,
    encoding: Encoding,
    colour: int,
) -> Analysis:
    if (outcomes := recorder.result()) is None:
        return analysis
    importance = analysis.importance
    ranked = [] if isinstance(importance, str) else [each.name for each in importance.columns]
    mistakes = worst_mistakes(outcomes, examples, encoding, ranked)
    return replace(analysis, calibration=calibrate(outcomes, colour), mistakes=mistakes)


def _layers(run: RunLog, loaded: Run | None) -> LayerTable | str:
    """Only a static model that has finished can be built without its data."""
    is_python = "layers" not in run.job.get("model", {})
    try:
        if loaded is not None and loaded._trained.is_static:
            with loaded._trained.explaining(None):
                return tabulate_layers(loaded._trained.static[0], is_python)
        training = prepare(load_job(run.path / JOB))
    except JobError as error:
        return f"The model cannot be built.\n{error}"
    if not run.job.get("fingerprints", {}).items() <= training.record["fingerprints"].items():
        return "The model cannot be built, as its data or code has changed since training."
    return tabulate_layers(training.model, is_python)


def _evaluation(found: dict[str, Any], readout: Readout, split: str, colour: int) -> Evaluation:
    scored = functools.partial(Evaluation, split, *split_baseline(found))
    where = f"{found['count']:,} examples of the {split} set"
    if "confusion" in found:
        labels = [visible(label) for label in readout.classes or ()]
        matrix = confusion_matrix(labels, np.array(found["confusion"]))
        return scored(f"Confusion matrix for the {where}.", matrix)
    pairs = np.array(found.get("pairs", ())).reshape(-1, 2)
    if len(pairs) and np.isfinite(pairs).all():
        caption = f"{len(pairs):,} residuals from the {where}."
        return scored(caption, charts=residual_charts(pairs, colour))
    caption = "A confusion matrix needs up to 1,000 known classes, and residuals a finite quantity."
    return scored(f"This model has no confusion matrix or residuals. {caption}")
