"""The learning rate as a pure function of the step."""

from typing import Annotated

from msgspec import Meta, Struct

from singa_py.kernels.scalars import cos_pi, power

Rate = Annotated[float, Meta(ge=0)]
Factor = Annotated[float, Meta(gt=0, le=1)]


class Schedule(Struct, tag_field="type", frozen=True, kw_only=True, forbid_unknown_fields=True):
    warmup: Annotated[
        int,
        Meta(
            ge=0,
            description="Steps over which the rate first rises evenly to `lr`. The schedule then "
            "spans the remaining steps.",
        ),
    ] = 0

    def rate(self, lr: float, step: int, steps: int) -> float:
        """The rate of `step`, counted from 0, in a run of `steps`."""
        if step < self.warmup:
            return lr * (step + 1) / self.warmup
        return self._decayed(lr, step - self.warmup, steps - self.warmup)

    def _decayed(self, lr: float, step: int, steps: int) -> float:
        raise NotImplementedError


class Constant(Schedule, tag="constant", frozen=True):
    """The rate stays at `lr`."""

    def _decayed(self, lr: float, step: int, steps: int) -> float:
        return lr


class Cosine(Schedule, tag="cosine", frozen=True):
    """Half a cosine from `lr` down to `min_lr`, which the step after the last would reach."""

    min_lr: Annotated[Rate, Meta(description="Where the rate ends.")] = 0.0

    def _decayed(self, lr: float, step: int, steps: int) -> float:
        return self.min_lr + (lr - self.min_lr) * (1 + cos_pi(step / steps)) / 2


class Linear(Schedule, tag="linear", frozen=True):
    """A line from `lr` down to `min_lr`, which the step after the last would reach."""

    min_lr: Annotated[Rate, Meta(description="Where the rate ends.")] = 0.0

    def _decayed(self, lr: float, step: int, steps: int) -> float:
        return lr + (self.min_lr - lr) * step / steps


class Step(Schedule, tag="step", frozen=True):
    """The rate is multiplied by `gamma` after every `step_size` steps."""

    step_size: Annotated[int, Meta(ge=1, description="Steps between changes.")]
    gamma: Annotated[Factor, Meta(description="The factor.")] = 0.1

    def _decayed(self, lr: float, step: int, steps: int) -> float:
        return lr * power(self.gamma, step // self.step_size)


class Exponential(Schedule, tag="exponential", frozen=True):
    """The rate is multiplied by `gamma` after every step."""

    gamma: Annotated[Factor, Meta(description="The factor.")]

    def _decayed(self, lr: float, step: int, steps: int) -> float:
        return lr * power(self.gamma, step)


AnySchedule = Constant | Cosine | Linear | Step | Exponential
