"""What a report learns from a run's model and data: its layers, and its errors on held-out data."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from singa_py.errors import JobError
from singa_py.job import load_job, prepare
from singa_py.report.charts import Axis, Chart, Point, Series, linear_axis
from singa_py.report.layers import LayerTable, tabulate_layers
from singa_py.report.runs import RunLog, Scores
from singa_py.run.files import JOB
from singa_py.use import Run

_MOST_CLASSES = 20
_WORST_CLASSES = 10
_MISTAKES = 10
_BINS = 30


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
    scores: Scores
    """The metrics of result.json, plus those that only `evaluate` computes."""
    caption: str
    matrix: ConfusionMatrix | None = None
    charts: list[Chart] = field(default_factory=list)


@dataclass(frozen=True)
class Analysis:
    """A part that is missing, as when the data is gone, is a string that says why."""

    layers: LayerTable | str
    evaluation: Evaluation | str


def analyse(run: RunLog, colour: int) -> Analysis:
    try:
        loaded = Run(run.path)
    except JobError as error:
        return Analysis(_layers(run, None), f"No predictions. {error}")
    return Analysis(_layers(run, loaded), _evaluation(run, loaded, colour))


def _layers(run: RunLog, loaded: Run | None) -> LayerTable | str:
    """Only a static model that has finished can be built without its data."""
    is_python = "python" in run.job.get("model", {})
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


def _evaluation(run: RunLog, loaded: Run, colour: int) -> Evaluation | str:
    held_out = run.result.held_out() if run.result else {}
    if not held_out:
        return "No predictions, as the job holds nothing out. Give it data.holdout or data.test."
    split = "test" if "test" in held_out else "validation"
    try:
        found = loaded.evaluate()
    except JobError as error:
        # Show the reader's own error, since the advice that `evaluate` adds does not apply here.
        return f"No predictions, as the {split} set cannot be read.\n{error.__context__ or error}"
    scores: Scores = {name: value for name, value in found.items() if isinstance(value, float)}
    where = f"{found['count']:,} examples of the {split} set"
    if "confusion" in found:
        labels = [_visible(str(label)) for label in loaded.classes or ()]
        matrix = confusion_matrix(labels, np.array(found["confusion"]))
        return Evaluation(split, scores, f"Confusion matrix for the {where}.", matrix)
    pairs = np.array(found.get("pairs", ())).reshape(-1, 2)
    if len(pairs) and np.isfinite(pairs).all():
        caption = f"{len(pairs):,} residuals from the {where}."
        return Evaluation(split, scores, caption, charts=residual_charts(pairs, colour))
    caption = "A confusion matrix needs up to 1,000 known classes, and residuals a finite quantity."
    return Evaluation(split, scores, f"This model has no confusion matrix or residuals. {caption}")


def _visible(label: str) -> str:
    """Quote a label that would be invisible, such as a text model's space or newline."""
    return label if label.strip() and label.isprintable() else repr(label)
