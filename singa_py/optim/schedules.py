"""The learning rate as a pure function of the step, and of how far a plateau has lowered it."""

import math
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from singa_py.kernels.lang.scalars import cos_pi, power
from singa_py.kernels.pointwise import doubles
from singa_py.optim.stopping import goal_of

Rate = Annotated[float, Meta(ge=0)]
Whole = Annotated[int, Meta(ge=0)]
Epochs = Annotated[str, Meta(examples=["2 epochs", "0.5 epochs"])]
Steps = Annotated[int, Meta(ge=1)] | Epochs
_LEAST_FALL = 1e-8  # PyTorch's `eps`


def _amount(text: str, *units: str) -> float | None:
    """The number before one of these units, or None if the text has another form."""
    text = text.strip().lower()
    try:
        number = float(next(text.removesuffix(x) for x in units if text.endswith(x)))
    except (StopIteration, ValueError):
        return None
    return number if 0 <= number <= 2**32 else None


def _check_length(key: str, length: object) -> None:
    if isinstance(length, str) and _amount(length, "epochs", "epoch") is None:
        forms = '"2 epochs" or "20%"' if key == "decay" else '"2 epochs"'
        raise ValueError(
            f"{key} = {length!r} is no length. Write steps without quotes, or a text like {forms}."
        )


def in_steps(length: int | str, per_epoch: int, least: int = 1) -> int:
    if isinstance(length, int):
        return length
    return max(least, round((_amount(length, "epochs", "epoch") or 0) * per_epoch))


class Position(NamedTuple):
    """Where a run is in its schedule. Steps count from the end of the warm-up."""

    step: int
    steps: int
    per_epoch: int


class Schedule(Struct, tag_field="type", frozen=True, kw_only=True, forbid_unknown_fields=True):
    warmup: Whole | Epochs = 0
    """Steps over which the rate first rises evenly to `lr`. The schedule then spans the remaining
    steps. This and every other length may be given in epochs, as in `"0.5 epochs"`."""

    def __post_init__(self) -> None:
        for key in ("warmup", "span", "step_size", "every"):
            _check_length(key, getattr(self, key, None))

    @property
    def counts_epochs(self) -> bool:
        """Whether the rate depends on a length that is given in epochs."""
        lengths = [getattr(self, key, 0) for key in ("warmup", "span", "step_size", "decay")]
        lengths += getattr(self, "steps", ())
        return any(isinstance(x, str) and _amount(x, "%") is None for x in lengths)

    def warmup_steps(self, per_epoch: int) -> int:
        return in_steps(self.warmup, per_epoch, least=0)

    def rate(self, lr: float, step: int, steps: int, per_epoch: int = 1) -> float:
        """The rate of `step`, counted from 0, in a run of `steps`."""
        if step < (warmup := self.warmup_steps(per_epoch)):
            return lr * (step + 1) / warmup
        return self._decayed(lr, Position(step - warmup, steps - warmup, per_epoch))

    def _decayed(self, lr: float, at: Position) -> float:
        return lr


class Constant(Schedule, tag="constant", frozen=True):
    """The rate stays at `lr`."""


class Cosine(Schedule, tag="cosine", frozen=True):
    """Half a cosine from `lr` down to `min_lr`, which the step after the last would reach."""

    min_lr: Rate = 0.0
    """Where the rate ends."""

    def _decayed(self, lr: float, at: Position) -> float:
        return self.min_lr + (lr - self.min_lr) * (1 + cos_pi(at.step / at.steps)) / 2


class Linear(Schedule, tag="linear", frozen=True):
    """A line from `lr` down to `min_lr`, which the step after the last would reach."""

    min_lr: Rate = 0.0
    """Where the rate ends."""
    span: Steps | None = None
    """Reach `min_lr` at this step instead, whether it is below or above `lr`. The line continues
    after that step, even below 0."""

    def _decayed(self, lr: float, at: Position) -> float:
        return lr + (self.min_lr - lr) * at.step / in_steps(self.span or at.steps, at.per_epoch)


