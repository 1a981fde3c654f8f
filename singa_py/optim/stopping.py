"""Early stopping: its settings, and a run's best score so far."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=1)]
GOALS = {"loss": "min", "rmse": "min", "accuracy": "max"}


def goal_of(metric: str, stated: str | None) -> str:
    if (goal := stated or GOALS.get(metric.partition("/")[0])) is None:
        raise ValueError(f'should {metric!r} fall or rise? Add goal = "min" or "max".')
    return goal


class Standing(Struct, frozen=True):
    """The step whose model is kept, the best score, and how many checks have failed since."""

    step: int = 0
    score: float | None = None
    failures: int = 0


class EarlyStopping(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Ends the run when the validation set stops improving. The best model is saved and tested."""

    every: Count | None = None
    """Steps between checks; by default an epoch. The last step is checked too."""
    patience: Count = 3
    """The run ends when this many checks in a row fail to beat the best."""
    metric: str = "loss"
    """Any metric that the model reports."""
    goal: Literal["min", "max"] | None = None
    """Required, unless the metric is `loss`, `rmse` or `accuracy`, of all targets or of one."""
    min_delta: Annotated[float, Meta(ge=0)] = 0.0
    """A check must beat the best by more than this."""
    tolerance: Annotated[float, Meta(ge=0, le=1)] = 0.0
    """A check that is less than this share behind the best score does not fail, and its model is
    kept in place of the best."""

    def __post_init__(self) -> None:
        goal_of(self.metric, self.goal)

    def judge(self, standing: Standing, step: int, score: float) -> Standing:
        goal = goal_of(self.metric, self.goal)
        if math.isfinite(score):
            gain = score - (standing.score or 0.0)
            if standing.score is None or (gain if goal == "max" else -gain) > self.min_delta:
                return Standing(step, score)
            if abs(gain) < self.tolerance * abs(standing.score):
                return Standing(step, standing.score)
        return Standing(standing.step, standing.score, standing.failures + 1)
