"""What a report learns from a run's model and data, either of which may be gone."""

from dataclasses import dataclass, field

import numpy as np

from singa_py import use
from singa_py.errors import JobError
from singa_py.job import load_job, prepare
from singa_py.report.charts import Chart
from singa_py.report.layers import LayerTable, tabulate_layers
from singa_py.report.predictions import ConfusionMatrix, confusion_matrix, residual_charts
from singa_py.report.runs import RunLog, Scores
from singa_py.run.folder import JOB


@dataclass(frozen=True)
class Evaluation:
    split: str
    scores: Scores
    """Those of the result, and others that training does not gather."""
    caption: str
    matrix: ConfusionMatrix | None = None
    charts: list[Chart] = field(default_factory=list)


@dataclass(frozen=True)
class Analysis:
    """A string stands for a part that is missing, and says why."""

    layers: LayerTable | str
    evaluation: Evaluation | str


def analyse(run: RunLog, colour: int) -> Analysis:
    try:
        loaded = use.Run(run.path)
    except JobError as error:
        return Analysis(_layers(run, None), f"No predictions. {error}")
    return Analysis(_layers(run, loaded), _evaluation(run, loaded, colour))


def _layers(run: RunLog, loaded: use.Run | None) -> LayerTable | str:
    """Only a static model that has finished can be built without its data."""
    is_python = "python" in run.job.get("model", {})
    try:
        if loaded is not None and loaded._trained.is_static:
            with loaded._trained.explaining(None):
                return tabulate_layers(loaded._trained.static[0], is_python)
        training = prepare(load_job(run.path / JOB))
    except JobError as error:
        return f"The model cannot be built.\n{error}"
    if training.record["fingerprints"] != run.job.get("fingerprints"):
        return "The model cannot be built, as its data or code has changed since training."
    return tabulate_layers(training.model, is_python)


def _evaluation(run: RunLog, loaded: use.Run, colour: int) -> Evaluation | str:
    held_out = run.result.held_out() if run.result else {}
    if not held_out:
        return "No predictions, as the job holds nothing out. Give it data.holdout or data.test."
    split = "test" if "test" in held_out else "validation"
    try:
        found = loaded.evaluate()
    except JobError as error:
        # The reader's own message has the cure; evaluate adds one that only it can follow.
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
    caption = "This model has no confusion matrix or residuals: it predicts neither one of up to "
    return Evaluation(split, scores, f"{caption}1,000 known classes nor a finite quantity.")


def _visible(label: str) -> str:
    """A text model's classes include the space and the line's end."""
    return label if label.strip() and label.isprintable() else repr(label)