class FinalDecay(Schedule, tag="final_decay", frozen=True):
    """The rate stays at `lr`, and falls to `min_lr` at the end of the run: "warmup-stable-decay".
    Until the fall begins, the run can be made longer."""

    decay: Steps = "20%"
    """The length of the fall, in steps, in epochs or as a share of the steps after the warm-up."""
    shape: Literal["linear", "cosine"] = "linear"
    """The rate falls as in the schedule of this type."""
    min_lr: Rate = 0.0
    """Where the rate ends."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < (self._percent or 0) <= 100:
            _check_length("decay", self.decay)

    @property
    def _percent(self) -> float | None:
        return _amount(self.decay, "%") if isinstance(self.decay, str) else None

    def _decayed(self, lr: float, at: Position) -> float:
        if percent := self._percent:
            length = max(1, round(at.steps * percent / 100))
        else:
            length = min(at.steps, in_steps(self.decay, at.per_epoch))
        if (done := (at.step - (at.steps - length)) / length) <= 0:
            return lr
        left = (1 + cos_pi(done)) / 2 if self.shape == "cosine" else 1 - done
        return self.min_lr + (lr - self.min_lr) * left


class Step(Schedule, tag="step", frozen=True):
    """The rate is multiplied by `gamma` after every `step_size` steps."""

    step_size: Steps
    """Steps between changes."""
    gamma: Annotated[float, Meta(ge=0)] = 0.1
    """The factor."""

    def _decayed(self, lr: float, at: Position) -> float:
        return lr * power(self.gamma, at.step // in_steps(self.step_size, at.per_epoch))


class Exponential(Schedule, tag="exponential", frozen=True):
    """The rate falls smoothly, by the factor `gamma` in every `span` steps."""

    gamma: Annotated[float, Meta(gt=0, le=1)]
    """The factor."""
    span: Steps = 1
    """The number of steps over which the rate falls by `gamma`."""

    def _decayed(self, lr: float, at: Position) -> float:
        span = in_steps(self.span, at.per_epoch)
        whole, rest = divmod(at.step, span)
        rate = lr * power(self.gamma, whole)
        return rate * float(doubles.power(self.gamma, rest / span)) if rest else rate


class Inverse(Schedule, tag="inverse", frozen=True):
    """The rate is `lr / (1 + gamma * step / span) ** power`."""

    gamma: Annotated[float, Meta(ge=0)]
    """One over the time constant, in spans."""
    power: Annotated[float, Meta(ge=0)] = 1.0
    """The exponent."""
    span: Steps = 1
    """The unit of time, in steps."""

    def _decayed(self, lr: float, at: Position) -> float:
        time = at.step / in_steps(self.span, at.per_epoch)
        return lr * float(doubles.power(1 + self.gamma * time, -self.power))


class Piecewise(Schedule, tag="piecewise", frozen=True):
    """The rate is `lr` at first, and changes to the matching one of `rates` at each of `steps`."""

    steps: tuple[Whole | Epochs, ...]
    """The steps at which the rate changes, counted from 0."""
    rates: tuple[Rate, ...]
    """The rate from each of `steps` on."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for start in self.steps:
            _check_length("steps", start)
        if len(self.steps) != len(self.rates):
            raise ValueError(
                f"there are {len(self.steps)} steps and {len(self.rates)} rates. "
                "Give a rate for each step."
            )

    def _decayed(self, lr: float, at: Position) -> float:
        for start, rate in zip(self.steps, self.rates, strict=True):
            if in_steps(start, at.per_epoch, least=0) <= at.step:
                lr = rate
        return lr


class PlateauState(Struct, frozen=True):
    """What a plateau schedule has seen so far. Checkpoints hold it."""

    lr: float | None = None
    """The rate that stands for `updater.lr`, once that has been lowered."""
    best: float | None = None
    failures: int = 0
    cooldown: int = 0


class Plateau(Schedule, tag="plateau", frozen=True):
    """The rate falls when the validation set stops improving, as in PyTorch's
    `ReduceLROnPlateau`."""

    every: Steps = "1 epoch"
    """Steps between checks. `train.eval_every` has no effect on them, and the warm-up has none."""
    factor: Annotated[float, Meta(gt=0, lt=1)] = 0.1
    """What the rate is multiplied by."""
    patience: Whole = 10
    """The rate falls when more checks in a row than this fail to beat the best."""
    metric: str = "loss"
    """Any metric that the model reports."""
    goal: Literal["min", "max"] | None = None
    """Required, unless the metric is `loss`, `rmse` or `accuracy`, of all targets or of one."""
    threshold: Rate = 1e-4
    """A check must beat the best by more than this."""
    threshold_mode: Literal["rel", "abs"] = "rel"
    """Whether `threshold` is a share of the best score, or a difference."""
    cooldown: Whole = 0
    """The number of checks after a fall that cannot fail."""
    min_lr: Rate = 0.0
    """The rate falls no lower."""

    def __post_init__(self) -> None:
        super().__post_init__()
        goal_of(self.metric, self.goal)

    def judge(self, state: PlateauState, lr: float, score: float) -> PlateauState:
        """The state after a check. `lr` is the updater's."""
        best, failures = state.best, state.failures + 1
        if self._beats(score, best):
            best, failures = score, 0
        if state.cooldown:
            return PlateauState(state.lr, best, 0, state.cooldown - 1)
        if failures <= self.patience:
            return PlateauState(state.lr, best, failures)
        old = lr if state.lr is None else state.lr
        new = max(old * self.factor, self.min_lr)
        return PlateauState(new if old - new > _LEAST_FALL else state.lr, best, 0, self.cooldown)

    def _beats(self, score: float, best: float | None) -> bool:
        if best is None or not math.isfinite(score):
            return math.isfinite(score)
        rises = goal_of(self.metric, self.goal) == "max"
        margin = self.threshold if rises else -self.threshold
        bar = best * (1 + margin) if self.threshold_mode == "rel" else best + margin
        return score > bar if rises else score < bar


AnySchedule = (
    Constant | Cosine | Linear | FinalDecay | Step | Exponential | Inverse | Piecewise | Plateau
)
