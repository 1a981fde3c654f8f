"""The learning rate as a pure function of the step."""

from typing import Annotated

from msgspec import Meta, Struct

from singa_py.kernels.lang.scalars import cos_pi, power
from singa_py.kernels.pointwise import doubles

Rate = Annotated[float, Meta(ge=0)]


class Schedule(Struct, tag_field="type", frozen=True, kw_only=True, forbid_unknown_fields=True):
    warmup: Annotated[int, Meta(ge=0)] = 0
    """Steps over which the rate first rises evenly to `lr`. The schedule then spans the remaining
    steps."""

    def rate(self, lr: float, step: int, steps: int) -> float:
        """The rate of `step`, counted from 0, in a run of `steps`."""
        if step < self.warmup:
            return lr * (step + 1) / self.warmup
        return self._decayed(lr, step - self.warmup, steps - self.warmup)

    def _decayed(self, lr: float, step: int, steps: int) -> float:
        return lr


class Constant(Schedule, tag="constant", frozen=True):
    """The rate stays at `lr`."""


class Cosine(Schedule, tag="cosine", frozen=True):
    """Half a cosine from `lr` down to `min_lr`, which the step after the last would reach."""

    min_lr: Rate = 0.0
    """Where the rate ends."""

    def _decayed(self, lr: float, step: int, steps: int) -> float:
        return self.min_lr + (lr - self.min_lr) * (1 + cos_pi(step / steps)) / 2


class Linear(Schedule, tag="linear", frozen=True):
    """A line from `lr` down to `min_lr`, which the step after the last would reach."""

    min_lr: Rate = 0.0
    """Where the rate ends."""
    span: Annotated[int, Meta(ge=1)] | None = None
    """Reach `min_lr` at this step instead, whether it is below or above `lr`. The line continues
    after that step, even below 0."""

    def _decayed(self, lr: float, step: int, steps: int) -> float:
        return lr + (self.min_lr - lr) * step / (self.span or steps)


class Step(Schedule, tag="step", frozen=True):
    """The rate is multiplied by `gamma` after every `step_size` steps."""

    step_size: Annotated[int, Meta(ge=1)]
    """Steps between changes."""
    gamma: Annotated[float, Meta(ge=0)] = 0.1
    """The factor."""

    def _decayed(self, lr: float, step: int, steps: int) -> float:
        return lr * power(self.gamma, step // self.step_size)


class Exponential(Schedule, tag="exponential", frozen=True):
    """The rate falls smoothly, by the factor `gamma` in every `span` steps."""

    gamma: Annotated[float, Meta(gt=0, le=1)]
    """The factor."""
    span: Annotated[int, Meta(ge=1)] = 1
    """The number of steps over which the rate falls by `gamma`."""

    def _decayed(self, lr: float, step: int, steps: int) -> float:
        whole, rest = divmod(step, self.span)
        rate = lr * power(self.gamma, whole)
        return rate * float(doubles.power(self.gamma, rest / self.span)) if rest else rate


class Inverse(Schedule, tag="inverse", frozen=True):
    """The rate is `lr / (1 + gamma * step) ** power`."""

    gamma: Annotated[float, Meta(ge=0)]
    """One over the time constant, in steps."""
    power: Annotated[float, Meta(ge=0)] = 1.0
    """The exponent."""

    def _decayed(self, lr: float, step: int, steps: int) -> float:
        return lr * float(doubles.power(1 + self.gamma * step, -self.power))


class Piecewise(Schedule, tag="piecewise", frozen=True):
    """The rate is `lr` at first, and changes to the matching one of `rates` at each of `steps`."""

    steps: tuple[Annotated[int, Meta(ge=0)], ...]
    """The steps at which the rate changes, counted from 0."""
    rates: tuple[Rate, ...]
    """The rate from each of `steps` on."""

    def __post_init__(self) -> None:
        if len(self.steps) != len(self.rates):
            raise ValueError(
                f"there are {len(self.steps)} steps and {len(self.rates)} rates. "
                "Give a rate for each step."
            )

    def _decayed(self, lr: float, step: int, steps: int) -> float:
        for start, rate in zip(self.steps, self.rates, strict=True):
            if start <= step:
                lr = rate
        return lr


AnySchedule = Constant | Cosine | Linear | Step | Exponential | Inverse | Piecewise
